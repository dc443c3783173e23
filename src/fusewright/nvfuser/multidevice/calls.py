"""Sharding rules for the PyTorch functions that translations call."""

from __future__ import annotations

import torch

from fusewright.ir.graph import Node, Value
from fusewright.nvfuser.translation import attention_library, parts, products_library
from fusewright.ops.factors import CALL_FACTORS, Factors, Labels, labels


def _leading(node: Node, count: int) -> Factors:
    """The first `count` dims run together in all tensors that have them, unless stretched."""
    like = node.operands[0]

    def of(x: Value) -> Labels:
        is_state = x.dtype is torch.uint64 or x.rank < count
        return tuple(
            None if is_state or dim >= count or (size == 1 and like.shape[dim] != 1) else dim
            for dim, size in enumerate(x.shape)
        )

    return Factors(tuple(map(of, node.operands)), tuple(map(of, node.results)))


def _view_as(node: Node) -> Factors:
    return _leading(node, min(node.operands[0].rank, node.results[0].rank))


def _attention(node: Node) -> Factors:
    return _leading(node, node.operands[0].rank - 2)


def _grouped_mm(node: Node) -> Factors:
    """The dim that the offsets divide into groups stays whole."""
    m, n, k = labels(3)
    match tuple(x.rank for x in node.operands[:2]):
        case (2, 3):
            return Factors(((None, k), (None, k, n), (None,)), ((None, n),), "sum")
        case (3, 2):
            return Factors(((None, m, k), (k, None), (None,)), ((m, None),), "sum")
    return Factors(((m, None), (None, n), (None,)), ((None, m, n),))


CALL_FACTORS.update(
    {
        parts.view_as: _view_as,
        attention_library.attention: _attention,
        attention_library.attention_backward: _attention,
        products_library.grouped_mm: _grouped_mm,
    }
)
