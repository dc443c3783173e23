"""Elementwise functions of complex numbers, on pairs of real tensors.

The inverse functions follow Kahan, "Branch Cuts for Complex Elementary Functions" (1987), so the
sign of a zero picks the side of a cut.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from fusewright import ops
from fusewright.ir.graph import Node, Value
from fusewright.nvfuser.translation.parts import Parts
from fusewright.ops import elementwise as e
from fusewright.ops import where

_HUGE = 1e150
"""Stands in for infinity where only the direction matters. Its square is finite."""


def _choose(condition: Value, chosen: Parts, otherwise: Parts) -> Parts:
    return tuple(where(condition, a, b) for a, b in zip(chosen, otherwise, strict=True))


def _constant(like: Parts, real: float) -> Parts:
    return ops.full_like(like[0], real), ops.full_like(like[0], 0)


def _finite(x: Value) -> Value:
    return e.lt(e.abs(x), math.inf)


def _isinf(z: Parts) -> Value:
    return e.isinf(z[0]) | e.isinf(z[1])


def _is_zero(z: Parts) -> Value:
    return e.eq(z[0], 0) & e.eq(z[1], 0)


def _times(factor: Value, other: Value) -> Value:
    """A product in which a zero `factor` wins over an infinity or a NaN."""
    return where(e.eq(factor, 0) & ~_finite(other), factor, factor * other)


def _times_i(z: Parts) -> Parts:
    return -z[1], z[0]


def _over_i(z: Parts) -> Parts:
    return z[1], -z[0]


def _neg(z: Parts) -> Parts:
    return -z[0], -z[1]


def add(z: Parts, w: Parts) -> Parts:
    return z[0] + w[0], z[1] + w[1]


def _sub(z: Parts, w: Parts) -> Parts:
    return z[0] - w[0], z[1] - w[1]


def mul(z: Parts, w: Parts) -> Parts:
    return z[0] * w[0] - z[1] * w[1], z[0] * w[1] + z[1] * w[0]


def _scaled(z: Parts, factor: float) -> Parts:
    return z[0] * factor, z[1] * factor


def _div(z: Parts, w: Parts) -> Parts:
    """Smith's method, which does not overflow where the quotient does not."""
    (a, b), (c, d) = z, w
    is_flat = e.ge(e.abs(c), e.abs(d))
    large, small = _choose(is_flat, (c, d), (d, c))
    ratio = small / large
    scale = 1 / (large + small * ratio)
    real, imaginary = _choose(
        is_flat, (a + b * ratio, b - a * ratio), (a * ratio + b, b * ratio - a)
    )
    return _choose(_is_zero(w), (a / e.abs(c), b / e.abs(d)), (real * scale, imaginary * scale))


def _reciprocal(z: Parts) -> Parts:
    return _div(_constant(z, 1), z)


def magnitude(z: Parts) -> Value:
    large, small = (pick(e.abs(z[0]), e.abs(z[1])) for pick in (e.maximum, e.minimum))
    ratio = where(e.eq(large, 0), 0, small / large)
    return where(_isinf(z), math.inf, large * e.sqrt(1 + ratio * ratio))


def _sqrt(z: Parts) -> Parts:
    a, b = z
    large = e.sqrt(e.abs(a) / 2 + magnitude(z) / 2)
    small = where(e.eq(large, 0), 0, e.abs(b) / (2 * large))
    real, imaginary = _choose(e.lt(a, 0), (small, large), (large, small))
    return _choose(e.isinf(b), (e.abs(b), b), (real, e.copysign(imaginary, b)))


def from_polar(radius: Value, angle: Value) -> Parts:
    real = _times(radius, e.cos(angle))
    real = where(e.isinf(radius) & ~_finite(angle), radius, real)
    return real, where(e.eq(angle, 0), angle, _times(radius, e.sin(angle)))


def _exp(z: Parts) -> Parts:
    real, imaginary = from_polar(e.exp(z[0]), z[1])
    undefined = _finite(z[0]) & ~_finite(z[1])
    return where(undefined, math.nan, real), where(undefined, math.nan, imaginary)


def _expm1(z: Parts) -> Parts:
    half_sine = e.sin(z[1] / 2)
    return e.expm1(z[0]) * e.cos(z[1]) - 2 * half_sine * half_sine, _exp(z)[1]


def _log(z: Parts) -> Parts:
    large, small = (pick(e.abs(z[0]), e.abs(z[1])) for pick in (e.maximum, e.minimum))
    near_one = e.log1p((large - 1) * (large + 1) + small * small) / 2
    real = where(e.gt(large, 0.5) & e.lt(large, 2), near_one, e.log(magnitude(z)))
    return real, e.atan2(z[1], z[0])


def _log1p(z: Parts) -> Parts:
    a, b = z
    real, imaginary = _log((1 + a, b))
    return where(e.lt(magnitude(z), 0.5), e.log1p(a * (2 + a) + b * b) / 2, real), imaginary


def _pow(z: Parts, w: Parts) -> Parts:
    match w[0].node, w[1].node:
        case Node(ops.Full(_, 2)), Node(ops.Full(_, 0)):
            return mul(z, z)
    power = _exp(mul(w, _log(z)))
    power = _choose(_is_zero(z) & e.gt(w[0], 0), _constant(z, 0), power)
    return _choose(_is_zero(w), _constant(z, 1), power)


def _sinh(z: Parts) -> Parts:
    a, b = z
    real = where(e.isinf(a) & ~_finite(b), a, _times(e.sinh(a), e.cos(b)))
    return real, _times(e.sin(b), e.cosh(a))


def _cosh(z: Parts) -> Parts:
    a, b = z
    real = where(e.isinf(a) & ~_finite(b), math.inf, e.cosh(a) * e.cos(b))
    return real, where(e.eq(b, 0), _times(b, e.sinh(a)), _times(e.sinh(a), e.sin(b)))


def _tanh(z: Parts) -> Parts:
    a, b = z
    tangent, sine = e.tan(b), e.sinh(a)
    secant_squared = 1 + tangent * tangent
    divisor = 1 + secant_squared * sine * sine
    near = secant_squared * e.sqrt(1 + sine * sine) * sine / divisor, tangent / divisor
    vanishing = where(e.isinf(a), 0, 4 * e.sin(b) * e.cos(b) * e.exp(-2 * e.abs(a)))
    far = e.copysign(ops.full_like(a, 1), a), vanishing
    real, imaginary = _choose(e.gt(e.abs(a), 22) & (_finite(b) | e.isinf(a)), far, near)
    return real, where(e.eq(b, 0), b, imaginary)


def _bounded(z: Parts) -> Parts:
    return tuple(where(e.isinf(x), e.copysign(ops.full_like(x, _HUGE), x), x) for x in z)


def _unbounded(z: Parts, angle: Value, height: Value, sign: Value) -> Parts:
    """An inverse function of `_bounded(z)`, taken to its limit where `z` is infinite."""
    angle = where(_isinf(z) & e.lt(e.abs(angle), _HUGE**-0.5), angle * 0, angle)
    return angle, where(_isinf(z), e.copysign(ops.full_like(height, math.inf), sign), height)


def _asin(z: Parts) -> Parts:
    a, b = _bounded(z)
    p, q = _sqrt((1 - a, -b)), _sqrt((1 + a, b))
    real = where(e.eq(a, 0), a, e.atan2(a, p[0] * q[0] - p[1] * q[1]))
    return _unbounded(z, real, e.asinh(p[0] * q[1] - p[1] * q[0]), b)


def _acos(z: Parts) -> Parts:
    a, b = _bounded(z)
    p, q = _sqrt((1 - a, -b)), _sqrt((1 + a, b))
    real = where(e.eq(a, 0), math.pi / 2, 2 * e.atan2(p[0], q[0]))
    return _unbounded(z, real, e.asinh(q[0] * p[1] - q[1] * p[0]), -b)


def _acosh(z: Parts) -> Parts:
    angle, height = _acos(z)
    return e.abs(height), e.copysign(angle, z[1])


def _atanh(z: Parts) -> Parts:
    a, b = (e.maximum(e.minimum(x, _HUGE), -_HUGE) for x in z)
    gap = 1 - e.abs(a)
    real = e.copysign(e.log1p(4 * e.abs(a) / (gap * gap + b * b)) / 4, a)
    imaginary = e.atan2(2 * b, gap * (1 + e.abs(a)) - b * b) / 2
    real = where(_isinf(z) | e.eq(a, 0), e.copysign(ops.full_like(a, 0), a), real)
    right_angle = e.copysign(ops.full_like(b, math.pi / 2), b)
    return real, where(e.isinf(z[1]), right_angle, imaginary)


def _sigmoid(z: Parts) -> Parts:
    real, imaginary = _exp(_neg(z))
    return _reciprocal((1 + real, imaginary))


def _equal(z: Parts, w: Parts) -> Value:
    return e.eq(z[0], w[0]) & e.eq(z[1], w[1])


def _in_float64(function: Callable[..., Parts]) -> Callable[..., Parts]:
    """The extra range and digits spare complex64 the overflows and cancellations on the way."""

    def widened(*operands: Parts) -> Parts:
        return function(*(tuple(ops.cast(x, torch.float64) for x in z) for z in operands))

    return widened


_TRANSCENDENTAL: dict[str, Callable[..., Parts]] = {
    "acos": _acos,
    "acosh": _acosh,
    "asin": _asin,
    "asinh": lambda z: _over_i(_asin(_times_i(z))),
    "atan": lambda z: _over_i(_atanh(_times_i(z))),
    "atanh": _atanh,
    "cos": lambda z: _cosh(_times_i(z)),
    "cosh": _cosh,
    "exp": _exp,
    "exp2": lambda z: _exp(_scaled(z, math.log(2))),
    "expm1": _expm1,
    "log": _log,
    "log10": lambda z: _scaled(_log(z), 1 / math.log(10)),
    "log1p": _log1p,
    "log2": lambda z: _scaled(_log(z), 1 / math.log(2)),
    "pow": _pow,
    "rsqrt": lambda z: _reciprocal(_sqrt(z)),
    "sigmoid": _sigmoid,
    "silu": lambda z: mul(z, _sigmoid(z)),
    "sin": lambda z: _over_i(_sinh(_times_i(z))),
    "sinh": _sinh,
    "sqrt": _sqrt,
    "tan": lambda z: _over_i(_tanh(_times_i(z))),
    "tanh": _tanh,
}

FUNCTIONS: dict[str, Callable[..., Parts]] = {
    **{name: _in_float64(function) for name, function in _TRANSCENDENTAL.items()},
    "abs": lambda z: (magnitude(z),),
    "add": add,
    "div": _div,
    "eq": lambda z, w: (_equal(z, w),),
    "imag": lambda z: z[1:],
    "isfinite": lambda z: (_finite(z[0]) & _finite(z[1]),),
    "isinf": lambda z: (_isinf(z),),
    "isnan": lambda z: (e.isnan(z[0]) | e.isnan(z[1]),),
    "isreal": lambda z: (e.eq(z[1], 0),),
    "lerp": lambda start, end, weight: add(start, mul(weight, _sub(end, start))),
    "mul": mul,
    "ne": lambda z, w: (~_equal(z, w),),
    "neg": _neg,
    "real": lambda z: z[:1],
    "reciprocal": _reciprocal,
    "sub": _sub,
}
"""Operands are of one dtype and shape. The caller casts the result to the op's type."""
