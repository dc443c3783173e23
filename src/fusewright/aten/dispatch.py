"""Rewrites the training graph of experts whose tokens are put in order by a sort.

The gradient of a gather adds rows into zeros. Where the index is a permutation, or a permutation
divided by the number of copies of each token, every row's sources are known, so it is a gather too.
That needs no zeros and no atomics, and its bits repeat.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fusewright.torch_private import shapes

aten = torch.ops.aten
_ZEROS = (aten.new_zeros.default, aten.zeros.default, aten.zeros_like.default)
_GATHERS = (aten.index.Tensor, aten.index_select.default)
_TRANSPARENT = (aten.masked_fill.Scalar, aten.permute.default, aten.t.default)


def gather_permuted_gradients(joint: fx.GraphModule) -> None:
    for node in list(joint.graph.nodes):
        if (found := _scatter_into_zeros(node)) is None:
            continue
        index, rows = found
        order, copies = _undivided(index)
        sizes, given = node.meta["val"].shape, rows.meta["val"].shape
        if not _is_permutation(order) or not sizes or len(sizes) != len(given):
            continue
        count = order.meta["val"].shape[0]
        pairs = [(sizes[0] * copies, count), *zip((count, *sizes[1:]), given, strict=True)]
        if all(shapes.is_surely(a == b) for a, b in pairs) and node.meta["val"].is_contiguous():
            _replace_by_gather(node, order, copies, rows)
    joint.recompile()


def gather_tokens_again(joint: fx.GraphModule) -> None:
    """Save the tokens and not their many copies. A grouped product can gather them as it runs."""
    for product in joint.graph.find_nodes(op="call_function", target=aten._grouped_mm.default):
        chain = [product.args[0]]
        while chain[-1].target in _TRANSPARENT:
            chain.append(chain[-1].args[0])
        gather = chain[-1]
        if gather.target in _GATHERS and _is_larger(gather, gather.args[0]):
            for node in chain:
                node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
                node.meta.setdefault("ac_graph_id", 0)


def _is_larger(a: fx.Node, b: fx.Node) -> bool:
    return shapes.is_surely(a.meta["val"].numel() >= 2 * b.meta["val"].numel())


def _scatter_into_zeros(node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """The index and the rows that are added."""
    match node.target, node.args:
        case aten.index_put.default, [
            fx.Node() as base,
            [fx.Node() as index],
            fx.Node() as rows,
            True,
        ]:
            pass
        case aten.index_add.default, [fx.Node() as base, 0, fx.Node() as index, fx.Node() as rows]:
            pass
        case _:
            return None
    is_float = (
        node.meta["val"].is_floating_point() and rows.meta["val"].dtype is node.meta["val"].dtype
    )
    is_near = len({x.meta["val"].device for x in (node, index, rows)}) == 1
    return (
        (index, rows)
        if base.target in _ZEROS and is_float and is_near and not node.kwargs
        else None
    )


def _undivided(index: fx.Node) -> tuple[fx.Node, int]:
    is_floor = index.target is aten.floor_divide.default or index.kwargs == {
        "rounding_mode": "floor"
    }
    match index.args:
        case [fx.Node() as order, int(copies)] if is_floor and copies > 0:
            return order, copies
    return index, 1


def _is_permutation(node: fx.Node) -> bool:
    match node.target, node.args:
        case operator.getitem, [fx.Node(target=aten.sort.default | aten.sort.stable), 1]:
            return bool(node.meta["val"].ndim == 1)
    return _inverted(node) is not None


def _inverted(node: fx.Node) -> fx.Node | None:
    """The permutation `p`, if `node` is made as `node[p] = arange(len(p))`."""
    match node.target, node.args:
        case aten.index_put.default, [
            _,
            [fx.Node() as order],
            fx.Node(target=aten.arange.default) as ramp,
        ]:
            values = [x.meta["val"] for x in (node, order, ramp)]
            is_alike = all(x.ndim == 1 and x.dtype is torch.int64 for x in values)
            if is_alike and all(shapes.is_surely(x.shape[0] == values[0].shape[0]) for x in values):
                return order if _is_permutation(order) and not node.kwargs else None
    return None


def _replace_by_gather(node: fx.Node, order: fx.Node, copies: int, rows: fx.Node) -> None:
    def call(target: Any, *arguments: Any, **keywords: Any) -> fx.Node:
        new = node.graph.call_function(target, arguments, keywords)
        with node.meta["val"].fake_mode:
            examples = fx.map_arg(arguments, lambda x: x.meta["val"])
            new.meta = node.meta | {"val": target(*examples, **keywords)}
        new.meta.pop("tensor_meta", None)
        return new

    with node.graph.inserting_before(node):
        if (inverse := _inverted(order)) is None:
            example = order.meta["val"]
            is_static = isinstance(example.shape[0], int)
            count = example.shape[0] if is_static else call(aten.sym_size.int, order, 0)
            ramp = call(aten.arange.default, count, device=example.device)
            inverse = call(
                aten.index_put.default, call(aten.empty_like.default, order), [order], ramp
            )
        sources = call(aten.index.Tensor, rows, [call(aten.view.default, inverse, [-1, copies])])
        total = call(aten.sum.dim_IntList, sources, [1])
        node.replace_all_uses_with(
            call(aten.clone.default, total, memory_format=torch.contiguous_format)
        )
    node.graph.erase_node(node)
