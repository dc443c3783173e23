"""Decides which values are computed where they are read, and which get a statement of their own.

A statement is only a candidate for memory: the segmenter fuses it with its readers when their
indices match, and then nothing is stored.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass

import torch

from fusewright import ops
from fusewright.ir.dtypes import KERNEL_DTYPES
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ir.symbolic import Axis, axes_of, compounds, hint, product
from fusewright.ir.target import Targets
from fusewright.kernel.stencils import HEAVY_TAPS
from fusewright.ops.combiners import PRODUCT, SUM

MAX_DEPTH = 32
"""Of inlined nodes. Lowering recurses this far and no further."""
MAX_DIVISIONS = 3
"""Nested in an index. Each repeats the one before, so the expression grows exponentially."""
MAX_WORK = 400
MAX_REPEATED_WORK = 48
"""Instructions an element that are worth repeating for each reader, to save a trip to memory."""
MAX_BROADCAST_WORK = 1 << 24
"""Instructions in all that may go on recomputing a value for each element that it stretches to."""
MAX_REREAD_WORK = 1 << 20
"""The same for a table or an image, whose elements gathers and windows read many times over."""
LOOKUP_WORK = 64
"""What a read at a loaded index costs in instructions, since it is likely to miss the cache."""


def runs_in_library(node: Node, targets: Targets) -> bool:
    if isinstance(node.op, ops.LibraryCall):
        return True
    if not isinstance(node.op, ops.Primitive):
        return False
    result = node.results[0]
    combiner = node.op.combiner if isinstance(node.op, ops.Update) else None
    if combiner in (SUM, PRODUCT) and targets(result.device).has_atomics:
        # Our atomics land in any order, which shows in a float. PyTorch can sort its additions.
        needs_order = combiner is PRODUCT or torch.are_deterministic_algorithms_enabled()
        return result.dtype.is_floating_point and needs_order
    return result.dtype not in KERNEL_DTYPES


@dataclass(frozen=True)
class _Expense:
    """What it takes to compute a value from memory."""

    depth: int
    divisions: int
    work: int
    lookups: int
    scattered: bool
    """Whether each element of a row has a lookup of its own."""
    taps: int
    reads: dict[Value, int]


class Inliner:
    def __init__(self, graph: Graph, library: Container[Node]) -> None:
        self._library = library
        self._expenses: dict[Value, _Expense] = {}
        self._readers: dict[Value, int] = {}
        self._stretched: dict[Value, int] = {}
        self._tiled: dict[Value, int] = {}
        """As `_stretched`, but only where whole rows are repeated."""
        self._reread: dict[Value, int] = {}
        self._reduced: set[Value] = set()
        """Values that a reduction or a window reads, perhaps through views and casts."""
        self._copies: dict[Value, int] = {}
        self._needed = {*graph.outputs}
        for node in reversed(graph.nodes):
            for value in node.results:
                self._count_readers(value, graph.users[value])
        for node in reversed(graph.nodes):
            self._needed.update(x for x in node.operands if self._needs_operand(node, x))

    def inlines(self, value: Value, in_memory: Container[Value]) -> bool:
        """Whether the result of a `Map` goes without a statement. Ask in program order."""
        if value in self._needed:
            return False
        expense = self._expenses[value] = self._expense(value, in_memory)
        if (
            expense.depth > MAX_DEPTH
            or expense.divisions > MAX_DIVISIONS
            or expense.work > MAX_WORK
        ):
            return False
        if isinstance(value.node.op, ops.View):
            return True
        if expense.taps >= HEAVY_TAPS and value in self._reduced:
            return False
        if self._readers[value] > 1 and (
            expense.work > MAX_REPEATED_WORK
            or expense.work * self._readers[value] > MAX_WORK
            or sum(expense.reads.values()) > 1.25 * value.type.typical_bytes
        ):
            return False
        # Each tap of a window repeats the code, so windows on windows would grow exponentially.
        if expense.work * self._copies[value] > MAX_WORK:
            return False
        count, stretched = _count(value), self._stretched[value]
        wasted = (self._reread[value] - count) * (expense.work + LOOKUP_WORK * expense.lookups)
        if wasted > max(MAX_REPEATED_WORK * count, MAX_REREAD_WORK):
            return False
        if expense.scattered and self._tiled[value] > max(4 * count, MAX_REREAD_WORK):
            return False
        repeated = count > 1 and stretched >= 4 * count and expense.work >= 16
        return not (repeated and stretched * expense.work > MAX_BROADCAST_WORK)

    def _count_readers(self, value: Value, users: list[Node]) -> None:
        views = [user.results[0] for user in users if _is_plain_view(user)]
        self._readers[value] = len(users) - len(views) + sum(self._readers[v] for v in views)
        self._stretched[value] = max([_count(value), *(self._stretched[view] for view in views)])
        rows = (view for view in views if view.shape[-1:] == value.shape[-1:] != (1,))
        self._tiled[value] = max([_count(value), *(self._tiled[view] for view in rows)])
        self._copies[value] = max([1, *map(_taps, users), *(self._copies[view] for view in views)])
        rereads = sum(self._reread[view] for view in views)
        for user in users:
            if isinstance(user.op, ops.Primitive) and user.operands[0] is value:
                reads = user.op.reads_per_element * _count(user.results[0])
                rereads += reads and reads + _count(value) * (user.operands.count(value) - 1)
        self._reread[value] = rereads
        passing = [x.results[0] for x in users if _is_plain_view(x) or isinstance(x.op, ops.Cast)]
        reduces = any(isinstance(user.op, ops.Reduction) for user in users)
        if reduces or rereads or not self._reduced.isdisjoint(passing):
            self._reduced.add(value)

    def _needs_operand(self, node: Node, operand: Value) -> bool:
        if isinstance(node.op, ops.DotProducts):
            return operand is node.operands[0]
        if not isinstance(node.op, ops.View):
            return node in self._library or isinstance(node.op, ops.HostScalar)
        (view,) = node.results
        shared = self._readers[operand] > 1
        if isinstance(node.op, ops.Materialize):
            return shared and not _is_plain_view(operand.node)
        # A view of memory is free, but not worth computing elements that nobody reads.
        return view in self._needed and (shared or _count(operand) <= _count(view))

    def _is_scattered(self, value: Value, in_memory: Container[Value]) -> bool:
        if not isinstance(value.node.op, ops.Gather):
            return False
        table, *indices = value.node.operands
        is_loaded = any(x in in_memory or self._expenses[x].reads for x in indices)
        return is_loaded and len(indices) == table.rank

    def _expense(self, value: Value, in_memory: Container[Value]) -> _Expense:
        assert isinstance(value.node.op, ops.Map)
        depth, divisions, work, count = 0, 0, value.node.op.cost, _count(value)
        lookups, reads = int(isinstance(value.node.op, ops.Gather)), dict[Value, int]()
        taps, scattered = value.node.op.reads_per_element, self._is_scattered(value, in_memory)
        # A gather or a cat that takes one value twice reads it at two indices.
        is_aligned = isinstance(value.node.op, ops.Elementwise | ops.Where)
        for operand in dict.fromkeys(value.node.operands) if is_aligned else value.node.operands:
            if operand in in_memory:
                reads[operand] = _count_distinct(operand) * operand.dtype.itemsize
            else:
                inner = self._expenses[operand]
                depth, work = max(depth, inner.depth), work + inner.work * _taps(value.node)
                divisions, lookups = max(divisions, inner.divisions), lookups + inner.lookups
                reads.update(inner.reads)
                taps, scattered = max(taps, inner.taps), scattered or inner.scattered
        capped = {x: min(size, count * x.dtype.itemsize) for x, size in reads.items()}
        return _Expense(
            depth + 1, divisions + _divides(value), work, lookups, scattered, taps, capped
        )


def _taps(node: Node) -> int:
    return node.op.reads_per_element if isinstance(node.op, ops.UnrolledStencil) else 1


def _is_plain_view(node: Node) -> bool:
    return isinstance(node.op, ops.View) and not isinstance(node.op, ops.Materialize)


def _divides(value: Value) -> bool:
    """Whether a view finds an element of its operand by dividing an index."""
    if not isinstance(op := value.node.op, ops.View):
        return False
    index = tuple(0 if n == 1 else Axis(f"d{dim}", n) for dim, n in enumerate(value.shape))
    source = op.source(index, value.node.operands[0].shape)
    return any(axes_of(atom) for position in source for atom in compounds(position))


def _count(value: Value) -> int:
    return hint(product(value.shape))


def _count_distinct(value: Value) -> int:
    """The elements that a value reads from memory, a stretched dim counting once."""
    count = _count(value)
    while _is_plain_view(value.node):
        (value,) = value.node.operands
        count = min(count, _count(value))
    return count
