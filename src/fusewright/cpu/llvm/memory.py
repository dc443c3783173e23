"""The accesses of the loop form, as runs of memory and shuffles."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce

import torch

from fusewright.cpu.llvm import accesses
from fusewright.cpu.llvm.accesses import Place
from fusewright.cpu.llvm.code import Code, Term
from fusewright.cpu.llvm.conversions import cast
from fusewright.cpu.llvm.registers import Registers
from fusewright.cpu.selection import FEWEST_COLUMNS
from fusewright.ir import dtypes
from fusewright.ir.rounding import power_of_two
from fusewright.ir.scalar import Buffer, Memory
from fusewright.loops.form import Address, Operand, Read, Transposed, Write

_CHOICES = ("where", "maximum", "minimum")


class AccessWriter:
    def __init__(
        self, registers: Registers, bases: Mapping[Buffer, str], streamed: Collection[Buffer]
    ) -> None:
        self._registers, self._code = registers, registers.code
        self._bases, self._streamed = bases, streamed
        self._read: set[Buffer] = set()

    def read(self, address: Address) -> Term:
        self._read.add(address.buffer)
        if (span := self._span(address)) is None:
            return accesses.read(self.place(address))
        place, picks = span
        if address.mask is None and (overhang := place.lanes - 1 - max(picks)) and place.lanes > 2:
            # Two plain halves that overlap are faster than a mask, above all for narrow elements.
            half = place.lanes // 2
            starts = place.offset, place.offset + (half - overhang)
            low, high = (
                accesses.read(replace(place, offset=x, lanes=half, mask=None)) for x in starts
            )
            return self._code.shuffle(low, high, [n + overhang * (n >= half) for n in picks])
        run = accesses.read(_with_hidden_mask(place))
        return self._code.shuffle(run, run, picks)

    def write(self, address: Address, operand: Operand) -> None:
        value, made = self._registers[operand], self._registers.definitions.get(operand)
        if (span := self._span(address)) is None:
            # In place, LLVM makes a masked store of a choice that may keep the old element, as a
            # ReLU does. On AMD's processors that is several times as slow as a plain store.
            in_place = address.buffer in self._read and address.buffer.memory is Memory.GLOBAL
            if in_place and made and made.function in _CHOICES:
                value = _fenced(value)
            accesses.write(self.place(address), value)
        else:
            place, picks = span
            value = self._code.broadcast(value, address.lanes)
            accesses.write(place, _spread(value, picks, place.lanes))

    def transfer(self, tile: Transposed) -> None:
        registers, lanes = self._registers, tile.columns[0].address.lanes
        if isinstance(tile.columns[0], Read):
            columns = _transpose(
                [accesses.read(_with_hidden_mask(row)) for row in self._rows(tile)]
            )
            for access, column in zip(tile.columns, columns, strict=False):
                assert isinstance(access, Read)
                registers[access.result] = column
            return
        values = [registers[x.value] for x in tile.columns if isinstance(x, Write)]
        if len(values) < min(FEWEST_COLUMNS, lanes):
            return self._interleave(tile.columns[0].address, self._code.unified(values, lanes))
        columns = self._code.unified([*values, *[0] * (lanes - len(values))], lanes)
        for row, value in zip(self._rows(tile), _transpose(columns), strict=True):
            accesses.write(row, value)

    def _interleave(self, address: Address, columns: Sequence[Term]) -> None:
        """Up to four columns whose rows leave no gaps, as whole vectors."""
        code, lanes, count = self._code, address.lanes, len(columns)
        a, b, c, d = (*columns, *columns)[:4]
        halves = code.shuffle(a, b, range(2 * lanes)), code.shuffle(c, d, range(2 * lanes))
        start = self._registers.index(address.offset)
        for first in range(0, count * lanes, lanes):
            picks = [n % count * lanes + n // count for n in range(first, first + lanes)]
            place = self._place(address, start + first, lanes, None)
            accesses.write(place, code.shuffle(*halves, picks))

    def place(self, address: Address) -> Place:
        offset, registers = address.offset, self._registers
        start = registers.index(offset) if offset.lanes == 1 else registers[offset]
        mask = None if address.mask is None else registers[address.mask]
        return self._place(address, start, address.lanes, mask)

    def _place(self, address: Address, start: Term, lanes: int, mask: Term | None) -> Place:
        buffer = address.buffer
        start = start + address.displacement if address.displacement else start
        streams = buffer in self._streamed
        return Place(self._bases[buffer], buffer.dtype, start, lanes, mask, streams)

    def _span(self, address: Address) -> tuple[Place, list[int]] | None:
        """Lanes that lie a short step apart, as a masked run and their positions in it."""
        registers, lanes = self._registers, address.lanes
        step = registers.definitions.lane_step(address.offset)
        if not step or not address.is_covered:
            return None
        lowest = 0 if step > 0 else lanes - 1
        picks = [(lane - lowest) * step for lane in range(lanes)]
        length = power_of_two(max(picks) + 1)
        own = self.place(address)
        mask = None if own.mask is None and step == -1 else _spread(own.lane_mask(), picks, length)
        place = self._place(address, registers.index(address.offset, lowest), length, mask)
        return replace(place, streams=False), picks

    def _rows(self, tile: Transposed) -> Iterator[Place]:
        address, true = tile.columns[0].address, self._code.constant(True, torch.bool)
        rows, columns = self._all_of(tile.row_conditions), None
        if len(tile.columns) < address.lanes or any(tile.column_conditions):
            conditions = [self._all_of(own) or true for own in tile.column_conditions]
            columns = _as_lanes(conditions, address.lanes)
        for lane in range(address.lanes):
            mask = columns
            if rows is not None:
                mask = rows.lane(lane) if mask is None else rows.lane(lane).where(mask, False)
            start = self._registers.index(address.offset, lane)
            yield self._place(address, start, address.lanes, mask)

    def _all_of(self, conditions: Sequence[Operand]) -> Term | None:
        terms = [self._registers[condition] for condition in conditions]
        return reduce(Term.__and__, terms) if terms else None


def _has_avx2_masks(code: Code, dtype: torch.dtype) -> bool:
    return code.processor.is_x86 and not code.processor.has_avx512 and dtype.itemsize >= 4


def _fenced(value: Term) -> Term:
    """The same value, where LLVM cannot see how it was made. It costs no instruction."""
    if value.lanes == 1 or not _has_avx2_masks(value.code, value.dtype):
        return value
    real = torch.float32 if value.dtype.itemsize == 4 else torch.float64
    fenced = value.code.call("llvm.arithmetic.fence", [value.view(real)], real, value.lanes)
    return fenced.view(value.dtype)


def _with_hidden_mask(place: Place) -> Place:
    """For a read of which not every lane is used.

    On AVX2, LLVM 22.1 forgets the unused lanes of a constant mask and then takes them for true,
    so that it reads memory where it should give zero.
    """
    mask = place.mask
    if mask is None or mask.lanes == 1 or not _has_avx2_masks(mask.code, place.dtype):
        return place
    real = torch.float32 if place.dtype.itemsize == 4 else torch.float64
    return replace(place, mask=_fenced(mask.convert("sext", dtypes.of_bits(real))) < 0)


def _transpose(vectors: Sequence[Term]) -> list[Term]:
    """Of a square: swaps the off-diagonal quarters of it, then those of each quarter, and so on."""
    result, lanes = list(vectors), len(vectors)
    for size in (lanes >> level for level in range(1, lanes.bit_length())):
        upper = [lanes + i - size if i & size else i for i in range(lanes)]
        lower = [pick + size for pick in upper]
        for row in (row for row in range(lanes) if not row & size):
            a, b = result[row], result[row + size]
            result[row], result[row + size] = (a.code.shuffle(a, b, p) for p in (upper, lower))
    return result


def _as_lanes(conditions: Sequence[Term], lanes: int) -> Term:
    """One mask from single conditions. The lanes past them are false."""
    bits = reduce(Term.__or__, (cast(x, torch.int64) << i for i, x in enumerate(conditions)))
    code = bits.code
    narrow = bits.text if lanes == 64 else code.named(f"trunc {bits} to i{lanes}")
    return code.value(f"bitcast i{lanes} {narrow} to <{lanes} x i1>", torch.bool, lanes)


def _spread(value: Term, positions: Sequence[int], length: int) -> Term:
    """The lanes of `value` at `positions` among zeros."""
    sources = {position: lane for lane, position in enumerate(positions)}
    picks = [sources.get(position, value.lanes) for position in range(length)]
    return value.code.shuffle(value, value.like(0), picks)
