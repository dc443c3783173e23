"""The moves with their derivatives. Each is the transpose of another, shard by shard."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fusewright.jax import graphs
from fusewright.jax.calls import call
from fusewright.jax.sharding import automatic_shards, most_automatic_shards, share
from fusewright.moe.graphs import chunks, moves
from fusewright.moe.graphs.routes import BLOCK_SIZE

Dispatched = tuple[Array, Array | None, Array, Array | None, Array]


def experts_of(row_id_map: Array) -> int:
    return int(row_id_map.shape[1] - 1) // 2


def is_per_shard(pad_offsets: Array | None, row_id_map: Array) -> bool:
    return pad_offsets is not None and len(pad_offsets) != experts_of(row_id_map)


@partial(jax.custom_vjp, nondiff_argnums=(3, 4, 5))
def dispatch(
    x: Array,
    routing_map: Array,
    probs: Array | None,
    rows: int,
    align_size: int | None,
    block_size: int = BLOCK_SIZE,
) -> Dispatched:
    """Shapes are fixed before XLA chooses the shards, so they have room for the most it may."""
    most, experts = most_automatic_shards(x, routing_map), routing_map.shape[1]

    def local(shards: int, x: Array, routing_map: Array, probs: Array | None) -> list[Array]:
        if most % shards:
            raise ValueError(
                f"the tokens are split {shards} ways, but their mesh was not known while tracing: "
                "pass arrays that are placed on it, or use jax.set_mesh"
            )
        room, own = most // shards, share("num_out_tokens", rows, shards)
        if align_size is not None:
            own = (-(-rows // most) + experts * (align_size - 1)) // align_size * align_size * room
        results = call(graphs.dispatch, x, routing_map, probs, own, align_size, block_size)
        for number in (1, -1) if align_size else (1,):
            results[number] = jnp.pad(results[number], (0, experts * (room - 1)))
        return results

    row_id_map, counts, out, *rest = automatic_shards(local, (x, routing_map, probs), [True] * 3)
    permuted = None if probs is None else rest[0]
    return out, permuted, row_id_map, rest[-1] if align_size else None, counts


@jax.custom_vjp
def combine(x: Array, row_id_map: Array, probs: Array | None, pad_offsets: Array | None) -> Array:
    def local(_: int, row_id_map: Array, offsets: Any, x: Array, probs: Any) -> list[Array]:
        return call(moves.combine, x, row_id_map, probs, offsets, False)

    return _by_map(local, row_id_map, pad_offsets, x, probs)[0]


@jax.custom_vjp
def sort_chunks(x: Array, sizes: Array, order: Array) -> tuple[Array, Array]:
    def local(shards: int, x: Array, sizes: Array, order: Array) -> list[Array]:
        if len(sizes) != len(order) and (shards > 1 or most_automatic_shards(x) == 1):
            raise ValueError(
                f"split_sizes: expected {len(order)} sizes for each shard, got {len(sizes)}"
            )
        return call(graphs.sort_chunks, x, sizes[: len(order)], order, problem=chunks.BAD_CHUNKS)

    is_split = True, len(sizes) != len(order), False
    destinations, out = automatic_shards(local, (x, sizes, order), is_split)
    return out, destinations


def _by_map(local: Any, row_id_map: Array, pad_offsets: Array | None, *split: Any) -> list[Array]:
    """`local` takes the number of shards, the map, its shard's offsets and the other operands."""
    experts = experts_of(row_id_map)

    def with_own_offsets(shards: int, row_id_map: Array, offsets: Any, *others: Any) -> Any:
        if offsets is not None and len(offsets) < experts:
            raise ValueError(f"pad_offsets: expected {experts} for each of the {shards} shards")
        return local(shards, row_id_map, None if offsets is None else offsets[:experts], *others)

    is_split = True, is_per_shard(pad_offsets, row_id_map), *[True] * len(split)
    operands = row_id_map, pad_offsets, *split
    return automatic_shards(with_own_offsets, operands, is_split, map_operand=0)


def _dispatch_forward(*arguments: Any) -> tuple[Dispatched, Any]:
    results = dispatch(*arguments)
    return results, results[2:4]


def _dispatch_backward(*arguments: Any) -> tuple[Array | None, ...]:
    *_, (row_id_map, pad_offsets), (grad, of_permuted, *_) = arguments

    def local(_: int, row_id_map: Array, offsets: Any, permuted: Array) -> list[Array]:
        return call(moves.restore_probs, permuted, row_id_map, offsets)

    of_probs = None
    if of_permuted is not None:
        (of_probs,) = _by_map(local, row_id_map, pad_offsets, of_permuted)
    return combine(grad, row_id_map, None, pad_offsets), None, of_probs


def _combine_forward(x: Array, row_id_map: Array, probs: Any, pad_offsets: Any) -> tuple[Any, Any]:
    # Without weights only the number of rows is needed, which an empty slice keeps.
    kept = x[:, :0] if probs is None else x
    return combine(x, row_id_map, probs, pad_offsets), (kept, row_id_map, probs, pad_offsets)


def _combine_backward(saved: Any, grad: Array) -> tuple[Array | None, ...]:
    x, row_id_map, probs, pad_offsets = saved
    rows = len(x)

    def unweighted(shards: int, row_id_map: Array, offsets: Any, grad: Array) -> list[Array]:
        own = share("the number of rows", rows, shards)
        return call(moves.spread, grad, row_id_map, offsets, own, False)

    def weighted(_: int, row_id_map: Array, offsets: Any, *others: Array) -> list[Array]:
        grad, x, probs = others
        return call(moves.combine_backward, grad, x, row_id_map, probs, offsets, False)

    if probs is None:
        return _by_map(unweighted, row_id_map, pad_offsets, grad)[0], None, None, None
    of_x, of_probs = _by_map(weighted, row_id_map, pad_offsets, grad, x, probs)
    return of_x, None, of_probs, None


def _sort_forward(x: Array, sizes: Array, order: Array) -> tuple[Any, Array]:
    results = sort_chunks(x, sizes, order)
    return results, results[1]


def _sort_backward(destinations: Array, grads: Any) -> tuple[Array | None, ...]:
    def local(_: int, grad: Array, destinations: Array) -> list[Array]:
        return call(chunks.take_rows, grad, destinations)

    (of_x,) = automatic_shards(local, (grads[0], destinations), (True, True), map_operand=1)
    return of_x, None, None


dispatch.defvjp(_dispatch_forward, _dispatch_backward)
combine.defvjp(_combine_forward, _combine_backward)
sort_chunks.defvjp(_sort_forward, _sort_backward)
