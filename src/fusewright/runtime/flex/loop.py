"""The loop over tiles, which a plan calls in place of the op."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fusewright import ops
from fusewright.ir import dtypes
from fusewright.ir.graph import Graph
from fusewright.ir.layout import dense_strides
from fusewright.ir.rounding import ceil, round_up
from fusewright.ops.base import concrete
from fusewright.ops.flex_attention import EMPTY, FlexAttention, FlexAttentionBackward
from fusewright.runtime.flex.graphs import backward_graph, forward_graph
from fusewright.runtime.flex.tiling import Problem, ScoreTile, tiling_of
from fusewright.runtime.instructions import CallLibrary, PlanInstruction

if TYPE_CHECKING:
    from fusewright.runtime.plan import Plan

GPU_TILE = 1 << 26, 1 << 23
"""The most scores in a tile, and its overhead. The host must issue a tile faster than it runs."""
CPU_TILE = 1 << 18, 1 << 14
"""The same for each thread of a CPU, where the scores should stay in a core's own cache."""


def with_loop(instruction: PlanInstruction, compile: Callable[[Graph], Plan]) -> PlanInstruction:
    """A call of FlexAttention as one of its loop. Any other instruction stays as it is."""
    if not isinstance(instruction, CallLibrary):
        return instruction
    op, types = instruction.op, [x.type for x in instruction.node.operands]
    if isinstance(op, FlexAttention):
        return replace(instruction, op=FlexLoop(op, compile(forward_graph(op, types))))
    if isinstance(op, FlexAttentionBackward):
        return replace(instruction, op=FlexLoop(op, compile(backward_graph(op, types))))
    return instruction


@dataclass(frozen=True)
class _Step:
    """One tile, with its parts of tensors as the batches of matrices that products take."""

    tile: ScoreTile
    keys: slice | Tensor
    arguments: Sequence[Any]
    """What the tile's graph takes after the products."""

    @property
    def rows(self) -> tuple[slice, ...]:
        return self.tile.batches, self.tile.heads, self.tile.queries

    @property
    def shape(self) -> tuple[int, ...]:
        return *(x.stop - x.start for x in self.rows), self.tile.keys

    def stacked(self, x: Tensor) -> Tensor:
        """The query heads that share a key head become the rows of one matrix."""
        heads = self.tile.key_heads
        return x.reshape(x.shape[0] * (heads.stop - heads.start), -1, x.shape[3])

    def of_queries(self, x: Tensor) -> Tensor:
        return self.stacked(x[self.rows])

    def of_keys(self, x: Tensor) -> Tensor:
        if isinstance(self.keys, slice):
            return x[self.tile.batches, self.tile.key_heads, self.keys].flatten(0, 1)
        return x[self.tile.batches, self.tile.key_heads].index_select(2, self.keys).flatten(0, 1)

    def set_rows(self, x: Tensor, values: Tensor) -> None:
        target = x[self.rows]
        target.copy_(values.view(target.shape))

    def add_to_keys(self, x: Tensor, terms: Tensor) -> None:
        target = x[self.tile.batches, self.tile.key_heads]
        terms = terms.unflatten(0, target.shape[:2])
        if isinstance(self.keys, slice):
            target[:, :, self.keys].add_(terms)
        else:
            # No key repeats, so the sum does not depend on the order of a GPU's atomics.
            target.index_add_(2, self.keys, terms)


@dataclass(frozen=True, eq=False)
class FlexLoop(ops.LibraryCall):
    is_internal = True
    op: FlexAttention | FlexAttentionBackward
    plan: Plan = field(repr=False)
    """Of the graph of one tile."""

    @property
    def name(self) -> str:
        return self.op.name

    @property
    def waits_for_device(self) -> bool:
        return self.op.block is not None

    def reference(self, *operands: Any) -> tuple[Tensor, ...]:
        own, lists, captured = self.op.grouped(operands)
        steps = self._steps(own[0], own[1], lists, captured)
        with torch.no_grad():
            if isinstance(self.op, FlexAttention):
                return self._forward(steps, *own)
            return self._backward(steps, [captured[i] for i in self.op.learned], *own)

    def _forward(
        self, steps: Iterator[_Step], q: Tensor, k: Tensor, v: Tensor
    ) -> tuple[Tensor, ...]:
        output = _empty(q, (*q.shape[:3], v.shape[3]), self.op.orders[0])
        lse, peak = (q.new_empty(q.shape[:3], dtype=torch.float32) for _ in range(2))

        # A function, so that the scores of one tile are freed before those of the next are made.
        def run(step: _Step) -> tuple[Tensor, ...]:
            products = wide_product(step.of_queries(q), step.of_keys(k).mT).view(step.shape)
            weights, *statistics = self.plan(products, *step.arguments)
            return wide_product(step.stacked(weights), step.of_keys(v)), *statistics

        for step in steps:
            if step.tile.keys:
                for result, values in zip((output, lse, peak), run(step), strict=True):
                    step.set_rows(result, values)
            else:
                output[step.rows], lse[step.rows], peak[step.rows] = 0, -math.inf, -math.inf
        return output, lse, peak

    def _backward(
        self, steps: Iterator[_Step], learned: Sequence[Tensor], *operands: Tensor
    ) -> tuple[Tensor, ...]:
        (q, k, v, grad, lse, delta), orders = operands, self.op.orders
        of_q = _empty(q, q.shape, orders[0])
        of_k, of_v, *totals = (
            _empty(x, x.shape, order, dtypes.computation_dtype(x.dtype)).zero_()
            for x, order in zip(
                (k, v, *learned), (*orders[1:], *[None] * len(learned)), strict=True
            )
        )

        def run(step: _Step) -> None:
            queries, keys, grads = step.of_queries(q), step.of_keys(k), step.of_queries(grad)
            results = self.plan(
                wide_product(queries, keys.mT).view(step.shape),
                *step.arguments,
                wide_product(grads, step.of_keys(v).mT).view(step.shape),
                *(x[step.rows].contiguous() for x in (lse, delta)),
                *totals,
            )
            weights, of_products = map(step.stacked, results)
            step.add_to_keys(of_v, wide_product(weights.mT, grads))
            step.add_to_keys(of_k, wide_product(of_products.mT, queries))
            step.set_rows(of_q, wide_product(of_products, keys))

        for step in steps:
            if step.tile.keys:
                run(step)
            else:
                of_q[step.rows] = 0
        pairs = zip((of_k, of_v, *totals), (k, v, *learned), strict=True)
        return of_q, *(total.to(x.dtype) for total, x in pairs)

    def _steps(
        self, q: Tensor, k: Tensor, lists: Sequence[Tensor], captured: Sequence[Any]
    ) -> Iterator[_Step]:
        (batches, heads, queries, _), (_, key_heads, keys, _) = q.shape, k.shape
        if not batches * heads * queries:
            return
        kinds, height, width = None, queries, max(keys, 1)
        admitted = torch.ones(1, 1, 1, min(keys, 1), dtype=torch.bool, device="cpu")
        if self.op.block is not None:
            kinds, (height, width) = (
                self.op.block_kinds(lists, queries, keys),
                concrete(self.op.block),
            )
            admitted = kinds.cpu()[..., :-1] != EMPTY  # The only wait for the device.
        shape = batches, key_heads, queries, keys
        problem = Problem(shape, heads // key_heads, (height, width), *self._budget(q.device))
        tiling = tiling_of(problem, admitted.numpy().tobytes(), tuple(admitted.shape))
        positions = torch.arange(round_up(keys, width) if tiling.blocks else keys, device=q.device)
        blocks = torch.tensor(tiling.blocks, device=q.device) if tiling.blocks else positions
        for tile in tiling.tiles:
            if tile.first_key is None:
                own = positions.view(-1, width).index_select(0, blocks[tile.listed])
                own = own.view(-1)[: tile.keys]
                chosen: slice | Tensor = own
            else:
                chosen = slice(tile.first_key, tile.first_key + tile.keys)
                own = positions[chosen]
            first = tile.queries.start
            place = tile.batches.start, tile.heads.start, first, own.view(1, 1, 1, tile.keys)
            rows = ceil(tile.queries.stop, height) - first // height
            mask = () if kinds is None else (kinds, height, width, rows)
            yield _Step(tile, chosen, (*place, *mask, *captured))

    def _budget(self, device: torch.device) -> tuple[int, int]:
        if self.plan.backends(device).target.has_threads:
            return GPU_TILE
        return CPU_TILE[0] * torch.get_num_threads(), CPU_TILE[1] * torch.get_num_threads()


def wide_product(a: Tensor, b: Tensor) -> Tensor:
    """A batched product that is not rounded to 16 bits. Only CUDA has a kernel for that."""
    if a.dtype not in dtypes.HALVES:
        return torch.bmm(a, b)
    return torch.bmm(a, b, torch.float32) if a.is_cuda else torch.bmm(a.float(), b.float())


def _empty(
    like: Tensor,
    shape: Sequence[int],
    order: Sequence[int] | None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    return like.new_empty_strided(shape, concrete(dense_strides(shape, order)), dtype=dtype)
