"""Refuses arguments that do not fit, by the names that the caller knows them under."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from numbers import Integral

import torch
from torch import Tensor

from fusewright.ir import dtypes

FLOATS = tuple(dtypes.FLOATS)
INDICES = (torch.int32, torch.int64)
MASKS = tuple(dtypes.KERNEL_DTYPES)
MOST_ROWS = torch.iinfo(torch.int32).max


def require(
    name: str,
    tensor: Tensor,
    shape: Sequence[int | str],
    accepted: Collection[torch.dtype],
    device: torch.device | None = None,
) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in accepted:
        expected = ", ".join(sorted(map(dtypes.name, accepted)))
        raise TypeError(f"{name}: expected one of {expected}, got {dtypes.name(tensor.dtype)}")
    require_shape(name, tensor.shape, shape)
    if device is not None and tensor.device != device:
        raise ValueError(f"{name}: expected a tensor on {device}, got one on {tensor.device}")


def require_shape(name: str, found: Sequence[int], shape: Sequence[int | str]) -> None:
    """A size that is given as a word may be anything."""
    pairs = zip(shape, found, strict=False)
    if len(found) != len(shape) or any(not isinstance(a, str) and a != b for a, b in pairs):
        expected = ", ".join(map(str, shape))
        raise ValueError(f"{name}: expected the shape [{expected}], got {list(found)}")


def require_mask_map(shape: Sequence[int]) -> None:
    if shape[1] % 2 == 0 or shape[1] < 3:
        raise ValueError(f"row_id_map: expected 2 * experts + 1 columns, got {shape[1]}")


def require_integer(name: str, value: object) -> None:
    if not isinstance(value, (int, torch.SymInt, Integral)):
        raise TypeError(f"{name}: expected an integer, got {type(value).__name__}")


def require_positive(name: str, value: int) -> None:
    require_integer(name, value)
    if value <= 0:
        raise ValueError(f"{name}: expected a positive number, got {value}")
