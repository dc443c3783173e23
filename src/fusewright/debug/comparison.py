"""Tells rounding from wrongness.

A result is right if its largest error against float64 is at most twice eager's, plus a few units
in the last place of its largest value. Eager's error is one sample and can be small by luck, so a
result that fails that test may still be within what other roundings of the same work give.

Values that are far larger than the rest, such as an attention mask of -1e9, are judged apart.
Their rounding would otherwise excuse any error in the rest.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusewright.ir import dtypes

_ULPS = {torch.float32: 4, torch.float64: 64}
_NOISE_FACTOR = 4
_GAP_BITS = 6
"""Values are judged apart if no magnitude lies within this many powers of two between them."""


@dataclass(frozen=True)
class Mismatch:
    error: float
    message: str

    @classmethod
    def of(cls, exception: Exception) -> Mismatch:
        first_line = str(exception).partition("\n")[0]
        return cls(math.inf, f"{type(exception).__name__}: {first_line}")


@torch.no_grad()
def compare(
    actual: Any,
    eager: Any,
    exact: Callable[[], Any] | None = None,
    noise: Callable[[], Tensor] | None = None,
) -> Mismatch | None:
    """`noise` gives, for each element, how far rounding alone has been seen to move it."""
    exact = exact or partial(as_real, eager)
    if not (isinstance(actual, Tensor) and isinstance(eager, Tensor)):
        if not (isinstance(actual, float) and isinstance(eager, float)):
            same = type(actual) is type(eager) and actual == eager
            return (
                None if same else Mismatch(math.inf, f"got {actual!r:.80}, expected {eager!r:.80}")
            )
        return compare(torch.tensor(actual), torch.tensor(eager), exact, noise)
    for fact in ("shape", "dtype", "device"):
        if getattr(actual, fact) != getattr(eager, fact):
            found, wanted = getattr(actual, fact), getattr(eager, fact)
            return Mismatch(math.inf, f"its {fact} is {found}, expected {wanted}")
    actual, eager = actual.to_dense(), eager.to_dense()
    if torch.equal(actual, eager) or _is_within_ulps(actual, eager):
        return None
    dtype, actual, eager = actual.dtype, *map(as_real, (actual, eager))
    if not actual.is_floating_point():
        differs = (actual != eager) & (actual != exact())
        if differs.any() and noise is not None:
            differs &= noise() == 0
        return _first_of(differs, actual, eager, (actual.double() - eager.double()).abs())
    return _compare_floats(actual, eager, exact, noise, dtype.to_real())


def _is_within_ulps(actual: Tensor, eager: Tensor) -> bool:
    """Settles the usual case without float64. A NaN or an infinity leaves it open."""
    if actual.dtype not in dtypes.FLOATS:
        return False
    return bool(eager.isfinite().all()) and all(
        _largest(actual - eager, group) <= slack for group, slack in _groups(eager, eager.dtype)
    )


def _groups(x: Tensor, dtype: torch.dtype) -> Iterator[tuple[Tensor, float]]:
    """Masks of the finite `x` by magnitude, each with the few ulps that its errors may have.

    All magnitudes below 1 count as 1, since cancellation leaves tiny values with larger errors.
    """
    limits, magnitudes = torch.finfo(dtype), x.abs()
    exponents = magnitudes.clamp(min=1).frexp().exponent
    present = exponents.flatten().bincount().nonzero().flatten().tolist()
    starts = [b for a, b in itertools.pairwise(present) if b - a >= _GAP_BITS]
    for low, high in itertools.pairwise([0, *starts, present[-1] + 1]):
        group = (exponents >= low) & (exponents < high)
        largest = max(_largest(magnitudes, group), 1 if starts else limits.tiny)
        yield group, _ULPS.get(dtype, 1) * math.ldexp(limits.eps, math.frexp(largest)[1] - 1)


def as_real(x: Any) -> Tensor:
    """Floats as float64, with the parts of complex numbers along a last dim."""
    tensor: Tensor = torch.as_tensor(x, dtype=torch.float64 if isinstance(x, float) else None)
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return tensor.double() if tensor.is_floating_point() else tensor


def _compare_floats(
    actual: Tensor,
    eager: Tensor,
    exact: Callable[[], Any],
    noise: Callable[[], Tensor] | None,
    dtype: torch.dtype,
) -> Mismatch | None:
    def same(a: Tensor, b: Tensor) -> Tensor:
        return (a == b) | (a.isnan() & b.isnan())

    finite = actual.isfinite() & eager.isfinite()
    stray = ~(finite | same(actual, eager))
    wide = as_real(exact())
    # Where eager overflows and float64 does not, a finite result is judged like any other.
    finite |= actual.isfinite() & wide.isfinite()
    stray &= ~(finite | same(actual, wide.to(dtype).double()))
    if fault := _first_of(stray, actual, eager, torch.full_like(actual, math.inf)):
        return fault
    wide = torch.where(finite, torch.where(wide.isfinite(), wide, eager), 0)
    errors = torch.where(finite, actual - wide, 0).abs()
    for group, slack in _groups(wide, dtype):
        eager_error = _largest(eager - wide, group & finite & eager.isfinite())
        allowed = 2 * eager_error + slack
        wrong = group & (errors > allowed)
        if wrong.any() and noise is not None:
            seen = noise()
            wrong &= errors > allowed + _NOISE_FACTOR * (seen + seen[group].nan_to_num(0, 0).mean())
        if fault := _first_of(wrong, actual, wide, errors):
            return Mismatch(
                fault.error, f"{fault.message}; eager's largest error is {eager_error:.3g}"
            )
    return None


def _largest(x: Tensor, where: Tensor) -> float:
    return float(torch.where(where, x, 0).abs().max())


def _first_of(wrong: Tensor, actual: Tensor, expected: Tensor, errors: Tensor) -> Mismatch | None:
    if not wrong.any():
        return None
    errors = torch.where(wrong, errors, -1)
    worst = tuple(map(int, torch.unravel_index(errors.argmax(), errors.shape)))
    return Mismatch(
        float(errors[worst]),
        f"{int(wrong.sum())} of {wrong.numel()} values are off; "
        f"at {list(worst)} got {actual[worst].item():.9g}, expected {expected[worst].item():.9g}",
    )
