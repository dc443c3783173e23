"""Scaled dot-product attention, in whichever of PyTorch's kernels suits the device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fusewright.ir import dtypes
from fusewright.ir.graph import Node, TensorType, Value
from fusewright.ir.layout import Shape, dense_strides
from fusewright.ops import elementwise as ew
from fusewright.ops.base import Results
from fusewright.ops.contraction import matmul, transposed
from fusewright.ops.declared import DeclaredCall
from fusewright.ops.factories import full, iota
from fusewright.ops.factors import Factors, Labels
from fusewright.ops.function import cast, where, widen
from fusewright.ops.movement import expand, reshape, unsqueeze
from fusewright.ops.normalization import softmax
from fusewright.ops.python_text import literal
from fusewright.ops.reductions import reduce


@dataclass(frozen=True)
class _AttentionOptions(DeclaredCall):
    scale: float | None
    """By default, one over the square root of the width."""
    causal: bool
    """Whether query `i` sees only the keys up to `i`."""
    bottom_right: bool = False
    """Whether the causal diagonal is moved so that the last query sees the last key."""
    dropout: float = 0.0

    def decompose(self, node: Node) -> Results | None:
        return None if self.call is None else self.call.results(*node.operands)


@dataclass(frozen=True)
class Attention(_AttentionOptions):
    """Queries, keys and values of `[batch, heads, tokens, width]`, then any mask to add.

    Keys and values may have fewer heads, each serving a run of query heads. A query whose keys
    are all masked gives zeros.

    Only an op with a `call` may have dropout, `bottom_right`, more batch dims, or several masks, of
    which a bool one is true for the keys that are seen. Its first result is the output, and the
    rest are what that kernel keeps for `AttentionBackward`.
    """

    @property
    def attributes(self) -> dict[str, Any]:
        return {"scale": self.scale, "causal": self.causal}

    def portable_type(self, *operands: TensorType) -> TensorType:
        if self.dropout or self.bottom_right:
            self.refuse("dropout and a diagonal at the bottom right need a kernel of PyTorch")
        q, k, v, *masks = operands
        if not (
            all(x.rank == 4 and (x.dtype, x.device) == (q.dtype, q.device) for x in (q, k, v))
            and q.dtype in dtypes.FLOATS
            and (q.shape[0], q.shape[3], k.shape[:3]) == (k.shape[0], k.shape[3], v.shape[:3])
            and len(masks) + self.causal <= 1
            and all(mask.device == q.device and mask.dtype in dtypes.FLOATS for mask in masks)
        ):
            self.refuse(f"the operands do not fit: {', '.join(map(str, operands))}")
        scores = (*q.shape[:3], k.shape[2])
        for mask in masks:
            sizes = zip(reversed(mask.shape), reversed(scores), strict=False)
            if mask.rank > 4 or any(size not in (1, full_size) for size, full_size in sizes):
                self.refuse(f"a mask of {list(mask.shape)} does not fit scores of {list(scores)}")
        return q.with_shape((*q.shape[:3], v.shape[3]))

    def portable_strides(self, result: TensorType) -> Shape:
        return dense_strides(result.shape, (0, 2, 1, 3))

    def portable_reference(self, *operands: Tensor) -> Tensor:
        q, k, v, *masks = operands
        mask, grouped = masks[0] if masks else None, q.shape[1] != k.shape[1]
        return F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=self.causal, scale=self.scale, enable_gqa=grouped
        )

    def factors(self, node: Node) -> Factors:
        return factors_by_head(node, node.operands[3:])

    def decompose(self, node: Node) -> Results | None:
        if self.call is not None:
            return super().decompose(node)
        q, k, v, *masks = map(widen, node.operands)

        def for_each_head(x: Value) -> Value:
            batch, heads, *rest = x.shape
            runs = expand(unsqueeze(x, [2]), (batch, heads, q.shape[1] // heads, *rest))
            return x if heads == q.shape[1] else reshape(runs, (batch, q.shape[1], *rest))

        scale = ew.rsqrt(full((), q.shape[3], q.dtype, q.device))
        scores = matmul(q, transposed(for_each_head(k)))
        scores *= scale if self.scale is None else self.scale
        if self.causal:
            query, key = (iota(scores.shape, dim, q.device) for dim in (2, 3))
            scores = where(ew.le(key, query), scores, -math.inf)
        if masks:
            scores += cast(masks[0], q.dtype)
            sees_nothing = unsqueeze(ew.eq(reduce("max", scores, [3]), -math.inf), [3])
            weights = where(sees_nothing, 0, softmax(where(sees_nothing, 0, scores), 3))
        else:
            weights = softmax(scores, 3)
        return cast(matmul(weights, for_each_head(v)), node.results[0].dtype)

    def python(self, node: Node, *operands: str) -> str | None:
        if self.call is not None:
            return None
        grouped = node.operands[0].shape[1] != node.operands[1].shape[1]
        options = f"is_causal={self.causal}, scale={literal(self.scale)}, enable_gqa={grouped}"
        return f"F.scaled_dot_product_attention({', '.join(operands)}, {options})"


@dataclass(frozen=True)
class AttentionBackward(_AttentionOptions):
    """The gradients of the queries, keys and values, by the kernel that `call` names.

    It takes the operands of `Attention`, the gradient of the output, the output, the log-sum-exp,
    and then what else the forward kernel kept.
    """

    masks: int = 0
    """How many operands follow the values before the gradient."""

    def factors(self, node: Node) -> Factors:
        return factors_by_head(node, node.operands[3 : 3 + self.masks])


def factors_by_head(node: Node, masks: Sequence[Value] = ()) -> Factors:
    """Batches and heads are independent. A random seed and a stretched dim are needed whole."""
    leading = node.operands[0].shape[:-2]

    def labels_of(x: Value) -> Labels:
        if x not in masks and x.rank < len(leading):
            return (None,) * x.rank
        sizes = enumerate(x.shape, len(leading) + 2 - x.rank if x in masks else 0)
        return tuple(
            dim if dim < len(leading) and (size != 1 or leading[dim] == 1) else None
            for dim, size in sizes
        )

    return Factors(tuple(map(labels_of, node.operands)), tuple(map(labels_of, node.results)))
