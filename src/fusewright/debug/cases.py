"""Pieces of a graph as graphs of their own, and the search for the smallest that is wrong."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from torch import Tensor

from fusewright import ops
from fusewright.debug.comparison import Mismatch
from fusewright.debug.oracle import Oracle, results_of
from fusewright.ir.fragments import nodes_between, regrow, with_sizes
from fusewright.ir.graph import Graph, Mutation, Node, Value
from fusewright.ir.layout import Shape, dense_strides
from fusewright.ir.symbolic import Symbol, evaluate, symbols
from fusewright.ops.boundary import with_strides
from fusewright.runtime.guards import check_arguments

Test: TypeAlias = "Callable[[Case], Mismatch | None]"

_WINDOWS = (1, 2, 3, 4, 8, 16, 32)
"""How many of the culprit node's nearest ancestors are tried with it, itself included."""


@dataclass(frozen=True)
class Case:
    graph: Graph
    arguments: Sequence[Any]

    def static(self) -> Case:
        """With its sizes fixed, and without the arguments that only gave them."""
        graph = with_sizes(self.graph, check_arguments(self.graph, self.arguments))
        kept = [
            i
            for i, x in enumerate(graph.inputs)
            if getattr(x.node.op, "size", None) is None or graph.users[x] or x in graph.outputs
        ]
        inputs = tuple(graph.inputs[i] for i in kept)
        smaller = Graph(inputs, graph.outputs, graph.mutations, graph.effects)
        return Case(smaller, [self.arguments[i] for i in kept])


@dataclass(frozen=True)
class KnownValues:
    """Values that are known to be right, from which cases are cut."""

    values: Mapping[Value, Any]
    sizes: Mapping[Symbol, int]
    layouts: Mapping[Value, Shape] = field(default_factory=dict)
    mutations: Sequence[Mutation] = ()

    def given(self, nodes: Collection[Node], outputs: Sequence[Value]) -> list[Value]:
        """The values that a case takes as its last arguments. Constants are made in the case."""
        inside = {node for node in nodes if not isinstance(node.op, ops.Input | ops.Weight)}
        read = [x for node in sorted(inside, key=lambda n: n.serial) for x in node.operands]
        read += [*outputs, *(m.target for m in self.mutations if m.value in outputs)]
        made = ops.Full | ops.Iota
        return [
            x for x in dict.fromkeys(read) if not (x.node in inside or isinstance(x.node.op, made))
        ]

    def case(self, nodes: Collection[Node], outputs: Sequence[Value]) -> Case:
        """The nodes, as a graph on known operands."""
        given = self.given(nodes, outputs)
        writes = [mutation for mutation in self.mutations if mutation.value in outputs]
        layouts = [self._layout(x) for x in given]
        extents = [size for x in given for size in x.shape]
        used = set[Symbol]().union(
            *(node.symbols for node in nodes_between(outputs, set(given))),
            *map(symbols, itertools.chain(extents, *layouts)),
        )
        named = sorted(used & self.sizes.keys(), key=str)
        sizes = [ops.size_input(size.name, size) for size in named]
        inputs = {x: ops.Input(f"x{i}", x.type, layouts[i])() for i, x in enumerate(given)}
        new = regrow(outputs, inputs)
        graph = Graph(
            (*sizes, *inputs.values()),
            tuple(new[x] for x in outputs),
            tuple(Mutation(new[m.target], new[m.value]) for m in writes),
        )
        data = [self._laid_out(x, layout) for x, layout in zip(given, layouts, strict=True)]
        return Case(graph, [*(self.sizes[size] for size in named), *data])

    def _layout(self, value: Value) -> Shape:
        op = value.node.op
        default = op.strides if isinstance(op, ops.Input) else dense_strides(value.shape)
        return self.layouts.get(value, default)

    def _laid_out(self, value: Value, layout: Shape) -> Any:
        op = value.node.op
        x = op.tensor if isinstance(op, ops.Weight) else self.values[value]
        if not isinstance(x, Tensor):
            return x
        return with_strides(x.detach(), tuple(evaluate(stride, self.sizes) for stride in layout))


def known_values(oracle: Oracle) -> KnownValues:
    return KnownValues(oracle.values, oracle.sizes, {}, oracle.graph.mutations)


def shrink(oracle: Oracle, test: Test, wrong: Value) -> tuple[Node, Case, Mismatch | None]:
    """The first node that makes `test` fail, the least that it needs to, and how it fails there.

    If no part of the graph fails alone, the node that made `wrong` and the whole graph.
    """
    graph, known = oracle.graph, known_values(oracle)
    free = ops.Input | ops.Weight | ops.Require
    nodes = [node for node in graph.nodes if not isinstance(node.op, free)]
    results = set(results_of(graph))

    def prefix(count: int) -> Case:
        inside = set(nodes[:count])
        outputs = (x for node in nodes[:count] for x in node.results)
        return known.case(
            inside, [x for x in outputs if x in results or not inside.issuperset(graph.users[x])]
        )

    count = bisect.bisect_left(range(len(nodes) + 1), True, 1, key=lambda n: bool(test(prefix(n))))
    if count > len(nodes):
        return computing_node(wrong), Case(graph, oracle.arguments), None
    culprit = nodes[count - 1]
    outputs = [x for x in culprit.results if x in results or graph.users[x]] or culprit.results
    ancestors = nodes_between(outputs, ())[::-1]
    nearest = (
        known.case(ancestors[:size], outputs) for size in _WINDOWS if size < 2 * len(ancestors)
    )
    for case in itertools.chain(nearest, [prefix(count)]):
        if fault := test(case):
            static = case.static()
            return culprit, static if test(static) else case, fault
    return culprit, Case(graph, oracle.arguments), None


def computing_node(value: Value) -> Node:
    """The node that computes a value which others only move."""
    while isinstance(value.node.op, ops.View):
        value = value.node.operands[0]
    return value.node
