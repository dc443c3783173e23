"""Scans. Along the innermost axis a team shares each row; otherwise each thread takes a column."""

from __future__ import annotations

from fusewright.cuda.device import MAX_THREADS, Device
from fusewright.cuda.schedulers.layout import (
    Across,
    Along,
    ceil,
    divide_across,
    divide_along,
    merged,
    power_of_two,
)
from fusewright.cuda.schedulers.vectors import choose_vectors, reads_in_flight
from fusewright.ir.scalar import Scan
from fusewright.ir.symbolic import product
from fusewright.kernel.form import Part
from fusewright.kernel.schedule import Schedule
from fusewright.kernel.sizes import SizeClass

THREADS = 128


def chunk_length(part: Part, sizes: SizeClass, device: Device) -> int | None:
    """Chunks cost a second read and two more launches, so only long scans of few rows take them."""
    (scan,) = part.find(Scan)
    along, *others = scan.order
    is_inner = along is part.axes[-1]
    length, rows = (
        (4096, device.multiprocessors) if is_inner else (128, device.multiprocessors * 256)
    )
    if others or sizes.at_most(along.extent, 16 * length):
        return None
    return (
        length
        if sizes.at_most(product(x.extent for x in part.axes if x is not along), rows)
        else None
    )


def schedule_scan(part: Part, sizes: SizeClass, device: Device) -> Schedule:
    schedule, (scan, *_) = Schedule(part, sizes), part.find(Scan)
    order = scan.order
    kept = [axis for axis in part.axes if axis not in scan.over]
    vectors = choose_vectors(part, part.axes[-1], sizes, may_peel=False)
    is_inner = part.axes[-1] is order[-1]
    length = sizes.rough(product(axis.extent for axis in order), 1 << 16)
    rows = sizes.rough(product(axis.extent for axis in kept), device.multiprocessors * MAX_THREADS)
    lanes = 1
    if is_inner or part.axes[-1] in kept:
        (order if is_inner else kept)[-1], lanes = vectors.apply(schedule), vectors.lanes
    unroll = min(reads_in_flight(part, lanes), 4)
    if is_inner:
        most = MAX_THREADS // 2 if rows <= device.multiprocessors else THREADS
        threads = min(power_of_two(ceil(length, lanes * unroll)), most)
    else:
        # Too few columns to fill the device: threads share each one as well.
        spare = device.multiprocessors * MAX_THREADS * lanes // (4 * rows)
        threads = min(power_of_two(spare + 1) // 2 or 1, power_of_two(ceil(length, unroll)))
        threads = min(threads, THREADS if kept else MAX_THREADS // 2)
    along = Along(
        threads, min(unroll, ceil(length, threads * (lanes if is_inner else 1))), trips=None
    )
    team = divide_along(schedule, merged(schedule, order), along)
    if kept:
        others = divide_across(schedule, merged(schedule, kept), Across(max(THREADS // threads, 1)))
        schedule.reorder(*((others, team) if is_inner else (team, others)))
    return schedule
