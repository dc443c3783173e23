"""The ring of operand tiles in scratch, and the producer's copies into it."""

from __future__ import annotations

from collections.abc import Iterator

from fusewright.ir import scalar
from fusewright.ir.scalar import TRUE, Load, Lookup
from fusewright.ir.symbolic import Axis, Int, substitute
from fusewright.kernel.tile_costs import STEP
from fusewright.loops import form as loops
from fusewright.loops.form import SharedMatrix, TensorMap
from fusewright.loops.instances import Instance
from fusewright.loops.tiles.context import TileContext
from fusewright.loops.tiles.walk import Tile
from fusewright.loops.values import Values
from fusewright.loops.warpgroups import (
    GROUP_ROWS,
    LINE,
    MANY,
    SWIZZLE_BYTES,
    VECTOR,
    Ring,
    SharedTile,
)
from fusewright.schedule.nest import WARPGROUP

PIECES = LINE // VECTOR


class Stages:
    """A stage holds the left operand and then each right one, so that the right ones act as one."""

    def __init__(self, context: TileContext) -> None:
        self._context, self._product, shape = context, context.product, context.shape
        self._extents = [shape.height, *(shape.width for _ in self._product.rights)]
        dtype, size = self._product.left.load.dtype, shape.stages * sum(self._extents) * STEP
        self._buffer = context.builder.new_scratch(dtype, size, SWIZZLE_BYTES)
        self._lane = Axis("lane", VECTOR)
        gathers = any(x.is_gathered for x in self._product.operands)
        self.uses_threads = gathers or self._product.has_ragged_depth
        writers, readers = (
            1 + WARPGROUP * self.uses_threads,
            1 if shape.in_turns else shape.consumers,
        )
        self.ring = Ring(context.groups, shape.stages, writers, readers, context.nest.cluster)

    def _tile(self, turn: Int, number: int) -> SharedTile:
        extent, operand = self._extents[number], self._product.operands[number]
        start = (turn % self.ring.stages * sum(self._extents) + sum(self._extents[:number])) * STEP
        shape = (extent, 1) if operand.runs_along_depth else (STEP, extent // LINE)
        return SharedTile(self._context.groups, self._buffer, start, *shape)

    def left(self, turn: Int, piece: int, slab: Int) -> SharedMatrix:
        tile = self._tile(turn, 0)
        if self._product.left.runs_along_depth:
            return tile.along_depth(slab * GROUP_ROWS, piece)
        return tile.across_depth(slab, piece)

    def right(self, turn: Int, piece: int) -> SharedMatrix:
        tile = self._tile(turn, 1)
        is_along = self._product.rights[0].runs_along_depth
        return tile.along_depth(0, piece) if is_along else tile.across_depth(0, piece)

    def fill(self, tile: Tile) -> None:
        """The copy engine would read into the next group, so threads copy a group's last step."""
        context, builder = self._context, self._context.builder
        is_ragged, values = self._product.has_ragged_depth, context.new_values(self._lane)
        # All of a gather's indices are read before any is checked, so that the reads overlap.
        for load, instance in self._steering(tile, 0, with_depth=False):
            values.of(load, instance)
        held = [builder.variable(values.of(*x)) for x in self._steering(tile, 0, with_depth=True)]

        def recall(step: Int) -> None:
            for read, variable in zip(
                self._steering(tile, step, with_depth=True), held, strict=True
            ):
                values.define(*read, builder.fetch(variable))

        with builder.loop(context.indices.value(tile.steps - is_ragged)) as counter:
            step = context.indices.named(counter, tile.most_steps)
            recall(step)
            following = self._steering(tile, step + 1, with_depth=True)
            for read, variable in zip(following, held, strict=True):
                builder.append(loops.Assign(variable, values.of(*read)))
            self._fill_stage(values, tile, step, is_all_gathered=False)
        if is_ragged:
            recall(tile.steps - 1)
            self._fill_stage(values, tile, tile.steps - 1, is_all_gathered=True)

    def _steering(
        self, tile: Tile, step: Int, *, with_depth: bool
    ) -> Iterator[tuple[Load, Instance]]:
        """The reads that say where this thread's gathered lines lie, and whether they are kept."""
        for number, operand in enumerate(self._product.operands):
            nodes = scalar.walk([*operand.load.operands, operand.is_kept] * operand.is_gathered)
            for load in (x for x in nodes if isinstance(x, Load) and x.operands == (TRUE,)):
                if (self._product.depth in load.axes) == with_depth:
                    lines = self._lines(number)
                    yield from ((load, self._piece(tile, step, number, x, 0)) for x in lines)

    def _fill_stage(self, values: Values, tile: Tile, step: Int, *, is_all_gathered: bool) -> None:
        context, groups, operands = self._context, self._context.groups, self._product.operands
        turn = context.named(tile.turn + step, MANY)
        gathered = [n for n, x in enumerate(operands) if x.is_gathered or is_all_gathered]
        boxed = [n for n in range(len(operands)) if n not in gathered]
        copies = [x for n in gathered for x in self._copies(values, tile, step, turn, n)]
        self.ring.await_empty(turn)

        def start_boxes() -> None:
            size = sum(self._extents[n] for n in boxed) * STEP * self._buffer.dtype.itemsize
            groups.call("arrive_expecting", self.ring.full(turn), size)
            for number in boxed:
                self._fetch(tile, step, turn, number)

        if not self.uses_threads:
            start_boxes()
            return
        context.builder.branch(context.indices.is_negative(groups.thread - 1), start_boxes)
        for copy in copies:
            context.builder.append(copy)
        groups.call("arrive_after_copies", self.ring.full(turn))

    def _fetch(self, tile: Tile, step: Int, turn: Int, number: int) -> None:
        context, shape, operand = self._context, self._context.shape, self._product.operands[number]
        rank, blocks = (
            (context.row_rank, shape.cluster_rows)
            if number
            else (context.column_rank, shape.cluster_columns)
        )
        shared, strides = self._tile(turn, number), operand.strides
        axes = operand.inner, *strides
        source = TensorMap(
            operand.load.buffer,
            operand.offset,
            tuple(axis.extent for axis in axes),
            tuple(strides.values()),
            (LINE, shared.rows // blocks, *[1] * (len(axes) - 2)),
        )
        index = tile.instance(0, 0, step * STEP, 1).traversal.index
        corner = [tile.group if isinstance(x, Lookup) else substitute(x, index) for x in axes]
        shared.fetch(source, corner, self.ring.full(turn), rank, blocks)

    def _copies(
        self, values: Values, tile: Tile, step: Int, turn: Int, number: int
    ) -> Iterator[loops.Copy]:
        groups, operand = self._context.groups, self._product.operands[number]
        shared = self._tile(turn, number)
        for line in self._lines(number):
            for panel in range(shared.panels):
                instance = self._piece(tile, step, number, line, panel)
                is_kept = values.of(operand.is_kept, instance)
                source = values.address(operand.load, instance, VECTOR, is_kept)
                place = groups.swizzled(
                    self._buffer, shared.line(0, panel), line, groups.thread % PIECES
                )
                yield loops.Copy(place, source, fills=True)

    def _lines(self, number: int) -> list[Int]:
        """The lines of an operand that this thread helps to copy. Eight threads share each."""
        firsts = range(0, self._tile(0, number).rows, WARPGROUP // PIECES)
        return [first + self._context.groups.thread // PIECES for first in firsts]

    def _piece(self, tile: Tile, step: Int, number: int, line: Int, panel: int) -> Instance:
        along = panel * LINE + self._context.groups.thread % PIECES * VECTOR + self._lane
        is_along_depth = self._product.operands[number].runs_along_depth
        kept, depth = (line, along) if is_along_depth else (along, line)
        row, column = (0, kept) if number else (kept, 0)
        return tile.instance(row, column, step * STEP + depth, VECTOR)
