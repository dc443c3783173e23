"""Facts about element types. The types themselves are PyTorch's."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import TypeAlias

import torch

Number: TypeAlias = bool | int | float

BOOLS = frozenset({torch.bool})
INTEGERS = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
HALVES = frozenset({torch.float16, torch.bfloat16})
FLOATS = HALVES | {torch.float32, torch.float64}
NUMBERS = INTEGERS | FLOATS
KERNEL_DTYPES = NUMBERS | BOOLS
"""What generated kernels load, compute and store. Other dtypes pass between library calls."""


def name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def computation_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which arithmetic on `dtype` is carried out before it is rounded."""
    return torch.float32 if dtype in HALVES else dtype


def widen(x: torch.Tensor) -> torch.Tensor:
    """`x` in its computation dtype."""
    return x.to(computation_dtype(x.dtype))


def of_bits(dtype: torch.dtype) -> torch.dtype:
    """The signed integer of the same width."""
    return {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]


def lowest(dtype: torch.dtype) -> Number:
    if dtype in FLOATS:
        return -math.inf
    return False if dtype is torch.bool else torch.iinfo(dtype).min


def highest(dtype: torch.dtype) -> Number:
    if dtype in FLOATS:
        return math.inf
    return True if dtype is torch.bool else torch.iinfo(dtype).max


def holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether every value of `narrow` is exactly a value of `wide`."""
    if wide is narrow or narrow is torch.bool:
        return True
    if narrow in FLOATS:
        return wide in FLOATS and wide.itemsize > narrow.itemsize
    if wide in FLOATS:
        return highest(narrow) < 2 / torch.finfo(wide).eps
    return wide in INTEGERS and lowest(wide) <= lowest(narrow) and highest(narrow) <= highest(wide)


def convert(value: Number, dtype: torch.dtype) -> Number:
    """`value` as `dtype` holds it: floats round and integers wrap."""
    if dtype is torch.bool:
        return bool(value)
    if dtype in INTEGERS:
        low = int(lowest(dtype))
        whole = int(value) if math.isfinite(value) else low
        return (whole - low) % (1 << 8 * dtype.itemsize) + low
    return _round(_round(value, computation_dtype(dtype)), dtype)


def _round(value: float, dtype: torch.dtype) -> float:
    if dtype is torch.float64 or value == 0 or not math.isfinite(value):
        return float(value)
    limits = torch.finfo(dtype)
    spacing = math.ldexp(limits.eps, math.frexp(max(abs(value), limits.tiny))[1] - 1)
    # Exact division: an int64 that went through float64 first would be rounded twice.
    rounded = round(Fraction(abs(value)) / Fraction(spacing)) * spacing
    return math.copysign(rounded if rounded <= limits.max else math.inf, value)
