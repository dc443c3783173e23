"""Transposes: a block reads a tile in the order of the inputs and writes it in the outputs'."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from fusewright.cuda.device import VECTOR_BYTES, Device
from fusewright.cuda.schedulers.tiles import copy_tile, tile_loops
from fusewright.cuda.schedulers.vectors import (
    Vectors,
    choose_vectors,
    consecutive_accesses,
    widest_lanes,
)
from fusewright.ir import scalar
from fusewright.ir.layout import flatten
from fusewright.ir.rounding import ceil, power_of_two
from fusewright.ir.scalar import Load, Scalar
from fusewright.ir.symbolic import Axis, Int, extent_of, known_divisor
from fusewright.kernel.form import Access, Part, Store, fastest_axis, stride
from fusewright.kernel.sizes import SizeClass
from fusewright.schedule import sweeps
from fusewright.schedule.builder import ScheduleBuilder
from fusewright.schedule.rewrites import CacheRead

SIDE = 64
STEP = 16
"""A side of a tile is cut to a multiple of this, so that it holds whole vectors of any width."""
SECTOR_BYTES = 32
SMALL_ELEMENT_LANES = 8
FEW_TILES = 16
MOST_THREADS = 256
LONGEST_RUN = 192
"""An odd axis up to this long is not cut, so that its tiles are single runs of memory."""
SMALLEST_TRANSPOSE = 16384
TILE_BYTES = 64 * 1024
MOST_SHARED_BYTES = 96 * 1024


@dataclass(frozen=True)
class _Side:
    """How one phase goes through the tile."""

    vectors: Vectors
    length: int
    is_run: bool = False
    """Whether the tile is one run of memory in this order, so that vectors may span its rows."""
    rotation: tuple[Int, int] | None = None

    @property
    def position(self) -> Int:
        return self.vectors.axis % self.length


def schedule_transpose(schedule: ScheduleBuilder, device: Device) -> bool:
    part, sizes = schedule.part, schedule.sizes
    if len(part.axes) < 2 or any(s.lookups or s.combiner for s in part.stores):
        return False
    crossing = _crossing_axes(part)
    if crossing is None or sizes.at_most(extent_of(part.axes), SMALLEST_TRANSPOSE):
        return False
    read, written = crossing
    crossed = [x for x in part.accesses if written in x.axes and stride(x, read) == 1]
    late = [s for s in part.stores if s not in crossed]
    handed = _handed_over(part, late, crossed, read, written)
    if not late or not handed:
        return False

    def cached(index: Int, size: int) -> CacheRead:
        return CacheRead(tuple(handed), tuple(late), part.axes, index, size)

    def phases(tiled: Part) -> list[Part]:
        readers = tuple(
            new for old, new in zip(part.stores, tiled.stores, strict=False) if old in late
        )
        early = tuple(x for x in tiled.stores if x not in readers)
        return [Part(part.axes, early), Part(part.axes, readers)]

    # The tile's layout follows from the global accesses, which do not depend on it.
    element_bytes = sum(value.dtype.itemsize for value in handed)
    sides = _fitted(_sides(phases(cached(0, 0).apply(part, sizes)), crossing, sizes), element_bytes)
    lengths = {side.vectors.axis: side.length for side in sides}
    stack = _stack(part, lengths)
    index, size = _tile_layout(*sorted(sides, key=lambda x: (not x.is_run, x.vectors.lanes == 1)))
    index += size * flatten([axis % n for axis, n in stack.items()], list(stack.values()))
    size *= math.prod(stack.values())
    if size * element_bytes > min(MOST_SHARED_BYTES, device.shared_bytes):
        return False
    lengths |= stack
    vectors = ceil(math.prod(lengths.values()), max(side.vectors.lanes for side in sides))
    threads = MOST_THREADS if vectors >= 4 * MOST_THREADS else MOST_THREADS // 2
    # Tiles that read parts of the same sectors should run at the same time.
    is_short = isinstance(read.extent, int) and read.extent <= FEW_TILES * SIDE
    shares_sectors = is_short and known_divisor(read.extent * element_bytes) % SECTOR_BYTES > 0
    schedule.apply(cached(index, size))
    for phase, side, other in zip(phases(schedule.part), sides, crossing[::-1], strict=True):
        schedule.phase(phase.stores)
        loops = tile_loops(schedule, lengths, read if shares_sectors else None)
        order = [loops[axis] for axis in (*stack, other, side.vectors.axis)]
        copy_tile(schedule, order, side.vectors, threads, side.is_run, side.rotation)
    return True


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
    reached = scalar.walk(late, lambda n: is_early.get(n) is not False and n not in late)
    return sweeps.narrowest([n for n in reached if is_early.get(n)], part, frozenset([read]))


def _sides(phases: Sequence[Part], axes: Sequence[Axis], sizes: SizeClass) -> list[_Side]:
    """For reading and for writing. A short axis is taken whole, and the other makes up for it."""
    sides = _long_sides(phases, axes, sizes)
    whole = {}
    for n, (phase, axis) in enumerate(zip(phases, axes, strict=True)):
        if isinstance(axis.extent, int) and axis.extent <= LONGEST_RUN:
            if lanes := _lanes_of_run(phase, axis, axes[1 - n], sizes):
                whole[n] = _Side(Vectors(axis, lanes), axis.extent, is_run=True)
            elif axis.extent < 2 * SIDE:
                whole[n] = _Side(choose_vectors(phase, axis, sizes, may_peel=False), axis.extent)
    if whole:
        short = min(whole, key=lambda n: whole[n].length)
        sides[short], other = whole[short], sides[1 - short]
        length = power_of_two(max(ceil(SIDE * SIDE, whole[short].length), other.length))
        extent = other.vectors.axis.extent
        if isinstance(extent, int) and extent <= length:
            narrow = choose_vectors(phases[1 - short], axes[1 - short], sizes, may_peel=False)
            sides[1 - short] = whole.get(1 - short, _Side(narrow, extent))
        else:
            sides[1 - short] = replace(other, length=length)
    return sides


def _long_sides(phases: Sequence[Part], axes: Sequence[Axis], sizes: SizeClass) -> list[_Side]:
    read = choose_vectors(phases[0], axes[0], sizes, may_peel=False)
    written = _written_side(phases[1], axes[1], sizes)
    wide, peeled = (choose_vectors(phases[n], axes[n], sizes, may_peel=True) for n in (0, 1))
    if read.lanes == 1 and wide.lanes >= SMALL_ELEMENT_LANES:
        # One by one, such elements take too many instructions, so vectors are read unaligned.
        if written.rotation is None:
            read = Vectors(axes[0], wide.lanes)
        elif written.vectors.lanes == 1 and peeled.start is not None:
            read, written = Vectors(axes[0], wide.lanes), _Side(peeled, 2 * SIDE)
    return [_Side(read, SIDE), written]


def _written_side(part: Part, axis: Axis, sizes: SizeClass) -> _Side:
    """Writing part of a sector is costly. Long sides and aligned warps leave few such sectors."""
    vectors = choose_vectors(part, axis, sizes, may_peel=False)
    for result in (x for x in consecutive_accesses(part, axis) if isinstance(x, Store)):
        start = result.index - axis + sizes.skew(result.buffer, VECTOR_BYTES)
        sector, divisor = SECTOR_BYTES // result.dtype.itemsize, known_divisor(start)
        if vectors.lanes * result.dtype.itemsize < VECTOR_BYTES and divisor % vectors.lanes == 0:
            rotation = start // vectors.lanes, sector // vectors.lanes
            return _Side(vectors, _balanced(axis, 4 * SIDE), rotation=rotation)
        if isinstance(axis.extent, int) and divisor % sector:
            return _Side(vectors, _balanced(axis, 2 * SIDE))
    return _Side(vectors, SIDE)


def _balanced(axis: Axis, length: int) -> int:
    """`length`, or somewhat less if the last of a few tiles would be nearly empty."""
    if not isinstance(axis.extent, int):
        return length if length <= 2 * SIDE else length // 2
    return ceil(ceil(axis.extent, ceil(axis.extent, length)), STEP) * STEP


def _fitted(sides: Sequence[_Side], element_bytes: int) -> list[_Side]:
    """Halve the longer side until the tile fits in shared memory, or is as small as can be."""
    sides = list(sides)
    while sides[0].length * sides[1].length * element_bytes > TILE_BYTES:
        cut = [n for n in (0, 1) if not sides[n].is_run and sides[n].length > STEP]
        if not cut:
            break
        n = max(cut, key=lambda n: sides[n].length)
        sides[n] = replace(sides[n], length=ceil(sides[n].length, 2 * STEP) * STEP)
    return sides


def _lanes_of_run(part: Part, axis: Axis, other: Axis, sizes: SizeClass) -> int | None:
    """The lanes of vectors that span the rows of a tile, if they are wider than those within."""
    accesses = consecutive_accesses(part, axis)
    widest = widest_lanes(accesses) if accesses else 1
    starts = (
        x.index - other * axis.extent - axis + sizes.skew(x.buffer, VECTOR_BYTES) for x in accesses
    )
    is_wider = choose_vectors(part, axis, sizes, may_peel=False).lanes < widest
    is_dense = all(stride(x, other) == axis.extent for x in accesses)
    is_aligned = is_wider and is_dense and all(known_divisor(x) % widest == 0 for x in starts)
    return widest if is_aligned else None


def _stack(part: Part, lengths: Mapping[Axis, int]) -> dict[Axis, int]:
    """If both sides are short, a block takes a stack of tiles along the innermost other axes."""
    stack: dict[Axis, int] = {}
    for axis in reversed(part.axes):
        room = SIDE * SIDE // math.prod([*lengths.values(), *stack.values()])
        if axis not in lengths and room > 1:
            most = power_of_two(room + 1) // 2
            stack = {axis: min(axis.extent, most) if isinstance(axis.extent, int) else most} | stack
    return stack


def _tile_layout(along: _Side, across: _Side) -> tuple[Int, int]:
    """The tile runs along one side. Gaps put the rows of the other's vectors in different banks."""
    lanes, rows = along.vectors.lanes, across.vectors.lanes
    keeps_vectors = rows * along.length % lanes == 0
    gap = max(lanes, rows, 2) if along.length % 2 == 0 and keeps_vectors else 0
    size = across.length * along.length + gap * ceil(across.length, rows)
    return across.position * along.length + along.position + gap * (across.position // rows), size
