"""`foreach` ops, as the plain op on each tensor. The runtime packs them into few launches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fusewright.aten.lowering import LOWERINGS, Call, Unsupported, lowers, qualified
from fusewright.aten.lowerings import arithmetic, factories, reductions
from fusewright.ir.graph import Value

_UNARY = (
    "abs", "acos", "asin", "atan", "ceil", "cos", "cosh", "erf", "erfc", "exp", "expm1", "floor",
    "frac", "lgamma", "log", "log10", "log1p", "log2", "neg", "reciprocal", "round", "rsqrt",
    "sigmoid", "sign", "sin", "sinh", "sqrt", "tan", "tanh", "trunc",
)  # fmt: skip
_BINARY = ("Scalar", "List", "ScalarList")


def _each(name: str, overloads: Sequence[str], plain: str | Callable[..., Value]) -> None:
    function = LOWERINGS[qualified(plain)].function if isinstance(plain, str) else plain

    @lowers(*(f"_foreach_{name}.{overload}" for overload in overloads), host_numbers=True)
    def lower(call: Call, *arguments: Any, **options: Any) -> list[Value]:
        results = []
        for i in range(len(call.types)):
            own = [x[i] if isinstance(x, Sequence) else x for x in arguments]
            results.append(function(call.returning(call.result(i)), *own, **options))
        return results


def _norm(call: Call, x: Value, order: Any = 2, *_: Any, **__: Any) -> Value:
    if not isinstance(order, int | float):
        raise Unsupported("the order is only known at run time")
    return reductions.vector_norm(call, x, order)


for _name in _UNARY:
    _each(_name, ["default"], _name)
for _name in ("add", "mul", "div"):
    _each(_name, [*_BINARY, "Tensor"], f"{_name}.Tensor")
for _name in ("maximum", "minimum", "clamp_min", "clamp_max"):
    _each(_name, _BINARY, _name)
for _name in ("addcmul", "addcdiv"):
    _each(_name, ["Scalar", "ScalarList"], _name)

_each("sub", _BINARY, arithmetic.sub)
_each("lerp", _BINARY, "lerp.Tensor")
_each("pow", ["Scalar", "ScalarList"], arithmetic.power)
_each("pow", ["List", "ScalarAndTensor"], "pow.Tensor_Tensor")
_each("copy", ["default"], arithmetic.copy)
_each("zero", ["default"], factories.zeros)
_each("max", ["default"], "max")
_each("norm", ["Scalar"], _norm)
