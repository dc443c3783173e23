"""Products of many rows. The model of their cost picks the tile, and scratch decides the stages."""

from __future__ import annotations

import itertools
from functools import partial

from fusewright.cuda.device import Device
from fusewright.ir.symbolic import Int, ceil_divide, maximum
from fusewright.kernel.sizes import SizeClass
from fusewright.kernel.tile_costs import STEP, TileProblem
from fusewright.kernel.tiled_products import TiledProduct
from fusewright.schedule.builder import ScheduleBuilder
from fusewright.schedule.nest import Loop

MOST_STAGES = 8
STAGING_BYTES = 8 << 10
"""For a consumer's fragments of one sum, on their way to the epilogue."""
BARRIER_BYTES = 1024


def schedule_tiled_product(schedule: ScheduleBuilder, device: Device) -> bool:
    if (product := TiledProduct.of(schedule.part)) is None:
        return False
    problem = TileProblem.of(product, partial(_rounded_up, schedule.sizes))
    shape = problem.best(device.multiprocessors)
    depth, cluster = product.depth, shape.cluster
    for axis in product.batch:
        schedule.bind(axis, Loop.GRID)
    if shape.splits > 1:
        steps = maximum(ceil_divide(depth.extent, shape.splits * STEP), 1)
        split, depth = schedule.split(depth, steps * STEP)
        schedule.rfactor(split)
    table_bytes = 8 * schedule.nest.count(product.groups.number) if product.groups else 0
    staging_bytes = shape.consumers * problem.sums * STAGING_BYTES
    free = device.shared_bytes - staging_bytes - table_bytes - BARRIER_BYTES
    stages = min(free // (2 * STEP * (shape.height + shape.width)), MOST_STAGES)
    blocks = min(problem.tiles(shape), device.resident_clusters(cluster) * cluster)
    schedule.pipeline(
        product.row,
        product.column,
        depth,
        shape.height,
        shape.width // problem.sums,
        stages,
        blocks,
        shape.in_turns,
        shape.cluster_rows,
        shape.cluster_columns,
        shape.consumers,
    )
    return True


def _rounded_up(sizes: SizeClass, size: Int) -> int:
    """A symbolic size counts as the next power of two, so that few variants serve all calls."""
    if isinstance(size, int):
        return size
    return next(limit for n in itertools.count(7) if sizes.at_most(size, limit := 1 << n))
