"""What a trace assumed about sizes, as checks in the graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Any

import sympy

from fusewright import ops
from fusewright.aten.sizes import Sizes, traced_value
from fusewright.errors import TraceError
from fusewright.ir.graph import Graph, Node
from fusewright.ir.rewrite import rewrite
from fusewright.ir.symbolic import Int, Symbol, at_most, maximum, minimum, symbols
from fusewright.ops.binding import argument_symbols, bindings

_PROBLEM = "the trace took a branch that these sizes would not"


class _Foreign(Exception):
    """The condition is outside our integer algebra."""


def with_checks(graph: Graph, conditions: Iterable[Any], sizes: Sizes) -> Graph:
    """Each check runs as soon as its symbols have values."""
    bound = set(argument_symbols(graph))
    pending = list(dict.fromkeys(check for x in conditions for check in _checks(x, sizes)))
    added: list[Node] = []

    def add_ready() -> None:
        added.extend(check().node for check in pending if check.symbols <= bound)
        pending[:] = [check for check in pending if not check.symbols <= bound]

    def rule(node: Node) -> None:
        if pending and isinstance(node.op, ops.TorchCall):
            bound.update(binding.symbol for binding in bindings([node], bound))
            add_ready()

    if not pending:
        return graph
    add_ready()
    graph = rewrite(graph, rule)
    if pending:
        raise TraceError(f"a trace cannot check at run time that {pending[0].problem}")
    return Graph(graph.inputs, graph.outputs, graph.mutations, (*graph.effects, *added))


def _checks(condition: Any, sizes: Sizes) -> Iterator[ops.Require]:
    if isinstance(condition, sympy.And):
        for part in condition.args:
            yield from _checks(part, sizes)
        return
    try:
        excess = _excess(condition, sizes)
    except _Foreign:
        yield from _pinned(condition, sizes)
        return
    if at_most(excess, 0):
        return
    if isinstance(condition, sympy.Eq | sympy.Le):
        left, right = (sizes.convert(side) for side in condition.args)
        is_equality = isinstance(condition, sympy.Eq)
        stated = f"{left} {'==' if is_equality else '<='} {right}"
        yield ops.Require(left, right, is_equality, f"{_PROBLEM}, as it assumed that {stated}")
    else:
        yield ops.Require(excess, 0, False, f"{_PROBLEM}, as it assumed that {excess} <= 0")


def _pinned(condition: Any, sizes: Sizes) -> Iterator[ops.Require]:
    """The condition is sure to hold at the sizes that were traced, so only those are accepted."""
    for symbol in sorted(condition.free_symbols, key=str):
        size = sizes.convert(symbol) if symbol.is_integer else None
        traced = None if size is None else traced_value(size)
        if size is None or traced is None:
            raise TraceError(f"a trace cannot check at run time that {condition}")
        yield ops.Require(size, traced, True, f"{_PROBLEM}, as it assumed that {condition}")


def _excess(condition: Any, sizes: Sizes) -> Int:
    """An integer that is at most 0 exactly when the condition holds."""
    if condition in (sympy.true, sympy.false):
        return int(not condition)
    if isinstance(condition, sympy.And | sympy.Or):
        join = maximum if isinstance(condition, sympy.And) else minimum
        return reduce(join, (_excess(part, sizes) for part in condition.args))
    if isinstance(condition, sympy.Not):
        return 1 - _excess(condition.args[0], sizes)
    if not (condition.is_Relational and all(side.is_integer for side in condition.args)):
        raise _Foreign
    gap = sizes.convert(condition.lhs) - sizes.convert(condition.rhs)
    foreign: Iterable[Symbol] = sizes.foreign
    if not symbols(gap).isdisjoint(foreign):
        raise _Foreign
    distance = maximum(gap, -gap)
    forms = {"==": distance, "!=": 1 - distance, "<=": gap, "<": gap + 1, ">=": -gap, ">": 1 - gap}
    return forms[condition.rel_op]
