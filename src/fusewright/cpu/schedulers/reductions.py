"""Schedules parts with reductions or scans."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import torch

from fusewright.cpu.processor import Processor
from fusewright.cpu.schedulers import tiling
from fusewright.cpu.schedulers.collisions import colliding_axes
from fusewright.cpu.schedulers.tiling import GRAIN, elements
from fusewright.ir.dtypes import HALVES
from fusewright.ir.scalar import Component, Load, Reduce, Scalar, Scan, walk
from fusewright.ir.symbolic import Axis, extent_of
from fusewright.kernel.costs import EXPENSIVE, cost
from fusewright.kernel.form import Part, stride
from fusewright.ops.combiners import SUM
from fusewright.schedule.builder import ScheduleBuilder
from fusewright.schedule.nest import Loop, Storage, swept_axes, upper_bound
from fusewright.schedule.sweeps import count_sweeps, crossing_values

CHAIN = 32
"""Terms that one accumulator adds in turn before the next level takes over. Bounds the error."""
COLUMN_CHAIN = 16
"""The same down a column, where no other lane shares the terms."""
SHORT_COLUMN = 128
"""The most rows that are walked strip by strip, against the order of memory."""
ROWS_AT_ONCE = 4
CARRIED_COLUMNS = 4096
"""Column sums that stay in the first-level cache."""
STAGED_BYTES = 1 << 20
"""The most that is held between sweeps. Beyond it, computing again beats going to memory."""


def along_rows(schedule: ScheduleBuilder, processor: Processor) -> None:
    """The innermost axis is reduced, so lanes sum apart and meet at the end of each row."""
    part = schedule.part
    rows = [axis for axis in part.axes if axis not in schedule.nest.swept]
    *outer, inner = _swept_loops(schedule)
    length = elements([*outer, inner])
    lanes, copies = tiling.body_for(schedule, part.axes[-1], processor, _sweeps(part))
    if part.find(Scan):
        lanes, copies = tiling.lanes_for(part, part.axes[-1], processor), 1
    steps = tiling.vectorize(schedule, inner, lanes, copies)
    if any(reduction.over != schedule.nest.swept for reduction in part.reductions):
        _share_carried_rows(schedule, rows)
        _stage(schedule)
    elif _has_few_rows(schedule, rows, [*outer, inner]):
        tiling.distribute(schedule, [*outer, steps], tiling.step_of(schedule), schedule.rfactor)
        tiling.distribute(schedule, rows, length)
    else:
        tiling.distribute(schedule, rows, length)
        _stage(schedule)
    _widen_sums(schedule, schedule.nest.swept, processor)
    _sum_in_blocks(schedule, CHAIN)
    tiling.unswitch_innermost(schedule)


def down_columns(schedule: ScheduleBuilder, processor: Processor) -> None:
    """The innermost axis is kept, so each lane has a result of its own."""
    part, sizes = schedule.part, schedule.sizes
    reduced = [axis for axis in part.axes if axis in swept_axes(part)]
    if part.find(Scan) or colliding_axes(part) or sizes.at_most(elements(reduced), SHORT_COLUMN):
        return _column_by_column(schedule, processor)
    return _row_by_row(schedule, processor, reduced)


def _column_by_column(schedule: ScheduleBuilder, processor: Processor) -> None:
    """A strip of columns has its states in registers while it is walked from top to bottom."""
    part = schedule.part
    *outer, inner = (axis for axis in part.axes if axis not in schedule.nest.swept)
    swept = _swept_loops(schedule)
    depth, (lanes, copies) = elements(swept), tiling.body_for(schedule, inner, processor)
    if isinstance(depth, int) and depth <= 2 * copies:
        copies = 1
        for loop in swept:
            schedule.bind(loop, Loop.UNROLL)
    elif not (part.find(Scan) or colliding_axes(part)) and _sweeps(part) == 1:
        copies = min(copies, 2)
        _unroll_rows(schedule, swept[-1])
    steps = tiling.vectorize(schedule, inner, lanes, copies)
    tiling.distribute(schedule, [steps], lanes * copies * depth)
    tiling.distribute(schedule, outer, inner.extent * depth)
    _widen_sums(schedule, schedule.nest.swept, processor)
    _sum_in_blocks(schedule, COLUMN_CHAIN)
    tiling.unswitch_innermost(schedule)


def _row_by_row(schedule: ScheduleBuilder, processor: Processor, reduced: Sequence[Axis]) -> None:
    """Memory is read in order, and each row is added to column sums that stay in the cache."""
    *outer, inner = kept = [axis for axis in schedule.part.axes if axis not in reduced]
    schedule.phase(swept=tuple(kept))
    lanes, copies = tiling.body_for(schedule, inner, processor)
    steps = tiling.vectorize(schedule, inner, lanes, min(copies, 2))
    strips, _ = tiling.tile_evenly(schedule, steps, CARRIED_COLUMNS // tiling.step_of(schedule))
    for loop in (*outer, strips):
        schedule.bind(loop, Loop.GRID)
    _share_carried_rows(schedule, [*reduced[:-1], _unroll_rows(schedule, reduced[-1])])
    _widen_sums(schedule, frozenset(reduced), processor)
    tiling.unswitch_innermost(schedule)


def _unroll_rows(schedule: ScheduleBuilder, loop: Axis) -> Axis:
    """A few rows meet before an accumulator takes them. Gives the loop over such groups."""
    height = loop.extent
    at_once = min(ROWS_AT_ONCE, height) if isinstance(height, int) else ROWS_AT_ONCE
    groups, row = schedule.split(loop, at_once)
    schedule.bind(row, Loop.UNROLL)
    return groups


def _swept_loops(schedule: ScheduleBuilder) -> list[Axis]:
    """Outermost first. A scan's become one loop, which runs in the order of the scan."""
    loops = [axis for axis in schedule.part.axes if axis in schedule.nest.swept]
    for scan in schedule.part.find(Scan)[:1]:
        return [reduce(schedule.merge, scan.order)]
    return loops


def _has_few_rows(schedule: ScheduleBuilder, rows: Sequence[Axis], swept: Sequence[Axis]) -> bool:
    """Whether to share each row among blocks. Each further sweep then reads it from memory."""
    part, sizes = schedule.part, schedule.sizes
    if part.find(Scan) or colliding_axes(part):
        return False
    few = 15 if _sweeps(part) == 1 else 1
    return sizes.at_most(elements(rows), few) and not sizes.at_most(elements(swept), 4 * GRAIN)


def _share_carried_rows(schedule: ScheduleBuilder, rows: Sequence[Axis]) -> None:
    """Short runs give more blocks to share out, and long ones fewer partial sums to merge."""
    count = elements(rows)
    run = CHAIN if not schedule.sizes.at_most(count, CHAIN) else CHAIN // 2
    tiling.distribute(schedule, rows, GRAIN // run)


def _widen_sums(schedule: ScheduleBuilder, over: frozenset[Axis], processor: Processor) -> None:
    """Roundings of repeated terms lean one way and add up. Results of 16 bits cannot show that."""
    part = schedule.part
    is_looped = any(schedule.nest.roots[loop] <= over for loop in schedule.nest.bound(Loop.SERIAL))
    if not is_looped or all(store.dtype in HALVES for store in part.stores):
        return
    for total in part.find(Reduce):
        if total.over == over and total.combiner is SUM and total.dtype is torch.float32:
            schedule.widen(total, processor.vector_bytes // torch.float64.itemsize)


def _sum_in_blocks(schedule: ScheduleBuilder, chain: int) -> None:
    """Nest long loops, each level with its own accumulators."""
    sums = [r for r in schedule.part.find(Reduce) if r.over == schedule.nest.swept]
    if not any(r.dtype.is_floating_point and r not in schedule.nest.widened for r in sums):
        return
    uses_scratch = schedule.nest.staged or len(sums) < len(schedule.part.reductions)
    for loop in schedule.nest.bound(Loop.SERIAL, swept=True):
        trips = upper_bound(loop.extent)
        if schedule.sizes.at_most(trips, 2 * chain):
            continue
        # Scratch is sized by each loop's bound, which is known for one level only.
        if not uses_scratch and not schedule.sizes.at_most(trips, 4 * chain**2):
            _, loop = schedule.tile(loop, chain**2)
        tiling.tile_evenly(schedule, loop, chain)


def _stage(schedule: ScheduleBuilder) -> None:
    """Hold costly values for later sweeps. A plain read comes from the cache just as fast."""
    part, swept, inner = schedule.part, schedule.nest.swept, schedule.part.axes[-1]

    def is_costly(node: Scalar) -> bool:
        if isinstance(node, Load):
            return stride(node, inner) not in (0, 1)
        return cost(node) >= EXPENSIVE

    held = [
        value
        for value in crossing_values(part, swept)
        if any(node.axes & swept and is_costly(node) for node in walk([value], _is_result))
    ]
    size = extent_of(schedule.nest.swept) * sum(x.dtype.itemsize for x in held)
    if held and schedule.sizes.at_most(size, STAGED_BYTES):
        is_looped = bool(schedule.nest.bound(Loop.SERIAL, swept=True))
        for node in held:
            schedule.stage(node, Storage.SCRATCH if is_looped else Storage.REGISTERS)


def _is_result(node: Scalar) -> bool:
    return isinstance(node, Component)


def _sweeps(part: Part) -> int:
    return count_sweeps(part, swept_axes(part))
