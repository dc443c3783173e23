"""PyTorch's SymPy sizes as our symbolic integers. Only reads the shape environment: no guards."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import sympy
import torch

from fusewright.ir import symbolic
from fusewright.ir.layout import Shape
from fusewright.ir.symbolic import Int, Symbol
from fusewright.torch_private import shapes
from fusewright.torch_private.shapes import size_functions

_FROM_DATA = "u"
"""Starts the name of each symbol whose value is not known until a library call has run."""


@dataclass(frozen=True)
class Formula:
    """An expression outside our algebra, such as `int(n * 0.3)`, which Python evaluates."""

    parameters: tuple[str, ...]
    source: str

    @cached_property
    def _function(self) -> Callable[..., Any]:
        text = f"lambda {', '.join(self.parameters)}: {self.source}"
        function: Callable[..., Any] = eval(text, {"math": math, "torch": torch})
        return function

    def __call__(self, *values: float) -> int:
        return int(self._function(*values))

    def __repr__(self) -> str:
        return self.source


class Sizes:
    """Converts the sizes of one graph.

    Symbols are named in the order of their first use, so equal graphs get equal kernels.
    """

    def __init__(self) -> None:
        self.foreign: dict[Symbol, Any] = {}
        """Symbols that stand for SymPy expressions outside our algebra."""
        self._converted: dict[Any, Int] = {}
        self._environment: Any = None
        self._count = 0

    def of(self, size: int | torch.SymInt) -> Int:
        if not isinstance(size, torch.SymInt):
            return size
        self._environment = shapes.environment_of(size)
        return self.convert(shapes.expression_of(size))

    def shape(self, sizes: Iterable[int | torch.SymInt]) -> Shape:
        return tuple(map(self.of, sizes))

    def convert(self, expression: Any) -> Int:
        if expression not in self._converted:
            self._converted[expression] = self._convert(expression)
        return self._converted[expression]

    def fresh(
        self, low: float = -math.inf, high: float = math.inf, hint: int | None = None
    ) -> Symbol:
        """A new symbol. With no hint, its value depends on data."""
        name = f"{_FROM_DATA if hint is None else 's'}{self._count}"
        self._count += 1
        return Symbol(name, low, high, int(min(max(1024, low), high)) if hint is None else hint)

    def _convert(self, expression: Any) -> Int:
        if isinstance(expression, sympy.Integer):
            return int(expression)
        if isinstance(expression, sympy.Symbol):
            return self._symbol(expression)
        combine = _combination(expression)
        if combine is None or not all(operand.is_integer for operand in expression.args):
            return self._foreign(expression)
        return reduce(combine, map(self.convert, expression.args))

    def _symbol(self, symbol: sympy.Symbol) -> Int:
        low, high = shapes.symbol_range(self._environment, symbol)
        hint = shapes.symbol_hint(self._environment, symbol)
        if hint is None:
            return self.fresh(low, high)
        multiples = shapes.known_multiples(self._environment)
        factor = math.lcm(*(int(k) for x, k in multiples if x == symbol and k.is_Integer))
        if factor > 1:
            low = low if math.isinf(low) else -(-low // factor)
            high = high if math.isinf(high) else high // factor
        return self.fresh(low, high, hint // factor) * factor

    def _foreign(self, expression: Any) -> Symbol:
        hints = {s: shapes.symbol_hint(self._environment, s) for s in expression.free_symbols}
        hint = None if None in hints.values() else int(expression.subs(hints))
        symbol = self.fresh(0 if expression.is_nonnegative else -math.inf, math.inf, hint)
        self.foreign[symbol] = expression
        return symbol


def _combination(expression: Any) -> Callable[[Int, Int], Int] | None:
    """How our algebra joins the operands of `expression`, if it can."""
    if isinstance(expression, sympy.Add):
        return lambda a, b: a + b
    if isinstance(expression, sympy.Mul):
        return lambda a, b: a * b
    if isinstance(expression, size_functions.FloorDiv):
        return lambda a, b: a // b
    if isinstance(expression, size_functions.Mod | size_functions.PythonMod | sympy.Mod):
        return lambda a, b: a % b
    if isinstance(expression, size_functions.Max | sympy.Max):
        return symbolic.maximum
    if isinstance(expression, size_functions.Min | sympy.Min):
        return symbolic.minimum
    if isinstance(expression, size_functions.PowByNatural | sympy.Pow):
        exponent = expression.args[1]
        if exponent.is_Integer and exponent >= 0:
            return lambda base, _: symbolic.product([base] * int(exponent))
    return None


def formula(expression: Any) -> tuple[Formula, list[Any]]:
    """A function that evaluates `expression`, and the SymPy symbols that are its parameters."""
    parameters = sorted(expression.free_symbols, key=str)
    return Formula(tuple(map(str, parameters)), shapes.python_source(expression)), parameters


def traced_value(size: Int) -> int | None:
    """What `size` was while tracing, or None if it depends on data."""
    symbols = symbolic.symbols(size)
    if any(symbol.name.startswith(_FROM_DATA) for symbol in symbols):
        return None
    return symbolic.evaluate(size, {symbol: symbol.hint for symbol in symbols})
