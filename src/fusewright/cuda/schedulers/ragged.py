"""Parts with an axis whose length is loaded. It becomes a serial loop that ends at that length."""

from __future__ import annotations

from fusewright.cuda.device import WARP
from fusewright.cuda.schedulers.layout import (
    Across,
    Along,
    divide_across,
    divide_along,
    fit_threads,
    merged,
)
from fusewright.cuda.schedulers.vectors import choose_vectors
from fusewright.ir.rounding import ceil, power_of_two
from fusewright.ir.symbolic import extent_of
from fusewright.kernel.ragged import Ragged, ragged_slots, skipped_rows
from fusewright.schedule.builder import ScheduleBuilder
from fusewright.schedule.nest import Loop, swept_axes

THREADS = 128
FEW_RUNS = 256
"""Work on no more runs than this is bound by latency, so it takes all slots at once."""
GATHERED_VECTORS = 4
SCATTERED_VECTORS = 8
"""A thread takes this many vectors, so that they share the work on a slot's indices."""
REDUCED_VECTORS = 4
REDUCING_THREADS = 256
SLOTS_ON_GRID = 4
FILLING_THREADS = 8
"""Most rows are skipped, so a row gets only enough threads to write whole lines of cache."""


def schedule_ragged(schedule: ScheduleBuilder) -> bool:
    if (slots := ragged_slots(schedule.part, schedule.sizes)) is not None:
        is_innermost = swept_axes(schedule.part) <= {slots.axis}
        (_slots_innermost if is_innermost else _reduce_each_slot)(schedule, slots)
    elif (rows := skipped_rows(schedule.part)) is not None:
        _fill_rows(schedule, rows)
    else:
        return False
    return True


def _slots_innermost(schedule: ScheduleBuilder, slots: Ragged) -> None:
    """A thread keeps a few vectors of one row while it sums, or writes to, that row's slots."""
    part, sizes = schedule.part, schedule.sizes
    steps = slots.axis
    schedule.phase(swept=(slots.axis,))
    runs = [axis for axis in part.axes if axis in slots.length.axes]
    has_rows = part.axes[-1] not in (*runs, slots.axis)
    is_small = sizes.at_most(extent_of(runs), FEW_RUNS)
    threads = 2 * THREADS if is_small else THREADS
    if is_small or not has_rows:
        steps, copy = schedule.split(steps, slots.usual_length(part, sizes))
        schedule.bind(copy, Loop.UNROLL)
    if has_rows:
        vectors = choose_vectors(part, part.axes[-1], sizes, may_peel=False).apply(schedule)
        count = sizes.rough(vectors.extent, 1 << 12)
        group = min(power_of_two(count), WARP)
        most = 2 if is_small else GATHERED_VECTORS if part.reductions else SCATTERED_VECTORS
        unroll = ceil(count, group * ceil(count, group * most))
        chunks, within = schedule.split(vectors, group * unroll)
        members = divide_along(schedule, within, Along(group, unroll))
        groups = divide_across(
            schedule, merged(schedule, [*runs, chunks]), Across(threads // group)
        )
        schedule.reorder(groups, members)
    else:
        divide_across(schedule, merged(schedule, runs), Across(threads))
    schedule.stop(steps, at_least_once=True)


def _reduce_each_slot(schedule: ScheduleBuilder, slots: Ragged) -> None:
    """A block takes one slot at a time, so its threads agree on when to stop."""
    part, sizes = schedule.part, schedule.sizes
    vectors = choose_vectors(part, part.axes[-1], sizes, may_peel=False)
    count = sizes.bound(vectors.axis.extent) // vectors.lanes
    unrolls = range(REDUCED_VECTORS, 0, -1)
    along = fit_threads(max(count, WARP), unrolls, REDUCING_THREADS, WARP)
    along = along or Along(REDUCING_THREADS, REDUCED_VECTORS, trips=None)
    divide_along(schedule, vectors.apply(schedule), along)
    usual = slots.usual_length(part, sizes)
    steps, sibling = schedule.split(slots.axis, ceil(usual, ceil(usual, SLOTS_ON_GRID)))
    # Blocks that share a run are neighbours, so what they share comes from the cache.
    grid = [*(axis for axis in part.axes if axis in slots.length.axes), sibling]
    schedule.reorder(*grid)
    for loop in grid:
        schedule.bind(loop, Loop.GRID)
    schedule.stop(steps, at_least_once=True)


def _fill_rows(schedule: ScheduleBuilder, rows: Ragged) -> None:
    part, sizes = schedule.part, schedule.sizes
    schedule.phase(swept=(rows.axis,))
    vectors = choose_vectors(part, rows.axis, sizes, may_peel=False).apply(schedule)
    steps, members = schedule.split(vectors, FILLING_THREADS)
    schedule.bind(members, Loop.THREAD)
    is_small = sizes.at_most(extent_of(part.axes[:-1]), 8 * FEW_RUNS)
    across = Across((2 * THREADS if is_small else THREADS) // FILLING_THREADS)
    schedule.reorder(divide_across(schedule, merged(schedule, part.axes[:-1]), across), members)
    schedule.stop(steps)
