"""FlexAttention: attention whose score function and mask are subgraphs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from fusewright import ops
from fusewright.errors import InputError
from fusewright.ir import dtypes
from fusewright.ir.graph import Graph, TensorType, Value
from fusewright.ir.layout import Shape, dense_strides
from fusewright.ir.rounding import ceil
from fusewright.ir.symbolic import Int
from fusewright.ops.base import LibraryCall, concrete
from fusewright.ops.vmap import Vmap

EMPTY, PARTIAL, FULL = range(3)
"""The kinds of block. The mask function decides only within a partial one."""
SCALARS = 6
"""A subgraph takes a score, its gradient, and its batch, head, query and key, all 0-d."""
LN2 = math.log(2)


@dataclass(frozen=True, eq=False)
class _Flex(LibraryCall):
    """Its operands are its own tensors, the lists of the block mask, and what subgraphs capture.

    All subgraphs have the same inputs: the scalars, and then the captured tensors and sizes.
    """

    is_internal = True
    own_operands: ClassVar[int]
    score: Graph = field(repr=False)
    mask: Graph = field(repr=False)
    scale: float
    block: tuple[Int, Int] | None
    """The queries and keys in a block, if there is a block mask.

    Its lists are the number of partial blocks in each row of blocks and their positions, and
    then perhaps the same for full blocks. A backward pass may have all four for columns too.
    """
    orders: tuple[tuple[int, ...], ...]
    """For each of the first results, its dims from the outermost in memory."""

    def result_strides(self, results: Sequence[TensorType]) -> tuple[Shape, ...]:
        orders = dict(enumerate(self.orders))
        return tuple(dense_strides(x.shape, orders.get(i)) for i, x in enumerate(results))

    def grouped(self, operands: Sequence[Any]) -> tuple[Sequence[Any], ...]:
        """Its own operands, the lists, and the captured values."""
        own, end = self.own_operands, len(operands) - len(self.score.inputs) + SCALARS
        return operands[:own], operands[own:end], operands[end:]

    def captured_inputs(self) -> list[Value]:
        """New inputs for a graph that applies the subgraphs."""
        return [x.node.op() for x in self.score.inputs[SCALARS:]]

    def check_types(self, q: TensorType, k: TensorType, v: TensorType) -> None:
        alike = all(x.rank == 4 and (x.dtype, x.device) == (q.dtype, q.device) for x in (q, k, v))
        if not (
            alike
            and q.dtype in dtypes.FLOATS
            and (q.shape[0], q.shape[3], k.shape[:3]) == (k.shape[0], k.shape[3], v.shape[:3])
        ):
            self.refuse(f"the operands do not fit: {q}, {k}, {v}")

    def block_kinds(self, lists: Sequence[Tensor], queries: int, keys: int) -> Tensor:
        """The kind of each block, as `[batch, heads, rows, columns]` with one column to spare."""
        assert self.block is not None
        rows, columns = map(ceil, (queries, keys), concrete(self.block))
        if (given := lists[0].shape[2]) < rows:
            raise InputError(
                f"flex_attention: {queries} queries need {rows} rows of blocks, "
                f"and the block mask has {given}"
            )
        kinds = lists[0].new_zeros((*lists[0].shape[:2], rows, columns + 1), dtype=torch.uint8)
        for kind, counts, places in zip((PARTIAL, FULL), lists[::2], lists[1::2], strict=False):
            is_listed = torch.arange(places.shape[3], device=places.device) < counts[..., None]
            # The spare column takes unused entries, and blocks that lie beyond the last key.
            chosen = torch.where(is_listed, places, columns)[:, :, :rows].clamp(max=columns)
            kinds.scatter_(3, chosen.long().expand(*kinds.shape[:3], -1), kind)
        return kinds

    def dense_scores(
        self, q: Tensor, k: Tensor, lists: Sequence[Tensor], captured: Sequence[Any]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """For the references: all scores, the same after both functions, and which are seen."""
        scores = dtypes.widen(q) @ _for_each_head(dtypes.widen(k), q).mT * self.scale
        scalars, shared = self.dense_scalars(scores), self.captured_inputs()
        score, mask = (Vmap(x, scalars, shared) for x in (self.score, self.mask))
        outputs = score[self.score.outputs[0]], mask[self.mask.outputs[0]]
        graph = Graph((*scalars[:2], *shared), outputs, effects=score.effects)
        changed, is_seen = ops.run_reference(graph, [scores, scores, *captured])
        if self.block is not None:
            kinds = self.block_kinds(lists, *scores.shape[2:])
            for dim, step in enumerate(concrete((1, 1, *self.block))):
                places = torch.arange(scores.shape[dim], device=q.device) // step
                kinds = kinds.index_select(dim, places % kinds.shape[dim])
            is_seen = (kinds == FULL) | ((kinds == PARTIAL) & is_seen)
        return scores, torch.where(is_seen, changed.to(scores.dtype), -math.inf), is_seen

    def dense_scalars(self, scores: Tensor) -> list[Value]:
        """Inputs for all scores and their gradients, and then the four indices."""
        shape, dtype, device = tuple(scores.shape), self.score.inputs[0].dtype, scores.device
        given = [ops.tensor_input(name, shape, dtype, device) for name in ("scores", "grad")]
        return [*given, *(ops.iota(line(shape, dim), dim, device) for dim in range(4))]


@dataclass(frozen=True, eq=False)
class FlexAttention(_Flex):
    """Takes queries, keys and values of `[batch, heads, tokens, width]`.

    Gives the output, and each row's log-sum-exp and largest score, both over `ln 2` and in
    float32. A row whose keys are all masked gives zeros, and minus infinity for the other two.
    """

    own_operands = 3

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        q, k, v = operands[:3]
        self.check_types(q, k, v)
        rows = TensorType(q.shape[:3], torch.float32, q.device)
        return q.with_shape((*rows.shape, v.shape[3])), rows, rows

    def reference(self, *operands: Any) -> tuple[Tensor, ...]:
        (q, k, v), lists, captured = self.grouped(operands)
        _, scores, _ = self.dense_scores(q, k, lists, captured)
        peak = scores.amax(3)
        weights = torch.where(peak[..., None] == -math.inf, 0, scores.softmax(3))
        output = weights.to(q.dtype) @ _for_each_head(v, q)
        return output, (scores.logsumexp(3) / LN2).float(), (peak / LN2).float()


@dataclass(frozen=True, eq=False)
class FlexAttentionBackward(_Flex):
    """Takes queries, keys, values, the output's gradient, the log-sum-exp over `ln 2`, and `delta`.

    `delta` is each row's sum of the output times its gradient, less the gradient of the
    log-sum-exp. Gives the gradients of the first three operands and of those in `learned`.
    """

    own_operands = 6
    joint: Graph = field(repr=False)
    """The gradient of the score, and one term of the gradient of each tensor in `learned`."""
    learned: tuple[int, ...]
    """Positions among the captured values."""

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        self.check_types(*operands[:3])
        captured = self.grouped(operands)[2]
        return (*operands[:3], *(captured[i] for i in self.learned))

    def gradients(
        self,
        scalars: Sequence[Value],
        shared: Sequence[Value],
        is_seen: Value,
        totals: Sequence[Value],
    ) -> tuple[Value, ...]:
        """The gradient of the products, and `totals` with the terms of these scores added."""
        mapped, (of_score, *terms) = Vmap(self.joint, scalars, shared), self.joint.outputs
        of_products = ops.where(is_seen, ops.cast(mapped[of_score], scalars[0].dtype), 0)
        sums = (mapped.add_to(*pair, is_seen) for pair in zip(totals, terms, strict=True))
        return of_products * self.scale, *sums

    def dense_gradients(self, *operands: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """All scores, their gradients after the score function, which are seen, and the weights."""
        (q, k, v, grad, lse, delta), lists, captured = self.grouped(operands)
        scores, changed, is_seen = self.dense_scores(q, k, lists, captured)
        lse = lse[..., None].to(scores.dtype) * LN2
        weights = torch.where(lse == -math.inf, 0, (changed - lse).exp())
        of_changed = weights * (
            dtypes.widen(grad) @ _for_each_head(dtypes.widen(v), q).mT - delta[..., None]
        )
        return scores, of_changed, is_seen, weights

    def reference(self, *operands: Any) -> tuple[Tensor, ...]:
        (q, k, _, grad, *_), _, captured = self.grouped(operands)
        scores, of_changed, is_seen, weights = self.dense_gradients(*operands)
        scalars, shared = self.dense_scalars(scores), self.captured_inputs()
        seen = ops.tensor_input("is_seen", scores.shape, torch.bool, q.device)
        zeros = [ops.full(shared[i].shape, 0, torch.float64, q.device) for i in self.learned]
        effects = Vmap(self.score, scalars, shared).effects
        outputs = self.gradients(scalars, shared, seen, zeros)
        graph = Graph((*scalars[:2], seen, *shared), outputs, effects=effects)
        of_products, *sums = ops.run_reference(graph, [scores, of_changed, is_seen, *captured])

        def of_keys(left: Tensor, right: Tensor) -> Tensor:
            each_head = dtypes.widen(left.to(q.dtype)).mT @ dtypes.widen(right)
            return torch.unflatten(each_head, 1, (k.shape[1], -1)).sum(2).to(q.dtype)

        return (
            of_products.to(q.dtype) @ _for_each_head(k, q),
            of_keys(of_products, q),
            of_keys(weights, grad),
            *(x.to(captured[i].dtype) for i, x in zip(self.learned, sums, strict=True)),
        )


def line(shape: Sequence[Int], dim: int) -> Shape:
    """`shape` with a size of 1 in every dim but one."""
    return tuple(size if other == dim else 1 for other, size in enumerate(shape))


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    return x.repeat_interleave(q.shape[1] // x.shape[1], 1)
