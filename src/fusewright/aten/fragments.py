"""Parts of Dynamo's graph as values of ours, so that facts about them are known before tracing."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fusewright import torch_private
from fusewright.aten.importer import import_graph
from fusewright.aten.sizes import Sizes
from fusewright.ir.graph import Value
from fusewright.passes.composites import expand_composites
from fusewright.torch_private import fragments, is_higher_order
from fusewright.torch_private.streams import example_of
from fusewright.torch_private.tracing import is_fake

logger = logging.getLogger("fusewright")

Read = tuple[fx.Node, fx.Node]
"""A node, and the later one at which its contents are wanted."""


@dataclass(frozen=True)
class Fragment:
    values: tuple[Value, ...]
    """One for each read. What the fragment takes from the rest of the graph is an input."""
    sizes: Sizes


def made_from_sizes(graph: fx.Graph) -> list[fx.Node]:
    """The nodes that read no element of the graph's inputs."""
    found: dict[fx.Node, None] = {}
    for node in graph.nodes:
        if node.op not in ("call_function", "call_method") or is_higher_order(node.target):
            continue
        name = getattr(node.target, "__name__", str(node.target))
        takes_layout = name.startswith("new_") or name.endswith("_like")
        read = [x for x in node.all_input_nodes[takes_layout:] if not _is_size(x)]
        is_tensor_op = bool(read) or isinstance(example_of(node), Tensor)
        if is_tensor_op and not _is_size(node) and all(x in found for x in read):
            found[node] = None
    return list(found)


def connected(nodes: Collection[fx.Node], roots: Iterable[fx.Node]) -> list[fx.Node]:
    """Those of `nodes` that a chain of them links to a root, as an operand or as a user.

    Users count because they may write in place. The others are left out, so that an unrelated
    tensor that the graph fills with data does not stand in the way.
    """
    members, pending = set(nodes), list(roots)
    found = set(pending)
    while pending:
        node = pending.pop()
        new = members.intersection([*node.all_input_nodes, *node.users]) - found
        found |= new
        pending += new
    return [node for node in nodes if node in found]


def imported(nodes: Collection[fx.Node], reads: Sequence[Read]) -> Fragment | None:
    """None if another node may write to one of these, or if they cannot be traced alone."""
    graph, members = reads[0][0].graph, set(nodes)
    users = (user for node in nodes for user in node.users)
    if any(is_higher_order(x.target) and not fragments.is_checkpoint(x) for x in users):
        return None
    symbols = filter(_is_size, graph.find_nodes(op="placeholder"))
    given = (x for node in nodes for x in node.all_input_nodes if x not in members)
    leaves = list(dict.fromkeys([*symbols, *given]))
    interpreter = fx.Interpreter(torch.nn.Module(), garbage_collect_values=False, graph=graph)

    def run(*arguments: Any) -> list[Tensor]:
        interpreter.env, results = dict(zip(leaves, arguments, strict=True)), dict[Read, Tensor]()
        for node in graph.nodes:
            results |= {x: interpreter.env[x[0]].clone() for x in reads if x[1] is node}
            if node in members:
                interpreter.env[node] = interpreter.run_node(node)
        return [results[read] for read in reads]

    examples, like = list(map(example_of, leaves)), example_of(reads[0][0])
    try:
        fragments.run_on_examples(run, examples, like)
        # Dynamo's examples count the writes of the whole graph, and the new ones only those of the
        # fragment. So a difference means that a node outside the fragment writes to it.
        if any(writes_to(example_of(x)) != writes_to(interpreter.env[x]) for x in nodes):
            return None
        result = import_graph(fragments.trace_on_examples(run, examples, like))
        return Fragment(expand_composites(result.graph).outputs, result.sizes)
    except Exception as error:
        # Only a faster form is lost, and tracing the whole graph will report any real fault.
        logger.debug("a part of the graph cannot be traced alone: %r", error)
        return None


def count_all_writes(graph: fx.Graph) -> None:
    """Raise the versions of the examples that are written in ways which PyTorch does not count."""
    # Backwards, so that a write to `x.data` is counted before `x.data` itself is looked at.
    for node in reversed(graph.nodes):
        for example in map(example_of, fragments.written_uncounted(node)):
            if is_fake(example):
                torch.autograd.graph.increment_version(example)


def writes_to(example: Any) -> list[float]:
    """For each tensor in it, how often it has been written. An unknown count equals no other."""
    tensors = (x for x in torch_private.leaves(example) if isinstance(x, Tensor))
    counts = map(torch_private.version_of, tensors)
    return [float("nan") if count is None else count for count in counts]


def stops_gradient(source: fx.Node, result: fx.Node, reader: fx.Node) -> bool:
    """Whether `reader` takes a gradient that `result` does not pass on to its operand `source`."""
    # A view made under `no_grad` may claim to require a gradient, but it has no `grad_fn`.
    is_wanted = example_of(source).requires_grad and example_of(reader).requires_grad
    return is_wanted and example_of(result).grad_fn is None


def _is_size(node: fx.Node) -> bool:
    return isinstance(example_of(node), int | torch.SymInt)
