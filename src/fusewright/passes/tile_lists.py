"""Says with ordinary ops which tiles of attention's scores are empty, partial or full.

Equal nodes are merged later, so layers that share a mask share this work.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from fusewright import ops
from fusewright.ir.graph import Value
from fusewright.ir.layout import Shape
from fusewright.ir.symbolic import Int, ceil_divide
from fusewright.ops import elementwise as ew
from fusewright.ops.flex_attention import EMPTY, FULL, PARTIAL
from fusewright.ops.movement import resized
from fusewright.ops.tiled_attention import TILE
from fusewright.passes.few_rows import CUDNN_FILL


def kinds_of_blocks(lists: Sequence[Value], lengths: Shape, block: Shape) -> Value:
    """The kind of each block of a block mask, as `[batch, heads, rows, columns]`."""
    (rows, columns), first = map(ceil_divide, lengths, block), lists[0]
    kinds = ops.full((*first.shape[:2], rows, columns + 1), EMPTY, torch.int32, first.device)
    for kind, counts, places in zip((PARTIAL, FULL), lists[::2], lists[1::2], strict=False):
        shape = (*kinds.shape[:3], places.shape[3])
        counts = ops.cast(ops.unsqueeze(resized(counts, shape[:3]), [3]), torch.int64)
        places = ew.minimum(ops.cast(resized(places, shape), torch.int64), columns)
        # The spare column takes unused entries, and blocks that lie beyond the last key.
        places = ops.where(ew.lt(ops.iota(shape, 3, first.device), counts), places, columns)
        kinds = _set_in_rows(kinds, ops.full(shape, kind, kinds.dtype, first.device), places)
    return ops.narrow(kinds, 3, 0, columns)


def kinds_of_tiles(blocks: Value, lengths: Shape, block: Shape) -> Value:
    """A tile is empty or full if all the blocks that it touches are."""
    spans = [ceil_divide(TILE, side) + 1 for side in block]
    shape, places = (*(ceil_divide(n, TILE) for n in lengths), *spans), []
    for dim, (length, side) in enumerate(zip(lengths, block, strict=True)):
        first = ops.iota(shape, dim, blocks.device, step=TILE)
        position = first + ops.iota(shape, dim + 2, blocks.device) * side
        places.append(ew.minimum(position, ew.minimum(first + (TILE - 1), length - 1)) / side)
    touched = ops.permute(ops.gather(blocks, places, [2, 3]), [4, 5, 0, 1, 2, 3])
    is_needed, is_mixed = (ops.reduce("max", ew.ne(touched, x), [4, 5]) for x in (EMPTY, FULL))
    return _kinds(is_needed, is_mixed)


def kinds_of_bias(bias: Value, lengths: Shape) -> Value:
    """A tile is full if its bias is zero, and empty if it takes all weight from each of its keys.

    A finite bias does that only if another key of the same query has a far higher one.
    """
    bias = ops.widen(bias)
    highest, is_mixed = _highest(bias, 3, -math.inf), _highest(ew.ne(bias, 0), 3, False)
    highest, is_mixed = ops.Boundary()(highest), ops.Boundary()(is_mixed)
    below = ops.unsqueeze(ops.reduce("max", highest, [3]), [3]) - highest
    is_hidden = ew.eq(highest, -math.inf) | ew.ge(below, -CUDNN_FILL / 2)
    kinds = _kinds(_highest(~is_hidden, 2, False), _highest(is_mixed, 2, False))
    return ops.expand(kinds, (*kinds.shape[:2], *(ceil_divide(n, TILE) for n in lengths)))


def causal_kinds(lengths: Shape, device: torch.device) -> Value:
    shape = (1, 1, *(ceil_divide(n, TILE) for n in lengths))
    row, column = (ops.iota(shape, dim, device) for dim in (2, 3))
    return _kinds(ew.le(column, row), ew.eq(column, row))


def lists_of(kinds: Value) -> list[Value]:
    """For each row: the number of partial tiles, their positions, and the same for full ones."""
    shape, device = (2, *kinds.shape), kinds.device
    wanted = ops.iota(shape, 0, device, PARTIAL, FULL - PARTIAL)
    is_chosen = ew.eq(ops.cast(ops.expand(kinds, shape), torch.int64), wanted)
    ranks = ops.cumulative("sum", ops.cast(is_chosen, torch.int32), 4)
    # The spare entry takes the tiles that are not chosen.
    targets = ops.where(is_chosen, ops.cast(ranks, torch.int64) - 1, shape[4])
    places = ops.full((*shape[:4], shape[4] + 1), 0, torch.int32, device)
    places = _set_in_rows(places, ops.cast(ops.iota(shape, 4, device), torch.int32), targets)
    counts = ops.reshape(ops.narrow(ranks, 4, shape[4] - 1, 1), shape[:4])
    both = ops.materialize(counts), places
    return [ops.reshape(ops.narrow(x, 0, n, 1), x.shape[1:]) for n in range(2) for x in both]


def _kinds(is_needed: Value, is_mixed: Value) -> Value:
    partial = ops.full(is_mixed.shape, PARTIAL, torch.int32, is_mixed.device)
    return ops.where(is_needed, ops.where(is_mixed, partial, FULL), EMPTY)


def _highest(x: Value, dim: int, fill: float) -> Value:
    """The maximum of each tile along `dim`."""
    if x.shape[dim] == 1:
        return x
    count = ceil_divide(x.shape[dim], TILE)
    after: list[Int] = [count * TILE - n if i == dim else 0 for i, n in enumerate(x.shape)]
    padded = x if after[dim] == 0 else ops.pad(x, [0] * x.rank, after, fill)
    tiles = ops.reshape(padded, (*x.shape[:dim], count, TILE, *x.shape[dim + 1 :]))
    return ops.reduce("max", tiles, [dim + 1])


def _set_in_rows(base: Value, values: Value, columns: Value) -> Value:
    leading = [ops.iota(columns.shape, dim, base.device) for dim in range(base.rank - 1)]
    return ops.scatter(base, values, [*leading, columns], range(base.rank))
