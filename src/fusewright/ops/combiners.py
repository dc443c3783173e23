"""The associative merges that reductions and scans declare."""

from __future__ import annotations

from collections.abc import Callable

import torch

from fusewright.ir import dtypes
from fusewright.ir.dtypes import Number
from fusewright.ir.scalar import (
    Apply,
    Combiner,
    Scalar,
    State,
    apply,
    cast,
    compare,
    constant,
    position,
    reduced,
    where,
)
from fusewright.ir.symbolic import Axis, extent_of


def _of_function(name: str, function: str, identity: Callable[[torch.dtype], Number]) -> Combiner:
    return Combiner(name, lambda dtype: (identity(dtype),), lambda a, b: (apply(function, *a, *b),))


SUM = _of_function("sum", "add", lambda _: 0)
PRODUCT = _of_function("prod", "mul", lambda _: 1)
MAX = _of_function("max", "maximum", dtypes.lowest)
MIN = _of_function("min", "minimum", dtypes.highest)


def _merge_logarithms(a: State, b: State) -> State:
    # Two equal infinities must not give `exp(inf - inf)`.
    gap = where(compare("eq", *a, *b), constant(0, a[0].dtype), -apply("abs", a[0] - b[0]))
    return (apply("maximum", *a, *b) + apply("log1p", apply("exp", gap)),)


LOG_SUM = Combiner("logsumexp", lambda dtype: (dtypes.lowest(dtype),), _merge_logarithms)
DOT = _of_function("dot", "add", lambda _: 0)
"""A sum whose term is an activation times a weight. A multiply-add need not round the term."""
TILED_DOT = _of_function("tiled_dot", "add", lambda _: 0)
"""The same for many rows, whose factors tensor cores take from memory a tile at a time."""
GROUP = _of_function("group", "add", lambda _: 0)
"""Counts the ends of groups that lie at or before a position, which gives its group."""
BY_NAME = {combiner.name: combiner for combiner in (SUM, PRODUCT, MAX, MIN, LOG_SUM)}


def _of_extreme(name: str, beats: str, identity: Callable[[torch.dtype], Number]) -> Combiner:
    """Keeps (value, position). As in PyTorch, NaN beats any number and the first of a tie wins."""

    def merge(a: State, b: State) -> State:
        earlier = compare("lt", a[1], b[1])
        keep = compare(beats, a[0], b[0]) | (compare("eq", a[0], b[0]) & earlier)
        if a[0].dtype.is_floating_point:
            keep |= compare("ne", a[0], a[0]) & (compare("eq", b[0], b[0]) | earlier)
        return where(keep, a[0], b[0]), where(keep, a[1], b[1])

    return Combiner(name, lambda value, place: (identity(value), dtypes.highest(place)), merge)


ARGMAX = _of_extreme("argmax", "gt", dtypes.lowest)
ARGMIN = _of_extreme("argmin", "lt", dtypes.highest)


def _merge_moments(a: State, b: State) -> State:
    """Chan's update of (mean, sum of squared deviations, count)."""
    count = a[2] + b[2]
    one = constant(1, count.dtype)
    # Cheaper than a division, and still exactly 1 where the first side is empty.
    share = where(compare("lt", a[2], one), one, b[2] * apply("approximate_reciprocal", count))
    gap = b[0] - a[0]
    step = gap * share
    return a[0] + step, a[1] + b[1] + gap * a[2] * step, count


def _moments_in_two_passes(x: Scalar, over: frozenset[Axis]) -> State:
    """The mean first, and the deviations from it second."""

    def total(value: Scalar) -> Scalar:
        return reduced(SUM, (value,), over)[0]

    count = cast(position(extent_of(over)), x.dtype)
    mean = total(x) / count
    squares = total((x - mean) * (x - mean))
    match x:
        case Apply("cast", [narrow]) if narrow.dtype in dtypes.HALVES:
            return mean, squares, count  # 16-bit elements are too coarse to show the mean's error.
    error = total(x - mean) / count
    # Where the spread is larger than the mean, `x - mean` rounds, and `error` holds only that.
    is_wide = compare("le", mean * mean * count, squares)
    corrected = apply("maximum", squares - error * error * count, 0)
    return where(is_wide, mean, mean + error), corrected, count


WELFORD = Combiner("welford", lambda *_: (0, 0, 0), _merge_moments, False, _moments_in_two_passes)


def _merge_exponentials(a: State, b: State) -> State:
    """Keeps (m, s) for the sum `s * exp(m)`, with `m` the largest exponent seen."""
    peak = apply("maximum", a[0], b[0])
    one = constant(1, peak.dtype)
    # The smaller side is scaled down. Two equal infinities must not give `exp(inf - inf)`.
    scale = apply("approximate_exp", -apply("abs", a[0] - b[0]))
    scale = where(compare("eq", a[0], b[0]), one, scale)
    first = compare("gt", a[0], b[0])
    return peak, apply("fma", where(first, b[1], a[1]), scale, where(first, a[1], b[1]))


def _exponential_sum(exp: str) -> Combiner:
    def in_two_passes(x: Scalar, over: frozenset[Axis]) -> State:
        (peak,) = reduced(MAX, (x,), over)
        return peak, *reduced(SUM, (apply(exp, x - peak),), over)

    def identity(peak: torch.dtype, _: torch.dtype) -> tuple[Number, ...]:
        return dtypes.lowest(peak), 0

    return Combiner(f"sum_of_{exp}", identity, _merge_exponentials, True, in_two_passes, True)


EXPONENTIAL_SUMS = {exp: _exponential_sum(exp) for exp in ("approximate_exp", "softmax_exp")}
"""Keyed by the exponential that the two-pass form uses, so that a softmax computes each weight
once, for both the sum and the result.
"""

ALL = (
    *BY_NAME.values(),
    DOT,
    TILED_DOT,
    GROUP,
    ARGMAX,
    ARGMIN,
    WELFORD,
    *EXPONENTIAL_SUMS.values(),
)
