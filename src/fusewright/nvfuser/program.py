"""A fusion as a program, which can be differentiated, bisected, exported and saved."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fusewright.errors import InputError
from fusewright.frontend.program import Program
from fusewright.nvfuser.arguments import Device, choose_device
from fusewright.nvfuser.datatypes import TORCH_DTYPES, as_category
from fusewright.nvfuser.record.fusion import Fusion
from fusewright.nvfuser.record.statements import Operand
from fusewright.nvfuser.record.tensor_view import TensorView
from fusewright.nvfuser.translation import translate

_TYPICAL_SIZE = 8


def program_of(fusion: Fusion, inputs: Sequence[Any] | None, device: Device) -> Program:
    if not fusion.results:
        raise InputError("the fusion has no outputs")
    if inputs is not None:
        return Program(translate(fusion, inputs, device))
    chosen = choose_device(fusion, [None] * len(fusion.parameters), device)
    try:
        return Program(translate(fusion, [_example(x, chosen) for x in fusion.parameters], chosen))
    except InputError as error:
        hint = "these sizes were made up. Pass real inputs: fd.program(inputs)"
        raise InputError(str(error), hint=hint) from None


def _example(parameter: Operand, device: torch.device) -> Any:
    """Dense wherever the declaration allows it. Translation reads no element."""
    declared = parameter.declaration if isinstance(parameter, TensorView) else None
    if declared is None:
        return as_category(_TYPICAL_SIZE, parameter.category)
    shape = [_TYPICAL_SIZE if size == -1 else size for size in declared.shape]
    strides, step = [0] * len(shape), 1
    for dim in reversed(declared.order):
        if declared.contiguity_of(dim) is not None:
            strides[dim], step = step, step * max(shape[dim], 1)
    place = "cpu" if declared.is_cpu else device
    return torch.empty_strided(shape, strides, dtype=TORCH_DTYPES[declared.data_type], device=place)
