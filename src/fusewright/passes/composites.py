"""Replaces composite ops by their primitives, and declared ops by the calls that run them."""

from __future__ import annotations

from fusewright.ir.graph import Graph, Node, Value
from fusewright.ir.rewrite import rewrite
from fusewright.ops import Composite, as_run
from fusewright.ops.contraction import Tileable


def expand_composites(graph: Graph) -> Graph:
    def rule(node: Node) -> Value | tuple[Value, ...] | None:
        if isinstance(node.op, Composite):
            return node.op.expand(*node.operands)
        return as_run(node.op).results(*node.operands) if _becomes_call(node) else None

    # An expansion may use other composites; the nesting is a few levels at most.
    while any(isinstance(node.op, Composite) or _becomes_call(node) for node in graph.nodes):
        graph = rewrite(graph, rule)
    return graph


def _becomes_call(node: Node) -> bool:
    """A product keeps its meaning until fusion has decided whether to generate it."""
    return as_run(node.op) is not node.op and not isinstance(node.op, Tileable)
