"""Reductions and normalisations along the innermost axis.

A row that is swept more than once is held: in the registers of a few threads or of a block, else
in the shared memory of a block or a cluster. A row that fits nowhere is read again.
"""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.cuda.device import MAX_THREADS, WARP, Device
from fusewright.cuda.schedulers.layout import (
    Across,
    Along,
    divide_across,
    divide_along,
    fit_threads,
    merged,
)
from fusewright.cuda.schedulers.vectors import (
    Vectors,
    choose_vectors,
    reads_in_flight,
    realign_tables,
)
from fusewright.ir.rounding import ceil, power_of_two
from fusewright.ir.scalar import Scalar
from fusewright.ir.symbolic import extent_of, product
from fusewright.schedule import sweeps
from fusewright.schedule.builder import ScheduleBuilder
from fusewright.schedule.nest import Storage, swept_axes
from fusewright.schedule.rewrites import TwoPass

SMALLEST_BLOCK = 128
HELD_BYTES = 128
"""How many bytes of its registers one thread may fill with a row."""
REGISTER_THREADS = 512
REGISTER_VECTORS = 2048
"""Longer rows leave room for only one block, which cannot read while it computes."""
STAGED_BLOCKS = 4
"""With this many blocks on a multiprocessor, some always have reads in flight."""
STAGED_REGISTERS = 40
"""Roughly what a thread needs when its row is in shared memory."""
EXCHANGE_BYTES = 4096
"""Shared memory that is left for threads to merge their sums through."""
LOOP_COST = 0.15
"""The cost of one step of a loop along the row, where the work on one vector costs 1."""
STREAMING_THREADS = 256


def schedule_rows(schedule: ScheduleBuilder, device: Device) -> None:
    part, sizes = schedule.part, schedule.sizes
    swept = swept_axes(part)
    vectors = choose_vectors(part, part.axes[-1], sizes, may_peel=len(swept) == 1)
    count = vectors.count(sizes.bound(extent_of(swept)))
    row_count = product(axis.extent for axis in part.axes if axis not in swept)
    # Few rows of a length that one warp covers gain nothing from more threads.
    plenty = device.multiprocessors * MAX_THREADS // min(count, 4 * STREAMING_THREADS) * 4
    rows = (
        plenty
        if count <= 4 * WARP and not isinstance(row_count, int)
        else sizes.rough(row_count, plenty)
    )
    unroll = reads_in_flight(part, vectors.lanes)
    if sweeps.gains_from_holding(part, swept):
        held = TwoPass(tuple(swept)).apply(part, sizes)
        crossing = sweeps.crossing_values(held, swept)
        if along := _in_registers(crossing, vectors, count, rows, unroll, device):
            return _apply(schedule, vectors, along, rows, device, crossing, Storage.REGISTERS)
        loads = sweeps.streamed_loads(held, swept)
        vector_bytes = vectors.lanes * sum(load.dtype.itemsize for load in loads)
        if loads and (along := in_shared_memory(count, vector_bytes, rows, device)):
            return _apply(schedule, vectors, along, rows, device, loads, Storage.SCRATCH)
    along = _streaming(vectors, count, rows, unroll, device)
    _apply(schedule, vectors, along, rows, device)


def fewest_threads(vectors: Vectors) -> int:
    """Enough to use whole sectors of memory, and to take the ends of a peeled row in one step."""
    return 2 * vectors.lanes if vectors.start is not None else 8 if vectors.lanes > 1 else 4


def held_elements(crossing: Sequence[Scalar]) -> int:
    """For how many elements one thread can keep these values in registers."""
    # A value that is made from another takes its place, so the widest counts twice over at most.
    widths = [value.dtype.itemsize for value in crossing]
    return HELD_BYTES // max(min(sum(widths), 2 * max(widths, default=0) - 2), *widths, 1)


def in_shared_memory(
    count: int, vector_bytes: int, rows: int, device: Device, across: int = 1
) -> Along | None:
    if (usual := device.shared_bytes_for(STAGED_BLOCKS)) == 0:
        return None
    cluster = min(power_of_two(ceil(count * vector_bytes * across, usual)), device.largest_cluster)
    while 2 * cluster <= min(device.largest_cluster, 8) and rows * cluster < device.multiprocessors:
        cluster *= 2
    share = ceil(count, cluster)
    size = share * vector_bytes * across
    # A block of a cluster waits for the others, so a second block must fit beside it.
    if size > device.shared_bytes // (2 if cluster > 1 else 1) - EXCHANGE_BYTES:
        return None
    most = _staged_threads(size, rows * cluster, device) // across
    step = max(WARP // across, 1)
    unrolls = (1, 2, 3) if size <= usual else (1, 2, 3, 4)  # Fewer blocks need more reads each.
    options = [
        Along(threads, unroll, cluster, trips=ceil(share, threads * unroll))
        for threads in range(most, most * 5 // 8, -step)
        for unroll in unrolls
    ]
    along = min(options, key=lambda x: x.chunk * (x.trips or 1) * (1 + LOOP_COST / x.unroll))
    padded = along.threads * along.unroll * (along.trips or 1) * vector_bytes * across
    return along if padded <= device.shared_bytes - EXCHANGE_BYTES else None


def _staged_threads(size: int, blocks: int, device: Device) -> int:
    """The most threads that leave registers for as many blocks as shared memory has room for."""
    if blocks <= device.multiprocessors or size > device.shared_bytes // 3 - EXCHANGE_BYTES:
        return MAX_THREADS // 2
    threads = device.resident_threads(STAGED_REGISTERS) // STAGED_BLOCKS
    return threads if size <= device.shared_bytes_for(STAGED_BLOCKS) else threads + 2 * WARP


def _in_registers(
    crossing: Sequence[Scalar], vectors: Vectors, count: int, rows: int, unroll: int, device: Device
) -> Along | None:
    most = max(min(held_elements(crossing) // vectors.lanes, 16), 1)
    if rows <= device.multiprocessors:
        return fit_threads(count, range(1, most + 1), MAX_THREADS // 2, WARP) or _few_long(
            count, most, rows, device
        )
    if count > REGISTER_VECTORS:
        return None
    first = min(max(unroll, 2), most)
    unrolls = [first, *range(first - 1, first // 2, -1), *range(first + 1, most + 1)]
    return fit_threads(count, unrolls, REGISTER_THREADS, fewest_threads(vectors))


def _few_long(count: int, most: int, rows: int, device: Device) -> Along | None:
    """With multiprocessors to spare, a cluster holds a row in registers."""
    cluster = min(power_of_two(device.multiprocessors // rows + 1) // 2, device.largest_cluster, 8)
    along = fit_threads(ceil(count, cluster), range(1, most + 1), MAX_THREADS, WARP)
    return along and Along(along.threads, along.unroll, cluster)


def _streaming(vectors: Vectors, count: int, rows: int, unroll: int, device: Device) -> Along:
    if rows <= device.multiprocessors:
        along = fit_threads(count, range(1, unroll + 1), MAX_THREADS // 2, WARP) or _few_long(
            count, unroll, rows, device
        )
    else:
        unrolls = [
            unroll,
            *range(unroll - 1, unroll // 2, -1),
            *range(unroll + 1, min(2 * unroll, 16) + 1),
        ]
        along = fit_threads(count, unrolls, STREAMING_THREADS, fewest_threads(vectors))
    if along is not None:
        return along
    resident = device.multiprocessors * device.threads // STREAMING_THREADS
    partials = max(min(resident // rows, count // (STREAMING_THREADS * unroll)), 1)
    if partials <= 4:
        return Along(min(power_of_two(partials), 4) * STREAMING_THREADS, unroll, trips=None)
    return Along(STREAMING_THREADS, unroll, partials=partials, trips=None)


def _apply(
    schedule: ScheduleBuilder,
    vectors: Vectors,
    along: Along,
    rows: int,
    device: Device,
    staged: Sequence[Scalar] = (),
    storage: Storage | None = None,
) -> None:
    """With a `storage`, reductions take two passes, and `staged` is held between sweeps."""
    if storage is not None:
        schedule.two_pass(schedule.nest.swept)
    part = schedule.part
    columns = [axis for axis in part.axes[:-1] if axis in schedule.nest.swept]
    group = divide_along(schedule, merged(schedule, [*columns, vectors.apply(schedule)]), along)
    kept = [axis for axis in part.axes if axis not in schedule.nest.swept]
    if kept:
        threads = max(SMALLEST_BLOCK // along.threads, 1) if along.cluster == 1 else 1
        unroll = reads_in_flight(part, vectors.lanes) // along.unroll if along.trips == 1 else 1
        unroll = max(min(unroll, 4, rows // (threads * device.multiprocessors * 4)), 1)
        schedule.reorder(
            divide_across(schedule, merged(schedule, kept), Across(threads, unroll)), group
        )
    for value in staged:
        schedule.stage(value, storage or Storage.REGISTERS)
    realign_tables(schedule, vectors)
