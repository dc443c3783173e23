"""Where each pixel of a resized dim comes from, and with which weights.

Indices follow the exact ratio of the sizes, so they are integer expressions that need no check.
Weights follow eager's floating-point positions. Where rounding puts such a position just beyond
its window, the blend is continuous, so only a nearest pixel needs the rounded index.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from operator import add
from typing import Literal, TypeAlias

import numpy as np
import torch

from fusewright.ir import scalar
from fusewright.ir.scalar import Scalar
from fusewright.ir.symbolic import Int, at_most, ceil_divide, exact_quotient, maximum, minimum
from fusewright.ops.base import Site
from fusewright.ops.windows import Tap, Windows

Mode: TypeAlias = Literal["nearest", "nearest-exact", "linear", "cubic"]
LONGEST_ROUNDED = 1 << 22
"""Up to this size, a position in float32 is less than one pixel from the exact one."""


@dataclass(frozen=True)
class Scaled(Windows):
    """Make one with `scaled`. `factor` is eager's scale factor, where it decides the positions."""

    mode: Mode
    antialias: bool = False
    align_corners: bool = False
    factor: float | None = None
    is_identity: bool = False
    is_rounded: bool = False
    """Whether eager's float32 may name another nearest pixel than the exact ratio does."""

    @property
    def blends(self) -> bool:
        return "nearest" not in self.mode and not self.is_identity

    @property
    def ratio(self) -> tuple[Int, Int]:
        """The elements for each result, as a numerator and a denominator."""
        size, count = self.size, self.count
        if self.align_corners:
            size, count = (0, 1) if count == 1 else (size - 1, maximum(count - 1, 1))
        if self.factor is not None:
            exact = 1 / Fraction(self.factor).limit_denominator(1 << 24)
        elif isinstance(size, int) and isinstance(count, int):
            exact = Fraction(size, count)
        elif isinstance(times := exact_quotient(count, size), int):
            return 1, times
        else:
            times = exact_quotient(size, count)
            return (times, 1) if isinstance(times, int) else (size, count)
        return exact.numerator, exact.denominator

    @property
    def _line(self) -> tuple[Int, Int, Int, Int]:
        """`(a, b, d, n)`: window `i` is the `n` elements from `(a * i + b) // d` on."""
        (p, q), radius = self.ratio, 2 if self.mode == "cubic" else 1
        if self.is_identity:
            return 1, 0, 1, 1
        if self.antialias:
            width = 2 * radius * maximum(p, q)
            return 2 * p, p + q - width, 2 * q, ceil_divide(width, q)
        if self.blends:
            a, b, d = (p, 0, q) if self.align_corners else (2 * p, p - q, 2 * q)
            return a, b - (radius - 1) * d, d, 2 * radius
        a, b, d = (p, 0, q) if self.mode == "nearest" else (2 * p, p, 2 * q)
        return (a, b - d, d, 3) if self.is_rounded else (a, b, d, 1)

    def _start(self, output: Int) -> Int:
        a, b, d, _ = self._line
        return (a * output + b) // d

    @property
    def length(self) -> Int:
        return self._line[3] if self.blends else 1

    @property
    def overlap(self) -> Int:
        a, _, d, n = self._line
        most = self.count if a == 0 else ceil_divide(n * d, maximum(a, 1))
        is_only_static = isinstance(most, int) and not isinstance(self.count, int)
        return most if is_only_static else minimum(most, self.count)

    def tap(self, output: Int, number: Int) -> Tap:
        source = self._start(output) + number
        return Tap(output, source, number, (-1 - source, source - self.size) if self.blends else ())

    def reader(self, source: Int, turn: Int) -> Tap:
        a, b, d, n = self._line
        first = 0 if a == 0 else ceil_divide(d * (source - n + 1) - b, maximum(a, 1))
        is_cut_short = self.overlap != ceil_divide(n * d, maximum(a, 1))
        output = (maximum(first, 0) if is_cut_short else first) + turn
        number = source - self._start(output)
        is_past = -1 if at_most(1, a) else number - n
        excesses = -1 - number, is_past, -1 - output, output - self.count
        return Tap(output, source, number, excesses)

    def _scale(self, site: Site, dtype: torch.dtype) -> Scalar:
        p, q = self.ratio
        if isinstance(p, int) and isinstance(q, int):
            return scalar.constant(1 / self.factor if self.factor else p / q, dtype)
        return _real(site, p, dtype) / _real(site, q, dtype)

    def nearest(self, site: Site, output: Int) -> Scalar:
        """The pixel that eager names, as an int64."""
        place = _real(site, output, torch.float32)
        place = (place if self.mode == "nearest" else place + 0.5) * self._scale(site, place.dtype)
        return scalar.apply(
            "minimum", scalar.cast(place, torch.int64), site.position(self.size - 1)
        )

    def _fraction(self, site: Site, output: Int, dtype: torch.dtype) -> Scalar:
        """How far a result lies beyond the element to its left."""
        a, b, d, n = self._line
        if isinstance(d, int) and d.bit_count() == 1:  # Then eager's positions are exact.
            remainder = (a * output + b) % d
            if isinstance(remainder, int):
                return scalar.constant(remainder / d, dtype)
            return _real(site, remainder, dtype) * (1 / d)
        place, scale = _real(site, output, dtype), self._scale(site, dtype)
        # Eager's compilers fuse the multiplication and the subtraction.
        place = (
            place * scale if self.align_corners else scalar.apply("fma", place + 0.5, scale, -0.5)
        )
        # A rounded position may fall just short of its element, which would make a weight negative.
        beyond = place - _real(site, self._start(output) + n // 2 - 1, dtype)
        return scalar.apply("maximum", beyond, scalar.constant(0, dtype))

    def weight(self, site: Site, tap: Tap, dtype: torch.dtype) -> Scalar:
        """Those of an antialiased window have yet to be divided by their sum."""
        zero, one = scalar.constant(0, dtype), scalar.constant(1, dtype)
        if self.antialias:
            inside = scalar.all_of(*(site.less(excess, 0) for excess in tap.excesses))
            return scalar.where(inside, self._filtered(site, tap, dtype), zero)
        t, start, last = (
            self._fraction(site, tap.output, dtype),
            tap.source - tap.number,
            self.size - 1,
        )
        if self.mode == "linear":
            t = scalar.where(
                site.less(start, 0), one, scalar.where(site.less(start, last), t, zero)
            )
            return scalar.where(site.less(tap.number, 1), 1 - t, t)
        # A tap beyond an edge reads the element at the edge, which so gets its weight.
        weights = _outer(t, -0.75), _inner(t, -0.75), _inner(1 - t, -0.75), _outer(1 - t, -0.75)
        gaps = (minimum(maximum(start + n, 0), last) - tap.source for n in range(4))
        meets = (scalar.all_of(site.less(gap, 1), site.less(-1, gap)) for gap in gaps)
        return reduce(add, (scalar.where(m, w, zero) for m, w in zip(meets, weights, strict=True)))

    def _filtered(self, site: Site, tap: Tap, dtype: torch.dtype) -> Scalar:
        scale = self._scale(site, dtype)
        result, source = (_real(site, x, dtype) + 0.5 for x in (tap.output, tap.source))
        gap = scalar.apply("abs", scalar.apply("fma", -result, scale, source))
        gap /= scalar.apply("maximum", scale, 1)
        if self.mode == "linear":
            return scalar.apply("maximum", 1 - gap, 0)
        outer = _outer(scalar.apply("minimum", gap, 2) - 1, -0.5)
        return scalar.where(scalar.compare("lt", gap, 1), _inner(gap, -0.5), outer)


def _real(site: Site, value: Int, dtype: torch.dtype) -> Scalar:
    return scalar.cast(site.position(value), dtype)


def _inner(x: Scalar, a: float) -> Scalar:
    """Keys' cubic filter, for distances up to 1."""
    return ((a + 2) * x - (a + 3)) * x * x + 1


def _outer(x: Scalar, a: float) -> Scalar:
    """The same filter at `1 + x`. Multiplied out, its terms would cancel and lose digits."""
    return (1 - x) * (1 - x) * x * a


def scaled(
    size: Int, count: Int, mode: Mode, antialias: bool, align_corners: bool, factor: float | None
) -> Scaled:
    if size == count and (align_corners or factor in (None, 1)):
        return Scaled(size, count, mode, antialias, align_corners, is_identity=True)
    windows = Scaled(size, count, mode, antialias, align_corners, None if align_corners else factor)
    if windows.blends or _picks_exact_pixels(windows):
        return windows
    return dataclasses.replace(windows, is_rounded=True)


def _picks_exact_pixels(windows: Scaled) -> bool:
    (p, q), count = windows.ratio, windows.count
    if not (isinstance(p, int) and isinstance(q, int)):
        return False
    if not isinstance(count, int) or count > LONGEST_ROUNDED:
        return p.bit_count() == q.bit_count() == 1
    twice = 2 * np.arange(count) + (windows.mode == "nearest-exact")
    scale = np.float32(1 / windows.factor if windows.factor else p / q)
    places = twice.astype(np.float32) / 2 * scale
    return np.array_equal(places.astype(np.int64), twice * p // (2 * q))
