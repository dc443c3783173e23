"""How a tensor of any `DataType` is held in the dtypes that kernels have.

A complex tensor is two parts, real and imaginary. A float of 8 or 4 bits is its uint8 pattern,
and UInt64 is its int64 pattern. Every other tensor is one part, itself.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fusewright import ops
from fusewright.ir.graph import TensorType, Value
from fusewright.ir.layout import Shape, dense_strides
from fusewright.ir.symbolic import Int
from fusewright.nvfuser.datatypes import MINIFLOATS, TORCH_DTYPES, is_complex, real_type
from fusewright.nvfuser.enums import DataType
from fusewright.nvfuser.translation import minifloats
from fusewright.ops import elementwise as e

Parts: TypeAlias = tuple[Value, ...]


def part_dtype(data_type: DataType) -> torch.dtype:
    if data_type in MINIFLOATS:
        return torch.uint8
    return torch.int64 if data_type is DataType.UInt64 else TORCH_DTYPES[real_type(data_type)]


def is_native(data_type: DataType) -> bool:
    return part_dtype(data_type) is TORCH_DTYPES[data_type]


def convert(parts: Parts, old: DataType, new: DataType) -> Parts:
    if old is new:
        return parts
    if old in MINIFLOATS:
        parts = (minifloats.decode(parts[0], old),)
    elif old is DataType.UInt64 and not _is_whole(new):
        signed = ops.cast(parts[0], torch.float64)
        parts = (ops.where(e.lt(signed, 0), signed + 2.0**64, signed),)
    if new in MINIFLOATS:
        return (minifloats.encode(ops.cast(parts[0], torch.float32), new),)
    cast = tuple(ops.cast(part, part_dtype(new)) for part in parts)
    if is_complex(new):
        return cast if len(cast) == 2 else (cast[0], ops.full_like(cast[0], 0))
    return (cast[0] | cast[1],) if new is DataType.Bool and len(cast) == 2 else cast[:1]


def _is_whole(data_type: DataType) -> bool:
    return data_type in (DataType.Bool, DataType.Int, DataType.Int32, DataType.Index)


def call(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    types: Sequence[TensorType],
    strides: Sequence[Shape] | None = None,
    *,
    aliases: bool = False,
    has_effects: bool = False,
    **keywords: object,
) -> tuple[Value, ...]:
    """Run `function` between kernels. With several `types` it returns a sequence."""
    operands = [x for x in arguments if isinstance(x, Value)]
    slots = map(ops.Slot, range(len(operands)))
    return ops.TorchCall(
        function,
        tuple(next(slots) if isinstance(x, Value) else x for x in arguments),
        tuple(keywords.items()),
        tuple(ops.Result((n,) if len(types) > 1 else ()) for n in range(len(types))),
        tuple(types),
        tuple(dense_strides(x.shape) for x in types) if strides is None else tuple(strides),
        aliases=aliases,
        has_effects=has_effects,
    ).results(*operands)


def view_as(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The same memory as another dtype. A complex number is a last axis of two reals."""
    if x.is_complex():
        return torch.view_as_real(x.resolve_conj())
    return torch.view_as_complex(x) if dtype.is_complex else x.view(dtype)


def split(x: Value, data_type: DataType, strides: Sequence[Int] | None = None) -> Parts:
    """The parts of a tensor that lies in memory in its PyTorch dtype."""
    if is_native(data_type):
        return (x,)
    layout = dense_strides(x.shape) if strides is None else tuple(strides)
    held = x.type.with_dtype(part_dtype(data_type))
    if not is_complex(data_type):
        return call(view_as, [x, held.dtype], [held], [layout], aliases=True)
    paired = held.with_shape((*x.shape, 2))
    (pairs,) = call(view_as, [x, held.dtype], [paired], [_paired(layout)], aliases=True)
    return tuple(ops.reshape(ops.narrow(pairs, x.rank, n, 1), x.shape) for n in range(2))


def join(parts: Parts, data_type: DataType, strides: Sequence[Int] | None = None) -> Value:
    """The tensor in its PyTorch dtype. Given `strides`, it is a new tensor with that layout."""
    first = parts[0]
    if is_native(data_type):
        return first if strides is None else ops.materialize(first, strides, private=True)
    layout = dense_strides(first.shape) if strides is None else tuple(strides)
    if is_complex(data_type):
        pairs = ops.concatenate([ops.unsqueeze(x, [first.rank]) for x in parts], first.rank)
        held = ops.materialize(pairs, _paired(layout), private=True)
    else:
        held = ops.materialize(first, layout, private=True)
    whole = first.type.with_dtype(TORCH_DTYPES[data_type])
    return call(view_as, [held, whole.dtype], [whole], [layout], aliases=True)[0]


def _paired(strides: Sequence[Int]) -> Shape:
    return (*(2 * stride for stride in strides), 1)
