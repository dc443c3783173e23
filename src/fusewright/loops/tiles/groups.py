"""The groups of a grouped product, whose ends only the device knows."""

from __future__ import annotations

from functools import partial, reduce
from itertools import pairwise

import torch

from fusewright.ir.rounding import ceil
from fusewright.ir.scalar import Buffer, Fault
from fusewright.ir.symbolic import Int, minimum, substitute
from fusewright.loops import form as loops
from fusewright.loops.form import Operand
from fusewright.loops.tiles.context import TileContext
from fusewright.loops.warpgroups import MANY
from fusewright.schedule.nest import WARP


class GroupTable:
    """For each group, where it starts and how many rows of tiles lie above it, in scratch.

    A tile lies within one group. The rows past the last end are a group too, because an epilogue
    may give them values that do not depend on the product.
    """

    def __init__(self, context: TileContext) -> None:
        """The first warp checks the ends and fills the table. A barrier must follow."""
        groups, builder = context.product.groups, context.builder
        assert groups is not None
        self._context, self._builder, self._indices = context, builder, context.indices
        self._groups, self._count = groups, context.nest.count(groups.number)
        self._length, self._entries = groups.divided.extent, self._count + 2
        self._starts, self._above = (builder.new_scratch(torch.int32, self._entries) for _ in "sa")
        builder.branch(context.indices.is_negative(context.groups.in_block - WARP), self._fill)

    def span(self, group: Int) -> tuple[Int, Int]:
        start, end = (self._read(self._starts, group + n, self._length + 1) for n in (0, 1))
        return start, end

    def rows_of_tiles(self) -> Int:
        return self._read(self._above, self._entries - 1, MANY)

    def find(self, tile: Int) -> tuple[Int, Int, Int]:
        """By bisection: the group of a row of tiles, its first row, and the end of the group."""
        context, indices, count = self._context, self._indices, self._count
        group: Int = 0
        for bit in reversed(range(count.bit_length())):
            further = minimum(group + (1 << bit), count)
            is_past = indices.is_negative(tile - self._read(self._above, further, MANY))
            chosen = self._builder.select(is_past, indices.value(group), indices.value(further))
            group = indices.named(chosen, count + 1)
        start, end = self.span(group)
        row = start + (tile - self._read(self._above, group, MANY)) * context.shape.height
        return (
            context.named(minimum(group, count - 1), count),
            context.named(row, self._length),
            end,
        )

    def _read(self, buffer: Buffer, group: Int, extent: Int) -> Int:
        entry = self._builder.read(self._context.groups.place(buffer, group))
        return self._indices.named(entry, extent)

    def _fill(self) -> None:
        context, builder, indices = self._context, self._builder, self._indices
        lane, height = context.groups.thread, context.shape.height
        carried, trips = (
            builder.variable(builder.constant(0, torch.int32)),
            ceil(self._entries, WARP),
        )
        with builder.loop(indices.value(trips)) as counter:
            group = indices.named(counter, trips) * WARP + lane
            start, end = self._checked_span(group)
            tiles = (end - start + height - 1) // height
            total = self._scan(builder.cast(indices.value(tiles), torch.int32), lane)
            total = builder.compute("add", total, builder.fetch(carried))
            above = indices.named(total, MANY) - tiles
            for buffer, value in ((self._starts, start), (self._above, above)):
                place = context.groups.place(buffer, group, group - self._entries)
                builder.append(loops.Write(place, builder.cast(indices.value(value), torch.int32)))
            builder.append(loops.Assign(carried, self._from_lane(total, WARP - 1)))

    def _checked_span(self, group: Int) -> tuple[Int, Int]:
        builder, indices = self._builder, self._indices
        start, end = self._end_of(group - 1), self._end_of(group)
        limits = indices.value(0), start, end, indices.value(self._length)
        falls = (builder.compute("gt", *pair, dtype=torch.bool) for pair in pairwise(limits))
        failed = reduce(partial(builder.compute, "bitwise_or"), falls)
        checked = (builder.check(x, failed, Fault.INDEX_OUT_OF_RANGE) for x in (start, end))
        first, last = (indices.named(x, self._length + 1) for x in checked)
        return first, last

    def _end_of(self, group: Int) -> Operand:
        builder, indices, ends = self._builder, self._indices, self._groups.ends
        is_listed = indices.is_negative(group - self._count)
        exists = builder.all_of([is_listed, indices.is_negative(-1 - group)])
        index = substitute(ends.index, {self._groups.number: group})
        end = builder.read(indices.address(ends.buffer, index, 1, exists))
        return builder.select(
            is_listed, builder.cast(end, builder.index_dtype), indices.value(self._length)
        )

    def _scan(self, value: Operand, lane: Int) -> Operand:
        for distance in (1 << n for n in range(WARP.bit_length() - 1)):
            added = self._builder.compute("add", value, self._from_lane(value, lane - distance))
            value = self._builder.select(self._indices.is_negative(lane - distance), value, added)
        return value

    def _from_lane(self, value: Operand, lane: Int) -> Operand:
        moved = self._builder.intrinsic("word_from", value, self._indices.value(lane), like=value)
        assert moved is not None
        return moved
