"""Making one graph from another, and checking the result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from fusewright.errors import CompilerError
from fusewright.ir.graph import Graph, Mutation, Node, Value, located

Rule: TypeAlias = Callable[[Node], Value | Sequence[Value] | None]


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """Copy `graph` in program order, replacing each node's results by what `rule` returns.

    The rule sees a node whose operands are already rewritten, and returns None to keep it.
    """
    return rewrite_with_origin(graph, lambda node, _: rule(node))


def rewrite_with_origin(
    graph: Graph, rule: Callable[[Node, Node], Value | Sequence[Value] | None]
) -> Graph:
    """As `rewrite`, for a rule that also needs the node of `graph` that it is replacing."""
    new: dict[Value, Value] = {}
    copies: dict[Node, Node] = {}
    for old in graph.nodes:
        with located(old.source):
            node = Node(old.op, [new[v] for v in old.operands], [v.type for v in old.results])
            replacement = rule(node, old)
        if replacement is None:
            replacement = node.results
        elif isinstance(replacement, Value):
            replacement = (replacement,)
        for before, after in zip(old.results, replacement, strict=True):
            if before.type != after.type:
                raise CompilerError(f"a rewrite turned {before} into {after}", at=old.source)
            new[before] = after
        copies[old] = replacement[0].node if replacement else node
    return Graph(
        tuple(new[value] for value in graph.inputs),
        tuple(new[value] for value in graph.outputs),
        tuple(Mutation(new[m.target], new[m.value]) for m in graph.mutations),
        tuple(copies[node] for node in graph.effects),
    )


def verify(graph: Graph) -> None:
    """Raise unless every node has the types that its op infers and every mutation fits."""
    for node in graph.nodes:
        with located(node.source):
            inferred = node.op.infer(*(operand.type for operand in node.operands))
        expected = inferred if isinstance(inferred, tuple) else (inferred,)
        if expected != tuple(result.type for result in node.results):
            raise CompilerError(f"{node} should have the types {expected}", at=node.source)
    targets = [mutation.target for mutation in graph.mutations]
    if len(set(targets)) != len(targets) or not set(targets) <= set(graph.inputs):
        raise CompilerError("each mutation must write a different input")
    for mutation in graph.mutations:
        if mutation.target.type != mutation.value.type:
            raise CompilerError(f"{mutation.value} cannot be written into {mutation.target}")
