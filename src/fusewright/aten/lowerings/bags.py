"""`embedding_bag`: rows of a table, reduced over runs of the indices that name them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import torch

from fusewright import ops
from fusewright.aten.gradients import DIFFERENTIATED
from fusewright.aten.lowering import Call, Unsupported, lowers
from fusewright.aten.lowerings.counting import count_at
from fusewright.aten.lowerings.indexing import embedding_backward
from fusewright.aten.operands import as_tensor, resized
from fusewright.ir.graph import Value
from fusewright.ir.symbolic import Int, at_most
from fusewright.ops import combiners
from fusewright.ops import elementwise as ew

SUM, MEAN, MAX = range(3)
_FEW_ELEMENTS = 1 << 16
"""Beyond these PyTorch wins: it needs no scatter for uneven bags, and a CPU's sums prefetch."""


@dataclass(frozen=True)
class _Bags:
    count: Int
    length: Int | None
    """The length of every bag, if it is known that they have one."""
    owners: Value
    """The bag of each index."""

    @staticmethod
    def of(indices: Value, offsets: Value, count: Int) -> _Bags:
        (total,), start = indices.shape, offsets
        while isinstance(start.node.op, ops.Cast | ops.Materialize):
            (start,) = start.node.operands
        op = start.node.op
        if isinstance(op, ops.Iota) and op.start == 0 and op.step * count == total:
            owners = ops.iota([count, op.step], 0, indices.device)
            return _Bags(count, op.step, ops.reshape(owners, [total]))
        starts = ops.cast(resized(offsets, [count]), torch.int64)
        # Offsets that do not begin at 0, or that go back, become indices out of range.
        before = ops.pad(starts, [1], [-1])
        is_first = ew.eq(ops.iota([count], 0, indices.device), 0)
        is_wrong = ew.lt(starts, before) | (is_first & ew.ne(starts, 0))
        begun = count_at(ops.where(is_wrong, -1, starts), total + 1)
        return _Bags(count, None, ops.cumulative("sum", resized(begun, [total]), 0) - 1)

    def reduce(self, kind: Literal["sum", "max", "min"], x: Value) -> Value:
        """From a row for each index to a row for each bag."""
        if self.length is not None:
            return ops.reduce(kind, ops.reshape(x, (self.count, self.length, *x.shape[1:])), [1])
        (identity,) = combiners.BY_NAME[kind].identity(x.dtype)
        start = ops.full((self.count, *x.shape[1:]), identity, x.dtype, x.device)
        return ops.scatter(start, x, [self.owners], [0], mode="add" if kind == "sum" else kind)

    def spread(self, x: Value) -> Value:
        """From a row for each bag to a row for each index."""
        if self.length is None:
            return ops.gather(x, [self.owners], [0])
        rows = ops.restore(x, [1], (self.count, self.length, *x.shape[1:]))
        return ops.reshape(rows, (*self.owners.shape, *x.shape[1:]))


def _column(x: Value) -> Value:
    return ops.unsqueeze(x, [1])


def _winners(bags: _Bags, rows: Value, live: Value) -> Value:
    """The position of each bag's first maximum. As in PyTorch, a NaN wins only by being first."""
    rows, total = ops.StopGradient()(rows), rows.shape[0]
    positions = ops.iota([total], 0, rows.device)
    first = bags.spread(bags.reduce("min", ops.where(live, positions, total)))
    is_nan = ew.isnan(rows)
    keys = ops.where(is_nan & _column(ew.eq(positions, first)), math.inf, rows)
    keys = ops.where(_column(live) & ~ew.isnan(keys), keys, -math.inf)
    is_best = _column(live) & ew.eq(keys, bags.spread(bags.reduce("max", keys)))
    return ew.minimum(bags.reduce("min", ops.where(is_best, _column(positions), total)), total - 1)


@lowers("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    call: Call,
    table: Value,
    indices: Value,
    offsets: Value,
    by_frequency: bool = False,
    mode: int = SUM,
    _: bool = False,
    weights: Value | None = None,
    include_last_offset: bool = False,
    padding: Int = -1,
) -> list[Value]:
    (count, width), on_cpu = call.shape, call.device.type == "cpu"
    if indices.rank != 1 or not all(at_most(1, n) for n in (count, *indices.shape, table.shape[0])):
        raise Unsupported
    bags, is_traced = _Bags.of(indices, offsets, count), call.node.meta.get(DIFFERENTIATED)
    is_small = at_most(indices.shape[0] * width, _FEW_ELEMENTS)
    # For these, PyTorch's kernel does not return the sizes that its tracing promises.
    is_mistraced = on_cpu and mode == SUM and table.dtype is torch.bfloat16
    is_slower = bags.length is None or (on_cpu and mode != MAX)
    if is_slower and not (is_small or is_traced or is_mistraced):
        raise Unsupported
    live = ew.ne(ops.cast(indices, torch.int64), padding)
    if padding == -1:
        live = ops.full_like(live, True)
    if include_last_offset and call.result(1).shape == (0,):
        # The one kernel of PyTorch that returns no owners is the one that heeds the last offset.
        end = ops.cast(ops.narrow(offsets, 0, count, 1), torch.int64)
        live &= ew.lt(ops.iota(indices.shape, 0, call.device), end)
    if by_frequency and is_traced:
        table = ops.StopGradient("an embedding with scale_grad_by_freq")(table)
    rows = ops.widen(ops.gather(table, [indices], [0]))
    sizes = bags.reduce("sum", ops.cast(live, torch.int64))
    counted = ops.full_like(sizes, 0) if on_cpu and mode == SUM else sizes
    if mode == MAX:
        is_filled = _column(ew.gt(sizes, 0))
        chosen = ops.gather(indices, [_winners(bags, rows, live)], [0])
        result = ops.where(is_filled, ops.gather(table, ops.along(chosen, 0), [0, 1]), 0)
        chosen = ops.where(is_filled, chosen, 0 if on_cpu else -1)
    else:
        rows = rows if weights is None else rows * _column(ops.widen(weights))
        result = bags.reduce("sum", ops.where(_column(live), rows, 0))
        if mode == MEAN:
            result = result / _column(ops.cast(ew.maximum(sizes, 1), result.dtype))
        chosen = _fitted(counted, call.result(3).shape[0])
    owners = resized(bags.owners, call.result(1).shape)
    return [result, owners, _fitted(counted, call.result(2).shape[0]), chosen]


def _fitted(x: Value, size: Int) -> Value:
    """PyTorch's kernels differ in how long they make the results that only a gradient reads."""
    return x if x.shape == (size,) else ops.pad(x, [0], [size - x.shape[0]])


def _gradient_rows(grad: Value, indices: Value, offsets: Value, owners: Value) -> Value:
    if not all(at_most(1, n) for n in (grad.shape[0], *indices.shape)):
        raise Unsupported
    bags = _Bags.of(indices, offsets, grad.shape[0])
    is_given = bags.length is None and owners.shape == indices.shape
    return ops.gather(grad, [owners], [0]) if is_given else bags.spread(grad)


@lowers("_embedding_bag_backward")
def embedding_bag_backward(
    call: Call,
    grad: Value,
    indices: Value,
    offsets: Value,
    owners: Value,
    sizes: Value,
    chosen: Value,
    rows: Int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Value | None,
    padding: Int = -1,
) -> Value:
    if sparse or by_frequency or not at_most(1, rows):
        raise Unsupported
    grad = ops.widen(grad)
    if mode != SUM:
        sizes = _column(resized(sizes, grad.shape[:1]))
    if mode == MAX:
        places = ops.along(ew.maximum(resized(chosen, grad.shape), 0), 0)
        zeros = as_tensor(0, call.type.with_dtype(grad.dtype))
        return ops.scatter(zeros, ops.where(ew.gt(sizes, 0), grad, 0), places, [0, 1], mode="add")
    if mode == MEAN:
        grad = grad / ops.cast(ew.maximum(sizes, 1), grad.dtype)
    grad = _gradient_rows(grad, indices, offsets, owners)
    grad = grad if weights is None else grad * _column(ops.widen(weights))
    return embedding_backward(call, grad, indices, rows, padding, False)


@lowers("_embedding_bag_per_sample_weights_backward")
def sample_weights_backward(
    call: Call,
    grad: Value,
    table: Value,
    indices: Value,
    offsets: Value,
    owners: Value,
    _: int,
    padding: Int = -1,
) -> Value:
    rows = ops.widen(ops.gather(table, [indices], [0]))
    terms = rows * _gradient_rows(ops.widen(grad), indices, offsets, owners)
    return ops.where(ew.eq(indices, padding), 0, ops.reduce("sum", terms, [1]))
