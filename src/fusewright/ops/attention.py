"""Scaled dot-product attention, in whichever of PyTorch's kernels suits the device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from fusewright.ir import dtypes
from fusewright.ir.graph import Node, TensorType, Value
from fusewright.ir.layout import Shape, dense_strides
from fusewright.ops import elementwise as ew
from fusewright.ops.base import LibraryCall
from fusewright.ops.factories import full, iota
from fusewright.ops.factors import Factors
from fusewright.ops.function import cast, where, widen
from fusewright.ops.library import matmul, transposed
from fusewright.ops.movement import expand, reshape, unsqueeze
from fusewright.ops.normalization import softmax
from fusewright.ops.python_text import literal
from fusewright.ops.reductions import reduce


@dataclass(frozen=True)
class Attention(LibraryCall):
    """Queries, keys and values of `[batch, heads, tokens, width]`, then any mask to add.

    Keys and values may have fewer heads, each serving a run of query heads. A query whose keys
    are all masked gives zeros.
    """

    scale: float | None
    """By default, one over the square root of the width."""
    causal: bool
    """Whether query `i` sees only the keys up to `i`."""

    def infer(self, *operands: TensorType) -> TensorType:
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

    def result_strides(self, results: Sequence[TensorType]) -> tuple[Shape, ...]:
        return (dense_strides(results[0].shape, (0, 2, 1, 3)),)

    def reference(self, *operands: Tensor) -> Tensor:
        q, k, v, *masks = operands
        mask, grouped = masks[0] if masks else None, q.shape[1] != k.shape[1]
        return F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=self.causal, scale=self.scale, enable_gqa=grouped
        )

    def factors(self, node: Node) -> Factors:
        heads = (0, 1, None, None)
        masks = (
            tuple(None if size == 1 else heads[dim] for dim, size in enumerate(x.shape, -x.rank))
            for x in node.operands[3:]
        )
        return Factors((heads, heads, heads, *masks), (heads,))

    def decompose(self, node: Node) -> Value:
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

    def python(self, node: Node, *operands: str) -> str:
        grouped = node.operands[0].shape[1] != node.operands[1].shape[1]
        options = f"is_causal={self.causal}, scale={literal(self.scale)}, enable_gqa={grouped}"
        return f"F.scaled_dot_product_attention({', '.join(operands)}, {options})"
