"""Runs a function on each shard of the tokens, with no communication.

Explicit mesh axes show in an array's type, and `explicit_shards` maps over them. Automatic ones
are known only to XLA's partitioner, which `automatic_shards` answers. Every result is split along
its first dim, as is each operand that `is_split` marks. Other operands are replicated.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.custom_batching import sequential_vmap
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AxisType, NamedSharding, PartitionSpec

Local = Callable[..., Any]
"""Takes the number of shards, and then one shard of each operand."""


def explicit_shards(
    local: Local, operands: Sequence[Any], is_split: Sequence[bool], leader: int
) -> Any:
    """The operand at `leader` says how tokens are split. An operand may be None."""
    sharding = jax.typeof(operands[leader]).sharding
    axes = _token_axes(sharding)
    if not axes:
        return local(1, *operands)
    specs = tuple(PartitionSpec(axes) if split else PartitionSpec() for split in is_split)
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        placed = [
            None if x is None else jax.sharding.reshard(x, spec)
            for x, spec in zip(operands, specs, strict=True)
        ]
        return jax.shard_map(
            partial(local, math.prod(sharding.mesh.shape[axis] for axis in axes)),
            in_specs=specs,
            out_specs=PartitionSpec(axes),
            axis_names=set(axes),
        )(*placed)


def most_automatic_shards(*operands: jax.Array) -> int:
    """A multiple of the number of shards that the partitioner may choose."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in operands)]
    mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
    sizes = zip(mesh.axis_sizes, mesh.axis_types, strict=True)
    return math.prod(size for size, kind in sizes if kind is AxisType.Auto)


def automatic_shards(
    local: Local,
    operands: Sequence[jax.Array | None],
    is_split: Sequence[bool],
    *,
    map_operand: int | None = None,
) -> list[jax.Array]:
    """`local` gives a list. Tokens are split as the map is: an operand, or else the first result.

    A map counts rows within its shard, so whoever makes it and whoever reads it must agree.
    """
    present = [number for number, x in enumerate(operands) if x is not None]
    arrays = [x for x in operands if x is not None]

    def on_shard(shards: int, *given: jax.Array) -> list[jax.Array]:
        found = dict(zip(present, given, strict=True))
        return list(local(shards, *map(found.get, range(len(operands)))))

    def unsplit(*given: jax.Array) -> list[jax.Array]:
        return on_shard(1, *given)

    has_mesh = not jax.sharding.get_abstract_mesh().empty or any(
        not jax.typeof(x).sharding.mesh.empty for x in arrays
    )
    if (most_automatic_shards(*arrays) if has_mesh else jax.device_count()) == 1:
        return list(sequential_vmap(unsplit)(*arrays))

    def partition(mesh: Any, operand_types: Any, result_types: Any) -> tuple[Any, ...]:
        leader = (
            result_types[0] if map_operand is None else operand_types[present.index(map_operand)]
        )
        axes = _token_axes(leader.sharding)
        split, whole = (NamedSharding(mesh, PartitionSpec(x)) for x in (axes or None, None))
        return (
            mesh,
            partial(on_shard, math.prod(mesh.shape[axis] for axis in axes)),
            [split] * len(result_types),
            tuple(split if is_split[number] else whole for number in present),
        )

    def rule(_: Any, operand_types: Any, result_types: Any) -> str:
        """One factor for every split dim, whatever its size, and one of its own for each other."""
        flags = [*(is_split[number] for number in present), *[True] * len(result_types)]
        terms = [
            " ".join("t" if split and dim == 0 else f"f{n}_{dim}" for dim in range(len(x.shape)))
            for n, (x, split) in enumerate(zip([*operand_types, *result_types], flags, strict=True))
        ]
        return f"{', '.join(terms[: len(present)])} -> {', '.join(terms[len(present) :])}"

    partitioned: Any = custom_partitioning(unsplit)
    partitioned.def_partition(partition=partition, sharding_rule=rule)
    return list(sequential_vmap(partitioned)(*arrays))


def share(name: str, total: int, shards: int) -> int:
    if total % shards:
        raise ValueError(f"{name}: expected a multiple of the {shards} shards, got {total}")
    return total // shards


def _token_axes(sharding: Any) -> tuple[str, ...]:
    first = next(iter(getattr(sharding, "spec", ())), None)
    return () if first is None else first if isinstance(first, tuple) else (first,)
