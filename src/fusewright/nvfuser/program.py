"""A fusion as a program, which can be differentiated, bisected, exported and saved."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fusewright.errors import InputError
from fusewright.frontend.program import Program
from fusewright.nvfuser.arguments import Device, choose_device, example_arguments
from fusewright.nvfuser.record.fusion import Fusion
from fusewright.nvfuser.translation import translate

_TYPICAL_SIZE = 8


def program_of(fusion: Fusion, inputs: Sequence[Any] | None, device: Device) -> Program:
    if not fusion.results:
        raise InputError("the fusion has no outputs")
    if inputs is not None:
        return Program(translate(fusion, inputs, device))
    chosen = choose_device(fusion, [None] * len(fusion.parameters), device)
    try:
        return Program(translate(fusion, example_arguments(fusion, _TYPICAL_SIZE, chosen), chosen))
    except InputError as error:
        hint = "these sizes were made up. Pass real inputs: fd.program(inputs)"
        raise InputError(str(error), hint=hint) from None
