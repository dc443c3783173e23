"""Divides the scores into tiles, each with only the keys that the block mask admits for it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from fusewright.ir.rounding import ceil, round_up

FEWEST_QUERIES = 32
"""A tile is cut no lower, even if it is over its budget, since its products would be slow."""
ROWS_PER_KEY = 32
"""Reading a key and its value costs about as much as this many of their scores."""

Region: TypeAlias = tuple[range, range, range]
"""Batches, key heads and queries."""


@dataclass(frozen=True)
class Problem:
    shape: tuple[int, int, int, int]
    """Batches, key heads, queries and keys."""
    group: int
    """The query heads that share a key head."""
    block: tuple[int, int]
    most_scores: int
    """The budget of one tile."""
    overhead: int
    """The scores that take as long to compute as a tile takes to start."""


@dataclass(frozen=True)
class ScoreTile:
    batches: slice
    key_heads: slice
    heads: slice
    queries: slice
    keys: int
    first_key: int | None
    """None if the keys have gaps between them."""
    listed: slice
    """If they have, where its blocks are in `FlexTiling.blocks`."""


@dataclass(frozen=True)
class FlexTiling:
    tiles: tuple[ScoreTile, ...]
    blocks: tuple[int, ...]
    """The key blocks of the tiles with gaps, in one list so that one copy takes them to a GPU."""


@lru_cache(maxsize=16)
def tiling_of(problem: Problem, admitted: bytes, shape: tuple[int, ...]) -> FlexTiling:
    """`admitted` holds a bool for each block. Layers that share a mask share the answer."""
    splitter = _Splitter(problem, np.frombuffer(admitted, bool).reshape(shape))
    batches, heads, queries, _ = problem.shape
    tiles, listed = [], list[int]()
    for region in splitter.split((range(batches), range(heads), range(queries))):
        blocks, start = splitter.blocks_of(region), len(listed)
        has_gaps = len(blocks) > 0 and blocks[-1] - blocks[0] >= len(blocks)
        listed += blocks.tolist() if has_gaps else []
        first = None if has_gaps else int(blocks[:1].sum()) * problem.block[1]
        b, h, i = (slice(x.start, x.stop) for x in region)
        own_heads = slice(h.start * problem.group, h.stop * problem.group)
        keys = splitter.keys_of(region)
        tiles.append(ScoreTile(b, h, own_heads, i, keys, first, slice(start, len(listed))))
    return FlexTiling(tuple(tiles), tuple(listed))


class _Splitter:
    """Halves a region while it is over the budget, or while skipping keys repays more tiles."""

    def __init__(self, problem: Problem, admitted: np.ndarray) -> None:
        self._problem = problem
        (batches, heads, _, keys), width = problem.shape, problem.block[1]
        # A mask with fewer batches or heads repeats, as in PyTorch's own kernels.
        if admitted.shape[0] > 1:
            admitted = admitted.take(range(batches), 0, mode="wrap")
        if admitted.shape[1] > 1:
            admitted = admitted.take(range(heads * problem.group), 1, mode="wrap")
            groups = admitted.reshape(len(admitted), heads, problem.group, *admitted.shape[2:])
            admitted = np.logical_or.reduce(groups, 2)
        self._admitted = admitted
        self._widths = np.minimum(keys - np.arange(0, keys, width), width)
        self._blocks: dict[tuple[range, ...], np.ndarray] = {}

    def split(self, region: Region) -> list[Region]:
        problem, own = self._problem, self._admitted[np.ix_(*self._covered(region))]
        rows = len(region[0]) * len(region[1]) * problem.group * len(region[2])
        scores = rows * self.keys_of(region)
        fits = scores <= problem.most_scores
        if fits and scores - rows * (own @ self._widths).mean() <= problem.overhead:
            return [region]
        dims = [dim for dim in range(3) if own.shape[dim] > 1 or not fits]
        choices = [pair for dim in dims for pair in self._halves(region, dim)]
        if not choices:
            return [region]
        parts = [x for half in min(choices, key=self._cost) for x in self.split(half)]
        return [region] if fits and self._cost([region]) <= self._cost(parts) else parts

    def blocks_of(self, region: Region) -> np.ndarray:
        if (covered := self._covered(region)) not in self._blocks:
            own = self._admitted[tuple(slice(x.start, x.stop) for x in covered)]
            self._blocks[covered] = np.flatnonzero(own.any((0, 1, 2)))
        return self._blocks[covered]

    def keys_of(self, region: Region) -> int:
        return int(self._widths[self.blocks_of(region)].sum())

    def _covered(self, region: Region) -> tuple[range, ...]:
        """The batches, heads and rows of the block mask that apply to it."""
        height, queries = self._problem.block[0], region[2]
        leading = (region[dim] if self._admitted.shape[dim] > 1 else range(1) for dim in (0, 1))
        return *leading, range(queries.start // height, ceil(queries.stop, height))

    def _halves(self, region: Region, dim: int) -> Iterator[list[Region]]:
        whole, rows = region[dim], self._covered(region)[2]
        middle = len(whole) // 2
        if dim == 2 and len(rows) > 1:
            middle = rows[len(rows) // 2] * self._problem.block[0] - whole.start
        elif dim == 2:
            middle = round_up(middle, FEWEST_QUERIES)
        if 0 < middle < len(whole):
            parts = (
                (*region[:dim], x, *region[dim + 1 :]) for x in (whole[:middle], whole[middle:])
            )
            yield [(b, h, i) for b, h, i in parts]

    def _cost(self, regions: list[Region]) -> int:
        group, overhead = self._problem.group, self._problem.overhead
        return sum(
            overhead + len(b) * len(h) * (group * len(i) + ROWS_PER_KEY) * self.keys_of((b, h, i))
            for b, h, i in regions
        )
