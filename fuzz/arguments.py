"""Source for a program's arguments: their values, and how they lie in memory."""

from __future__ import annotations

import random
from collections.abc import Sequence

import torch

from fuzz.program import Feed

LAYOUTS = ("dense", "permuted", "sliced", "stepped", "expanded", "misaligned")
CHANNELS_LAST = "channels last"

PRELUDE = """\
import torch
import torch.nn.functional as F


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def special(count, generator):
    values = torch.randint(-4, 5, [count], generator=generator).float()
    places = torch.randint(count, [4], generator=generator)
    values[places] = torch.tensor([-0.0, torch.inf, -torch.inf, torch.nan])[places % 4]
    return values
"""
FLEX_PRELUDE = """\
from torch.nn.attention.flex_attention import create_block_mask, flex_attention


def flex(q, k, v, score, mask, block):
    sizes = *q.shape[:3], k.shape[2]
    if torch.compiler.is_compiling():
        blocks = create_block_mask(mask, *sizes, q.device, block)
        return flex_attention(q, k, v, score, blocks, enable_gqa=True)
    # Eager's own is spelled out, so that its roundings can be jittered.
    places = torch.meshgrid([torch.arange(n, device=q.device) for n in sizes], indexing="ij")
    wide = torch.promote_types(q.dtype, torch.float32)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = score(q.to(wide) @ k.to(wide).mT * q.shape[3] ** -0.5, *places)
    scores = torch.where(mask(*places), scores, -torch.inf)
    is_hidden = (scores == -torch.inf).all(3, keepdim=True)
    return scores.masked_fill(is_hidden, 0).softmax(3).masked_fill(is_hidden, 0).to(q.dtype) @ v
"""
"""Only the scripts that call it hold it."""


def argument_source(feed: Feed, shape: Sequence[int], dtype: torch.dtype, bound: int) -> str:
    """An expression over `PRELUDE` and `device`."""
    strides, offset = _layout(feed, shape)
    count = offset + 1 + sum(max(n - 1, 0) * step for n, step in zip(shape, strides, strict=True))
    seed = f"generator=seeded({feed.seed})"
    low, high = (0, 2) if dtype is torch.bool else (0, 9) if dtype is torch.uint8 else (-4, 5)
    storage = {
        "whole": f"torch.randint({low}, {high}, [{count}], {seed})",
        "normal": f"torch.randn({count}, {seed})",
        "special": f"special({count}, {seed})",
        "divisors": f"torch.randint(1, 5, [{count}], {seed})",
        "indices": f"torch.randint({bound}, [{count}], {seed})",
        "signed indices": f"torch.randint({-bound}, {bound}, [{count}], {seed})",
        "distinct indices": f"torch.randperm({bound}, {seed})",
    }[feed.values]
    return f"{storage}.to(device, {dtype}).as_strided({list(shape)}, {strides}, {offset}).detach()"


def _layout(feed: Feed, shape: Sequence[int]) -> tuple[list[int], int]:
    """Strides and an offset. The choices depend on the rank alone, so they hold for every call."""
    rng, order = random.Random(feed.seed), list(range(len(shape)))
    special_dim = rng.choice(order or [None])
    if feed.layout == CHANNELS_LAST:
        order = [*order[:1], *order[2:], *order[1:2]]
    elif feed.layout == "permuted" or (feed.layout != "dense" and rng.random() < 0.2):
        rng.shuffle(order)
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        if dim == special_dim and feed.layout == "expanded":
            continue
        step *= 2 if dim == special_dim and feed.layout == "stepped" else 1
        strides[dim] = step
        step *= max(shape[dim], 1) + (rng.choice([0, 1, 3, 8]) if feed.layout == "sliced" else 0)
    return strides, rng.choice([1, 2, 3, 5, 8]) if feed.layout in ("sliced", "misaligned") else 0
