"""Rows too short and too odd for vectors. A block moves a run of them through shared memory."""

from __future__ import annotations

from fusewright.cuda.device import VECTOR_BYTES, Device
from fusewright.cuda.schedulers.layout import ceil, power_of_two
from fusewright.cuda.schedulers.tiles import copy_tile, tile_loops
from fusewright.cuda.schedulers.vectors import choose_vectors, consecutive_accesses, widest_lanes
from fusewright.ir import scalar
from fusewright.ir.scalar import TRUE, Buffer, Load, Memory, Scalar
from fusewright.ir.symbolic import known_divisor
from fusewright.kernel import sweeps
from fusewright.kernel.form import Access, Part, Store, store, stride
from fusewright.kernel.schedule import Loop, Schedule, Storage, swept_axes
from fusewright.kernel.sizes import SizeClass

THREADS = 128
ELEMENTS = 16
"""Of one row that a thread takes, where the row is longer."""
TILE_BYTES = 8192
MOST_SHARED_BYTES = 48 * 1024


def schedule_short_rows(part: Part, sizes: SizeClass, device: Device) -> list[Schedule] | None:
    if len(part.axes) < 2 or swept_axes(part) != {part.axes[-1]}:
        return None
    *_, row, column = part.axes
    accesses, length = consecutive_accesses(part, column), column.extent
    if not accesses or not isinstance(length, int):
        return None
    lanes = widest_lanes(accesses)
    if (
        choose_vectors(part, column, sizes, may_peel=True).lanes * 2 > lanes
        or length > 32 * ELEMENTS
    ):
        return None

    def is_run(access: Access) -> bool:
        start = access.index - row * length - column + sizes.skew(access.buffer, VECTOR_BYTES)
        is_plain = access.mask is TRUE and not access.lookups
        adds = isinstance(access, Store) and access.combiner is not None
        is_dense = stride(access, row) == length and known_divisor(start) % lanes == 0
        return is_plain and is_dense and not adds

    runs = list(filter(is_run, accesses))
    team = power_of_two(ceil(length, ELEMENTS + ELEMENTS // 4))
    row_bytes = length * sum(x.dtype.itemsize for x in runs)
    unroll = max(min(TILE_BYTES * team // (THREADS * length * VECTOR_BYTES // lanes), 8), 1)
    rows = THREADS // team * unroll
    if (
        not runs
        or rows % lanes
        or rows * row_bytes > MOST_SHARED_BYTES
        or sizes.at_most(row.extent, rows * device.multiprocessors // 8)
    ):
        return None

    index = row % rows * length + column
    tiles = {
        x: Buffer(f"tile{n}", x.dtype, rows * length, Memory.SHARED) for n, x in enumerate(runs)
    }
    reads = {x: scalar.load(tile, index) for x, tile in tiles.items()}
    staged: dict[Scalar, Scalar] = {x: reads[x] for x in runs if isinstance(x, Load)}
    stores = tuple(
        store(tiles[s], index, s.value, s.axes) if s in tiles else s for s in part.stores
    )
    compute = sweeps.with_two_pass_moments(
        Part(part.axes, stores).rewritten(known=staged), frozenset([column])
    )
    inward = tuple(store(tiles[x], index, x, part.axes) for x in runs if isinstance(x, Load))
    outward = tuple(
        store(x.buffer, x.index, reads[x], x.axes) for x in runs if isinstance(x, Store)
    )

    def copying(stores: tuple[Store, ...]) -> list[Schedule]:
        if not stores:
            return []
        schedule = Schedule(Part(part.axes, stores), sizes)
        loops = tile_loops(schedule, {row: rows, column: length})
        copy_tile(schedule, loops[row], loops[column], lanes, THREADS, is_run=True)
        return [schedule]

    schedule = Schedule(compute, sizes)
    within = tile_loops(schedule, {row: rows, column: length})[row]
    _, threads = schedule.split(within, THREADS // team)
    # A thread takes consecutive elements: rows of odd length then start in different banks.
    members, elements = schedule.split(column, team, inner=False)
    for loop, kind in ((threads, Loop.THREAD), (members, Loop.THREAD), (elements, Loop.UNROLL)):
        schedule.bind(loop, kind)
    for value in sweeps.crossing_values(compute, schedule.swept):
        schedule.stage(value, Storage.REGISTERS)
    return [*copying(inward), schedule, *copying(outward)]
