"""The ring of operand tiles in scratch, and the producer's copies into it."""

from __future__ import annotations

from fusewright.ir.scalar import Lookup
from fusewright.ir.symbolic import Axis, Int, substitute
from fusewright.kernel.tile_costs import STEP
from fusewright.kernel.tiled_products import TileOperand
from fusewright.loops import form as loops
from fusewright.loops.form import SharedMatrix, TensorMap
from fusewright.loops.instances import Instance
from fusewright.loops.tiles.context import CONSUMERS, TileContext
from fusewright.loops.tiles.walk import Tile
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
        gathers = any(x.is_gathered for x in self._product.operands)
        self.uses_threads = gathers or self._product.has_ragged_depth
        writers, readers = 1 + WARPGROUP * self.uses_threads, 1 if shape.in_turns else CONSUMERS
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
        context, is_ragged = self._context, self._product.has_ragged_depth
        with context.builder.loop(context.indices.value(tile.steps - is_ragged)) as counter:
            self._fill_stage(tile, context.indices.named(counter, tile.most_steps), False)
        if is_ragged:
            self._fill_stage(tile, tile.steps - 1, True)

    def _fill_stage(self, tile: Tile, step: Int, is_all_gathered: bool) -> None:
        context, groups, operands = self._context, self._context.groups, self._product.operands
        turn = context.named(tile.turn + step, MANY)
        gathered = [n for n, x in enumerate(operands) if x.is_gathered or is_all_gathered]
        boxed = [n for n in range(len(operands)) if n not in gathered]
        # The indices of a gather are on their way while the stage is still in use.
        copies = [x for n in gathered for x in self._copies(tile, step, turn, n)]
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
            tuple(stride or 0 for stride in strides.values()),
            (LINE, shared.rows // blocks, *[1] * (len(axes) - 2)),
        )
        index = tile.instance(0, 0, step * STEP, 1).traversal.index
        corner = [tile.group if isinstance(x, Lookup) else substitute(x, index) for x in axes]
        shared.fetch(source, corner, self.ring.full(turn), rank, blocks)

    def _copies(self, tile: Tile, step: Int, turn: Int, number: int) -> list[loops.Copy]:
        """Eight neighbouring threads copy a line."""
        context, operand = self._context, self._product.operands[number]
        lane, thread, shared = Axis("lane", VECTOR), context.groups.thread, self._tile(turn, number)
        values, copies = context.new_values(lane), []
        for first in range(0, shared.rows, WARPGROUP // PIECES):
            line, piece = first + thread // PIECES, thread % PIECES
            for panel in range(shared.panels):
                along = panel * LINE + piece * VECTOR + lane
                instance = _element(tile, operand, number, line, along, step * STEP)
                is_kept = values.of(operand.is_kept, instance)
                source = values.address(operand.load, instance, VECTOR, is_kept)
                place = context.groups.swizzled(self._buffer, shared.line(0, panel), line, piece)
                copies.append(loops.Copy(place, source, fills=True))
        return copies


def _element(
    tile: Tile, operand: TileOperand, number: int, line: Int, along: Int, depth: Int
) -> Instance:
    kept, within = (line, along) if operand.runs_along_depth else (along, line)
    row, column = (0, kept) if number else (kept, 0)
    return tile.instance(row, column, depth + within, VECTOR)
