"""Scans. Along the innermost axis a group shares each row; otherwise each thread takes a column."""

from __future__ import annotations

from fusewright.cuda.device import MAX_THREADS, WARP, Device
from fusewright.cuda.schedulers.layout import Across, Along, divide_across, divide_along, merged
from fusewright.cuda.schedulers.vectors import Vectors, choose_vectors, reads_in_flight
from fusewright.ir.rounding import ceil, power_of_two
from fusewright.ir.scalar import Scan
from fusewright.ir.symbolic import extent_of, product
from fusewright.kernel.form import Part
from fusewright.kernel.sizes import SizeClass
from fusewright.schedule.builder import ScheduleBuilder

THREADS = 256
"""Most other kernels have blocks of this size, so a scan can share a launch with them."""
GROUP_THREADS = 128
SHARED_COLUMN_LANES = 2
"""Threads that share columns exchange each lane, so each takes many rows of few lanes."""


def chunk_length(part: Part, sizes: SizeClass, device: Device) -> int | None:
    """Chunks cost a second read and two more launches, so only long scans of few rows take them."""
    (scan,) = part.find(Scan)
    along, *others = scan.order
    is_inner = along is part.axes[-1]
    length, rows = (
        (4096, device.multiprocessors) if is_inner else (128, device.multiprocessors * 64)
    )
    if others or sizes.at_most(along.extent, 16 * length):
        return None
    return (
        length
        if sizes.at_most(product(x.extent for x in part.axes if x is not along), rows)
        else None
    )


def schedule_scan(schedule: ScheduleBuilder, device: Device) -> None:
    part, sizes = schedule.part, schedule.sizes
    scan, *_ = part.find(Scan)
    order = scan.order
    kept = [axis for axis in part.axes if axis not in scan.over]
    vectors = choose_vectors(part, part.axes[-1], sizes, may_peel=False)
    length = sizes.rough(extent_of(order), 1 << 16)
    rows = sizes.rough(extent_of(kept), device.multiprocessors * MAX_THREADS)
    if is_inner := part.axes[-1] is order[-1]:
        along, across = _for_rows(part, vectors.lanes, length, rows, device)
        order[-1] = vectors.apply(schedule)
    else:
        lanes = vectors.lanes if part.axes[-1] in kept else 1
        if rows < device.multiprocessors * MAX_THREADS:
            lanes = min(lanes, SHARED_COLUMN_LANES if rows > device.multiprocessors * 16 else 1)
        along, across = _for_columns(part, lanes, length, rows, device)
        if lanes > 1:
            kept[-1] = Vectors(vectors.axis, lanes).apply(schedule)
    group = divide_along(schedule, merged(schedule, order), along)
    if kept:
        others = divide_across(schedule, merged(schedule, kept), across)
        schedule.reorder(*((others, group) if is_inner else (group, others)))


def _for_rows(
    part: Part, lanes: int, length: int, rows: int, device: Device
) -> tuple[Along, Across]:
    unroll = min(reads_in_flight(part, lanes), 4)
    threads = min(power_of_two(ceil(length, lanes * unroll)), GROUP_THREADS)
    if rows <= device.multiprocessors:  # Bound by latency, so each thread takes little.
        threads = min(power_of_two(ceil(length, lanes)), 2 * THREADS)
    along = Along(threads, min(unroll, ceil(length, threads * lanes)), trips=None)
    return along, Across(max(THREADS // threads, 1))


def _for_columns(
    part: Part, lanes: int, length: int, columns: int, device: Device
) -> tuple[Along, Across]:
    """If the columns are too few to fill the device, threads share each one as well."""
    vectors, unroll = ceil(columns, lanes), reads_in_flight(part, lanes)
    narrowest = min(WARP if vectors >= WARP * device.multiprocessors else 8, power_of_two(vectors))
    spare = power_of_two(device.multiprocessors * 2 * THREADS // vectors + 1) // 2 or 1
    threads = min(spare, power_of_two(ceil(length, 4)), THREADS // narrowest)
    along = Along(threads, min(unroll, ceil(length, threads)), trips=None)
    return along, Across(max(THREADS // threads, narrowest))
