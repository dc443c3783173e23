"""Tiles that a block moves between global and shared memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from fusewright.cuda.schedulers.layout import Along, ceil, divide_along, merged
from fusewright.cuda.schedulers.vectors import Vectors
from fusewright.ir.symbolic import Axis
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
    schedule: Schedule, loops: Sequence[Axis], vectors: Vectors, threads: int, *, is_run: bool
) -> None:
    """Spread a tile over the threads. Vectors lie along the last loop, or two if `is_run`."""
    *outer, loop = loops
    if vectors.start is not None and vectors.lanes == 1:
        loop = schedule.rotate(loop, vectors.start, SECTOR_ELEMENTS)
    else:
        loop = vectors.apply(schedule, schedule.merge(outer.pop(), loop) if is_run else loop)
    count = schedule.count(loop)
    if not is_run and vectors.lanes > 1 and count > RUN_VECTORS and count % RUN_VECTORS == 0:
        runs, loop = schedule.split(loop, RUN_VECTORS)
        outer.insert(-1, runs)
    loop = merged(schedule, [*outer, loop])
    divide_along(schedule, loop, Along(threads, ceil(schedule.count(loop), threads)))
    schedule.unswitch()
