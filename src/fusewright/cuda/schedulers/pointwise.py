"""Elementwise work: each thread takes a few vectors, a block apart."""

from __future__ import annotations

from fusewright.cuda.device import Device
from fusewright.cuda.schedulers.layout import Across, divide_across, merged
from fusewright.cuda.schedulers.vectors import choose_vectors, reads_in_flight, vectors_across_rows
from fusewright.kernel.form import Part
from fusewright.kernel.schedule import Schedule
from fusewright.kernel.sizes import SizeClass

THREADS = 128
BYTES_IN_FLIGHT = 32
"""For each thread. With nothing to wait for but memory, a full multiprocessor needs no more."""


def schedule_pointwise(part: Part, sizes: SizeClass, device: Device) -> Schedule:
    schedule = Schedule(part, sizes)
    if not part.axes:
        return schedule
    vectors = choose_vectors(part, part.axes[-1], sizes, may_peel=True)
    outer, inner = list(part.axes[:-1]), part.axes[-1]
    if vectors.start is None and (spanning := vectors_across_rows(part, vectors, sizes)):
        vectors, inner = spanning, schedule.merge(outer.pop(), inner)
    loop = merged(schedule, [*outer, vectors.apply(schedule, inner)])
    unroll = min(reads_in_flight(part, vectors.lanes, BYTES_IN_FLIGHT), 8)
    # Small work is over sooner if every multiprocessor has some.
    if isinstance(loop.extent, int) and loop.extent <= device.multiprocessors * 1024:
        unroll = 1
    divide_across(schedule, loop, Across(THREADS, unroll))
    return schedule
