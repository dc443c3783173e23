"""A script that rebuilds a fusion and runs it on inputs like the given ones."""

from __future__ import annotations

import cmath
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.nvfuser.datatypes import FLOAT4, FROM_TORCH, MINIFLOATS
from fusewright.nvfuser.printer import translate_fusion
from fusewright.nvfuser.record.fusion import Fusion


def repro_script(fusion: Fusion, inputs: Sequence[Any] | None) -> str:
    devices = range(torch.cuda.device_count())
    lines = [
        "# CUDA devices:",
        *(f"#  {index}: {torch.cuda.get_device_name(index)}" for index in devices),
        f"# torch version: {torch.__version__}",
        f"# cuda version: {torch.version.cuda}",
        "import torch",
        "from nvfuser_direct import FusionDefinition, DataType",
        *translate_fusion(fusion).splitlines(),
        "with FusionDefinition() as fd:",
        "    nvfuser_fusion(fd)",
    ]
    if inputs is not None:
        entries = (f"    {_input(item)}," for item in inputs)
        lines += ["", "inputs = [", *entries, "]", "fd.execute(inputs)"]
    return "".join(f"{line}\n" for line in lines)


def _input(item: Any) -> str:
    if isinstance(item, Tensor):
        return _tensor(item)
    if isinstance(item, list | tuple):
        return f"[{', '.join(map(_input, item))}]"
    if isinstance(item, float | complex) and not cmath.isfinite(item):
        if isinstance(item, complex):
            return f"complex({_input(item.real)}, {_input(item.imag)})"
        return '-float("inf")' if item < 0 else f'float("{item}")'
    return str(item)


def _tensor(x: Tensor) -> str:
    sizes, strides, place = tuple(x.shape), tuple(x.stride()), f"device='{x.device}'"
    data_type = FROM_TORCH.get(x.dtype)
    is_exotic = x.dtype in (torch.uint64, torch.float8_e8m0fnu) or data_type in FLOAT4
    if x.is_contiguous() and not is_exotic:
        return f"torch.testing.make_tensor({sizes}, dtype={x.dtype}, {place})"
    count = 1 + sum((n - 1) * step for n, step in zip(sizes, strides, strict=True))
    count = count if x.numel() else 0
    # PyTorch draws neither of these two kinds directly.
    if is_exotic:
        bits = torch.int64 if x.dtype is torch.uint64 else torch.uint8
        flat = f"torch.randint(0, 128, ({count},), dtype={bits}, {place}).view({x.dtype})"
    elif data_type in MINIFLOATS:
        flat = f"torch.randn({count}, {place}).to({x.dtype})"
    elif x.is_floating_point() or x.is_complex():
        flat = f"torch.randn({count}, dtype={x.dtype}, {place})"
    else:
        bound = 2 if x.dtype is torch.bool else 10
        flat = f"torch.randint(0, {bound}, ({count},), dtype={x.dtype}, {place})"
    return f"{flat}.as_strided({sizes}, {strides})"
