"""Names the steps of a plan after what the user wrote."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

import torch

from fusewright import ops
from fusewright.ir.graph import Graph, Node, short_name

MOST_CALLS = 4
MAX_NAME_LENGTH = 80
_COSTLY = 100


class Namer:
    """A small module of the user's, such as a norm that is spelled out, goes by its class."""

    def __init__(self, graph: Graph) -> None:
        sources = [node.source for node in graph.nodes if node.source is not None]
        paths = {source.module for source in sources}
        self._composite = {path[: x.start()] for path in paths for x in re.finditer(r"\.", path)}
        self._composite |= {
            node.source.module
            for node in graph.nodes
            if node.source and isinstance(node.op, ops.LibraryCall | ops.DotProducts)
        }

    def call(self, node: Node) -> str:
        source = node.source
        if source and source.layer and source.module not in self._composite:
            return source.layer
        return call_of(node)

    def calls(self, nodes: Sequence[Node]) -> list[str]:
        """Each once, in program order."""
        return list(dict.fromkeys(map(self.call, working_nodes(nodes))))

    def name(self, nodes: Sequence[Node]) -> str:
        """A C identifier, from the calls that do the most work."""
        costs: dict[str, int] = {}
        for node in working_nodes(nodes):
            cost = node.op.cost if isinstance(node.op, ops.Map) else _COSTLY
            costs[self.call(node)] = costs.get(self.call(node), 0) + cost
        chosen = sorted(costs, key=lambda call: -costs[call])[:MOST_CALLS]
        words = re.findall("[a-z0-9]+", " ".join(x for x in costs if x in chosen).lower())
        name = "_".join(words)[:MAX_NAME_LENGTH].rstrip("_") or "kernel"
        is_backward = any(node.source and node.source.is_backward for node in nodes)
        return f"{name}_backward" if is_backward and not name.endswith("backward") else name


def mark_as_backward(graph: Graph) -> None:
    """Ops that are computed again count too, so that profilers tell the two passes apart."""
    for node in graph.nodes:
        node.source = node.source and replace(node.source, is_backward=True)


def call_of(node: Node) -> str:
    """The function that the user called, or else the name of the op.

    A saved program holds no calls, and its text must not reach a kernel. So its origin counts only
    if PyTorch has an operator of that name.
    """
    source = node.source
    if source is not None and source.call:
        return source.call
    found = re.fullmatch(r"aten\.(\w+)\.\w+", source.origin if source else "", re.ASCII)
    return short_name(found[0] if found and hasattr(torch.ops.aten, found[1]) else node.op.name)


def working_nodes(nodes: Sequence[Node]) -> Sequence[Node]:
    """Constants, views and casts say little of a kernel, unless it has nothing else."""
    varying = [node for node in nodes if not isinstance(node.op, ops.Full)]
    computing = [node for node in varying if not isinstance(node.op, ops.View | ops.Cast)]
    return computing or varying or nodes
