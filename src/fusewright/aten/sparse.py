"""Sparse tensors, such as an embedding's gradient. Only PyTorch works on them."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor, fx

from fusewright import ops
from fusewright.ir.graph import TensorType, Value

_MARK = "fusewright_sparse"


def mark_sparse(nodes: Iterable[fx.Node]) -> None:
    """Tracing loses the layout of some results, so all that follows from one may be sparse."""
    for node in nodes:
        example = node.meta.get("val")
        results = example if isinstance(example, list | tuple) else [example]
        tensors = [x for x in results if isinstance(x, Tensor)]
        is_known = any(x.layout is not torch.strided for x in tensors)
        if is_known or (tensors and any(map(may_be_sparse, node.all_input_nodes))):
            node.meta[_MARK] = True


def may_be_sparse(node: fx.Node) -> bool:
    """The graph then holds its result as it holds any object of the host."""
    return _MARK in node.meta


def as_dense(held: Value, like: TensorType) -> Value:
    """The values of such a result, in a new tensor that kernels can read."""
    return ops.python_call(_dense_copy, [held], [like])[0]


def _dense_copy(x: Tensor) -> Tensor:
    return x.to_dense().clone(memory_format=torch.contiguous_format)
