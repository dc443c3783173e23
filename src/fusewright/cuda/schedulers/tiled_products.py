"""Products of many rows. The model of their cost picks the tile, and scratch decides the stages."""

from __future__ import annotations

from fusewright.cuda.device import Device
from fusewright.ir.symbolic import ceil_divide
from fusewright.kernel.tile_costs import STEP, TileProblem
from fusewright.kernel.tiled_products import TiledProduct
from fusewright.schedule.builder import ScheduleBuilder
from fusewright.schedule.nest import Loop

MOST_STAGES = 8
STAGING_BYTES = 16 << 10
"""For the fragments of one sum, on their way to the epilogue."""
BARRIER_BYTES = 1024


def schedule_tiled_product(schedule: ScheduleBuilder, device: Device) -> bool:
    if (product := TiledProduct.of(schedule.part)) is None:
        return False
    problem = TileProblem.of(product, schedule.sizes.bound)
    shape = problem.best(device.multiprocessors)
    depth, cluster = product.depth, shape.cluster
    for axis in product.batch:
        schedule.bind(axis, Loop.GRID)
    if shape.splits > 1:
        split, depth = schedule.split(depth, ceil_divide(depth.extent, shape.splits * STEP) * STEP)
        schedule.rfactor(split)
    table_bytes = 8 * schedule.nest.count(product.groups.number) if product.groups else 0
    free = device.shared_bytes - problem.sums * STAGING_BYTES - table_bytes - BARRIER_BYTES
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
    )
    return True
