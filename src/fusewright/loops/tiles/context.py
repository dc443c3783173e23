"""What the writers of a tiled product's producer, consumers and epilogue all need."""

from __future__ import annotations

from fusewright.ir.symbolic import Axis, Int
from fusewright.ir.target import Target
from fusewright.kernel.tiled_products import TiledProduct
from fusewright.loops.builder import InstructionBuilder
from fusewright.loops.form import Operand
from fusewright.loops.indices import Indices
from fusewright.loops.values import Values
from fusewright.loops.warpgroups import GROUP_ROWS, Warpgroups
from fusewright.schedule.nest import LoopNest


class TileContext:
    def __init__(
        self, nest: LoopNest, target: Target, builder: InstructionBuilder, block: Operand
    ) -> None:
        shape, product = nest.pipeline, TiledProduct.of(nest.part)
        assert shape is not None and product is not None
        self.nest, self.shape, self.product, self.builder = nest, shape, product, builder
        self._target = target
        self.indices = Indices(builder, None, nest.sizes, target.alignment)
        self.groups = Warpgroups(builder, self.indices, shape.consumers)
        self.block = self.indices.named(block, shape.blocks)
        rank = self.named(self.block % nest.cluster, nest.cluster)
        self.row_rank = rank if shape.cluster_rows > 1 else 0
        self.column_rank = rank if shape.cluster_columns > 1 else 0
        """The place of this block's tile among those of its cluster."""
        height = shape.height if shape.in_turns else shape.height // shape.consumers
        self.slabs = height // GROUP_ROWS
        self.first_row: Int = 0 if shape.in_turns else self.groups.consumer * height
        """A consumer computes this many runs of 64 rows of a tile, from this row on."""

    def named(self, index: Int, extent: Int) -> Int:
        """An axis for `index`, so that expressions of it stay small and know its range."""
        if isinstance(index, int) or extent == 1:
            return index if isinstance(index, int) else 0
        return self.indices.named(self.indices.value(index), extent)

    def new_values(self, lane: Axis | None) -> Values:
        indices = Indices(self.builder, lane, self.nest.sizes, self._target.alignment)
        indices.loops = self.indices.loops
        return Values(self.builder, indices)
