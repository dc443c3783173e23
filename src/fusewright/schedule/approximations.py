"""Shorter formulas for functions of 16-bit floats, which are not worth float32's last bits."""

from __future__ import annotations

from fusewright.ir import scalar
from fusewright.ir.dtypes import HALVES
from fusewright.ir.scalar import Apply, Constant, Scalar, apply
from fusewright.kernel.form import Part
from fusewright.kernel.sizes import SizeClass
from fusewright.schedule.steps import Rewrite

LINEAR_TANH = 2**-7
"""Below this, `x` is nearer to its tanh than a formula that subtracts from 1."""
SATURATED_ERF = 4
LOG_ERFC = (
    6.94337182e-05,
    -0.000319721554,
    -0.0015963059,
    0.0204155105,
    -0.103254071,
    -0.636536827,
    -1.1283838,
)
"""The minimax polynomial for `log(erfc(x)) / x` up to there, highest power first."""


class ShortenFunctions(Rewrite):
    """Take a tanh that is rounded to 16 bits, and a 16-bit GELU's erf, from one exponential."""

    def apply(self, part: Part, sizes: SizeClass) -> Part:
        # A value that reaches memory without being rounded to 16 bits would show the error.
        unrounded = scalar.walk(part.stores, lambda node: node.dtype in HALVES)
        exact = (x for x in unrounded if x.dtype not in HALVES and _shortened(x) is not None)
        return part.rewritten(_shortened, known={x: x for x in exact})


def _shortened(node: Scalar) -> Scalar | None:
    match node:
        case Apply("cast", [Apply("tanh", [x])]) if node.dtype in HALVES:
            return scalar.cast(_tanh(x), node.dtype)
        case Apply(
            "add", [Constant(value=1), Apply("erf", [x])] | [Apply("erf", [x]), Constant(value=1)]
        ) if _is_narrow(x):
            return _erf(x) + 1
        case Apply("fma", [Apply("erf", [x]), Constant(value=0.5), Constant(value=0.5)]) if (
            _is_narrow(x)
        ):
            return apply("fma", _erf(x), 0.5, 0.5)
    return None


def _is_narrow(x: Scalar) -> bool:
    """Whether it is a 16-bit float times a constant."""
    match x:
        case Apply("mul", [Apply("cast", [narrow]), Constant()]):
            return narrow.dtype in HALVES
    return False


def _tanh(x: Scalar) -> Scalar:
    """`1 - 2 / (exp(2x) + 1)`, which is right to 15 bits."""
    logistic = apply("approximate_reciprocal", apply("approximate_exp", x + x) + 1)
    is_small = scalar.compare("lt", apply("abs", x), LINEAR_TANH)
    return scalar.where(is_small, x, apply("fma", logistic, -2, 1))


def _erf(x: Scalar) -> Scalar:
    """Its absolute error is under 2e-7, so it suits only an erf that is then added to 1."""
    size = apply("minimum", apply("abs", x), SATURATED_ERF)
    slope = scalar.constant(LOG_ERFC[0], x.dtype)
    for coefficient in LOG_ERFC[1:]:
        slope = apply("fma", slope, size, coefficient)
    return apply("copysign", 1 - apply("approximate_exp", slope * size), x)
