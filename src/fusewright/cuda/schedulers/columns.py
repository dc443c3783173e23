"""Reductions and normalisations over outer or middle axes. Lanes lie along an axis that is kept."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.cuda.device import MAX_THREADS, WARP, Device
from fusewright.cuda.schedulers.layout import Across, Along, divide_across, divide_along, merged
from fusewright.cuda.schedulers.rows import held_elements, in_shared_memory
from fusewright.cuda.schedulers.vectors import Vectors, choose_vectors, reads_in_flight
from fusewright.ir.rounding import ceil, power_of_two
from fusewright.ir.scalar import Scalar
from fusewright.ir.symbolic import extent_of
from fusewright.kernel.form import Part
from fusewright.schedule import sweeps
from fusewright.schedule.builder import ScheduleBuilder
from fusewright.schedule.nest import Storage, swept_axes
from fusewright.schedule.rewrites import TwoPass

THREADS = 256
HELD_ROWS = 16
"""A thread should hold this many rows of its columns, to spread the cost of merging them."""
LEAST_STEPS = 8
WHOLE_WIDTH = 128
"""Up to this many vectors, a block takes all of the innermost axis and reads one run of memory."""


def schedule_columns(schedule: ScheduleBuilder, device: Device) -> None:
    part, sizes = schedule.part, schedule.sizes
    swept = swept_axes(part)
    vectors = choose_vectors(part, part.axes[-1], sizes, may_peel=False)
    length = sizes.bound(extent_of(swept))
    resident = device.multiprocessors * device.threads
    kept = sizes.rough(
        extent_of(x for x in part.axes if x not in swept) // vectors.lanes, 2 * resident
    )
    inner = vectors.axis.extent // vectors.lanes
    width = sizes.bound(inner) if sizes.at_most(inner, WHOLE_WIDTH) else None
    unroll = reads_in_flight(part, vectors.lanes)
    if sweeps.gains_from_holding(part, swept):
        held = TwoPass(tuple(swept)).apply(part, sizes)
        crossing = sweeps.crossing_values(held, swept)
        if layout := _in_registers(crossing, vectors, length, kept * vectors.lanes, device):
            return _apply(schedule, *layout, None, crossing, Storage.REGISTERS)
        narrowest = _fewest_across(vectors.lanes, kept)
        loads = sweeps.streamed_loads(held, swept)
        vector_bytes = vectors.lanes * sum(load.dtype.itemsize for load in loads)
        staged = in_shared_memory(length, vector_bytes, ceil(kept, narrowest), device, narrowest)
        # Merging every lane across a cluster costs more than reading the columns again.
        if loads and staged and staged.cluster == 1:
            return _apply(
                schedule, vectors, staged, Across(narrowest), None, loads, Storage.SCRATCH
            )
    # Without shared memory, threads cannot merge their sums.
    if length <= 2 * unroll or (kept >= resident and width is None) or not device.shared_bytes:
        # Each thread has a column to itself.
        trips = ceil(length, 2 * unroll) if length > 2 * unroll else 1
        along = Along(1, min(ceil(length, trips), 16), trips=None)
        rows = max(unroll // along.unroll, 1) if kept >= resident else 1
        return _apply(schedule, vectors, along, Across(THREADS // 2, rows), None)
    across = Across(width or (WARP if vectors.lanes > 2 else 2 * WARP))
    # Small work is bound by latency: many threads take a few steps each, in one launch.
    is_small = length <= MAX_THREADS * unroll and kept * length <= 4 * resident
    if is_small:
        if _states(part):
            # Merging such states is costly, and each lane is merged by itself.
            kept, vectors = kept * vectors.lanes, Vectors(vectors.axis, 1)
        across, width = Across(min(8 if length <= 2048 else 4, power_of_two(kept))), None
    threads = min(
        (MAX_THREADS if is_small else THREADS) // across.threads, power_of_two(ceil(length, unroll))
    )
    if not is_small:
        # Merging across threads is costly, so short columns are shared only to fill the device.
        needed = max(ceil(resident // 2, kept), ceil(length, LEAST_STEPS * unroll))
        threads = min(threads, power_of_two(needed))
    blocks = ceil(kept, across.threads)
    # The partial results are made in one wave of blocks, and states leave room for fewer.
    wave = device.multiprocessors * MAX_THREADS if _states(part) else resident
    partials = min(wave // THREADS // blocks, length // (threads * unroll * 4))
    along = Along(
        threads,
        min(unroll, ceil(length, threads)),
        partials=partials if partials > 1 and not is_small else 1,
        trips=None,
    )
    if threads * across.threads < THREADS // 2:
        across, width = Across(THREADS // threads), None
    return _apply(schedule, vectors, along, across, width)


def _states(part: Part) -> int:
    """How many reductions carry several values, as a mean with its variance does."""
    return sum(len(reduction.operands) > 1 for reduction in part.reductions)


def _fewest_across(lanes: int, vectors: int) -> int:
    """Enough threads side by side to use whole sectors of memory."""
    return min(WARP // min(lanes, 8), power_of_two(vectors))


def _in_registers(
    crossing: Sequence[Scalar], widest: Vectors, length: int, columns: int, device: Device
) -> tuple[Vectors, Along, Across] | None:
    """Each lane is merged across threads, so a thread takes many rows of few lanes if it can."""
    values, lanes = held_elements(crossing), widest.lanes
    while lanes > 2 and values // lanes < min(length, HELD_ROWS):
        lanes //= 2
    most = max(min(values // lanes, 2 * HELD_ROWS), 1)
    threads = 1 if 2 * length <= 3 * most else power_of_two(ceil(length, most))
    across = _fewest_across(lanes, ceil(columns, lanes))
    if threads * across > 2 * THREADS or not device.shared_bytes:
        return None
    along = Along(threads, ceil(length, threads))
    return Vectors(widest.axis, lanes), along, Across(max(THREADS // threads, across))


def _apply(
    schedule: ScheduleBuilder,
    vectors: Vectors,
    along: Along,
    across: Across,
    width: int | None,
    staged: Sequence[Scalar] = (),
    storage: Storage | None = None,
) -> None:
    """With a `storage`, reductions take two passes, and `staged` is held between sweeps."""
    if storage is not None:
        schedule.two_pass(schedule.nest.swept)
    part = schedule.part
    inner = vectors.apply(schedule)
    kept = [axis for axis in part.axes[:-1] if axis not in schedule.nest.swept]
    columns = merged(schedule, [*kept, inner if width is None else schedule.pad(inner, width)])
    group = divide_along(
        schedule, merged(schedule, [x for x in part.axes if x in schedule.nest.swept]), along
    )
    schedule.reorder(group, divide_across(schedule, columns, across))
    if not staged and (states := _states(part)):
        # The last merge runs once, so it must not decide how many registers the whole kernel gets.
        schedule.occupy(max(MAX_THREADS // schedule.nest.threads // states, 1))
    for value in staged:
        schedule.stage(value, storage or Storage.REGISTERS)
