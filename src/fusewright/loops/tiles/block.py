"""Writes out what one persistent block of a tiled product does.

    producer:   for each tile:  for each step:  wait for an empty stage, and start copies into it
    consumers:  for each tile:  for each step:  wait for a full stage, multiply it, and release it
                                compute the epilogue, and store

The order of a result's additions depends only on the depth, and on how it is split.
"""

from __future__ import annotations

from functools import partial

import torch

from fusewright.ir.symbolic import Int
from fusewright.ir.target import Target
from fusewright.kernel.tile_costs import STEP
from fusewright.loops import form as loops
from fusewright.loops.builder import InstructionBuilder
from fusewright.loops.form import Operand, Variable
from fusewright.loops.tiles.context import TileContext
from fusewright.loops.tiles.epilogue import Epilogue
from fusewright.loops.tiles.stages import Stages
from fusewright.loops.tiles.walk import Tile, Walk
from fusewright.loops.warpgroups import GROUP_ROWS, MANY, PRODUCT_DEPTH
from fusewright.schedule.nest import WARPGROUP, LoopNest

COPY_ENGINE_REGISTERS = 32
GATHER_REGISTERS = 72
"""For each thread of the producer."""
TURNS, IDLE = 1, 4
"""The first of the named barriers for each purpose. Each consumer has its own."""


def write_tiles(
    nest: LoopNest, target: Target, builder: InstructionBuilder, block: Operand
) -> None:
    context = TileContext(nest, target, builder, block)
    stages, epilogue = Stages(context), Epilogue(context)
    builder.intrinsic("await_previous_kernel")
    walk = Walk(context)
    builder.intrinsic("cluster_barrier" if nest.cluster > 1 else "barrier")

    def produce() -> None:
        walk.each(stages.fill)

    def elect() -> None:
        builder.branch(context.indices.is_negative(context.groups.thread - 1), produce)

    context.groups.divide(
        produce if stages.uses_threads else elect,
        lambda: walk.each(_Consumer(context, stages, epilogue).take),
        GATHER_REGISTERS if stages.uses_threads else COPY_ENGINE_REGISTERS,
    )
    if nest.cluster > 1:  # A block must outlive its partner's last arrival at its barriers.
        builder.intrinsic("cluster_barrier")


class _Consumer:
    def __init__(self, context: TileContext, stages: Stages, epilogue: Epilogue) -> None:
        self._context, self._stages, self._epilogue = context, stages, epilogue
        self._builder, self._groups = context.builder, context.groups
        self._indices, self._count = context.indices, context.shape.consumers

    def take(self, tile: Tile) -> None:
        if not self._context.shape.in_turns:
            self._compute(tile)
            return
        behind = (tile.number + self._count - self._groups.consumer) % self._count
        self._builder.branch(self._indices.is_negative(behind - 1), lambda: self._compute(tile))

    def _compute(self, tile: Tile) -> None:
        context, builder, me = self._context, self._builder, self._groups.consumer
        lanes = context.shape.width * len(context.product.sums) // 2
        zero = builder.constant(0, torch.float32)
        sums = tuple(builder.variable(zero, lanes) for _ in range(context.slabs))
        self._epilogue.warm(tile)
        # A barrier's phase is one bit, so a consumer that ran two laps ahead of the ring would
        # take an old stage for a full one. Waiting for its turn prevents that too.
        self._in_turn("named_barrier", TURNS + me, -tile.number)
        if context.product.has_ragged_rows:
            # A group's last tile often has no rows for its last slab.
            last = tile.row + context.first_row + (context.slabs - 1) * GROUP_ROWS
            arms = (partial(self._sweep, tile, some) for some in (sums, sums[:-1]))
            builder.branch(self._indices.is_negative(last - tile.row_end), *arms)
        else:
            self._sweep(tile, sums)
        self._stages.ring.release(tile.turn + tile.steps - 1)
        self._epilogue.write(tile, [builder.fetch(x) for x in sums])

    def _sweep(self, tile: Tile, sums: tuple[Variable, ...]) -> None:
        builder, following = self._builder, (self._groups.consumer + 1) % self._count
        with builder.loop(self._indices.value(tile.steps)) as counter:
            self._multiply(sums, tile, self._indices.named(counter, tile.most_steps))
        self._in_turn("signal_barrier", TURNS + following, tile.number + 1 - tile.count)
        self._epilogue.read_biases(tile)
        builder.append(loops.AwaitProducts(0, sums))

    def _in_turn(self, action: str, barrier: Int, excess: Int) -> None:
        if self._context.shape.in_turns:
            happens = self._indices.is_negative(excess)
            self._builder.branch(happens, lambda: self._groups.call(action, barrier, 2 * WARPGROUP))

    def _multiply(self, sums: tuple[Variable, ...], tile: Tile, step: Int) -> None:
        context, builder, stages = self._context, self._builder, self._stages
        turn = self._indices.named(self._indices.value(tile.turn + step), MANY)
        stages.ring.await_full(turn)
        # Products keep a consumer's warps together. Without any, the stage could be released and
        # filled again before a slow warp has seen it full.
        if not sums:
            self._groups.call("named_barrier", IDLE + self._groups.consumer, WARPGROUP)
        elif stages.uses_threads:
            builder.intrinsic("fence_scratch")
        builder.intrinsic("begin_products")
        for piece in range(STEP // PRODUCT_DEPTH):
            right, adds = stages.right(turn, piece), builder.constant(True, torch.bool)
            for slab, variable in enumerate(sums):
                left = stages.left(turn, piece, context.first_row // GROUP_ROWS + slab)
                builder.append(loops.WarpgroupProduct(variable, left, right, adds))
        builder.intrinsic("commit_products")
        builder.append(loops.AwaitProducts(1))
        stages.ring.release(turn + stages.ring.stages - 1, -step)
