"""Attributes as Python source. No text of the user's gets through except inside a `repr`."""

from __future__ import annotations

import math

import torch

from fusewright.errors import ExportError
from fusewright.ir.graph import TensorType
from fusewright.ir.symbolic import Sym


def literal(value: object) -> str:
    if type(value) is float and not math.isfinite(value):
        return f'float("{value}")'
    if type(value) is complex:
        return f"complex({literal(value.real)}, {literal(value.imag)})"
    if value is None or type(value) in (bool, int, float, str) or isinstance(value, Sym):
        return repr(value)
    if isinstance(value, torch.dtype | torch.memory_format | torch.layout):
        return str(value)
    if isinstance(value, torch.device):
        return f"torch.device({str(value)!r})"
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(literal, value))}]"
    raise ExportError(f"cannot print a {type(value).__name__} as Python")


def tensor_options(like: TensorType) -> str:
    return f"dtype={like.dtype}, device={str(like.device)!r}"
