"""Integer expressions as instructions, and what they reveal about a vector access."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from fusewright.ir.scalar import Buffer, Lookup, Memory
from fusewright.ir.symbolic import (
    Atom,
    Axis,
    Compound,
    FloorDiv,
    Int,
    Min,
    Symbol,
    at_most,
    coefficient,
    evaluate,
    known_divisor,
    ordered_terms,
    substitute,
    symbols,
    terms_of,
)
from fusewright.kernel.sizes import SizeClass
from fusewright.loops.builder import InstructionBuilder, is_available
from fusewright.loops.form import Address, Immediate, Operand, Register


class Indices:
    def __init__(
        self, builder: InstructionBuilder, lane: Axis | None, sizes: SizeClass, alignment: int
    ) -> None:
        """`lane` is the vectorised loop. `alignment` is the target's, in bytes."""
        self.loops: dict[Axis, Operand] = {}
        """The current value of each loop that is parallel or open."""
        self._builder = builder
        self._lane = lane
        self._sizes = sizes
        self._alignment = alignment
        self._known: dict[tuple[Int, tuple[Operand, ...]], Operand] = {}

    def value(self, index: Int, lookups: Sequence[Operand] = ()) -> Operand:
        key = (index, tuple(lookups))
        known = self._known.get(key)
        if known is None or not is_available(known):
            known = self._known[key] = self._emit(index, key[1])
        return known

    def named(self, value: Operand, extent: Int) -> Axis:
        """A new axis that stands for a computed `value`, which must be in `range(extent)`."""
        axis = Axis(f"n{len(self.loops)}", extent)
        self.loops[axis] = self._builder.cast(value, self._builder.index_dtype)
        return axis

    def is_negative(self, index: Int, lookups: Sequence[Operand] = ()) -> Operand:
        builder, index = self._builder, self._with_same_sign(index)
        if at_most(index, -1) or at_most(0, index):
            return builder.constant(at_most(index, -1), torch.bool)
        limit = -terms_of(index).get((), 0)
        sides = self.value(index + limit, lookups), self.value(limit)
        return builder.compute("lt", *sides, dtype=torch.bool)

    def address(
        self,
        buffer: Buffer,
        index: Int,
        lanes: int,
        mask: Operand | None,
        lookups: Sequence[Operand] = (),
    ) -> Address:
        """`lanes` elements at `index`: consecutive if that can be shown, else one offset a lane."""
        if buffer.memory is Memory.SHARED:
            buffer = self._builder.allocate(buffer)
        lane, alignment = self._lane, 1
        consecutive = lanes > 1 and lane is not None and coefficient(index, lane) == 1
        if consecutive := consecutive and all(lookup.lanes == 1 for lookup in lookups):
            assert lane is not None
            index -= lane
            alignment = self._aligned_to(buffer, index, lanes)
        displacement = terms_of(index).get((), 0)
        offset = self.value(index - displacement, lookups)
        if not consecutive and offset.lanes < lanes:
            offset = self._builder.shuffle([offset], [0] * lanes)
        return Address(buffer, offset, displacement, lanes, mask, alignment)

    def packing(self, index: Int) -> int:
        """How many neighbouring lanes share each element of a consecutive run."""
        lane = self._lane
        if lane is None or lane not in symbols(index) or coefficient(index, lane) is not None:
            return 1
        moving = index - substitute(index, {lane: 0})
        counts = (1 << n for n in range(1, self.lanes_of(lane, ()).bit_length() - 1))
        return next((count for count in counts if moving == lane // count), 1)

    def packed(
        self,
        buffer: Buffer,
        index: Int,
        count: int,
        mask: Operand | None,
        lookups: Sequence[Operand],
    ) -> Address:
        """The run of distinct elements at an `index` whose packing is `count`."""
        assert self._lane is not None
        run = substitute(index, {self._lane: 0}) + self._lane
        return self.address(buffer, run, self.lanes_of(run, ()) // count, mask, lookups)

    def lanes_of(self, index: Int, operands: Sequence[Operand | None]) -> int:
        own = self._lane.extent if self._lane is not None and self._lane in symbols(index) else 1
        assert isinstance(own, int)
        return max([own, *(operand.lanes for operand in operands if operand is not None)])

    def differs_by_lane(self, excess: Int) -> bool:
        """Whether its sign may change within a vector."""
        return self._lane in symbols(self._with_same_sign(excess))

    def _with_same_sign(self, index: Int) -> Int:
        """A quotient rounded down keeps the sign, and may be the same in every lane."""
        if self._lane is None or self._lane not in symbols(index):
            return index
        coarse = index // self._lane.extent
        return index if self._lane in symbols(coarse) else coarse

    def _aligned_to(self, buffer: Buffer, start: Int, lanes: int) -> int:
        most = max(self._alignment // buffer.dtype.itemsize, 1)
        if most > 1 and buffer.memory is Memory.GLOBAL:
            start += self._sizes.skew(buffer, self._alignment)
        return math.gcd(known_divisor(start), lanes, most)

    def _emit(self, index: Int, lookups: tuple[Operand, ...]) -> Operand:
        builder, dtype = self._builder, self._builder.index_dtype
        if isinstance(index, int):
            return builder.constant(index, dtype)
        if index.symbols == {self._lane} and self._lane is not None:
            count = self.lanes_of(index, ())
            return builder.constant([evaluate(index, {self._lane: i}) for i in range(count)], dtype)
        if isinstance(index, Atom):
            return self._atom(index, lookups)
        terms = []
        for monomial, scale in ordered_terms(index):
            factors = [self.value(atom, lookups) for atom in monomial]
            factors += [builder.constant(scale, dtype)] if scale != 1 or not factors else []
            terms.append(self._fold("index_mul", factors))
        return self._fold("index_add", terms)

    def _atom(self, atom: Atom, lookups: tuple[Operand, ...]) -> Operand:
        builder, dtype = self._builder, self._builder.index_dtype
        if isinstance(atom, Lookup):
            return builder.cast(lookups[atom.position], dtype)
        if isinstance(atom, Axis):
            return self.loops[atom]
        if isinstance(atom, Symbol):
            return builder.cast(builder.parameter(atom, torch.int64), dtype)
        assert isinstance(atom, Compound)
        left, right = self.value(atom.left, lookups), self.value(atom.right, lookups)
        if not isinstance(atom, FloorDiv):
            return builder.compute("minimum" if isinstance(atom, Min) else "maximum", left, right)
        if isinstance(atom.right, int) and atom.right & (atom.right - 1) == 0:
            return builder.compute("index_shift", left, self.value(atom.right.bit_length() - 1))
        unsigned = at_most(0, atom.left) and at_most(0, atom.right)
        return builder.compute("index_div" if unsigned else "index_floor_div", left, right)

    def _fold(self, function: str, operands: list[Operand]) -> Operand:
        """Outer loops first, so that their share is hoisted; constants and vectors last."""

        def lateness(operand: Operand) -> tuple[int, float]:
            depth = operand.block.depth if isinstance(operand, Register) else math.inf
            return operand.lanes, 0 if function == "index_mul" and isinstance(
                operand, Immediate
            ) else depth

        result, *rest = sorted(operands, key=lateness)
        for operand in rest:
            result = self._builder.compute(function, result, operand)
        return result
