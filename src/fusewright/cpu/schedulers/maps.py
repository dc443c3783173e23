"""Schedules parts without reductions: elementwise work, gathers, scatters and transposes."""

from __future__ import annotations

from collections import Counter

from fusewright.cpu.processor import CACHE_LINE, Processor
from fusewright.cpu.schedulers import caching, tiling
from fusewright.cpu.schedulers.collisions import colliding_axes
from fusewright.cpu.selection import FEWEST_COLUMNS
from fusewright.ir.scalar import Load
from fusewright.ir.symbolic import Axis, hint
from fusewright.kernel.form import Access, Part, stride
from fusewright.kernel.stencils import Taps
from fusewright.schedule.builder import ScheduleBuilder
from fusewright.schedule.nest import Loop
from fusewright.schedule.stencils import unroll_tile
from fusewright.schedule.transforms import is_repeatable

MOST_TILED_WORK = 128
"""A tile holds many copies of the body. Beside a longer one, a gather costs little."""
MOST_UNROLLED_WORK = 128
MOST_LANES = 16
NEIGHBOURS = 4
MOST_SHARED_TAPS = 27
STRIP_LENGTH = 4096
SCATTERED_COLUMNS = 256
"""The width of a block where rows may collide, so that only columns can be shared out."""


def schedule_map(schedule: ScheduleBuilder, processor: Processor) -> None:
    part = schedule.part
    if not part.axes:
        return
    *outer, inner = part.axes
    if not (colliding := colliding_axes(part)):
        if (taps := Taps.of(part)) is not None and _in_windows(schedule, processor, taps):
            return
        if (pair := _crossing_axes(part)) is not None:
            return _in_tiles(schedule, processor, *pair)
        outer = _in_order_of_reads(part, outer)
    schedule.phase(axes=None if (*outer, inner) == part.axes else (*outer, inner), swept=(inner,))
    if inner in colliding:
        tiling.distribute(schedule, outer, inner.extent)
        return
    lanes, copies = tiling.body_for(schedule, inner, processor)
    if outer and _has_uneven_rows(part, lanes):
        # A masked store in each row takes as long as the rest of a short one. Unrolled whole, the
        # row's divisions and clamps fold into constants.
        vectors, lane = schedule.overlap(inner, lanes)
        schedule.bind(lane, Loop.VECTOR)
        is_short = hint(vectors.extent) * tiling.work_along(part, inner) <= MOST_UNROLLED_WORK
        steps = tiling.vectorize(schedule, vectors, 1, hint(vectors.extent) if is_short else copies)
    else:
        steps = tiling.vectorize(schedule, inner, lanes, copies)
    step = tiling.step_of(schedule)
    if outer and colliding.issuperset(outer):
        strips, _ = tiling.tile_evenly(schedule, steps, max(SCATTERED_COLUMNS // step, 1))
        schedule.bind(strips, Loop.GRID)
    else:
        tiling.distribute(schedule, [steps], step)
        tiling.distribute(schedule, outer, inner.extent)
    tiling.unswitch_innermost(schedule)


def _has_uneven_rows(part: Part, lanes: int) -> bool:
    """Whether a read moves along static rows by no constant step, as in resizing and padding."""
    inner = part.axes[-1]
    is_uneven = any(not x.lookups and stride(x, inner) is None for x in part.find(Load))
    is_long = isinstance(inner.extent, int) and inner.extent > lanes > 1
    return is_uneven and is_long and is_repeatable(part)


def _in_windows(schedule: ScheduleBuilder, processor: Processor, taps: Taps) -> bool:
    """With channels innermost, a few neighbouring pixels share their taps and their filters."""
    part = schedule.part
    *outer, inner = taps.in_memory_order(part)
    if inner in taps.sliding or taps.is_transposed(part) or len(taps.loads) > MOST_SHARED_TAPS:
        return False
    schedule.phase(axes=(*outer, inner), swept=(inner,))
    side = next(axis for axis in reversed(outer) if axis in taps.sliding)
    outer[outer.index(side)] = unroll_tile(schedule, side, NEIGHBOURS)
    tiling.vectorize(schedule, inner, tiling.lanes_for(part, inner, processor), 1)
    tiling.distribute(schedule, outer, inner.extent * NEIGHBOURS)
    tiling.unswitch_innermost(schedule)
    schedule.jam()
    caching.warm_windows(schedule, taps)
    return True


def _crossing_axes(part: Part) -> tuple[Axis, Axis] | None:
    """If large accesses run along different axes: the one that most follow, and the next."""
    large = _large_accesses(part)
    runs = Counter(axis for x in large for axis in part.axes if stride(x, axis) == 1)
    if len(runs) < 2 or tiling.work_along(part, part.axes[-1]) > MOST_TILED_WORK:
        return None

    def preference(axis: Axis) -> tuple[bool, int, bool]:
        is_long = not isinstance(axis.extent, int) or axis.extent >= FEWEST_COLUMNS
        return is_long, runs[axis], axis is part.axes[-1]

    first, second, *_ = sorted(runs, key=preference, reverse=True)
    return first, second


def _in_tiles(schedule: ScheduleBuilder, processor: Processor, along: Axis, across: Axis) -> None:
    """Lanes run `along` and copies `across`, which makes squares that transpose in registers."""
    part = schedule.part
    schedule.phase(swept=(along, across))
    side = min(tiling.lanes_for(part, along, processor), MOST_LANES)
    steps = {along: tiling.vectorize(schedule, along, side, 1)}
    copies = min(side, across.extent) if isinstance(across.extent, int) else side
    steps[across], copy = schedule.split(across, copies)
    schedule.bind(copy, Loop.UNROLL)
    # Reads wait and writes do not, so a block is a strip along the reads, one line of writes wide.
    is_read = any(stride(x, along) == 1 for x in _large_accesses(part) if isinstance(x, Load))
    length, width = (along, across) if is_read else (across, along)
    line = CACHE_LINE // min(store.dtype.itemsize for store in part.stores)
    strips, crosswise = tiling.tile_evenly(schedule, steps[width], max(line // side, 1))
    pieces, lengthwise = tiling.tile_evenly(schedule, steps[length], STRIP_LENGTH // side)
    outer = [axis for axis in part.axes if axis not in steps]
    schedule.reorder(*outer, strips, pieces, lengthwise, crosswise)
    for loop in (*outer, strips, pieces):
        schedule.bind(loop, Loop.GRID)
    tiling.unswitch_innermost(schedule)


def _in_order_of_reads(part: Part, axes: list[Axis]) -> list[Axis]:
    """Where whole runs change places, it is the writes that should jump."""
    for load in (x for x in _large_accesses(part) if isinstance(x, Load)):
        steps = {axis: step for axis in axes if (step := stride(load, axis)) is not None}
        if len(steps) == len(axes) and hint(part.axes[-1].extent) >= CACHE_LINE:
            return sorted(axes, key=lambda axis: -abs(hint(steps[axis])))
    return axes


def _large_accesses(part: Part) -> list[Access]:
    return [access for access in part.accesses if access.axes == frozenset(part.axes)]
