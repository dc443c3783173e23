"""Ops that put tensors together: concatenation, padding, and writing into a slice."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fusewright import ops
from fusewright.aten.lowering import Call, lowers
from fusewright.aten.lowerings.views import constant_step, selected_position, slice_start
from fusewright.aten.operands import as_tensor, dim_of, move_dims, resized
from fusewright.ir.graph import Value
from fusewright.ir.symbolic import Int, product
from fusewright.ops import elementwise as ew
from fusewright.ops.movement import replace_at


@lowers("cat")
def cat(call: Call, tensors: Sequence[Value], dim: int = 0) -> Value:
    if 0 in call.shape:
        return as_tensor(0, call.type)
    dim %= call.type.rank
    # An empty tensor of rank 1 may stand among tensors of any rank.
    pieces = [
        resized(ops.cast(x, call.dtype), replace_at(call.shape, dim, x.shape[dim]))
        for x in tensors
        if x.rank == call.type.rank and x.shape[dim] != 0
    ]
    return pieces[0] if len(pieces) == 1 else ops.concatenate(pieces, dim)


@lowers("stack")
def stack(call: Call, tensors: Sequence[Value], dim: int = 0) -> Value:
    dim %= call.type.rank
    return cat(call, [ops.unsqueeze(x, [dim]) for x in tensors], dim)


@lowers("roll")
def roll(call: Call, x: Value, shifts: Sequence[Int], dims: Sequence[int] = ()) -> Value:
    if 0 in x.shape or not x.rank:
        return x
    rolled = x if dims else ops.reshape(x, [product(x.shape)])
    for shift, dim in zip(shifts, dims or [0], strict=True):
        dim = dim_of(dim, rolled)
        size = rolled.shape[dim]
        if (moved := shift % size) != 0:
            tail = ops.narrow(rolled, dim, size - moved, moved)
            rolled = ops.concatenate([tail, ops.narrow(rolled, dim, 0, size - moved)], dim)
    return ops.reshape(rolled, x.shape)


def _widths(x: Value, widths: Sequence[Int]) -> tuple[list[Int], list[Int]]:
    """PyTorch lists the widths in pairs, from the last dim to the first."""
    untouched: list[Int] = [0] * (x.rank - len(widths) // 2)
    return [*untouched, *widths[-2::-2]], [*untouched, *widths[::-2]]


@lowers("constant_pad_nd", host_numbers=True)
def constant_pad(call: Call, x: Value, widths: Sequence[Int], fill: Any = 0) -> Value:
    return ops.pad(x, *_widths(x, widths), as_tensor(fill, call.type.with_shape(())))


def _pad_from_inside(call: Call, x: Value, widths: Sequence[Int], *, mirror: bool) -> Value:
    count = len(widths) // 2
    dims, before = range(x.rank - count, x.rank), _widths(x, widths)[0]
    indices = []
    for position, dim in enumerate(dims):
        place = ops.iota(call.shape[-count:], position, x.device, -before[dim])
        last = x.shape[dim] - 1
        mirrored = ew.sub(last, ew.abs(ew.sub(last, ew.abs(place))))
        indices.append(mirrored if mirror else ew.minimum(ew.maximum(place, 0), last))
    return move_dims(ops.gather(x, indices, dims), 0, count, x.rank - count)


@lowers("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")
def reflection_pad(call: Call, x: Value, widths: Sequence[Int]) -> Value:
    return _pad_from_inside(call, x, widths, mirror=True)


@lowers("replication_pad1d", "replication_pad2d", "replication_pad3d")
def replication_pad(call: Call, x: Value, widths: Sequence[Int]) -> Value:
    return _pad_from_inside(call, x, widths, mirror=False)


def _patched(base: Value, patch: Value, dim: int, start: Int, step: int) -> Value:
    patch = resized(ops.cast(patch, base.dtype), replace_at(base.shape, dim, patch.shape[dim]))
    if patch.shape == base.shape:
        return patch
    if 0 in patch.shape:
        return base
    steps = tuple(step if other == dim else 1 for other in range(base.rank))
    return ops.SliceUpdate(replace_at([0] * base.rank, dim, start), steps)(base, patch)


@lowers("slice_scatter")
def slice_scatter(
    call: Call,
    base: Value,
    patch: Value,
    dim: int = 0,
    start: Int | None = None,
    _: Any = None,
    step: Int = 1,
) -> Value:
    dim = dim_of(dim, base)
    return _patched(base, patch, dim, slice_start(start, base.shape[dim]), constant_step(step))


@lowers("select_scatter")
def select_scatter(call: Call, base: Value, patch: Value, dim: int, index: Int) -> Value:
    dim = dim_of(dim, base)
    start = selected_position(call, index, base.shape[dim])
    return _patched(base, ops.unsqueeze(patch, [dim]), dim, start, 1)


@lowers("slice_backward")
def slice_backward(call: Call, grad: Value, _: Any, *window: Any) -> Value:
    return slice_scatter(call, as_tensor(0, call.type), grad, *window)


@lowers("select_backward")
def select_backward(call: Call, grad: Value, _: Any, dim: int, index: Int) -> Value:
    return select_scatter(call, as_tensor(0, call.type), grad, dim, index)


@lowers("diagonal_scatter")
def diagonal_scatter(
    call: Call, base: Value, patch: Value, offset: int = 0, first: int = 0, second: int = 1
) -> Value:
    length = patch.shape[-1:]
    indices = [ops.iota(length, 0, base.device, max(start, 0)) for start in (-offset, offset)]
    values = move_dims(ops.cast(patch, base.dtype), patch.rank - 1, 1, 0)
    dims = [dim_of(first, base), dim_of(second, base)]
    rest = [size for dim, size in enumerate(base.shape) if dim not in dims]
    return ops.scatter(base, resized(values, (*length, *rest)), indices, dims)


@lowers("diagonal_backward")
def diagonal_backward(call: Call, grad: Value, _: Any, *diagonal: int) -> Value:
    return diagonal_scatter(call, as_tensor(0, call.type), grad, *diagonal)


def _above_diagonal(x: Value) -> Value:
    """How many columns each element lies to the right of the main diagonal."""
    return ops.iota(x.shape, x.rank - 1, x.device) - ops.iota(x.shape, x.rank - 2, x.device)


@lowers("tril")
def tril(call: Call, x: Value, diagonal: Int = 0) -> Value:
    return ops.where(ew.le(_above_diagonal(x), diagonal), x, 0)


@lowers("triu")
def triu(call: Call, x: Value, diagonal: Int = 0) -> Value:
    return ops.where(ew.ge(_above_diagonal(x), diagonal), x, 0)
