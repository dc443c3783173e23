"""The table of elementwise functions. Adding one takes an entry here and nothing else."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ir.dtypes import BOOLS, FLOATS, INTEGERS, KERNEL_DTYPES, NUMBERS
from fusewright.ir.graph import Value
from fusewright.ops.function import Function, Spelling, bitcast, cast, where


def _math(name: str, reference: Callable[..., Tensor], arity: int = 1, cost: int = 20) -> Function:
    """A function that CUDA's and the host's C libraries both have under this name."""
    call = f"{name}({', '.join(f'{{{i}}}' for i in range(arity))})"
    return Function(
        name,
        FLOATS,
        reference,
        arity,
        cost=cost,
        cuda=Spelling(call),
        llvm=Spelling(f"call {name}"),
    )


def _rounding(name: str, c_name: str, intrinsic: str) -> Function:
    cuda, llvm = Spelling(f"{c_name}({{0}})"), Spelling(f"llvm.{intrinsic}")
    return Function(name, FLOATS, getattr(torch, name), cuda=cuda, llvm=llvm)


def _comparison(name: str, sign: str, llvm: Spelling) -> Function:
    cuda = Spelling(*[f"{{0}} {sign} {{1}}"] * 2)
    return Function(name, KERNEL_DTYPES, getattr(torch, name), 2, True, cuda=cuda, llvm=llvm)


def _bitwise(name: str, sign: str) -> Function:
    cuda, llvm = Spelling(integers=f"{{0}} {sign} {{1}}"), Spelling(integers=name)
    reference = getattr(torch, f"bitwise_{name}")
    return Function(f"bitwise_{name}", INTEGERS | BOOLS, reference, 2, cuda=cuda, llvm=llvm)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def _fma(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return a.double() * b.double() + c.double()


# fmt: off
add = Function(
    "add", KERNEL_DTYPES, torch.add, 2,
    cuda=Spelling("{0} + {1}", "({U}){0} + ({U}){1}", bools="{0} | {1}"),
    llvm=Spelling("fadd", "add", bools="or"),
)
sub = Function(
    "sub", NUMBERS, torch.sub, 2,
    cuda=Spelling("{0} - {1}", "({U}){0} - ({U}){1}"), llvm=Spelling("fsub", "sub"),
)
mul = Function(
    "mul", KERNEL_DTYPES, torch.mul, 2,
    cuda=Spelling("{0} * {1}", "({U}){0} * ({U}){1}", bools="{0} & {1}"),
    llvm=Spelling("fmul", "mul", bools="and"),
)
div = Function(  # Integers round towards zero.
    "div", NUMBERS, _divide, 2, cost=8, divides=True,
    cuda=Spelling("{0} / {1}", "integer_divide({0}, {1})"),
    llvm=Spelling("fdiv", "call integer_divide"),
)
fmod = Function(  # Takes the sign of the dividend.
    "fmod", NUMBERS, torch.fmod, 2, cost=20, divides=True,
    cuda=Spelling("fmod({0}, {1})", "integer_fmod({0}, {1})"),
    llvm=Spelling("call fmod", "call integer_fmod"),
)
pow = Function(  # An integer to a negative power is 0, unless it is 1 or -1.
    "pow", NUMBERS, torch.pow, 2, cost=40,
    cuda=Spelling("pow({0}, {1})", "integer_pow({0}, {1})"),
    llvm=Spelling("call pow", "call integer_pow"),
)
gcd = Function(
    "gcd", INTEGERS, torch.gcd, 2, cost=40,
    cuda=Spelling(integers="integer_gcd({0}, {1})"), llvm=Spelling(integers="call integer_gcd"),
)
neg = Function(
    "neg", NUMBERS, torch.neg,
    cuda=Spelling("-{0}", "0 - ({U}){0}"), llvm=Spelling("fneg", "call integer_neg"),
)
abs = Function(
    "abs", NUMBERS, torch.abs,
    cuda=Spelling("fabs({0})", "{0} < 0 ? 0 - ({U}){0} : ({U}){0}", "{0}"),
    llvm=Spelling("llvm.fabs", "call integer_abs"),
)
maximum = Function(  # NaN wins, here and in `minimum`.
    "maximum", KERNEL_DTYPES, torch.maximum, 2,
    cuda=Spelling("maximum({0}, {1})", "{0} > {1} ? {0} : {1}"),
    llvm=Spelling("call maximum", "llvm.smax", "llvm.umax", "or"),
)
minimum = Function(
    "minimum", KERNEL_DTYPES, torch.minimum, 2,
    cuda=Spelling("minimum({0}, {1})", "{0} < {1} ? {0} : {1}"),
    llvm=Spelling("call minimum", "llvm.smin", "llvm.umin", "and"),
)
fma = Function(  # `a * b + c`, rounded once.
    "fma", FLOATS, _fma, 3, cuda=Spelling("fma({0}, {1}, {2})"), llvm=Spelling("llvm.fma"),
)
copysign = Function(
    "copysign", FLOATS, torch.copysign, 2,
    cuda=Spelling("copysign({0}, {1})"), llvm=Spelling("llvm.copysign"),
)
sqrt = Function(
    "sqrt", FLOATS, torch.sqrt, cost=8, cuda=Spelling("sqrt({0})"), llvm=Spelling("llvm.sqrt"),
)
approximate_exp = Function(  # Within 2 ulp of 1 where the operand is at most 0; may flush to 0.
    "approximate_exp", FLOATS, torch.exp, cost=4,
    cuda=Spelling("approximate_exp({0})"), llvm=Spelling("call approximate_exp"),
)
approximate_reciprocal = Function(  # Within 1 ulp; may treat a denormal as 0.
    "approximate_reciprocal", FLOATS, torch.reciprocal, cost=4,
    cuda=Spelling("approximate_reciprocal({0})"), llvm=Spelling("call approximate_reciprocal"),
)
bitwise_not = Function(
    "bitwise_not", INTEGERS | BOOLS, torch.bitwise_not,
    cuda=Spelling(integers="~{0}", bools="!{0}"), llvm=Spelling(integers="call bitwise_not"),
)
shift_left = Function(  # A negative count, or one of the full width, shifts everything out.
    "shift_left", INTEGERS, torch.bitwise_left_shift, 2,
    cuda=Spelling(integers="shift_left({0}, {1})"), llvm=Spelling(integers="call shift_left"),
)
shift_right = Function(
    "shift_right", INTEGERS, torch.bitwise_right_shift, 2,
    cuda=Spelling(integers="shift_right({0}, {1})"), llvm=Spelling(integers="call shift_right"),
)
# fmt: on

bitwise_and = _bitwise("and", "&")
bitwise_or = _bitwise("or", "|")
bitwise_xor = _bitwise("xor", "^")

eq = _comparison("eq", "==", Spelling("fcmp oeq", "icmp eq"))
ne = _comparison("ne", "!=", Spelling("fcmp une", "icmp ne"))
lt = _comparison("lt", "<", Spelling("fcmp olt", "icmp slt", "icmp ult"))
le = _comparison("le", "<=", Spelling("fcmp ole", "icmp sle", "icmp ule"))
gt = _comparison("gt", ">", Spelling("fcmp ogt", "icmp sgt", "icmp ugt"))
ge = _comparison("ge", ">=", Spelling("fcmp oge", "icmp sge", "icmp uge"))

floor = _rounding("floor", "floor", "floor")
ceil = _rounding("ceil", "ceil", "ceil")
trunc = _rounding("trunc", "trunc", "trunc")
round = _rounding("round", "rint", "roundeven")

rsqrt = _math("rsqrt", torch.rsqrt, cost=8)
exp = _math("exp", torch.exp, cost=8)
exp2 = _math("exp2", torch.exp2, cost=8)
expm1 = _math("expm1", torch.expm1)
log = _math("log", torch.log)
log2 = _math("log2", torch.log2)
log10 = _math("log10", torch.log10)
log1p = _math("log1p", torch.log1p)
sin = _math("sin", torch.sin)
cos = _math("cos", torch.cos)
tan = _math("tan", torch.tan)
asin = _math("asin", torch.asin)
acos = _math("acos", torch.acos)
atan = _math("atan", torch.atan)
sinh = _math("sinh", torch.sinh)
cosh = _math("cosh", torch.cosh)
tanh = _math("tanh", torch.tanh)
asinh = _math("asinh", torch.asinh)
acosh = _math("acosh", torch.acosh)
atanh = _math("atanh", torch.atanh)
erf = _math("erf", torch.erf)
erfc = _math("erfc", torch.erfc)
erfinv = _math("erfinv", torch.erfinv, cost=40)
lgamma = _math("lgamma", torch.lgamma, cost=40)
atan2 = _math("atan2", torch.atan2, 2)
nextafter = _math("nextafter", torch.nextafter, 2)


def _signbit(x: Value) -> Value:
    if x.dtype in FLOATS:
        x = bitcast(x, torch.int64 if x.dtype is torch.float64 else torch.int32)
    return lt(x, 0)


def _crosses_zero(rest: Value, divisor: Value) -> Value:
    """Whether a remainder with the dividend's sign must move to take the divisor's."""
    return ne(rest, 0) & ne(lt(rest, 0), lt(divisor, 0))


def _remainder(a: Value, b: Value) -> Value:
    rest = fmod(a, b)
    return where(_crosses_zero(rest, b), rest + b, rest)


def _floor_divide(a: Value, b: Value) -> Value:
    rest = fmod(a, b)
    borrow = cast(_crosses_zero(rest, b), a.dtype)
    if a.dtype in INTEGERS:
        return a / b - borrow
    # `floor(a / b)` is one too high where the quotient rounds up to a whole number.
    near = (a - rest) / b - borrow
    whole = floor(near)
    whole = where(gt(near - whole, 0.5), whole + 1, whole)
    return where(eq(b, 0), a / b, where(eq(near, 0), copysign(near, a / b), whole))


def _logistic(x: Value) -> Value:
    return approximate_reciprocal(1 + approximate_exp(-x))


def _gelu_tanh(x: Value) -> Value:
    # (1 + tanh(u)) / 2 is the logistic function of 2u, which costs half as much.
    scale = -2 * math.sqrt(2 / math.pi)
    exponent = x * fma(x * x, scale * 0.044715, scale)
    return x * approximate_reciprocal(1 + approximate_exp(exponent))


# fmt: off
isnan = Function("isnan", KERNEL_DTYPES, torch.isnan, 1, True, expansion=lambda x: ne(x, x))
isinf = Function("isinf", FLOATS, torch.isinf, 1, True, expansion=lambda x: eq(abs(x), math.inf))
signbit = Function("signbit", NUMBERS, torch.signbit, 1, True, expansion=_signbit)
sign = Function(
    "sign", NUMBERS, torch.sign,
    expansion=lambda x: cast(gt(x, 0), x.dtype) - cast(lt(x, 0), x.dtype),
)
reciprocal = Function("reciprocal", FLOATS, torch.reciprocal, expansion=lambda x: 1 / x)
remainder = Function("remainder", NUMBERS, torch.remainder, 2, expansion=_remainder)
floor_divide = Function("floor_divide", NUMBERS, torch.floor_divide, 2, expansion=_floor_divide)
relu = Function("relu", NUMBERS, torch.relu, expansion=lambda x: maximum(x, 0))
sigmoid = Function(  # Its smallest values matter, to a logarithm, so this `exp` is the exact one.
    "sigmoid", FLOATS, torch.sigmoid, expansion=lambda x: 1 / (1 + exp(-x)),
)
silu = Function("silu", FLOATS, F.silu, expansion=lambda x: x * _logistic(x))
gelu = Function(
    "gelu", FLOATS, F.gelu, expansion=lambda x: x * 0.5 * (1 + erf(x * math.sqrt(0.5))),
)
gelu_tanh = Function(
    "gelu_tanh", FLOATS, lambda x: F.gelu(x, approximate="tanh"), expansion=_gelu_tanh,
)
# fmt: on
