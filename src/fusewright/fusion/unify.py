"""Identifies the axes of different statements, splitting them where a reshape calls for it."""

from __future__ import annotations

import itertools
import math
from collections import ChainMap
from collections.abc import Iterable, Iterator

from fusewright.ir.layout import flatten, unflatten
from fusewright.ir.scalar import Lookup
from fusewright.ir.symbolic import (
    Axis,
    FloorDiv,
    Int,
    Symbol,
    at_most,
    axes_of,
    coefficient,
    compounds,
    exact_quotient,
    hint,
    known_divisor,
    substitute,
)


class Unifier:
    """A set of equations `axis = another axis` and `axis = outer * extent + inner`."""

    def __init__(self, parent: Unifier | None = None) -> None:
        self._parent = parent
        self._equations: ChainMap[Symbol, Int] = (
            parent._equations.new_child() if parent else ChainMap()
        )
        self._names: Iterator[int] = parent._names if parent else itertools.count()

    def trial(self) -> Unifier:
        """A copy to add equations to. They are forgotten unless it is committed."""
        return Unifier(self)

    def commit(self) -> None:
        assert self._parent is not None
        self._parent._equations.update(self._equations.maps[0])

    def resolve(self, value: Int) -> Int:
        """`value` over axes that have no equation."""
        known = {
            a: self.resolve(self._equations[a]) for a in axes_of(value) if a in self._equations
        }
        return substitute(value, dict(known.items()))

    def factors(self, axes: Iterable[Axis]) -> list[Axis]:
        """What these axes have become, each one's factors outermost first."""
        found: list[Axis] = []
        for axis in axes:
            equal = self._equations.get(axis)
            found += (
                [axis]
                if equal is None
                else self.factors(a for a, _ in reversed(_digits(equal) or []))
            )
        return found

    def refine(self, index: Int) -> None:
        """Split axes until `index` is free of every division that a split can remove."""
        while (split := _helpful_split(self.resolve(index))) is not None:
            self._split(*split)

    def unify(self, left: Int, right: Int) -> bool:
        """Equate axes so that two indices become one. On failure, discard the trial."""
        while (difference := (a := self.resolve(left)) - (b := self.resolve(right))) != 0:
            first, second = _digits(a), _digits(b)
            if first is None or second is None or not axes_of(difference):
                return False
            pair = next(((x, y) for x, y in zip(first, second, strict=False) if x != y), None)
            if pair is None or not self._match(*pair):
                return False
        return True

    def _match(self, left: tuple[Axis, Int], right: tuple[Axis, Int]) -> bool:
        (a, a_stride), (b, b_stride) = left, right
        if a_stride != b_stride or 0 in (a.extent, b.extent):
            return False
        if a.extent == b.extent:
            self._equations[a] = b
            return True
        for large, small in ((a, b), (b, a)):
            if exact_quotient(large.extent, small.extent) is not None:
                self._split(large, small.extent)
                return True
        common = math.gcd(known_divisor(a.extent), known_divisor(b.extent))
        if common > 1:
            self._split(a, common)
        return common > 1

    def _split(self, axis: Axis, factor: Int) -> None:
        count = exact_quotient(axis.extent, factor)
        assert count is not None
        outer, inner = (Axis(f"f{next(self._names)}", extent) for extent in (count, factor))
        self._equations[axis] = outer * factor + inner


def _digits(index: Int) -> list[tuple[Axis, Int]] | None:
    """The axes of a linear index with their strides, fastest first."""
    digits = []
    for axis in sorted(axes_of(index), key=str):
        step = coefficient(index, axis)
        if step is None or axes_of(step) or isinstance(axis, Lookup):
            return None
        digits.append((axis, step))
    return sorted(digits, key=lambda digit: abs(hint(digit[1])))


def _helpful_split(index: Int) -> tuple[Axis, Int] | None:
    for atom in compounds(index):
        if not isinstance(atom, FloorDiv) or axes_of(atom.right):
            continue
        for axis, step in _digits(atom.left) or []:
            factor = exact_quotient(atom.right, step)
            if factor is None or factor in (1, axis.extent) or not at_most(0, factor):
                continue
            if axis.extent != 0 and exact_quotient(axis.extent, factor) is not None:
                return axis, factor
    return None


def solved(axes: Iterable[Axis], index: Int, position: Int) -> dict[Symbol, Int] | None:
    """The values of `axes` at which `index` is `position`, if it runs through memory densely."""
    steps = {x: step for x in axes if (step := coefficient(index, x)) is not None}
    ordered = sorted(steps, key=lambda x: (-hint(steps[x]), str(x)))
    extents = [axis.extent for axis in ordered]
    if flatten(ordered, extents) != index:
        return None
    return dict(zip(ordered, unflatten(position, extents), strict=True))
