"""Finds attention that is spelled out in Dynamo's graph: product, scale, mask, softmax, product."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from fusewright.aten.fragments import stops_gradient, writes_to
from fusewright.ir.dtypes import HALVES
from fusewright.passes.masks import HIDING_BIAS
from fusewright.torch_private import shapes
from fusewright.torch_private.streams import example_of

_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16")
_DTYPES = (torch.float32, *HALVES)


def spelled_call(last: fx.Node) -> dict[str, Any] | None:
    """The arguments for `scaled_dot_product_attention`, if `last` is attention's second product.

    "masked_at" is the node that reads the mask. A bool mask is true for the keys that are hidden.
    """
    if not _is_product(last):
        return None
    weights, value = _operands(last)
    weights = _before_casts(weights)
    if _name(weights) == "dropout" and _is_switched_off(weights):
        weights = _before_casts(_operands(weights)[0])
    dim = _argument(weights, 1, "dim")
    if _name(weights) != "softmax" or dim not in (-1, 3) or _example(weights).dtype not in _DTYPES:
        return None
    scores, call = _before_casts(_operands(weights)[0]), dict[str, Any]()
    if len(operands := _operands(scores)) == 2 and _is_masking(scores, operands[1]):
        scores, call = operands[0], {"attn_mask": operands[1], "masked_at": scores}
    scale, factor = 1.0, _argument(scores, 1, "other")
    if (
        _name(scores) in ("mul", "truediv", "div")
        and isinstance(factor, int | float)
        and factor > 0
    ):
        scale, scores = factor if _name(scores) == "mul" else 1 / factor, _operands(scores)[0]
    if not _is_product(scores):
        return None
    query, transposed = _operands(scores)
    if _name(transposed) != "transpose" or {x % 4 for x in _integers(transposed)} != {2, 3}:
        return None
    key = _operands(transposed)[0]
    if not (_is_private(scores, last) and _fit(scores, last, query, key, value)):
        return None
    if any(stops_gradient(*x, last) for x in ((key, transposed), (key, scores), (query, scores))):
        return None
    return {"query": query, "key": key, "value": value, "scale": scale} | call


def _is_masking(node: fx.Node, mask: fx.Node) -> bool:
    if _name(node) == "masked_fill":
        fill = _argument(node, 2, "value")
        return isinstance(fill, float) and fill <= HIDING_BIAS
    return _name(node) == "add" and _example(mask).is_floating_point()


def _is_private(first: fx.Node, last: fx.Node) -> bool:
    """Whether the scores and the weights go nowhere else, and keep their shape and gradient."""
    node, shape = first, _example(first).shape
    while node is not last:
        is_alike = len(shape) == _example(node).ndim and all(
            shapes.is_surely(a == b) for a, b in zip(shape, _example(node).shape, strict=True)
        )
        if (
            len(node.users) != 1
            or not is_alike
            or set(node.kwargs) & {"alpha", "rounding_mode", "out"}
        ):
            return False
        (user,) = node.users
        if stops_gradient(node, user, last):
            return False
        node = user
    return True


def _fit(scores: fx.Node, last: fx.Node, *operands: fx.Node) -> bool:
    q, k, v = examples = list(map(_example, operands))
    if any(x.ndim != 4 for x in examples) or any(writes_to(examples)):
        return False
    facts = (a == b for x in (k, v) for a, b in zip(q.shape[:2], x.shape[:2], strict=True))
    has_one_dtype = _example(scores).dtype is _example(last).dtype and q.dtype in _DTYPES
    return has_one_dtype and all(map(shapes.is_surely, [*facts, k.shape[2] > 0]))


def _before_casts(node: fx.Node) -> fx.Node:
    while _name(node) in _CASTS and _example(node).dtype in _DTYPES:
        if _example(source := _operands(node)[0]).device != _example(node).device:
            break
        node = source
    return node


def _is_switched_off(dropout: fx.Node) -> bool:
    return _argument(dropout, 1, "p") == 0 or _argument(dropout, 2, "training") is False


def _is_product(node: fx.Node) -> bool:
    return _name(node) == "matmul" and len(_operands(node)) == 2 and not node.kwargs


def _name(node: fx.Node) -> str | None:
    """The op's name, whether it is called as a function, as a method or as an operator."""
    is_call = node.op in ("call_method", "call_function") and isinstance(example_of(node), Tensor)
    if not (is_call and node.args and node.args[0] in _operands(node)):
        return None
    module = getattr(node.target, "__module__", "torch") or "torch"
    is_known = node.op == "call_method" or module in ("torch", "torch.nn.functional", "_operator")
    return getattr(node.target, "__name__", str(node.target)) if is_known else None


def _operands(node: fx.Node) -> list[fx.Node]:
    return [x for x in node.args if isinstance(x, fx.Node) and isinstance(example_of(x), Tensor)]


def _integers(node: fx.Node) -> list[int]:
    return [x for x in node.args if isinstance(x, int)]


def _argument(node: fx.Node, position: int, name: str) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name)


def _example(node: fx.Node) -> Tensor:
    example: Tensor = example_of(node)
    return example
