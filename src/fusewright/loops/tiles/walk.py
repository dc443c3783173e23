"""Which tiles a persistent block takes, and in which order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from fusewright.ir.layout import unflatten
from fusewright.ir.symbolic import Int, Symbol, ceil_divide, maximum, minimum
from fusewright.kernel.tile_costs import STEP
from fusewright.loops import form as loops
from fusewright.loops.instances import Instance
from fusewright.loops.tiles.context import TileContext
from fusewright.loops.tiles.groups import GroupTable
from fusewright.loops.warpgroups import MANY
from fusewright.schedule.nest import Loop, LoopNest, Tail

BAND_ROWS = 2048
"""Tiles go down a band of rows before they go across, so that those in flight share operands."""


@dataclass(frozen=True)
class Tile:
    nest: LoopNest
    number: Int
    count: Int
    """This is the block's tile `number` of `count`."""
    turn: Int
    """The steps of all the block's earlier tiles."""
    row: Int
    column: Int
    depth: Int
    """Where it starts."""
    row_end: Int
    depth_end: Int
    steps: Int
    most_steps: Int
    group: Int = 0

    def instance(self, row: Int, column: Int, depth: Int, lanes: int, *tails: Tail) -> Instance:
        """The element at these distances from the tile's corner."""
        nest, shape = self.nest, self.nest.pipeline
        assert shape is not None
        ends = self.row_end, shape.column.extent, self.depth_end
        places = self.row + row, self.column + column, self.depth + depth
        loops = shape.row, shape.column, shape.depth
        own = (
            Tail(x - end, nest.roots[loop])
            for loop, x, end in zip(loops, places, ends, strict=True)
        )
        place: dict[Symbol, Int] = {loop: 0 for loop in nest.loops if loop.extent == 1}
        place.update(zip(loops, places, strict=True))
        return Instance(nest.traversal.substituted(place, *own, *tails), lanes, 0, 0, False)


class Walk:
    """Clusters take the units of work in turn. A unit is one tile for each block of a cluster."""

    def __init__(self, context: TileContext) -> None:
        self._context, shape, product = context, context.shape, context.product
        self._across = ceil_divide(shape.column.extent, shape.width * shape.cluster_columns)
        self._down = ceil_divide(shape.row.extent, shape.height * shape.cluster_rows)
        table = GroupTable(context) if product.groups else None
        self._row_groups = table if product.has_ragged_rows else None
        self._depth_groups = table if product.has_ragged_depth else None

    def each(self, visit: Callable[[Tile], None]) -> None:
        context, builder, indices = self._context, self._context.builder, self._context.indices
        clusters = context.shape.blocks // context.nest.cluster
        first = context.block // context.nest.cluster
        down = self._row_groups.rows_of_tiles() if self._row_groups else self._down
        units = context.nest.grid * down * self._across
        count = context.named((units + clusters - 1 - first) // clusters, MANY)
        turns = builder.variable(indices.value(0))
        with builder.loop(indices.value(count)) as counter:
            number, turn = (indices.named(x, MANY) for x in (counter, builder.fetch(turns)))
            unit = context.named(first + number * clusters, MANY if self._row_groups else units)
            tile = self._tile(unit, number, count, turn)
            visit(tile)
            builder.append(loops.Assign(turns, indices.value(turn + tile.steps)))

    def _tile(self, unit: Int, number: Int, count: Int, turn: Int) -> Tile:
        context, shape, across = self._context, self._context.shape, self._across
        group: Int = 0
        if self._row_groups:
            group, row, end = self._row_groups.find(context.named(unit // across, MANY))
            column = context.named(unit % across, across)
        else:
            grid = context.nest.bound(Loop.GRID)
            extents = [*(loop.extent for loop in grid), self._down * across]
            *digits, within = map(context.named, unflatten(unit, extents), extents)
            context.indices.loops.update(zip(grid, map(context.indices.value, digits), strict=True))
            down, column = self._in_bands(within)
            row = (down * shape.cluster_rows + context.row_rank) * shape.height
            end = shape.row.extent
        column = (column * shape.cluster_columns + context.column_rank) * shape.width
        steps = ceil_divide(shape.depth.extent, STEP)
        place = row, column, 0, end, shape.depth.extent
        tile = Tile(context.nest, number, count, turn, *place, steps, steps, group)
        return self._over_own_group(tile, self._depth_groups) if self._depth_groups else tile

    def _in_bands(self, within: Int) -> tuple[Int, Int]:
        context, shape, down, across = self._context, self._context.shape, self._down, self._across
        most = BAND_ROWS // (shape.height * shape.cluster_rows)
        band = context.named(within // (most * across), ceil_divide(down, most))
        rest = context.named(within - band * most * across, most * across)
        height = 1 + context.named(minimum(most, down - band * most) - 1, most)
        column = context.named(rest // height, across)
        return context.named(band * most + rest - column * height, down), column

    def _over_own_group(self, tile: Tile, table: GroupTable) -> Tile:
        """An empty group still takes one step, of zeros."""
        context, groups = self._context, self._context.product.groups
        assert groups is not None and groups.own is not None
        start, end = table.span(groups.own)
        last = context.named(maximum(end - start - 1, 0) // STEP, tile.most_steps)
        return replace(tile, depth=start, depth_end=end, steps=last + 1)
