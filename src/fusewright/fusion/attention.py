"""Makes the parts of tiled attention, once its operands and results have their places."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from fusewright.fusion.placement import Placement, Statement
from fusewright.fusion.scores import lower_function, without_factor
from fusewright.fusion.segmenter import Segment
from fusewright.ir import scalar
from fusewright.ir.graph import Node, Value
from fusewright.ir.scalar import Apply, Load, Memory, Scalar
from fusewright.ir.symbolic import Axis, Int, ceil_divide, dot
from fusewright.ir.target import Target
from fusewright.kernel.attention import AttentionPass, Axes, TileRole, TileValue
from fusewright.kernel.form import Part, Store, store
from fusewright.ops.flex_attention import FULL, LN2, PARTIAL, FlexAttention
from fusewright.ops.tiled_attention import LISTS, TILE, TiledAttention

WIDEST_PAIR = 256
"""A thread has registers for the gradients of both keys and values up to this total width."""
MOST_VECTORS = 4
"""Each takes registers or scratch."""


def attention_segment(node: Node, placement: Placement, target: Target) -> Segment:
    op = node.op
    assert isinstance(op, TiledAttention)
    by_query = _Pass(op, node, placement, target, is_transposed=False)
    if isinstance(op.op, FlexAttention):
        parts = [by_query.forward()]
    else:
        by_key = _Pass(op, node, placement, target, is_transposed=True)
        parts = [*by_query.backward(), *by_key.backward()]
    statements = (Statement(x, (node,), node.operands[0].device, target) for x in parts)
    return Segment(tuple(parts), tuple(statements), ())


class _Pass:
    """One pass over the scores, along their rows or their columns."""

    def __init__(
        self,
        op: TiledAttention,
        node: Node,
        placement: Placement,
        target: Target,
        *,
        is_transposed: bool,
    ) -> None:
        self._op, self._results, self._windows = op, node.results, placement.windows
        self._target, self._is_transposed = target, is_transposed
        self._own, _, captured = op.op.grouped(node.operands[: op.own_operands])
        self._captured = [(x, self._windows[x]) for x in captured]
        extra = node.operands[op.own_operands :]
        lists = extra[op.has_kinds + LISTS * is_transposed :][:LISTS]
        (q, k, v), rows = self._own[:3], self._own[is_transposed].shape[2]
        extents = *q.shape[:2], k.shape[1], q.shape[2], k.shape[2], q.shape[3], v.shape[3]
        entries = [x.shape[3] for x in lists[1::2]] or [1, 1]
        self._axes = axes = Axes(
            *map(Axis, Axes._fields, (*extents, ceil_divide(rows, TILE), *entries))
        )
        self._query = axes.batch, axes.head, axes.query
        self._key = axes.batch, axes.key_head, axes.key
        self._q = self._matrix(q, *self._query, axes.width)
        self._k = self._matrix(k, *self._key, axes.width)
        self._v = self._matrix(v, *self._key, axes.value_width)
        self._raw = self._product(self._q, self._k)
        self._score = self._raw * op.op.scale
        changed = scalar.cast(self._applied(0), torch.float32)
        self._changed = self._score if op.adds_bias else changed, changed
        """In a full tile, and in a partial one."""
        self._is_seen = self._seen(extra[0] if op.has_kinds else None, lists)

    def forward(self) -> Part:
        (full, unit), (partial, other) = map(without_factor, self._changed)
        if unit != other:
            (full, partial), unit = self._changed, 1
        hidden, rate = (scalar.constant(x, torch.float32) for x in (-math.inf, unit / LN2))
        peak = _float(TileRole.PEAK, full, scalar.where(self._is_seen, partial, hidden), rate)
        total = _float(TileRole.TOTAL, peak)
        # A row that sees no key gives zeros.
        is_hidden, zero = scalar.compare("eq", total, 0), scalar.constant(0, torch.float32)
        output = self._sum(self._v, peak) * scalar.where(is_hidden, zero, 1 / total)
        if not self._op.is_flex:
            # PyTorch's backward kernels need a finite number for such a row.
            highest = peak * unit
            lse = scalar.where(is_hidden, zero, highest + scalar.apply("log", total))
        else:
            highest = peak * rate
            lse = highest + scalar.apply("log2", total)
        return self._part(
            self._store(0, output, *self._query, self._axes.value_width),
            self._store(1, lse, *self._query),
            self._store(2, highest, *self._query),
        )

    def backward(self) -> list[Part]:
        axes, scale = self._axes, self._op.op.scale
        grad = self._matrix(self._own[3], *self._query, axes.value_width)
        lse, delta = (self._load(x, *self._query) for x in self._own[4:])
        infinity, zero = (scalar.constant(x, torch.float32) for x in (math.inf, 0))
        lse = _float(
            TileRole.VECTOR, scalar.where(scalar.compare("eq", lse, -math.inf), infinity, lse)
        )
        of_weight = self._product(grad, self._v) - _float(TileRole.VECTOR, delta)
        full, partial = (_exp2(self._exponent(x, lse)) for x in self._changed)
        weights = full, scalar.where(self._is_seen, partial, zero)
        of_changed = [x * of_weight for x in weights]
        of_scores = [scalar.cast(self._applied(2, x), torch.float32) for x in of_changed]
        if of_scores[1] is not of_changed[1]:  # Its slope need not be finite under the mask.
            of_scores[1] = scalar.where(self._is_seen, of_scores[1], zero)
        if not self._is_transposed:
            of_q = self._sum(self._k, *of_scores) * scale
            terms = (self._term(3 + n, x, of_changed) for n, x in enumerate(self._op.terms))
            return [self._part(self._store(0, of_q, *self._query, axes.width), *terms)]
        stores = (
            self._store(1, self._sum(self._q, *of_scores) * scale, *self._key, axes.width),
            self._store(2, self._sum(grad, *weights), *self._key, axes.value_width),
        )
        widths = (ceil_divide(x.extent, 64) * 64 for x in (axes.width, axes.value_width))
        is_narrow = sum(widths) in range(WIDEST_PAIR + 1)
        return [self._part(*stores)] if is_narrow else list(map(self._part, stores))

    def _sum(self, *operands: Scalar) -> Scalar:
        return _float(TileRole.SUM, *operands, self._raw)

    def _term(self, number: int, is_summed: bool, of_changed: Sequence[Scalar]) -> Store:
        full, partial = (scalar.cast(self._applied(number, x), torch.float32) for x in of_changed)
        both = full, scalar.where(self._is_seen, partial, scalar.constant(0, full.dtype))
        if is_summed:
            return self._store(number, _float(TileRole.TERM_SUM, *both), *self._query)
        return self._store(number, _float(TileRole.TERM, *both), *self._query, self._axes.key)

    def _exponent(self, changed: Scalar, lse: Scalar) -> Scalar:
        if self._op.adds_bias and changed is not self._score:
            return (changed - lse) * (1 / LN2)  # Both may be near the lowest float.
        inner, unit = without_factor(changed)
        offset = -lse if self._op.is_flex else lse * (-1 / LN2)
        return scalar.apply("fma", inner, unit / LN2, offset)

    def _seen(self, kinds: Value | None, lists: Sequence[Value]) -> Scalar:
        axes, is_seen = self._axes, self._applied(1)
        if kinds is not None:
            assert self._op.op.block is not None
            height, width = self._op.op.block
            kind = self._of_mask(kinds, axes.query // height, axes.key // width)
            is_partial = scalar.compare("eq", kind, PARTIAL)
            is_seen = scalar.compare("eq", kind, FULL) | scalar.all_of(is_partial, is_seen)
        entries = (), (axes.partial_entry,), (), (axes.full_entry,)
        loads = (self._of_mask(x, axes.tile, *at) for x, at in zip(lists, entries, strict=False))
        is_full = TileValue(TileRole.IS_FULL, torch.bool, tuple(loads))
        column = scalar.position(axes.query if self._is_transposed else axes.key)
        exists = TileValue(TileRole.IS_IN_RANGE, torch.bool, (column,))
        is_plain = is_seen is scalar.TRUE and not lists and not self._op.adds_bias
        return exists if is_plain else exists & (is_full | is_seen)

    def _applied(self, number: int, grad: Scalar | None = None) -> Scalar:
        places = map(scalar.position, (*self._query, self._axes.key))
        scalars = [self._score, grad or self._score, *places]
        return lower_function(self._op.functions[number], scalars, self._captured, self._target)

    def _product(self, of_query: Scalar, of_key: Scalar) -> Scalar:
        pair = (of_key, of_query) if self._is_transposed else (of_query, of_key)
        return _float(TileRole.PRODUCT, *pair)

    def _of_mask(self, x: Value, *index: Int) -> Scalar:
        """A mask with fewer batches or heads repeats, as in PyTorch's own kernels."""
        leading = zip(self._query[:2], x.shape, strict=False)
        return self._load(x, *(i if i.extent == n else i % n for i, n in leading), *index)

    def _matrix(self, x: Value, *index: Axis) -> Scalar:
        places = map(scalar.position, index[2:])
        return TileValue(TileRole.MATRIX, x.dtype, (self._load(x, *index), *places))

    def _load(self, x: Value, *index: Int) -> Scalar:
        window = self._windows[x]
        return scalar.load(window.buffer, window.place(index))

    def _store(self, number: int, value: Scalar, *index: Axis) -> Store:
        window = self._windows[self._results[number]]
        value = scalar.cast(value, window.buffer.dtype)
        return store(window.buffer, dot(index, window.strides[: len(index)]), value, index)

    def _part(self, *stores: Store) -> Part:
        return _with_vectors(Part(tuple(self._axes), stores))


def _with_vectors(part: Part) -> Part:
    """Marks the reads of captured tensors that need not wait for a tile, such as document ids."""
    attention, found = AttentionPass(part), list[Scalar]()

    def ends_search(node: Scalar) -> bool:
        if isinstance(node, TileValue):
            return node.role in (TileRole.MATRIX, TileRole.VECTOR, TileRole.IS_FULL)
        is_read = isinstance(node, Load) and node.buffer.memory is Memory.GLOBAL
        if is_read and (attention.row not in node.axes or attention.moving.isdisjoint(node.axes)):
            found.append(node)
        return node in found

    scalar.walk(part.stores, ends_search)
    chosen = list(dict.fromkeys(found))[:MOST_VECTORS]
    known: dict[Scalar, Scalar] = {x: x for x in part.find(TileValue) if ends_search(x)}
    return part.rewritten(
        known=known | {x: TileValue(TileRole.VECTOR, x.dtype, (x,)) for x in chosen}
    )


def _float(role: TileRole, *operands: Scalar) -> Scalar:
    return TileValue(role, torch.float32, operands)


def _exp2(x: Scalar) -> Scalar:
    return Apply("approximate_exp2", (x,), x.dtype)
