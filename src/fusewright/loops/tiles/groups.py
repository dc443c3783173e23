"""Finds the groups of a grouped product, whose ends only the device knows."""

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


class GroupEnds:
    def __init__(self, context: TileContext) -> None:
        groups = context.product.groups
        assert groups is not None
        self._context, self._groups = context, groups
        self.count, self.length = context.nest.count(groups.number), groups.divided.extent

    def span(self, group: Int) -> tuple[Int, Int]:
        """Its start and its end, which are checked. After the last group comes all the rest."""
        builder, indices = self._context.builder, self._context.indices
        start, end = self._end_of(group - 1), self._end_of(group)
        limits = indices.value(0), start, end, indices.value(self.length)
        falls = (builder.compute("gt", *pair, dtype=torch.bool) for pair in pairwise(limits))
        failed = reduce(partial(builder.compute, "bitwise_or"), falls)
        checked = (builder.check(x, failed, Fault.INDEX_OUT_OF_RANGE) for x in (start, end))
        first, last = (indices.named(x, self.length + 1) for x in checked)
        return first, last

    def _end_of(self, group: Int) -> Operand:
        builder, indices, ends = self._context.builder, self._context.indices, self._groups.ends
        is_listed = indices.is_negative(group - self.count)
        exists = builder.all_of([is_listed, indices.is_negative(-1 - group)])
        place = indices.address(
            ends.buffer, substitute(ends.index, {self._groups.number: group}), 1, exists
        )
        end = builder.cast(builder.read(place), builder.index_dtype)
        return builder.select(is_listed, end, indices.value(self.length))


class RowTable:
    """For each group of rows, its first row and the tiles above it, in scratch.

    A tile lies within one group. The rows past the last end are a group too, because an epilogue
    may give them values that do not depend on the product.
    """

    def __init__(self, context: TileContext) -> None:
        """The first warp fills the table. A barrier must follow."""
        self._context, self._ends = context, GroupEnds(context)
        self._entries, builder = self._ends.count + 2, context.builder
        self._starts, self._above = (builder.new_scratch(torch.int32, self._entries) for _ in "sa")
        builder.branch(context.indices.is_negative(context.groups.in_block - WARP), self._fill)

    def _fill(self) -> None:
        context, builder, indices = self._context, self._context.builder, self._context.indices
        lane, height = context.groups.thread, context.shape.height
        carried = builder.variable(builder.constant(0, torch.int32))
        trips = ceil(self._entries, WARP)
        with builder.loop(indices.value(trips)) as counter:
            group = indices.named(counter, trips) * WARP + lane
            start, end = self._ends.span(group)
            tiles = (end - start + height - 1) // height
            total = self._scan(builder.cast(indices.value(tiles), torch.int32), lane)
            total = builder.compute("add", total, builder.fetch(carried))
            above = indices.named(total, MANY) - tiles
            for buffer, value in ((self._starts, start), (self._above, above)):
                place = context.groups.place(buffer, group, group - self._entries)
                builder.append(loops.Write(place, builder.cast(indices.value(value), torch.int32)))
            builder.append(loops.Assign(carried, self._from_lane(total, WARP - 1)))

    def _scan(self, value: Operand, lane: Int) -> Operand:
        builder, indices = self._context.builder, self._context.indices
        for distance in (1 << n for n in range(WARP.bit_length() - 1)):
            added = builder.compute("add", value, self._from_lane(value, lane - distance))
            value = builder.select(indices.is_negative(lane - distance), value, added)
        return value

    def _from_lane(self, value: Operand, lane: Int) -> Operand:
        source = self._context.indices.value(lane)
        moved = self._context.builder.intrinsic("word_from", value, source, like=value)
        assert moved is not None
        return moved

    def _read(self, buffer: Buffer, group: Int, extent: Int) -> Int:
        context = self._context
        return context.indices.named(
            context.builder.read(context.groups.place(buffer, group)), extent
        )

    def tiles(self) -> Int:
        return self._read(self._above, self._entries - 1, MANY)

    def find(self, tile: Int) -> tuple[Int, Int, Int]:
        """By bisection: the group of a row of tiles, its first row, and the end of the group."""
        builder, indices, count = self._context.builder, self._context.indices, self._ends.count
        group: Int = 0
        for bit in reversed(range(count.bit_length())):
            further = minimum(group + (1 << bit), count)
            is_past = indices.is_negative(tile - self._read(self._above, further, MANY))
            chosen = builder.select(is_past, indices.value(group), indices.value(further))
            group = indices.named(chosen, count + 1)
        length = self._ends.length
        start, end = (self._read(self._starts, group + n, length + 1) for n in (0, 1))
        row = start + (tile - self._read(self._above, group, MANY)) * self._context.shape.height
        return (
            self._context.named(minimum(group, count - 1), count),
            self._context.named(row, length),
            end,
        )
