"""FlexAttention, with all that its generated kernels need."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fusewright.ir.graph import Graph, TensorType
from fusewright.ir.layout import Shape
from fusewright.ops.base import LibraryCall
from fusewright.ops.flex_attention import LN2, FlexAttention, FlexAttentionBackward
from fusewright.ops.reference import run_reference
from fusewright.ops.vmap import Vmap

TILE = 128
"""The queries and the keys in one entry of a list of tiles."""
LISTS = 4
"""For each row of tiles: the number of partial ones, their positions, and the same for full."""


@dataclass(frozen=True, eq=False)
class TiledAttention(LibraryCall):
    """Gives the results of `op`. It is placed as a library call is, and then becomes a kernel.

    After the operands of `op` come the kinds of its blocks, if those are not tiles, the lists for
    each row of tiles, and in a backward pass the lists for each column. With no lists, every tile
    is partial. They only save work: a tile that they leave out has no weight in `op`.
    """

    is_internal = True
    op: FlexAttention | FlexAttentionBackward
    functions: tuple[Graph, ...] = field(repr=False)
    """The score function, the mask, perhaps the score's gradient, and then `terms`.

    They are made of `Map` ops alone.
    """
    own_operands: int
    """How many `op` has."""
    has_kinds: bool = False
    is_flex: bool = True
    """If not, it stands for `scaled_dot_product_attention`, whose log-sum-exp is not divided by
    `ln 2`."""
    adds_bias: bool = False
    """Whether the score function only adds a mask tensor, which is zero in full tiles."""
    terms: tuple[bool, ...] = ()
    """Further results: a term of a captured tensor's gradient for each score, or for each query
    where this says that they are summed over the keys."""

    @property
    def name(self) -> str:
        return self.op.name.removeprefix("" if self.is_flex else "flex_")

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        q, k = operands[:2]
        shapes = ((*q.shape[:3], 1 if is_summed else k.shape[2]) for is_summed in self.terms)
        terms = (TensorType(shape, torch.float32, q.device) for shape in shapes)
        return *self.op.infer(*operands[: self.own_operands]), *terms

    def result_strides(self, results: Sequence[TensorType]) -> tuple[Shape, ...]:
        return self.op.result_strides(results)

    def reference(self, *operands: Any) -> tuple[Tensor, ...]:
        own = list(operands[: self.own_operands])
        if self.is_flex:
            return *self.op.reference(*own), *self._dense_terms(own)
        if isinstance(self.op, FlexAttentionBackward):
            own[4] = own[4] / LN2
            return self.op.reference(*own)
        output, lse, peak = self.op.reference(*own)
        return output, lse * LN2, peak * LN2

    def _dense_terms(self, operands: Sequence[Any]) -> Iterator[Tensor]:
        if not (self.terms and isinstance(self.op, FlexAttentionBackward)):
            return
        scores, of_changed, is_seen, _ = self.op.dense_gradients(*operands)
        scalars, shared = self.op.dense_scalars(scores), self.op.captured_inputs()
        for function, is_summed in zip(self.functions[3:], self.terms, strict=True):
            term = Vmap(function, scalars, shared)[function.outputs[0]]
            arguments = scores, of_changed, *self.op.grouped(operands)[2]
            (terms,) = run_reference(Graph((*scalars[:2], *shared), (term,)), arguments)
            terms = torch.where(is_seen, terms, 0).float()
            yield terms.sum(3, keepdim=True) if is_summed else terms
