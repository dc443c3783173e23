"""Schedules parts without reductions: elementwise work, gathers, scatters and transposes."""

from __future__ import annotations

from fusewright.cpu import tiling
from fusewright.cpu.collisions import colliding_axes
from fusewright.cpu.processor import Processor
from fusewright.kernel.form import Part
from fusewright.kernel.schedule import Loop, Schedule
from fusewright.kernel.sizes import SizeClass

SCATTERED_COLUMNS = 256
"""The width of a block where rows may collide, so that only columns can be shared out."""


def schedule_map(part: Part, sizes: SizeClass, processor: Processor) -> Schedule:
    if not part.axes:
        return Schedule(part, sizes)
    *outer, inner = part.axes
    schedule, colliding = Schedule(part, sizes, [inner]), colliding_axes(part)
    if inner in colliding:
        tiling.distribute(schedule, outer, inner.extent)
        return schedule
    lanes, copies = tiling.lanes_for(part, inner, processor), tiling.copies_for(part, inner)
    steps = tiling.vectorize(schedule, inner, lanes, copies)
    step = tiling.step_of(schedule)
    if outer and colliding.issuperset(outer):
        strips, _ = tiling.tile_evenly(schedule, steps, max(SCATTERED_COLUMNS // step, 1))
        schedule.bind(strips, Loop.GRID)
    else:
        tiling.distribute(schedule, [steps], step)
        tiling.distribute(schedule, outer, inner.extent)
    tiling.unswitch_innermost(schedule)
    return schedule
