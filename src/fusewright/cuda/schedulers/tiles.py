"""Tiles that a block moves between global and shared memory."""

from __future__ import annotations

from collections.abc import Mapping

from fusewright.cuda.schedulers.layout import Along, ceil, divide_along
from fusewright.ir.symbolic import Axis, Int
from fusewright.kernel.schedule import Loop, Schedule

SECTOR_ELEMENTS = 16
RUN_VECTORS = 8
"""A quarter of a warp takes this many consecutive vectors: 128 bytes, and all 32 banks."""


def tile_loops(schedule: Schedule, lengths: Mapping[Axis, int]) -> dict[Axis, Axis]:
    """Give each block one tile. Returns the loops within it; unlisted axes have length 1."""
    loops = {}
    for axis in schedule.part.axes:
        if axis not in lengths:
            schedule.bind(axis, Loop.GRID)
        elif lengths[axis] == axis.extent:
            loops[axis] = axis
        else:
            outer, loops[axis] = schedule.split(axis, lengths[axis])
            schedule.bind(outer, Loop.GRID)
    return loops


def copy_tile(
    schedule: Schedule,
    rows: Axis,
    columns: Axis,
    lanes: int,
    threads: int,
    *,
    is_run: bool,
    start: Int | None = None,
) -> None:
    """Spread a tile over the threads, with vectors along `columns`, or along both if `is_run`."""
    if start is not None:
        columns = schedule.rotate(columns, start, SECTOR_ELEMENTS)
    loop = schedule.merge(rows, columns) if is_run else columns
    if lanes > 1:
        loop, lane = schedule.split(loop, lanes)
        schedule.bind(lane, Loop.VECTOR)
    if not is_run:
        count = schedule.count(loop)
        if lanes > 1 and count > RUN_VECTORS and count % RUN_VECTORS == 0:
            outer, loop = schedule.split(loop, RUN_VECTORS)
            rows = schedule.merge(outer, rows)
        loop = schedule.merge(rows, loop)
    divide_along(schedule, loop, Along(threads, ceil(schedule.sizes.bound(loop.extent), threads)))
    schedule.unswitch()
