"""Elementwise ops, grouped by how they promote."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import TypeAlias

from fusewright.nvfuser.datatypes import (
    FLOAT4,
    TORCH_DTYPES,
    Category,
    category,
    complex_type,
    real_type,
    widened,
)
from fusewright.nvfuser.enums import DataType
from fusewright.nvfuser.ops.building import (
    OperandLike,
    ScalarLike,
    as_value,
    common_type,
    converted,
    copy,
    op,
    pointwise,
    promoted,
    recast,
    require_real,
)
from fusewright.nvfuser.record.statements import Operand, refuse
from fusewright.nvfuser.unsupported import blackwell_only

Rule: TypeAlias = Callable[[str, Sequence[Operand]], Operand]
Unary: TypeAlias = Callable[[OperandLike], Operand]
Binary: TypeAlias = Callable[[OperandLike, OperandLike], Operand]


def _unary(name: str, meaning: str, rule: Rule) -> Unary:
    def function(arg: OperandLike, /) -> Operand:
        return rule(name, [as_value(arg)])

    function.__doc__ = f"{meaning}.\n\nIt applies to a scalar, or to each element of a tensor."
    return op(function, name)


def _binary(name: str, meaning: str, rule: Rule) -> Binary:
    def function(lhs: OperandLike, rhs: OperandLike, /) -> Operand:
        return rule(name, [as_value(lhs), as_value(rhs)])

    function.__doc__ = f"{meaning}.\n\nIt applies element by element, and its operands broadcast."
    return op(function, name)


def _arithmetic_type(name: str, operands: Sequence[Operand]) -> DataType:
    if any(x.data_type is DataType.UInt64 for x in operands):
        refuse(f"{name} does not take DataType.UInt64", hint="cast it to DataType.Int")
    return widened(common_type(operands))


def _promoting(name: str, operands: Sequence[Operand]) -> Operand:
    data_type = _arithmetic_type(name, operands)
    return pointwise(name, promoted(operands, data_type), data_type)


def _float_valued(name: str, operands: Sequence[Operand]) -> Operand:
    data_type = _arithmetic_type(name, operands)
    if category(data_type) < Category.FLOAT:
        data_type = DataType.Float
    return pointwise(name, promoted(operands, data_type), data_type)


def _comparing(name: str, operands: Sequence[Operand]) -> Operand:
    return pointwise(name, promoted(operands, _arithmetic_type(name, operands)), DataType.Bool)


def _keeping(name: str, operands: Sequence[Operand]) -> Operand:
    return pointwise(name, operands, operands[0].data_type)


def _testing(name: str, operands: Sequence[Operand]) -> Operand:
    return pointwise(name, operands, DataType.Bool)


def _logical(name: str, operands: Sequence[Operand]) -> Operand:
    return _testing(name, [converted(x, DataType.Bool) for x in operands])


def _real_valued(name: str, operands: Sequence[Operand]) -> Operand:
    (x,) = operands
    if x.category is not Category.COMPLEX and name != "abs":
        if name == "imag":
            refuse(f"imag is not supported for the non-complex type {x.data_type}")
        return copy(x)
    return pointwise(name, operands, real_type(x.data_type))


def _bitwise(name: str, operands: Sequence[Operand]) -> Operand:
    if any(x.category > Category.INTEGER for x in operands):
        refuse(f"{name}: Integer or boolean input is required, got {_types(operands)}")
    return _promoting(name, operands)


def _require_integers(name: str, operands: Sequence[Operand]) -> None:
    if any(x.category is not Category.INTEGER for x in operands):
        refuse(f"{name}: every input must have integral type, got {_types(operands)}")


def _integral(name: str, operands: Sequence[Operand]) -> Operand:
    _require_integers(name, operands)
    return _promoting(name, operands)


def _stepping(name: str, operands: Sequence[Operand]) -> Operand:
    if _arithmetic_type(name, operands) not in (DataType.Float, DataType.Double):
        refuse(f"{name}: the operands must promote to Float or Double, got {_types(operands)}")
    return _promoting(name, operands)


def _real(rule: Rule) -> Rule:
    def apply(name: str, operands: Sequence[Operand]) -> Operand:
        for x in operands:
            require_real(name, x.data_type)
        return rule(name, operands)

    return apply


def _types(operands: Sequence[Operand]) -> str:
    return ", ".join(str(x.data_type) for x in operands)


acos = _unary("acos", "The inverse cosine", _float_valued)
acosh = _unary("acosh", "The inverse hyperbolic cosine", _float_valued)
asin = _unary("asin", "The inverse sine", _float_valued)
asinh = _unary("asinh", "The inverse hyperbolic sine", _float_valued)
atan = _unary("atan", "The inverse tangent", _float_valued)
atanh = _unary("atanh", "The inverse hyperbolic tangent", _float_valued)
cos = _unary("cos", "The cosine", _float_valued)
cosh = _unary("cosh", "The hyperbolic cosine", _float_valued)
erf = _unary("erf", "The error function", _real(_float_valued))
erfc = _unary("erfc", "`1 - erf(arg)`", _real(_float_valued))
erfcinv = _unary("erfcinv", "The inverse of `erfc`", _real(_float_valued))
erfinv = _unary("erfinv", "The inverse of `erf`", _real(_float_valued))
exp = _unary("exp", "`e ** arg`", _float_valued)
exp2 = _unary("exp2", "`2 ** arg`", _float_valued)
expm1 = _unary("expm1", "`exp(arg) - 1`, accurate near 0", _float_valued)
lgamma = _unary("lgamma", "The log of the gamma function's magnitude", _real(_float_valued))
log = _unary("log", "The natural logarithm", _float_valued)
log10 = _unary("log10", "The logarithm to base 10", _float_valued)
log1p = _unary("log1p", "`log(1 + arg)`, accurate near 0", _float_valued)
log2 = _unary("log2", "The logarithm to base 2", _float_valued)
reciprocal = _unary("reciprocal", "`1 / arg`", _float_valued)
rsqrt = _unary("rsqrt", "`1 / sqrt(arg)`", _float_valued)
sigmoid = _unary("sigmoid", "`1 / (1 + exp(-arg))`", _float_valued)
sin = _unary("sin", "The sine", _float_valued)
sinh = _unary("sinh", "The hyperbolic sine", _float_valued)
sqrt = _unary("sqrt", "The square root", _float_valued)
tan = _unary("tan", "The tangent", _float_valued)
tanh = _unary("tanh", "The hyperbolic tangent", _float_valued)
atan2 = _binary("atan2", "The angle of the point `(rhs, lhs)`", _real(_float_valued))
truediv = _binary(
    "truediv",
    "`lhs / rhs`, as a float even for integers",
    lambda _, operands: _float_valued("div", operands),
)

neg = _unary("neg", "`-arg`", _promoting)
add = _binary("add", "`lhs + rhs`", _promoting)
sub = _binary("sub", "`lhs - rhs`", _promoting)
mul = _binary("mul", "`lhs * rhs`", _promoting)
div = _binary("div", "`lhs / rhs`. A quotient of integers is rounded towards zero", _promoting)
pow = _binary("pow", "`lhs ** rhs`", _promoting)
mod = _binary("mod", "The remainder with the sign of `lhs`, as in C", _real(_promoting))
fmod = _binary("fmod", "The remainder with the sign of `lhs`, as in C", _real(_promoting))
remainder = _binary("remainder", "The remainder with the sign of `rhs`", _real(_promoting))
minimum = _binary("minimum", "The smaller operand, or NaN if either is", _real(_promoting))
maximum = _binary("maximum", "The larger operand, or NaN if either is", _real(_promoting))
nextafter = _binary("nextafter", "The next float after `lhs` towards `rhs`", _stepping)

ceil = _unary("ceil", "`arg` rounded up", _real(_keeping))
floor = _unary("floor", "`arg` rounded down", _real(_keeping))
frac = _unary("frac", "`arg - trunc(arg)`", _real(_keeping))
round = _unary("round", "The nearest integer, with ties to even", _real(_keeping))
trunc = _unary("trunc", "`arg` rounded towards zero", _real(_keeping))
relu = _unary("relu", "`maximum(arg, 0)`", _real(_keeping))
silu = _unary("silu", "`arg * sigmoid(arg)`", _keeping)
abs = _unary("abs", "The magnitude", _real_valued)
real = _unary("real", "The real part", _real_valued)
imag = _unary("imag", "The imaginary part of a complex operand", _real_valued)
set = _unary("set", "A copy", lambda _, operands: copy(operands[0]))
segment_set = _unary("segment_set", "A copy that ends a kernel: nothing fuses across it", _keeping)

eq = _binary("eq", "`lhs == rhs`", _comparing)
ne = _binary("ne", "`lhs != rhs`", _comparing)
lt = _binary("lt", "`lhs < rhs`", _real(_comparing))
le = _binary("le", "`lhs <= rhs`", _real(_comparing))
gt = _binary("gt", "`lhs > rhs`", _real(_comparing))
ge = _binary("ge", "`lhs >= rhs`", _real(_comparing))
isfinite = _unary("isfinite", "Whether `arg` is neither infinite nor NaN", _testing)
isinf = _unary("isinf", "Whether `arg` is infinite", _testing)
isnan = _unary("isnan", "Whether `arg` is NaN", _testing)
isreal = _unary("isreal", "Whether the imaginary part is 0", _testing)
isneginf = _unary("isneginf", "Whether `arg` is negative infinity", _real(_testing))
isposinf = _unary("isposinf", "Whether `arg` is positive infinity", _real(_testing))
signbit = _unary("signbit", "Whether the sign bit is set, as in -0.0", _real(_testing))
logical_not = _unary("logical_not", "Whether `arg` is 0", _logical)
logical_and = _binary("logical_and", "Whether neither operand is 0", _logical)
logical_or = _binary("logical_or", "Whether either operand is not 0", _logical)

bitwise_not = _unary("bitwise_not", "`~arg`", _bitwise)
bitwise_and = _binary("bitwise_and", "`lhs & rhs`", _bitwise)
bitwise_or = _binary("bitwise_or", "`lhs | rhs`", _bitwise)
bitwise_xor = _binary("bitwise_xor", "`lhs ^ rhs`", _bitwise)
bitwise_left_shift = _binary("bitwise_left_shift", "`lhs << rhs`", _integral)
bitwise_right_shift = _binary("bitwise_right_shift", "`lhs >> rhs`, keeping the sign", _integral)
gcd = _binary("gcd", "The greatest common divisor", _integral)


@op
def logical_right_shift(lhs: OperandLike, rhs: OperandLike, /) -> Operand:
    """`lhs` shifted right by `rhs` bits, with zeros coming in whatever its sign."""
    operands = [as_value(lhs), as_value(rhs)]
    _require_integers("logical_right_shift", operands)
    data_type = common_type(operands)
    x, count = (converted(operand, data_type) for operand in operands)
    # The arithmetic shift copies the sign into the top `count` bits, so those are cleared.
    kept = sub(8 * TORCH_DTYPES[data_type].itemsize, count)
    mask = converted(bitwise_not(bitwise_left_shift(-1, kept)), data_type)
    return where(lt(kept, 0), 0, bitwise_and(bitwise_right_shift(x, count), mask))


@op
def sign(arg: OperandLike, /) -> Operand:
    """1 where `arg` is positive, -1 where it is negative, and 0 elsewhere."""
    x = as_value(arg)
    require_real("sign", x.data_type)
    above, below = (converted(test(x, 0), x.data_type) for test in (gt, lt))
    return converted(sub(above, below), x.data_type)


@op
def lerp(start: OperandLike, end: OperandLike, weight: OperandLike, /) -> Operand:
    """`start + weight * (end - start)`."""
    return _promoting("lerp", [as_value(x) for x in (start, end, weight)])


@op
def addcmul(a: OperandLike, b: OperandLike, c: OperandLike, s: ScalarLike, /) -> Operand:
    """`a + b * c * s`."""
    operands = [as_value(x) for x in (a, b, c, s)]
    data_type = _arithmetic_type("addcmul", operands)
    base, left, right, scale = promoted(operands, data_type)
    return converted(add(base, mul(left, mul(right, scale))), data_type)


def _with_alpha(combine: Binary, a: OperandLike, b: OperandLike, s: ScalarLike) -> Operand:
    operands = [as_value(x) for x in (a, b, s)]
    data_type = _arithmetic_type(f"{combine.__name__}_alpha", operands)
    base, other, scale = promoted(operands, data_type)
    return converted(combine(base, mul(other, scale)), data_type)


@op
def add_alpha(a: OperandLike, b: OperandLike, s: ScalarLike, /) -> Operand:
    """`a + b * s`."""
    return _with_alpha(add, a, b, s)


@op
def sub_alpha(a: OperandLike, b: OperandLike, s: ScalarLike, /) -> Operand:
    """`a - b * s`."""
    return _with_alpha(sub, a, b, s)


@op
def clamp(arg: OperandLike, lo: ScalarLike | None, hi: ScalarLike | None, /) -> Operand:
    """`arg` limited to the range from `lo` to `hi`. None leaves that side open."""
    x = as_value(arg)
    require_real("clamp", x.data_type)
    bounds = [None if bound is None else as_value(bound) for bound in (lo, hi)]
    return pointwise("clamp", [x, *bounds], x.data_type)


@op
def threshold(arg: OperandLike, limit: ScalarLike, value: ScalarLike, /) -> Operand:
    """`value` where `arg <= limit`, and `arg` elsewhere."""
    return _real(_keeping)("threshold", [as_value(x) for x in (arg, limit, value)])


@op
def where(condition: OperandLike, a: OperandLike, b: OperandLike, /) -> Operand:
    """`a` where `condition` is true, and `b` elsewhere."""
    test, *choices = (as_value(x) for x in (condition, a, b))
    if test.data_type is not DataType.Bool:
        refuse(f"Condition should be of DataType Bool, not {test.data_type}")
    data_type = common_type(choices)
    return pointwise("where", [test, *promoted(choices, data_type)], data_type)


@op
def complex(re: OperandLike, im: OperandLike, /) -> Operand:
    """The complex numbers with these real and imaginary parts."""
    parts = [as_value(re), as_value(im)]
    if parts[0].data_type is not parts[1].data_type or parts[0].category is not Category.FLOAT:
        refuse(f"complex: the parts must have the same floating dtype, got {_types(parts)}")
    return pointwise("complex", parts, complex_type(parts[0].data_type))


@op
def cast(arg: OperandLike, dtype: DataType) -> Operand:
    """`arg` converted to `dtype`."""
    x = as_value(arg)
    if dtype is DataType.Null:
        refuse("cast: expected a data type, got DataType.Null")
    if dtype in FLOAT4 and dtype is not x.data_type:
        blackwell_only(f"cast to {dtype}")()
    if x.category is Category.COMPLEX and category(dtype) in (Category.INTEGER, Category.FLOAT):
        warnings.warn("Casting from complex to real discards the imaginary part.", stacklevel=3)
    return recast(x, dtype)
