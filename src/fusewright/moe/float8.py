"""Float8 rows, which kernels move in another dtype."""

from __future__ import annotations

import torch
from torch import Tensor

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)


def as_movable(inp: Tensor) -> Tensor:
    """Float8 rows as bytes, which kernels can move. Bytes have no gradient, but bfloat16 has."""
    if inp.dtype not in FLOAT8:
        return inp
    is_differentiated = inp.requires_grad and torch.is_grad_enabled()
    return inp.bfloat16() if is_differentiated else inp.view(torch.uint8)


def as_dtype_of(inp: Tensor, moved: Tensor) -> Tensor:
    if inp.dtype not in FLOAT8:
        return moved
    return moved.view(inp.dtype) if moved.dtype is torch.uint8 else moved.to(inp.dtype)
