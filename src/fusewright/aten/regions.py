"""Puts the body of each `nested_compile_region` in place of its calls.

PyTorch has traced the body once, and equal kernels are scheduled and compiled once. Inlining lets
work fuse across the region's borders, and keeps the whole graph one plan.
"""

from __future__ import annotations

import operator
from typing import Any

from torch import Tensor, fx
from torch.types import py_sym_types

from fusewright import torch_private
from fusewright.aten import library, storage
from fusewright.aten.sources import name_of
from fusewright.torch_private import shapes


def inline_regions(module: fx.GraphModule) -> None:
    """A call that cannot be inlined stays, and PyTorch runs its body."""
    graph = module.graph
    calls = [node for node in graph.nodes if _is_region(node)]
    for call in calls:
        reference: Any = call.args[0]
        body = getattr(module, reference.target)
        inline_regions(body)
        if _can_inline(call, body):
            _inline(module, call, body)
            if not reference.users:
                graph.erase_node(reference)
    if calls:
        module.recompile()


def _is_region(node: fx.Node) -> bool:
    return torch_private.is_higher_order(node.target) and name_of(node) == "invoke_subgraph"


def _can_inline(call: fx.Node, body: fx.GraphModule) -> bool:
    """The copies share the body's example values, so those must describe each call."""
    nodes = list(body.graph.nodes)
    # Each call would need symbols of its own for the sizes that data decide.
    if any(storage.writes(x) or shapes.depends_on_data(x.meta.get("val")) for x in nodes):
        return False
    if any(user.target is not operator.getitem for user in call.users):
        return False
    with_strides = any(map(library.sees_storage, nodes))
    pairs = zip(body.graph.find_nodes(op="placeholder"), call.args[2:], strict=True)
    return all(_outline(own, with_strides) == _outline(given, with_strides) for own, given in pairs)


def _outline(argument: Any, with_strides: bool) -> Any:
    """Sizes are compared as expressions, since comparing them as numbers would add guards."""
    x = argument.meta.get("val") if isinstance(argument, fx.Node) else argument
    if isinstance(x, Tensor):
        sizes = [*x.shape, *((*x.stride(), x.storage_offset()) if with_strides else ())]
        return x.dtype, x.device, [_outline(size, False) for size in sizes]
    return shapes.expression_of(x) if isinstance(x, py_sym_types) else x


def _inline(module: fx.GraphModule, call: fx.Node, body: fx.GraphModule) -> None:
    graph, reference = module.graph, call.all_input_nodes[0]
    placeholders = body.graph.find_nodes(op="placeholder")
    copies: dict[fx.Node, Any] = dict(zip(placeholders, call.args[2:], strict=True))
    with graph.inserting_before(call):
        results: Any = graph.graph_copy(body.graph, copies)
    for node in body.graph.find_nodes(op="get_attr"):
        name = f"{reference.target}_{node.target}".replace(".", "_")
        setattr(module, name, operator.attrgetter(node.target)(body))
        copies[node].target = name
    for item in list(call.users):
        position: Any = item.args[1]
        _replace(item, results[position])
    graph.erase_node(call)


def _replace(old: fx.Node, new: Any) -> None:
    """`new` may be a constant, such as the None of a gradient that is not needed."""
    for user in list(old.users):
        user.args, user.kwargs = fx.node.map_arg(
            (user.args, user.kwargs), lambda x: new if x is old else x
        )
    old.graph.erase_node(old)
