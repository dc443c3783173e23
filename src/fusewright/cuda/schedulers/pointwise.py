"""Elementwise work: each thread takes a few vectors, a block apart."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.cuda.device import Device
from fusewright.cuda.schedulers.layout import Across, divide_across, merged
from fusewright.cuda.schedulers.vectors import (
    Vectors,
    choose_vectors,
    reads_in_flight,
    realign_tables,
    vectors_across_rows,
)
from fusewright.ir.scalar import Load
from fusewright.ir.symbolic import Axis, extent_of
from fusewright.kernel.form import Part, stride, typical_bytes
from fusewright.kernel.sizes import SizeClass
from fusewright.schedule.builder import ScheduleBuilder
from fusewright.schedule.nest import Loop

THREADS = 256
"""With fewer, the rate at which the GPU starts blocks is what limits a light kernel."""
BYTES_IN_FLIGHT = 32
"""With this many bytes being read by each thread, a full multiprocessor keeps memory busy."""
CACHED_BYTES = 64 * 1024
TABLE_USES = 2


def schedule_pointwise(schedule: ScheduleBuilder, device: Device) -> None:
    part, sizes = schedule.part, schedule.sizes
    if not part.axes:
        return
    vectors = choose_vectors(part, part.axes[-1], sizes, may_peel=True)
    outer, inner = list(part.axes[:-1]), part.axes[-1]
    if _stores_lane_by_lane(part):
        vectors = Vectors(inner, 1)
    elif spanning := vectors_across_rows(part, vectors, sizes):
        vectors, inner = spanning, schedule.merge(outer.pop(), inner)
    unroll = min(reads_in_flight(part, vectors.lanes, BYTES_IN_FLIGHT), 8)
    count = extent_of((*outer, inner))
    # Small work is over sooner if every multiprocessor has some.
    if isinstance(count, int) and count <= device.multiprocessors * 1024 * vectors.lanes:
        unroll = 1
    elif vectors.start is None and (axis := _repeats_a_table(part, outer, sizes)) is not None:
        outer[outer.index(axis)], copies = schedule.split(axis, TABLE_USES)
        schedule.bind(copies, Loop.UNROLL)
        unroll = max(unroll // TABLE_USES, 1)
    loop = merged(schedule, [*outer, vectors.apply(schedule, inner)])
    divide_across(schedule, loop, Across(THREADS, unroll))
    if inner is vectors.axis:
        realign_tables(schedule, vectors)


def _stores_lane_by_lane(part: Part) -> bool:
    """Such stores take an instruction for each lane, and coalesce if threads take neighbours."""
    steps = [None if x.combiner else stride(x, part.axes[-1]) for x in part.stores]
    # Several strided stores may fill each other's gaps.
    return set(steps) == {None} or (len(steps) == 1 and steps[0] not in (1, -1))


def _repeats_a_table(part: Part, outer: Sequence[Axis], sizes: SizeClass) -> Axis | None:
    """A large broadcast, such as rotary angles, does not stay in L1. Threads reuse their share."""
    tables = [
        x for x in part.find(Load) if part.axes[-1] in x.axes and typical_bytes(x) > CACHED_BYTES
    ]
    absent = (axis for axis in reversed(outer) if any(axis not in x.axes for x in tables))
    return next((x for x in absent if sizes.at_most(x.extent % TABLE_USES, 0)), None)
