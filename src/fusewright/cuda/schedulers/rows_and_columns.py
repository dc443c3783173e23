"""Reductions along rows and along columns in one pass, as in the gradient of a norm.

The grid is persistent. Each thread keeps the same columns for all of its rows and sums them in
registers, and later rows are read ahead, since few blocks fit beside those registers.
"""

from __future__ import annotations

import math

from fusewright.cuda.device import MAX_REGISTERS, VECTOR_BYTES, Device
from fusewright.cuda.schedulers.layout import (
    Across,
    Along,
    divide_across,
    divide_along,
    fit_threads,
    merged,
)
from fusewright.cuda.schedulers.rows import EXCHANGE_BYTES, fewest_threads
from fusewright.cuda.schedulers.vectors import Vectors, choose_vectors
from fusewright.ir.rounding import ceil
from fusewright.ir.scalar import Load, Reduce
from fusewright.ir.symbolic import extent_of
from fusewright.schedule import sweeps
from fusewright.schedule.builder import ScheduleBuilder
from fusewright.schedule.nest import Loop, Storage, swept_axes

SMALLEST_BLOCK = 256
ELEMENTS = 16
"""How many columns a thread usually takes. Their sums and one row fill its `USUAL` registers."""
# A thread keeps its column sums in registers, so its columns decide how many threads fit.
USUAL = 128
LIGHT = 80
"""The registers of a thread with half as many columns."""
PAIRED = 168
"""The registers of a thread that holds two rows, which then share their waits."""
HEAVY = MAX_REGISTERS
"""The registers of a thread with twice as many columns, where a row needs a large cluster."""
WAVE_COST = 0.05
BYTES_AHEAD = 96 * 1024
"""A multiprocessor reads this far ahead, to cover the latency of memory."""


def schedule_rows_and_columns(schedule: ScheduleBuilder, device: Device) -> None:
    part, sizes = schedule.part, schedule.sizes
    swept = swept_axes(part)
    kept = [axis for axis in part.axes if axis not in swept]
    vectors = choose_vectors(part, part.axes[-1], sizes, may_peel=len(swept) == len(kept) == 1)
    count = vectors.count(sizes.bound(extent_of(swept)))
    sums = sum(x.dtype.itemsize for r in part.find(Reduce) if r.over != swept for x in r.operands)
    most = max(min(ELEMENTS * 8 // max(sums, 8) // vectors.lanes, 8), 1)
    along = _along(count, most, vectors, device)
    if along.partials == 1:
        schedule.two_pass(swept)
        part = schedule.part
    threads = (
        max(SMALLEST_BLOCK // along.threads, 1)
        if along.chunk == along.threads * along.unroll
        else 1
    )
    unroll = 1 if vectors.start is not None else max(min(most // along.unroll, 4), 1)
    block = threads * along.threads
    resident = max(round(device.resident_threads(USUAL) / block - 0.1), 1)
    if along.unroll > most:
        resident, unroll = 1, 2 if vectors.start is None and vectors.lanes > 4 else 1
    elif 2 * unroll * along.unroll <= most:
        resident = max(device.resident_threads(LIGHT) // block, 1)
    elif resident * block <= device.resident_threads(PAIRED) and vectors.start is None:
        unroll *= 2
    blocks = max(device.resident_clusters(along.cluster) * resident // along.partials, 1)
    rows = sizes.rough(extent_of(kept), blocks * threads * unroll * 4)
    blocks = ceil(rows, threads * unroll * 4)
    if vectors.start is not None:
        # Rows a multiple of the lanes apart are aligned alike, so a thread keeps its columns.
        period = vectors.lanes // math.gcd(vectors.lanes, threads)
        blocks = _fullest_waves(blocks, period)

    columns = [axis for axis in part.axes[:-1] if axis in swept]
    group = divide_along(schedule, merged(schedule, [*columns, vectors.apply(schedule)]), along)
    schedule.reorder(
        divide_across(schedule, merged(schedule, kept), Across(threads, unroll, blocks)), group
    )
    streamed = sweeps.streamed_loads(part, swept)
    row_bytes = (
        vectors.lanes
        * along.unroll
        * unroll
        * schedule.nest.threads
        * sum(x.dtype.itemsize for x in streamed)
    )
    copies = all(
        load.dtype.itemsize * vectors.lanes >= VECTOR_BYTES // 4 and not load.lookups
        for load in streamed
    )
    distance = min(
        ceil(BYTES_AHEAD, max(row_bytes, 1) * resident),
        4,
        (device.shared_bytes - 2 * EXCHANGE_BYTES) // (max(row_bytes, 1) * resident) - 1,
    )
    for load in part.find(Load):
        if load in streamed and copies and distance > 0:
            schedule.stage(load, Storage.SCRATCH)
        elif load.axes & swept:
            schedule.stage(load, Storage.REGISTERS)
    for loop in schedule.nest.bound(Loop.SERIAL, swept=False):
        schedule.prefetch(loop, max(distance, 1))
    schedule.occupy(resident)


def _fullest_waves(resident: int, period: int) -> int:
    """A multiple of `period` that leaves few places idle. Each further wave adds partial sums."""

    def efficiency(blocks: int) -> float:
        waves = ceil(blocks, resident)
        return blocks / (waves * resident) - WAVE_COST * waves

    return max(range(period, 4 * resident + period + 1, period), key=efficiency)


def _along(count: int, most: int, vectors: Vectors, device: Device) -> Along:
    threads = device.resident_threads(USUAL)
    if ceil(count, most * threads) == 2 and vectors.start is None:
        threads = device.resident_threads(PAIRED)
    cluster = ceil(count, most * threads)
    # Blocks wait for each other once a row, which 16-bit rows have less time for.
    if cluster <= min(device.largest_cluster, 8 if vectors.lanes <= 4 else 4):
        unrolls = range(most, 0, -1)
        along = fit_threads(ceil(count, cluster), unrolls, threads, fewest_threads(vectors))
        assert along is not None
        return Along(along.threads, along.unroll, cluster)
    # Where the row fits nowhere, blocks take a strip of it each, and a later launch reads it again.
    strips = Along(SMALLEST_BLOCK, most, partials=ceil(count, most * SMALLEST_BLOCK))
    return _heavy(count, most, vectors, device) or strips


def _heavy(count: int, most: int, vectors: Vectors, device: Device) -> Along | None:
    """The largest cluster that keeps threads and device full, with no fewer running at once."""
    threads = device.resident_threads(HEAVY)
    # Peeled rows are not paired, which leaves registers for more columns.
    fewest = ceil(count, (2 * most + (vectors.start is not None)) * threads)
    for cluster in range(device.largest_cluster, fewest - 1, -1):
        unroll = ceil(count, cluster * threads)
        if 2 * unroll > 3 * most and (running := device.resident_clusters(cluster)):
            is_full = 4 * running * cluster >= 3 * device.multiprocessors
            if is_full and running >= device.resident_clusters(fewest):
                return Along(threads, unroll, cluster)
    return None
