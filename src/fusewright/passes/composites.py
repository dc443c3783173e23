"""Replaces composite ops by the primitives that they stand for."""

from __future__ import annotations

from fusewright.ir.graph import Graph, Node, Value
from fusewright.ir.rewrite import rewrite
from fusewright.ops import Composite


def expand_composites(graph: Graph) -> Graph:
    def rule(node: Node) -> Value | tuple[Value, ...] | None:
        return node.op.expand(*node.operands) if isinstance(node.op, Composite) else None

    # An expansion may use other composites; the nesting is a few levels at most.
    while any(isinstance(node.op, Composite) for node in graph.nodes):
        graph = rewrite(graph, rule)
    return graph
