"""Writing into a slice or a diagonal: what an in-place op on a view becomes."""

from __future__ import annotations

from typing import Any

from fusewright import ops
from fusewright.aten.lowering import Call, lowers
from fusewright.aten.lowerings.views import constant_step, selected_position, slice_start
from fusewright.aten.operands import as_tensor, dim_of, move_dims, resized
from fusewright.ir.graph import Node, Value
from fusewright.ir.symbolic import Int
from fusewright.ops.movement import replace_at


def _same_elements(a: Value, b: Value) -> bool:
    """Functionalisation takes a view anew each time that it needs it."""
    while a is not b and isinstance(a.node.op, ops.View) and a.node.op == b.node.op:
        a, b = a.node.operands[0], b.node.operands[0]
    return a is b


def _scatter_into_base(base: Value, patch: Value, dim: int, start: Int, step: int) -> Value | None:
    """`base[window][indices] = values` as one scatter, which need not copy the window."""
    is_row = isinstance(patch.node.op, ops.Reshape) and patch.shape[dim] == 1
    updated = patch.node.operands[0] if is_row else patch
    scatter = updated.node.op
    if not isinstance(scatter, ops.Scatter):
        return None
    window, values, *indices = updated.node.operands
    dims = list(scatter.dims)
    if is_row:
        if updated.shape != (*base.shape[:dim], *base.shape[dim + 1 :]):
            return None
        dims = [d + (d >= dim) for d in dims]
        window = window.node.operands[0] if isinstance(window.node.op, ops.Reshape) else window
    if dim in dims:  # Its indices must still be checked against the window.
        return None
    match window.node:
        case Node(ops.Slice() as read, [source]) if _same_elements(source, base):
            if read != ops.narrow(base, dim, start, patch.shape[dim], step).node.op:
                return None
        case _:
            return None
    count, shape = indices[0].rank, (*indices[0].shape, patch.shape[dim])
    place = count + sum(d not in dims for d in range(dim))
    values = move_dims(ops.unsqueeze(values, [place]) if is_row else values, place, 1, count)
    indices = [ops.expand(ops.unsqueeze(index, [count]), shape) for index in indices]
    indices.append(ops.iota(shape, count, base.device, start, step))
    return ops.scatter(base, values, indices, [*dims, dim], wrap=scatter.wrap, mode=scatter.mode)


def _patched(base: Value, patch: Value, dim: int, start: Int, step: int) -> Value:
    patch = resized(ops.cast(patch, base.dtype), replace_at(base.shape, dim, patch.shape[dim]))
    if patch.shape == base.shape:
        return patch
    if 0 in patch.shape:
        return base
    if (direct := _scatter_into_base(base, patch, dim, start, step)) is not None:
        return direct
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


@lowers("diag_embed")
def diag_embed(call: Call, x: Value, offset: int = 0, first: int = -2, second: int = -1) -> Value:
    return diagonal_scatter(call, as_tensor(0, call.type), x, offset, first, second)
