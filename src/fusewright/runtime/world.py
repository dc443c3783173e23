"""The processes of a distributed run: their groups, and their check that they run one program."""

from __future__ import annotations

import atexit
import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from fusewright.errors import ShardingError


@dataclass
class _World:
    default: Any
    groups: dict[tuple[int, ...], Any] = field(default_factory=dict)
    """By their ranks, sorted. Every process lists each, a member or not."""
    adopted: dict[tuple[tuple[int, ...], str], Any] = field(default_factory=dict)
    """The user's own, by their ranks and their type of device."""
    handshakes: Counter[tuple[int, ...]] = field(default_factory=Counter)


_current = _World(None)


def _is_running() -> bool:
    return dist.is_available() and dist.is_initialized()


def size() -> int:
    """Without a process group or a launcher, this process is a world of one."""
    return dist.get_world_size() if _is_running() else int(os.environ.get("WORLD_SIZE", 1))


def rank() -> int:
    return dist.get_rank() if _is_running() else int(os.environ.get("RANK", 0))


def local_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", size()))


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", rank()))


def _world() -> _World:
    """Starts the default group from `torchrun`'s variables, unless the user has started it."""
    global _current
    if not _is_running():
        # NCCL refuses two ranks on one GPU.
        has_nccl = dist.is_nccl_available() and torch.cuda.device_count() >= local_size()
        dist.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo")
        atexit.register(_stop)
    if _current.default is not dist.group.WORLD:
        _current = _World(dist.group.WORLD, {tuple(range(size())): dist.group.WORLD})
    return _current


def _stop() -> None:
    if _is_running():
        dist.destroy_process_group()


def barrier() -> None:
    if size() > 1:
        dist.barrier(_world().default)


def require_ranks(ranks: Sequence[int]) -> None:
    if max(ranks, default=0) >= size():
        raise ShardingError(
            f"a mesh has the rank {max(ranks)}, but the world has {size()} process(es)",
            hint=f"start {max(ranks) + 1} with torchrun --nproc-per-node, or use a smaller mesh",
        )


def adopt(group: Any, device_type: str) -> None:
    """Use a group of the user's for collectives among its ranks."""
    ranks = tuple(dist.get_process_group_ranks(group))
    if list(ranks) != sorted(ranks):
        raise ShardingError(f"a process group must have its ranks in order, got {list(ranks)}")
    _world().adopted[ranks, device_type] = group


def make_groups(groups: Iterable[tuple[int, ...]]) -> None:
    """Every process of the world must call this with the same groups, as `new_group` demands."""
    for ranks in groups:
        world = _world()
        if ranks not in world.groups:
            # A new group would otherwise wait for the back end's default time, not the user's.
            timeout = world.default.get_group_store().timeout
            world.groups[ranks] = dist.new_group(list(ranks), timeout=timeout)


def group_of(ranks: Sequence[int], device: torch.device) -> Any:
    world, members = _world(), tuple(sorted(ranks))
    group = world.adopted.get((members, device.type), world.groups.get(members))
    if group is None:
        raise ShardingError(
            f"there is no process group of the ranks {sorted(ranks)}",
            hint="a fusion that is run on DTensors can only use their mesh",
        )
    return group


def is_gloo(group: Any, device: torch.device) -> bool:
    return f"{device.type}:gloo" in dist.get_backend_config(group)


def agree(ranks: Sequence[int], program: str) -> None:
    """Raise on each of `ranks` unless they all describe the same program.

    It goes through the group's store, so it can never be matched with a collective of data.
    """
    digest = hashlib.sha256(program.encode()).hexdigest()[:12]
    if len(ranks) == 1:
        return
    store, keys = _publish(ranks, digest)
    answers = {}
    for other, key in keys.items():
        try:
            answers[other] = store.get(key).decode()
        except RuntimeError as error:
            raise ShardingError(
                f"rank {other} did not reach the program that this rank is to run: {error}",
                hint="every rank must make the same calls with the same sizes",
            ) from error
    for other, answer in answers.items():
        if answer.startswith("!"):
            raise ShardingError(f"rank {other} could not build the program: {answer[1:]}")
    if len(set(answers.values())) > 1:
        raise ShardingError(
            f"the ranks built different programs; their digests are {answers}",
            hint="ops, shardings, dtypes and the sizes of shards must be the same on every rank",
        )


def withdraw(ranks: Sequence[int], error: BaseException) -> None:
    """Takes the place of `agree` on a rank that has failed, so that the others do not wait."""
    if len(ranks) > 1:
        _publish(ranks, f"!{type(error).__name__}: {error}")


def _publish(ranks: Sequence[int], answer: str) -> tuple[Any, dict[int, str]]:
    world, members = _world(), tuple(sorted(ranks))
    world.handshakes[members] += 1
    prefix = f"fusewright/{'-'.join(map(str, members))}/{world.handshakes[members]}"
    store = world.default.get_group_store()
    store.set(f"{prefix}/{rank()}", answer)
    return store, {other: f"{prefix}/{other}" for other in members}
