"""Windows that overlap. A thread makes a small tile of results, so that it reads each element once.

With channels innermost, lanes lie along them and the tile along the sides of the image. In planes,
threads lie along a row and each takes a few rows, since vectors there would straddle the edges.
"""

from __future__ import annotations

from fusewright.cuda.device import MAX_REGISTERS, WARP, Device
from fusewright.cuda.schedulers.vectors import Vectors, choose_vectors
from fusewright.ir.symbolic import extent_of
from fusewright.kernel.stencils import Taps
from fusewright.schedule.builder import ScheduleBuilder
from fusewright.schedule.nest import Loop
from fusewright.schedule.stencils import unroll_tile

THREADS = 128
LANES = 4
RESULTS = 32
"""Of one thread, with channels innermost."""
ROWS = 16
"""Of one thread, in planes."""
RUN = 8 * WARP
"""Of one warp, along a signal with no other side."""
REGISTERS = 128
BUSY_THREADS = 512
"""Tiles shrink until each multiprocessor has this many threads."""
MANY_TAPS = 16
"""With more, a thread takes few lanes and a longer tile, to fit its rows of taps in registers."""


def schedule_stencil(schedule: ScheduleBuilder, device: Device) -> bool:
    part, sizes = schedule.part, schedule.sizes
    if part.reductions or (taps := Taps.of(part)) is None or taps.is_transposed(part):
        return False
    if any(store.lookups or store.combiner for store in part.stores):
        return False
    busy = device.multiprocessors * BUSY_THREADS
    spare = sizes.rough(extent_of(part.axes) // busy, 2 * RESULTS)
    *outer, inner = taps.in_memory_order(part)
    loops = {axis: axis for axis in outer}
    sliding = [axis for axis in reversed(outer) if axis in taps.sliding]
    if inner not in taps.sliding:
        widest = choose_vectors(part, inner, sizes, may_peel=False).lanes
        lanes = min(widest, LANES // 2 if len(taps.loads) > MANY_TAPS else LANES)
        results = min(RESULTS, spare) // lanes
        tile = [min(results, 7 if len(taps.loads) > MANY_TAPS else 4), 2 if results >= 8 else 1]
        last = [Vectors(inner, lanes).apply(schedule)]
    elif sliding or sizes.at_most(inner.extent, RUN - 1):
        tile, last = [min(ROWS, spare)], [inner]
    else:
        runs, within = schedule.split(inner, RUN)
        copies, threads = schedule.split(within, WARP)
        schedule.bind(copies, Loop.UNROLL)
        tile, last = [], [runs, threads]
    for axis, length in zip(sliding, tile, strict=False):
        loops[axis] = unroll_tile(schedule, axis, length)
    schedule.reorder(*loops.values(), *last)
    for loop in (*loops.values(), *last):
        schedule.bind(loop, Loop.GRID)
    schedule.spread(THREADS)
    schedule.jam()
    # Left to itself the compiler starts every read at once, and few threads then fit.
    registers = REGISTERS * (2 if len(taps.loads) > MANY_TAPS else 1)
    schedule.occupy(device.resident_threads(min(registers, MAX_REGISTERS)) // THREADS)
    return True
