"""How wide a thread's accesses along the innermost axis can be."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

from fusewright.cuda.device import VECTOR_BYTES
from fusewright.ir.scalar import TRUE, Load, Memory
from fusewright.ir.symbolic import Axis, Int, axes_of, known_divisor, product
from fusewright.kernel.form import Access, Part, Store, stride
from fusewright.kernel.sizes import SizeClass
from fusewright.schedule.builder import ScheduleBuilder
from fusewright.schedule.nest import Loop

SHORTEST_PEELED = 12
"""A row needs this many vectors to be peeled. In shorter rows the ends are too large a share."""
REALIGNED_ELEMENTS = 1 << 24
REALIGNED_ROWS = 128
REALIGNED_COLUMNS = 512
"""Aligned copies of a table pay only for a tensor that is above all three of these sizes."""


@dataclass(frozen=True)
class Vectors:
    axis: Axis
    lanes: int
    start: Int | None = None
    """If set, the axis is peeled to the alignment of a run that starts here."""

    def count(self, elements: int) -> int:
        """The places that a row needs. Each element at the ends of a peeled row takes one."""
        return max(elements // self.lanes, 0 if self.start is None else 2 * self.lanes - 2)

    def apply(self, schedule: ScheduleBuilder, loop: Axis | None = None) -> Axis:
        """Returns the loop over whole vectors."""
        loop = self.axis if loop is None else loop
        if self.start is not None:
            return schedule.peel(loop, self.lanes, self.start)[0]
        if self.lanes == 1:
            return loop
        vectors, lane = schedule.split(loop, self.lanes)
        schedule.bind(lane, Loop.VECTOR)
        return vectors


def choose_vectors(part: Part, axis: Axis, sizes: SizeClass, *, may_peel: bool) -> Vectors:
    """Suits the accesses that move the most bytes. The others go in narrower pieces."""
    accesses = consecutive_accesses(part, axis)
    if not accesses:
        return Vectors(axis, 1)
    lanes = widest_lanes(accesses)
    main = max(
        accesses, key=lambda x: (x.dtype.itemsize * lanes == VECTOR_BYTES, isinstance(x, Store))
    )
    start = main.index - axis + sizes.skew(main.buffer, VECTOR_BYTES)
    aligned = math.gcd(known_divisor(start), known_divisor(axis.extent), lanes)
    peels = may_peel and aligned < lanes and not main.lookups
    if peels and not sizes.at_most(axis.extent, _shortest_peeled(lanes) - 1):
        return Vectors(axis, lanes, start)
    return Vectors(axis, aligned)


def realign_tables(schedule: ScheduleBuilder, vectors: Vectors) -> None:
    """A misaligned vector takes up to four reads, and some twenty instructions to join them."""
    part, sizes, column, start = schedule.part, schedule.sizes, vectors.axis, vectors.start
    tables = [
        x
        for x in part.find(Load)
        if x.axes == {column} and stride(x, column) == 1 and x.operands == (TRUE,)
    ]
    if not tables or start is None or not axes_of(start % vectors.lanes):
        return
    rows = product(axis.extent for axis in part.axes if axis is not column)
    limits = (REALIGNED_COLUMNS, REALIGNED_ROWS, REALIGNED_ELEMENTS)
    if not any(map(sizes.at_most, (column.extent, rows, rows * column.extent), limits)):
        for table in tables:
            schedule.realign(table, start)


def vectors_across_rows(part: Part, narrow: Vectors, sizes: SizeClass) -> Vectors | None:
    """Whole vectors along the two innermost axes, if the rows follow each other in memory."""
    column = narrow.axis
    accesses = [x for x in consecutive_accesses(part, column) if not x.lookups]
    if len(part.axes) < 2 or not accesses:
        return None
    row, main, lanes = part.axes[-2], accesses[-1], widest_lanes(accesses)
    if any(stride(access, row) != column.extent for access in accesses):
        return None
    if narrow.start is None:
        pays = narrow.lanes * 2 < lanes
    else:
        # Each lane finds its own row and column. That is less work than peeling if it takes a
        # division by a constant, and if no operand then has to be read lane by lane.
        others = [x for x in part.accesses if x.lookups or x.axes & {row, column}]
        pays = isinstance(column.extent, int) and all(
            not x.lookups and (stride(x, row), stride(x, column)) == (column.extent, 1)
            for x in others
        )
    if not pays:
        return None
    start = main.index - row * column.extent - column + sizes.skew(main.buffer, VECTOR_BYTES)
    if math.gcd(known_divisor(start), known_divisor(row.extent * column.extent)) % lanes == 0:
        return Vectors(column, lanes)
    is_short = sizes.at_most(row.extent * column.extent, _shortest_peeled(lanes) - 1)
    return None if is_short or narrow.start is not None else Vectors(column, lanes, start)


def consecutive_accesses(part: Part, axis: Axis) -> list[Access]:
    """Of the accesses that run through memory along `axis`, those that vary with the most axes."""
    found = [x for x in part.accesses if x.buffer.memory is Memory.GLOBAL and stride(x, axis) == 1]
    most = max((len(access.axes) for access in found), default=0)
    return [access for access in found if len(access.axes) == most]


def widest_lanes(accesses: list[Access]) -> int:
    """A full vector of the element size that carries the most bytes."""
    counts = Counter(access.dtype.itemsize for access in accesses)
    return VECTOR_BYTES // max(sorted(counts), key=lambda size: size * counts[size])


def bytes_read(part: Part) -> int:
    """For one element, leaving out what is broadcast and so comes from a cache."""
    loads = [load for load in part.find(Load) if load.axes == frozenset(part.axes)]
    return sum(load.dtype.itemsize for load in loads)


def reads_in_flight(part: Part, lanes: int, target_bytes: int = 64) -> int:
    """How many vectors a thread should read before it uses one."""
    wanted = target_bytes // (max(bytes_read(part), 2) * lanes)
    return max(1, min(wanted, 16 if lanes == 1 else 8, 64 // lanes))


def _shortest_peeled(lanes: int) -> int:
    return max(SHORTEST_PEELED * lanes, 64)
