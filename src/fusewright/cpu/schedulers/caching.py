"""Steers the cache for parts that move more than it holds."""

from __future__ import annotations

from fusewright.cpu.processor import CACHE_LINE, Processor
from fusewright.cpu.schedulers.tiling import costly_nodes, elements
from fusewright.ir.scalar import TRUE, Load
from fusewright.ir.symbolic import substitute
from fusewright.kernel.form import Store, stride
from fusewright.kernel.stencils import Taps
from fusewright.schedule.builder import ScheduleBuilder
from fusewright.schedule.nest import Loop
from fusewright.schedule.sweeps import count_sweeps, streamed_loads

WARMED_ROW_BYTES = 128 << 10
"""Fetching a longer row early pushes this one out of the cache, which only slow sweeps repay."""
READ_AHEAD_BYTES = 2048
WARMED_IMAGE_BYTES = 4 << 20
"""A smaller image is still close at hand from the layer that made it."""


def plan_traffic(schedule: ScheduleBuilder, processor: Processor) -> None:
    part, whole = schedule.nest.part, frozenset(schedule.nest.part.axes)
    large = {access.buffer for access in part.accesses if access.axes == whole}
    moved = elements(part.axes) * sum(buffer.dtype.itemsize for buffer in large)
    if schedule.sizes.at_most(moved, processor.cache_bytes):
        return
    read = {load.buffer for load in part.find(Load)}
    for store in part.stores:
        if store.axes == whole and store.buffer not in read and _fills_lines(schedule, store):
            schedule.stream(store)
    if part.reductions and part.axes[-1] in schedule.nest.swept:
        if not schedule.nest.partials:
            _warm_next_row(schedule)
        if not schedule.nest.warmed:
            _warm_just_ahead(schedule)


def warm_windows(schedule: ScheduleBuilder, taps: Taps) -> None:
    """Taps jump between pixels, which hides from the hardware that the image is read in order."""
    places = {load.index for load in taps.loads}
    first_to_read = [
        load
        for load in taps.loads
        if all(substitute(load.index, {axis: axis + 1}) not in places for axis in taps.sliding)
    ]
    size = taps.loads[0].dtype.itemsize
    read = elements(schedule.part.axes) * len(first_to_read) * size
    for load in () if schedule.sizes.at_most(read, WARMED_IMAGE_BYTES) else first_to_read:
        schedule.warm(load, 2 * READ_AHEAD_BYTES // size, 0)


def _fills_lines(schedule: ScheduleBuilder, store: Store) -> bool:
    """A line that is streamed in pieces, at different times, goes to memory once for each."""
    if store.combiner is not None or store.mask is not TRUE:
        return False
    vector = schedule.nest.bound(Loop.VECTOR)
    along = next((axis for axis in store.axes if stride(store, axis) == 1), None)
    if not vector or along is None:
        return False
    is_tiled = any(
        schedule.nest.roots[x] != {along} for x in schedule.nest.bound(Loop.UNROLL, Loop.VECTOR)
    )
    if is_tiled and schedule.nest.count(*vector) * store.dtype.itemsize < CACHE_LINE:
        return False
    return not schedule.sizes.at_most(along.extent * store.dtype.itemsize, 2 * CACHE_LINE - 1)


def _warm_next_row(schedule: ScheduleBuilder) -> None:
    """Later sweeps read from the cache, and would leave memory idle."""
    part, swept = schedule.nest.part, schedule.nest.swept
    rows, last = [axis for axis in part.axes if axis not in swept], count_sweeps(part, swept) - 1
    if not rows or last == 0:
        return
    loads, costly = streamed_loads(part, swept), costly_nodes(part, part.axes[-1])
    length = elements(list(swept)) * sum(load.dtype.itemsize for load in loads)
    if not costly and not schedule.sizes.at_most(length, WARMED_ROW_BYTES):
        return
    sweep = min((part.levels[node] for node in costly if part.levels[node]), default=1)
    for load in loads:
        # An index that a reduction gives is not known in time, and a loaded one needs its check.
        if not load.lookups and (step := stride(load, rows[-1])) is not None and step != 0:
            schedule.warm(load, step, min(sweep, last))


def _warm_just_ahead(schedule: ScheduleBuilder) -> None:
    """A sweep that only reads has room for more requests than the hardware makes by itself."""
    for load in streamed_loads(schedule.nest.part, schedule.nest.swept):
        if stride(load, schedule.nest.part.axes[-1]) == 1 and not load.lookups:
            schedule.warm(load, READ_AHEAD_BYTES // load.dtype.itemsize, 0)
