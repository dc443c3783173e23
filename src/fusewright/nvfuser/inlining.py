"""`execute` inside `trace` or `torch.compile`, where the definition's ops join the caller's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fusewright import ops, torch_private
from fusewright.errors import TraceError
from fusewright.frontend.inlining import PlainGraph
from fusewright.nvfuser.arguments import Device, choose_device, plain_arguments
from fusewright.nvfuser.record.fusion import Fusion
from fusewright.nvfuser.record.meshes import is_distributed
from fusewright.nvfuser.translation import specialize
from fusewright.torch_private import shapes


def run_inlined(fusion: Fusion, inputs: Sequence[Any], device: Device) -> list[Tensor]:
    """Translates for the sizes that are being traced. The recorder guards what that assumes."""
    if any(map(is_distributed, fusion.tensors())):
        raise TraceError("a definition with device meshes cannot become part of another program")
    with torch_private.real_tensors(), torch_private.without_function_modes():
        examples = plain_arguments(fusion, list(map(_example, inputs)))
        translation = specialize(fusion, examples, choose_device(fusion, examples, device))
    problem = "this definition was translated for other sizes"
    checks = tuple(ops.Require(*condition, problem)().node for condition in translation.conditions)
    plain = PlainGraph(replace(translation.graph, effects=checks))
    for position, value in translation.pinned.items():
        bool(inputs[position] == value)  # Comparing a symbolic number has the recorder guard it.
    with torch.no_grad():
        outputs = plain(inputs)
    return [x if any(x is given for given in inputs) else x.detach() for x in outputs]


def _example(x: Any) -> Any:
    """A real tensor whose memory is never touched, or a plain number."""
    if not isinstance(x, Tensor):
        return shapes.example_of(x)
    shape, strides = ([*map(shapes.example_of, sizes)] for sizes in (x.shape, x.stride()))
    return torch.empty_strided(shape, strides, dtype=x.dtype, device=x.device)
