"""What JAX's functions need beyond PyTorch's: padding and checks inside the graph."""

from __future__ import annotations

from fusewright import ops
from fusewright.ir.graph import Value
from fusewright.moe.graphs import chunks, moves, routes


def dispatch(
    x: Value,
    routing_map: Value,
    probs: Value | None,
    rows: int,
    align_size: int | None,
    block_size: int,
) -> list[Value]:
    """The map, the counts and the rows; then the probabilities and the offsets, if any."""
    ranking = routes.rank_tokens(routing_map, block_size)
    counts, offsets = routes.align_experts(ranking.ends, align_size or 1)
    pad_offsets = None if align_size is None else offsets
    out, permuted = moves.dispatch_ranked(x, ranking, probs, pad_offsets, rows)
    optional = None if probs is None else permuted, pad_offsets
    return [ranking.row_id_map, counts, out, *(x for x in optional if x is not None)]


def sort_chunks(x: Value, sizes: Value, order: Value) -> list[Value]:
    """Each row's destination, and the rows. Bad chunks make an index that is out of range."""
    out, _, destinations, is_valid = chunks.sort_chunks(x, None, sizes, order)
    row = ops.where(is_valid, routes.positions(destinations, 0), -1)
    return [ops.gather(destinations, [row], [0]), out]
