"""Size classes. A scheduler learns about sizes only by asking, and the answers are the class.

Code that was scheduled for one call therefore serves every call that would answer alike.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from fusewright.ir import symbolic
from fusewright.ir.scalar import Buffer
from fusewright.ir.symbolic import Int, Symbol, evaluate

SMALLEST_BOUND = 32


class SizeClass:
    def __init__(
        self, values: Mapping[Symbol, int], addresses: Mapping[Buffer, int] | None = None
    ) -> None:
        """`addresses` gives the low bits of the pointers that are not known to be aligned."""
        self._values = dict(values)
        self._addresses = addresses or {}
        self._ranges: dict[Int, tuple[float, float]] = {}
        self._multiples: dict[Symbol, tuple[Symbol, int]] = {}
        self.remainders: dict[Buffer, tuple[int, int]] = {}
        """For each buffer whose alignment matters: a modulus, and its address modulo that."""

    def at_most(self, value: Int, limit: int) -> bool:
        if symbolic.bounds(value)[1] <= limit or symbolic.bounds(value)[0] > limit:
            return symbolic.bounds(value)[1] <= limit
        holds = evaluate(value, self._values) <= limit
        self._assume(value, *((-math.inf, limit) if holds else (limit + 1, math.inf)))
        return holds

    def bound(self, value: Int) -> int:
        """`value` itself if it is static, else the next step of a ladder at or above it."""
        if isinstance(value, int):
            return value
        step = SMALLEST_BOUND
        while not self.at_most(value, step):
            # Finer steps leave fewer threads idle, which is worth more variants once rows are long.
            octave = 1 << step.bit_length() - 1
            step += octave // (1 if octave < 512 else 2 if octave < 2048 else 4)
        return step

    def rough(self, value: Int, limit: int, least: int = 1) -> int:
        """`min(value, limit)`; for a symbolic value, up to 4 times as much, and `least` or more."""
        if isinstance(value, int):
            return min(value, limit)
        while limit > least and self.at_most(value, limit // 4):
            limit //= 4
        return max(limit, 1)

    def as_multiple(self, size: Symbol, factor: int) -> Int | None:
        """`size` as `factor` times a new symbol, if it is such a multiple."""
        if not self.at_most(size % factor, 0):
            return None
        low, high = size.bounds
        name = f"{size.name}_by{factor}"
        count = symbolic.symbol(
            name, low if math.isinf(low) else math.ceil(low / factor), high, size.hint // factor
        )
        self._multiples[count] = (size, factor)
        self._values[count] = self._values[size] // factor
        return count * factor

    def skew(self, buffer: Buffer, alignment: int) -> int:
        """How many elements `buffer` starts past a multiple of `alignment` bytes."""
        remainder = self._addresses.get(buffer, 0) % alignment
        self.remainders[buffer] = (alignment, remainder)
        return remainder // buffer.dtype.itemsize

    def complete(self, values: Mapping[Symbol, int]) -> dict[Symbol, int]:
        """`values` with the symbols that `as_multiple` made."""
        completed = dict(values)
        for count, (size, factor) in self._multiples.items():
            completed[count] = completed[size] // factor
        return completed

    def admits(self, values: Mapping[Symbol, int], addresses: Mapping[Buffer, int]) -> bool:
        completed = self.complete(values)
        return all(
            low <= evaluate(value, completed) <= high for value, (low, high) in self._ranges.items()
        ) and all(
            addresses.get(buffer, 0) % modulus == remainder
            for buffer, (modulus, remainder) in self.remainders.items()
        )

    def _assume(self, value: Int, low: float, high: float) -> None:
        known = self._ranges.get(value, (-math.inf, math.inf))
        self._ranges[value] = (max(known[0], low), min(known[1], high))

    def __str__(self) -> str:
        facts = [f"{low} <= {value} <= {high}" for value, (low, high) in self._ranges.items()]
        facts += [f"{b} % {m} == {r}" for b, (m, r) in self.remainders.items() if r]
        return ", ".join(facts).replace("-inf <= ", "").replace(" <= inf", "") or "static sizes"
