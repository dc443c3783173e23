"""Elementwise functions of complex numbers, on pairs of real tensors.

The inverse functions follow Kahan, "Branch Cuts for Complex Elementary Functions" (1987), so the
sign of a zero picks the side of a cut. At infinities and NaN, where PyTorch's CPU and CUDA kernels
disagree, the results are those of CUDA.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from fusewright import ops
from fusewright.ir.graph import Node, Value
from fusewright.ops import elementwise as e
from fusewright.ops import where
from fusewright.ops.parts import Parts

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


def _inverse(z: Parts) -> Parts:
    """`1 / z` by the C standard: any infinity gives 0, even beside a NaN."""
    return _choose(_isinf(z), _constant(z, 0), _reciprocal(z))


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


def _exponential(z: Parts, radius: Value, angle: Value) -> Parts:
    real, imaginary = from_polar(radius, angle)
    undefined = _finite(z[0]) & ~_finite(z[1])
    return where(undefined, math.nan, real), where(undefined, math.nan, imaginary)


def _exp(z: Parts) -> Parts:
    return _exponential(z, e.exp(z[0]), z[1])


def _exp2(z: Parts) -> Parts:
    radius, exponent = _wide((e.exp2(z[0]), z[1]))
    return _exponential(z, radius, exponent * math.log(2))


def _expm1(z: Parts) -> Parts:
    half_sine = e.sin(z[1] / 2)
    return e.expm1(z[0]) * e.cos(z[1]) - 2 * half_sine * half_sine, _exp(z)[1]


def _log(z: Parts) -> Parts:
    large, small = (pick(e.abs(z[0]), e.abs(z[1])) for pick in (e.maximum, e.minimum))
    near_one = e.log1p((large - 1) * (large + 1) + small * small) / 2
    real = where(e.gt(large, 0.5) & e.lt(large, 2), near_one, e.log(magnitude(z)))
    return real, e.atan2(z[1], z[0])


def _logarithm(z: Parts, base: float) -> Parts:
    """The complex logarithm.

    It overflows and rounds as PyTorch's does, because a result with an infinite part is close to
    PyTorch's only if it is equal.
    """
    real, angle = (ops.cast(x, z[0].dtype) for x in _log(_wide(z)))
    return where(e.isinf(magnitude(z)), math.inf, real / math.log(base)), angle / math.log(base)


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


def _at_infinity(z: Parts, angle: Value, side: Value, otherwise: Parts) -> Parts:
    height = e.copysign(ops.full_like(side, math.inf), side)
    return _choose(_isinf(z), (angle, height), otherwise)


def _asin(z: Parts) -> Parts:
    a, b = z
    p, q = _sqrt((1 - a, -b)), _sqrt((1 + a, b))
    real = where(e.eq(a, 0), a, e.atan2(a, p[0] * q[0] - p[1] * q[1]))
    return _at_infinity(z, e.atan2(a, e.abs(b)), b, (real, e.asinh(p[0] * q[1] - p[1] * q[0])))


def _acos(z: Parts) -> Parts:
    a, b = z
    p, q = _sqrt((1 - a, -b)), _sqrt((1 + a, b))
    real = where(e.eq(a, 0), math.pi / 2, 2 * e.atan2(p[0], q[0]))
    # The sign of a NaN differs between devices, so it must not pick the side.
    side = where(e.isnan(b), -1, -b)
    return _at_infinity(z, e.atan2(e.abs(b), a), side, (real, e.asinh(q[0] * p[1] - q[1] * p[0])))


def _acosh(z: Parts) -> Parts:
    angle, height = _acos(z)
    return e.abs(height), where(e.isnan(height), math.nan, e.copysign(angle, z[1]))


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
    return _inverse((1 + real, imaginary))


def _equal(z: Parts, w: Parts) -> Value:
    return e.eq(z[0], w[0]) & e.eq(z[1], w[1])


def _wide(z: Parts) -> Parts:
    return tuple(ops.cast(x, torch.float64) for x in z)


def _in_float64(function: Callable[..., Parts]) -> Callable[..., Parts]:
    """The extra range and digits spare complex64 the overflows and cancellations on the way."""

    def widened(*operands: Parts) -> Parts:
        return function(*map(_wide, operands))

    return widened


_TRANSCENDENTAL: dict[str, Callable[..., Parts]] = {
    "acos": _acos,
    "acosh": _acosh,
    "asin": _asin,
    "asinh": lambda z: _over_i(_asin(_times_i(z))),
    "atan": lambda z: _over_i(_atanh(_times_i(z))),
    "atanh": _atanh,
    "expm1": _expm1,
    "log1p": _log1p,
    "pow": _pow,
    "rsqrt": lambda z: _inverse(_sqrt(z)),
    "sigmoid": _sigmoid,
    "silu": lambda z: mul(z, _sigmoid(z)),
    "sqrt": _sqrt,
    "tan": lambda z: _over_i(_tanh(_times_i(z))),
    "tanh": _tanh,
}

FUNCTIONS: dict[str, Callable[..., Parts]] = {
    **{name: _in_float64(function) for name, function in _TRANSCENDENTAL.items()},
    # These stay in the operand's dtype, so that they overflow where PyTorch's do.
    "cos": lambda z: _cosh(_times_i(z)),
    "cosh": _cosh,
    "exp": _exp,
    "exp2": _exp2,
    "log": lambda z: _logarithm(z, math.e),
    "log10": lambda z: _logarithm(z, 10),
    "log2": lambda z: _logarithm(z, 2),
    "sin": lambda z: _over_i(_sinh(_times_i(z))),
    "sinh": _sinh,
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
