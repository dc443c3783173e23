"""Saves the images between convolutions with their channels innermost.

Only a backward pass sees a saved tensor, so it need not have eager's strides. With those, both
passes would transpose every activation of a network whose convolutions run channels-last.
"""

from __future__ import annotations

import operator
from typing import cast

import torch
from torch import Tensor, fx

from fusewright.aten import library, storage
from fusewright.aten.builder import MEMORY_ORDER
from fusewright.aten.lowering import LOWERINGS
from fusewright.aten.sources import name_of

_SAME_VIEWS = ("aten.alias.default", "aten.detach.default")


def mark_saved_images(forward: fx.GraphModule, backward: fx.GraphModule, returned: int) -> None:
    """The first `returned` results of `forward` go to the caller."""
    results = _results(forward)
    images = _images(forward)
    fixed = _with_visible_strides(forward, results[:returned])
    fixed_later = _with_visible_strides(backward, _results(backward))
    placeholders = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    sharing: dict[fx.Node, list[fx.Node]] = {}
    for node in _nodes(results[returned:]):
        sharing.setdefault(storage.root_of(node), []).append(node)
    for root, saved in sharing.items():
        orders = {node: _order_of(node) for node in (root, *saved)}
        orders |= {placeholders[x.name]: orders[x] for x in saved if x.name in placeholders}
        is_free = root in images and root not in fixed and fixed_later.isdisjoint(orders)
        if is_free and None not in orders.values():
            for node, order in orders.items():
                # The two graphs may share a dictionary with the graph that they were cut from.
                node.meta = {**node.meta, MEMORY_ORDER: order}


def _order_of(node: fx.Node) -> tuple[int, ...] | None:
    """The dims of `node`, outermost first, if the tensor that it views has its channels last."""
    rank = _example(node).ndim
    if (base := storage.viewed(node)) is None:
        return (0, *range(2, rank), 1) if rank > 2 else None
    if (order := _order_of(base)) is None or name_of(node) in _SAME_VIEWS:
        return order
    if name_of(node) != "aten.permute.default":
        return None
    dims = [dim % rank for dim in cast(list[int], node.args[1])]
    return tuple(map(dims.index, order))


def _images(module: fx.GraphModule) -> set[fx.Node]:
    """What convolutions take and give, and all that is linked to that without a reshape."""
    convolutions = module.graph.find_nodes(
        op="call_function", target=torch.ops.aten.convolution.default
    )
    found: set[fx.Node] = set()
    pending = [node for node in convolutions if _example(node).dtype is not torch.float64]
    while pending:
        node = pending.pop()
        is_lowered = name_of(node) in LOWERINGS or node.target is operator.getitem
        is_whole = storage.viewed(node) is None or name_of(node) in _SAME_VIEWS
        is_image = _example(node).ndim > 2 and is_whole
        if node not in found and is_image and (is_lowered or node in convolutions):
            found.add(node)
            pending += [*node.all_input_nodes, *node.users]
    return found


def _example(node: fx.Node) -> Tensor:
    """The first of several results stands for them all."""
    example = node.meta.get("val")
    example = example[0] if isinstance(example, list | tuple) and example else example
    return example if isinstance(example, Tensor) else torch.empty(0, device="meta")


def _with_visible_strides(module: fx.GraphModule, returned: list[object]) -> set[fx.Node]:
    seen = [
        x for node in module.graph.nodes if library.sees_storage(node) for x in node.all_input_nodes
    ]
    return {storage.root_of(node) for node in _nodes([seen, returned])}


def _results(module: fx.GraphModule) -> list[object]:
    return list(module.graph.output_node().args[0])  # type: ignore[arg-type]


def _nodes(arguments: list[object]) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.node.map_arg(arguments, found.append)  # type: ignore[type-var]
    return found
