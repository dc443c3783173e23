"""Reading and writing at indices that come from tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from fusewright import ops
from fusewright.aten.gradients import DIFFERENTIATED
from fusewright.aten.lowering import Call, Unsupported, lowers
from fusewright.aten.operands import (
    as_tensor,
    at_least_1d,
    broadcast_to,
    common_shape,
    dim_of,
    move_dims,
    resized,
)
from fusewright.ir.dtypes import HALVES
from fusewright.ir.graph import Operand, TensorType, Value
from fusewright.ir.symbolic import Int, hint, product
from fusewright.ops import elementwise as ew
from fusewright.ops.movement import replace_at
from fusewright.ops.scatter_reduce import is_sparse_update

_MASKS = (torch.bool, torch.uint8)
_FEWEST_CROWDED_TERMS = 32
"""From this many terms for each place, a running sum in float32 errs by several units."""
_Reduce: TypeAlias = tuple[Any, bool]
"""The `kind` and `include_self` of a `ScatterReduce`."""


def _write(
    base: Value,
    values: Value,
    indices: Sequence[Value],
    dims: Sequence[int],
    *,
    add: bool = False,
    wrap: bool = False,
) -> Value:
    """A scatter whose values have the indices' dims first. Sums are kept in float32."""
    rest = (size for dim, size in enumerate(base.shape) if dim not in dims)
    shape = (*indices[0].shape, *rest)
    if add and base.dtype in HALVES and values.dtype is base.dtype:
        terms = as_tensor(values, base.type.with_shape(shape))
        if is_sparse_update(base, terms):
            return ops.ScatterReduce(tuple(dims), wrap, "sum")(base, terms, *indices)
    if add:
        base = ops.widen(base)
    values = as_tensor(values, base.type.with_shape(shape))
    return ops.scatter(base, values, indices, dims, wrap=wrap, mode="add" if add else "set")


def _sum_dtype(base: TensorType, places: Int, indices: Value) -> torch.dtype:
    """On a GPU, eager sorts these terms and adds them in trees. Atomics add one after another."""
    is_crowded = hint(product(indices.shape)) >= _FEWEST_CROWDED_TERMS * hint(places)
    is_lossy = base.dtype is torch.float32 and base.device.type == "cuda" and is_crowded
    return torch.float64 if is_lossy else base.dtype


@lowers("embedding")
def embedding(call: Call, table: Value, indices: Value, *_: Any) -> Value:
    return ops.gather(table, [indices], [0])


@lowers("embedding_dense_backward")
def embedding_backward(
    call: Call, grad: Value, indices: Value, rows: Int, padding: Int, by_frequency: bool
) -> Value:
    grad = resized(ops.widen(grad), (*indices.shape, grad.shape[-1]))
    if by_frequency:
        none = ops.full([rows], 0, grad.dtype, grad.device)
        counts = _write(none, as_tensor(1, none.type.with_shape(())), [indices], [0], add=True)
        grad = grad / ops.unsqueeze(ops.gather(counts, [indices], [0]), [indices.rank])
    if padding != -1:
        grad = ops.where(ops.unsqueeze(ew.eq(indices, padding), [indices.rank]), 0, grad)
    dtype = torch.promote_types(grad.dtype, _sum_dtype(call.type, rows, indices))
    return _write(as_tensor(0, call.type.with_dtype(dtype)), grad, [indices], [0], add=True)


def _advanced(indices: Sequence[Value | None]) -> tuple[list[Value], list[int], int]:
    """The index tensors in one shape, their dims, and where their dims go in the result."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if not given:
        raise Unsupported("it has no index tensor")
    if any(index.dtype in _MASKS for index in given.values()):
        raise Unsupported  # A mask selects a number of elements that depends on data.
    shape, dims = common_shape(list(given.values())), list(given)
    adjacent = dims[-1] - dims[0] == len(dims) - 1
    return [broadcast_to(x, shape) for x in given.values()], dims, dims[0] if adjacent else 0


@lowers("index.Tensor", "_unsafe_index.Tensor")
def index(call: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    tensors, dims, position = _advanced(indices)
    return move_dims(ops.gather(x, tensors, dims, wrap=True), 0, tensors[0].rank, position)


@lowers("index_put", "_unsafe_index_put", host_numbers=True)
def index_put(
    call: Call, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False
) -> Value:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if any(index.device != x.device for _, index in given):
        raise Unsupported("its tensors are on several devices")
    if len(given) == 1 and given[0][1].dtype in _MASKS and all(n == 1 for n in values.shape):
        dim, mask = given[0]
        mask = ops.reshape(mask, (*mask.shape, *[1] * (x.rank - dim - mask.rank)))
        fill = as_tensor(ops.reshape(values, ()), x.type)
        return ops.where(
            as_tensor(mask, x.type.with_dtype(torch.bool)), x + fill if accumulate else fill, x
        )
    tensors, dims, position = _advanced(indices)
    rest = [size for dim, size in enumerate(x.shape) if dim not in dims]
    shape = (*rest[:position], *tensors[0].shape, *rest[position:])
    values = ops.reshape(values, values.shape[max(values.rank - len(shape), 0) :])
    values = move_dims(as_tensor(values, x.type.with_shape(shape)), position, tensors[0].rank, 0)
    if accumulate and not rest:
        x = ops.cast(x, _sum_dtype(x.type, product(x.shape), tensors[0]))
    return _write(x, values, tensors, dims, add=accumulate, wrap=True)


@lowers("index_select")
def index_select(call: Call, x: Value, dim: int, index: Value) -> Value:
    dim = dim_of(dim, x)
    return move_dims(ops.gather(at_least_1d(x), [at_least_1d(index)], [dim]), 0, 1, dim)


def _write_slices(x: Value, dim: int, index: Value, source: Value, *, add: bool) -> Value:
    x, index, dim = at_least_1d(x), at_least_1d(index), dim_of(dim, x)
    source = as_tensor(source, source.type.with_shape(replace_at(x.shape, dim, index.shape[0])))
    return _write(x, move_dims(source, dim, 1, 0), [index], [dim], add=add)


@lowers("index_copy")
def index_copy(call: Call, x: Value, dim: int, index: Value, source: Value) -> Value:
    return _write_slices(x, dim, index, source, add=False)


@lowers("index_add")
def index_add(call: Call, x: Value, dim: int, index: Value, source: Value, alpha: Any = 1) -> Value:
    scaled = source if alpha == 1 else ops.widen(source) * alpha
    return _write_slices(x, dim, index, scaled, add=True)


@lowers("index_fill.int_Scalar", "index_fill.int_Tensor")
def index_fill(call: Call, x: Value, dim: int, index: Value, fill: Operand) -> Value:
    value = as_tensor(fill, x.type.with_shape(()))
    x, index, dim = at_least_1d(x), at_least_1d(index), dim_of(dim, x)
    if hint(index.shape[0]) * 2 < hint(x.shape[dim]):
        return _write(x, value, [index], [dim], wrap=True)
    # Most slices may be named, so marking them and choosing in one pass moves less than a scatter.
    unmarked = ops.full(x.shape[dim : dim + 1], False, torch.bool, x.device)
    marks = _write(unmarked, ops.full((), True, torch.bool, x.device), [index], [0], wrap=True)
    return ops.where(ops.reshape(marks, (*marks.shape, *[1] * (x.rank - 1 - dim))), value, x)


@lowers("take")
def take(call: Call, x: Value, index: Value) -> Value:
    return ops.gather(ops.reshape(x, [product(x.shape)]), [index], [0], wrap=True)


@lowers("gather")
def gather(call: Call, x: Value, dim: int, index: Value, **_: Any) -> Value:
    if 0 in index.shape:
        return as_tensor(0, call.type)
    x = at_least_1d(x)
    return ops.gather(x, ops.along(at_least_1d(index), dim_of(dim, x)), range(x.rank))


def _scatter(
    call: Call, x: Value, dim: int, index: Value, source: Operand, reduce: _Reduce | None
) -> Value:
    if 0 in index.shape:
        return x
    x, index, dim = at_least_1d(x), at_least_1d(index), dim_of(dim, x)
    # The source may be larger than the index, and then only its corner is read.
    values = (
        resized(at_least_1d(source), index.shape)
        if isinstance(source, Value)
        else as_tensor(source, x.type.with_shape(index.shape))
    )
    if reduce in (None, ("sum", True)):
        return _write(x, values, ops.along(index, dim), range(x.rank), add=reduce is not None)
    assert reduce is not None
    line = index.node.operands[0] if isinstance(index.node.op, ops.Expand) else index
    count = index.shape[dim]
    if (
        index.shape == replace_at(x.shape, dim, count)
        and product(line.shape) == line.shape[dim] == count
    ):
        # Whole slices go to each place, so a mean needs only one count for each.
        return _reduce(
            call, x, move_dims(values, dim, 1, 0), [ops.reshape(line, [count])], [dim], reduce
        )
    return _reduce(call, x, values, ops.along(index, dim), range(x.rank), reduce)


def _reduce(
    call: Call, x: Value, values: Value, indices: Sequence[Value], dims: Sequence[int], how: _Reduce
) -> Value:
    is_atomic_product = how[0] == "prod" and x.dtype.is_floating_point and x.device.type == "cuda"
    if is_atomic_product and not call.node.meta.get(DIFFERENTIATED):
        raise Unsupported  # Its result would depend on timing. A trace needs our gradient of it.
    return ops.ScatterReduce(tuple(dims), False, *how)(x, values, *indices)


@lowers("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce")
def scatter(
    call: Call, x: Value, dim: int, index: Value, source: Operand, reduce: str | None = None
) -> Value:
    how = None if reduce is None else ("sum" if reduce == "add" else "prod", True)
    return _scatter(call, x, dim, index, source, how)


@lowers("scatter_add")
def scatter_add(call: Call, x: Value, dim: int, index: Value, source: Value) -> Value:
    return _scatter(call, x, dim, index, source, ("sum", True))


@lowers("scatter_reduce.two")
def scatter_reduce(
    call: Call,
    x: Value,
    dim: int,
    index: Value,
    source: Value,
    kind: str,
    include_self: bool = True,
) -> Value:
    kind = {"max": "amax", "min": "amin"}.get(kind, kind)
    return _scatter(call, x, dim, index, source, (kind, include_self))


@lowers("index_reduce")
def index_reduce(
    call: Call,
    x: Value,
    dim: int,
    index: Value,
    source: Value,
    kind: str,
    include_self: bool = True,
) -> Value:
    x, index, dim = at_least_1d(x), at_least_1d(index), dim_of(dim, x)
    source = as_tensor(source, source.type.with_shape(replace_at(x.shape, dim, index.shape[0])))
    return _reduce(call, x, move_dims(source, dim, 1, 0), [index], [dim], (kind, include_self))
