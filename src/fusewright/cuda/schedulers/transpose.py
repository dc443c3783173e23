"""Transposes: a block reads a tile in the order of the inputs and writes it in the outputs'."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from fusewright.cuda.schedulers.layout import ceil, power_of_two
from fusewright.cuda.schedulers.tiles import copy_tile, tile_loops
from fusewright.cuda.schedulers.vectors import choose_vectors, consecutive_accesses, widest_lanes
from fusewright.ir import scalar
from fusewright.ir.scalar import Buffer, Load, Memory, Scalar
from fusewright.ir.symbolic import Axis, Int, known_divisor, product
from fusewright.kernel import sweeps
from fusewright.kernel.form import Access, Part, Store, fastest_axis, store, stride
from fusewright.kernel.schedule import Schedule
from fusewright.kernel.sizes import SizeClass

SIDE = 64
RAGGED = (64, 128, False)
MOST_THREADS = 256
LONGEST_WHOLE_SIDE = 192
"""An axis up to this long is not cut, so that its tiles are single runs of memory."""
SMALLEST_TRANSPOSE = 16384
MOST_SHARED_BYTES = 40 * 1024


@dataclass(frozen=True)
class _Side:
    axis: Axis
    length: int
    lanes: int
    is_run: bool = False
    """Whether the tile is one run of memory in this order, so that vectors may span its rows."""


def schedule_transpose(part: Part, sizes: SizeClass) -> list[Schedule] | None:
    if len(part.axes) < 2 or any(s.lookups or s.combiner for s in part.stores):
        return None
    crossing = _crossing_axes(part)
    if crossing is None or sizes.at_most(product(x.extent for x in part.axes), SMALLEST_TRANSPOSE):
        return None
    read, written = crossing
    crossed = [x for x in part.accesses if written in x.axes and stride(x, read) == 1]
    early = [s for s in part.stores if s in crossed]
    late = [s for s in part.stores if s not in early]
    handed = _handed_over(part, late, crossed, read, written)
    if not late or not handed:
        return None
    first = Part(part.axes, (*early, *(store(_UNPLACED, 0, x, part.axes) for x in handed)))
    second = Part(part.axes, tuple(late)).rewritten(
        known={x: scalar.constant(0, x.dtype) for x in handed}
    )
    lengths = _tile_lengths(read, written, sizes)
    start = None
    if (
        choose_vectors(second, written, sizes, may_peel=False).lanes == 1
        and lengths[written] == lengths[read] == SIDE
    ):
        lengths = {read: RAGGED[0], written: RAGGED[1]}
        start = late[0].index if RAGGED[2] else None
    sides = [
        _side(first, read, written, lengths, sizes),
        _side(second, written, read, lengths, sizes),
    ]
    index, size = _tile_layout(*sorted(sides, key=lambda side: (not side.is_run, side.lanes > 1)))
    if size * sum(value.dtype.itemsize for value in handed) > MOST_SHARED_BYTES * 2:
        return None
    tiles = {x: Buffer(f"tile{n}", x.dtype, size, Memory.SHARED) for n, x in enumerate(handed)}
    first = Part(
        part.axes, (*early, *(store(tile, index, x, part.axes) for x, tile in tiles.items()))
    )
    second = Part(part.axes, tuple(late)).rewritten(
        known={x: scalar.load(t, index) for x, t in tiles.items()}
    )
    elements = lengths[read] * lengths[written]
    threads = min(
        max(power_of_two(ceil(elements, 4 * max(side.lanes for side in sides) * 2) + 1), 128),
        MOST_THREADS,
    )
    phases = []
    for phase, side, other in ((first, sides[0], sides[1]), (second, sides[1], sides[0])):
        schedule = Schedule(phase, sizes)
        loops = tile_loops(schedule, lengths)
        copy_tile(
            schedule,
            loops[other.axis],
            loops[side.axis],
            side.lanes,
            threads,
            is_run=side.is_run,
            start=start if phase is second else None,
        )
        phases.append(schedule)
    return phases


_UNPLACED = Buffer("tile", scalar.TRUE.dtype, 0, Memory.SHARED)


def _crossing_axes(part: Part) -> tuple[Axis, Axis] | None:
    """The axes along which some read and some store are consecutive, if they differ."""
    for load, result in itertools.product(part.find(Load), part.stores):
        read, written = fastest_axis(load), fastest_axis(result)
        if read is None or written is None or read is written or stride(load, read) != 1:
            continue
        if stride(load, written) not in (None, 0, 1, -1):
            return read, written
    return None


def _handed_over(
    part: Part, late: list[Store], crossed: list[Access], read: Axis, written: Axis
) -> list[Scalar]:
    """The values that are computed in the order of the inputs, and cross through shared memory."""
    is_early: dict[Scalar, bool | None] = {}
    for node in scalar.walk(late, lambda n: isinstance(n, Load)):
        if isinstance(node, Load):
            is_early[node] = True if node in crossed else False if written in node.axes else None
        else:
            votes = {is_early[operand] for operand in node.operands} - {None}
            is_early[node] = all(votes) and node not in late if votes else None
    frontier = [
        n
        for n in scalar.walk(late, lambda n: is_early[n] is not False and n not in late)
        if is_early[n]
    ]
    return sweeps.narrowest(frontier, part, frozenset([read]))


def _tile_lengths(read: Axis, written: Axis, sizes: SizeClass) -> dict[Axis, int]:
    lengths = dict.fromkeys((read, written), SIDE)
    whole = {
        x: x.extent for x in lengths if isinstance(x.extent, int) and x.extent <= LONGEST_WHOLE_SIDE
    }
    if whole:
        short = min(whole, key=whole.__getitem__)
        other = written if short is read else read
        lengths[short] = whole[short]
        lengths[other] = max(
            power_of_two(ceil(SIDE * SIDE, whole[short])), SIDE // 2 if whole[short] > 128 else SIDE
        )
        if isinstance(other.extent, int) and other.extent < lengths[other]:
            lengths[other] = other.extent
    return lengths


def _side(part: Part, axis: Axis, other: Axis, lengths: dict[Axis, int], sizes: SizeClass) -> _Side:
    lanes = choose_vectors(part, axis, sizes, may_peel=False).lanes
    accesses = consecutive_accesses(part, axis)
    widest = widest_lanes(accesses) if accesses else 1
    if lanes < widest and lengths[axis] == axis.extent and lengths[other] % widest == 0:
        starts = (x.index - other * axis.extent - axis + sizes.skew(x.buffer, 16) for x in accesses)
        if all(stride(x, other) == axis.extent for x in accesses) and all(
            known_divisor(x) % widest == 0 for x in starts
        ):
            return _Side(axis, lengths[axis], widest, is_run=True)
    return _Side(axis, lengths[axis], lanes)


def _tile_layout(along: _Side, across: _Side) -> tuple[Int, int]:
    """The tile runs along one side. Gaps put the rows of the other's vectors in different banks."""
    row, column = across.axis % across.length, along.axis % along.length
    keeps_vectors = across.lanes * along.length % along.lanes == 0
    gap = max(along.lanes, across.lanes, 2) if along.length % 2 == 0 and keeps_vectors else 0
    size = across.length * along.length + gap * ceil(across.length, across.lanes)
    return row * along.length + column + gap * (row // across.lanes), size
