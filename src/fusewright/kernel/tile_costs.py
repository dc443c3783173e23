"""A model of the time that tiles take, in cycles. It picks their shape, or picks the library."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from fusewright.ir.rounding import ceil
from fusewright.ir.scalar import Apply, Load, Scalar
from fusewright.ir.symbolic import Int
from fusewright.kernel.costs import cost
from fusewright.kernel.form import Part, typical_bytes
from fusewright.kernel.tiled_products import TiledProduct

STEP = 64
"""The depth of one stage."""
SPLITS = (2, 3, 4, 5, 6, 7, 8, 11, 14)
SHORTEST_SPLIT = 8 * STEP
MULTIPLY_RATE = 2048
"""Multiply-adds in a cycle of one multiprocessor."""
MEMORY_RATE = 20
CACHE_RATE = 58
MERGE_RATE = 15
"""Bytes in a cycle for one multiprocessor: from memory, from L2, and as partial sums."""

# The figures below are fitted to `python -m benchmarks.tiles --shapes`.
LAUNCH = 3000
FIRST_STAGE = 400
CLUSTER_START = 1950
TILE_OVERHEAD = 200
INSTRUCTION = 0.64
BYTE = 3.75
"""What an epilogue takes for each of these, for 128 results."""
LONE_WARP = 1.08
"""A consumer that has a tile to itself cannot issue in every cycle, and takes this much longer."""
HIDDEN_SHARE = 0.5
"""Of an epilogue that runs under products, since both draw on the same power and scratch."""
MEMORY_SHARE = 0.12
"""The same for the time that memory is busy."""
IDLE_GAIN = 0.3
"""The share of a wave's idle blocks that the others make up for, by running faster."""
UNSHARED = 0.004
"""What a step loses when no cluster shares its copies."""
STACKED = 0.01
"""The same when square tiles share them one above the other, instead of side by side."""
GATHER_LINE = 4.9
SPLIT_BYTES = 1
COLUMN_SUM_INSTRUCTIONS = 3
LIBRARY_DEPTH = 150
"""The library's epilogue, which nothing hides, takes as long as this much more depth."""
LIBRARY_GROUP_ROWS = 170
"""The same for the ragged end of a group, in rows or in depth."""
UNALIGNED_EPILOGUE = 3
UNALIGNED_LIBRARY = 2
"""How much longer each takes if results go one at a time."""


@dataclass(frozen=True)
class TileShape:
    """The consumers share each tile, or take whole tiles in turns."""

    height: int
    width: int
    """Of all sums together."""
    in_turns: bool
    consumers: int = 2
    cluster_rows: int = 1
    cluster_columns: int = 1
    """The tiles of a cluster, whose blocks each copy a share of what they have in common."""
    splits: int = 1
    """Among how many blocks the depth is divided."""

    @property
    def cluster(self) -> int:
        return self.cluster_rows * self.cluster_columns


SHAPES = {
    TileShape(128, 256, False): 1.0,
    TileShape(256, 128, False): 1.005,
    TileShape(128, 192, True): 1.015,
    TileShape(128, 128, True): 1.04,
    TileShape(128, 192, False): 1.035,
    TileShape(128, 128, False): 1.085,
    TileShape(64, 256, True): 1.09,
    TileShape(128, 64, True): 1.3,
    TileShape(128, 128, True, 3): 1.085,
    TileShape(192, 192, False, 3): 1.0,
    TileShape(192, 128, False, 3): 1.03,
    TileShape(64, 192, True): 1.16,
    TileShape(64, 128, True): 1.3,
}
"""How much longer than its multiplications a step takes. Small tiles read scratch more often."""


@dataclass(frozen=True)
class TileProblem:
    """All that the time of a product depends on."""

    batches: int
    rows: int
    columns: int
    depth: int
    sums: int = 1
    row_groups: int = 0
    is_depth_ragged: bool = False
    gathers: tuple[bool, bool] = (False, False)
    instructions: float = 0
    """Of the epilogue, for each result."""
    result_bytes: int = 2
    """What the epilogue reads and writes for each result."""
    sums_columns: bool = False
    is_aligned: bool = True
    """Whether the rows of results start on 16 bytes."""

    @staticmethod
    def of(product: TiledProduct, known: Callable[[Int], int]) -> TileProblem:
        groups, whole = product.groups, {product.row, product.column}
        count = known(groups.number.extent) if groups else 0
        depth = known(product.depth.extent)
        large = [x for x in product.epilogue if whole <= x.axes and x not in product.sums]
        moved = [x for x in large if isinstance(x, Load) or x in product.part.stores]
        return TileProblem(
            known(product.batches),
            known(product.row.extent),
            known(product.column.extent),
            ceil(depth, count) + STEP // 2 if product.has_ragged_depth else depth,
            len(product.sums),
            count * product.has_ragged_rows,
            product.has_ragged_depth,
            (product.left.is_gathered, any(x.is_gathered for x in product.rights)),
            sum(map(_instructions, large)) + COLUMN_SUM_INSTRUCTIONS * len(product.column_sums),
            sum(x.dtype.itemsize for x in moved),
            bool(product.column_sums),
            product.lanes > 1,
        )

    @property
    def is_grouped(self) -> bool:
        return self.row_groups > 0 or self.is_depth_ragged

    def shapes(self) -> Iterator[TileShape]:
        is_plain = self.sums == 1 and not (
            self.is_grouped or any(self.gathers) or self.sums_columns
        )
        for shape in SHAPES:
            # Registers that hold sums, or that a gather takes, are not there for the epilogue.
            is_tight = shape.in_turns and shape.height * shape.width > 128 * 128
            is_light = (
                is_plain and self.is_aligned and self.result_bytes <= 4 and self.instructions <= 12
            )
            is_crowded = shape.consumers > 2 and (self.is_depth_ragged or any(self.gathers))
            if shape.width % (64 * self.sums) or (is_tight and not is_light) or is_crowded:
                continue
            yield shape
            down = [replace(shape, cluster_rows=2)] * (not (self.row_groups or self.gathers[1]))
            across = [replace(shape, cluster_columns=2)] * (not self.gathers[0])
            yield from down + across
            for splits in SPLITS if is_plain else ():
                if self.depth >= splits * SHORTEST_SPLIT:
                    yield replace(shape, splits=splits)

    def tiles(self, shape: TileShape) -> int:
        """With those that only fill a cluster. A group's last tile is half empty on average."""
        rows = self.rows + self.row_groups * shape.height // 2
        down = ceil(rows, shape.height * shape.cluster_rows) * shape.cluster_rows
        across = ceil(self.columns * self.sums, shape.width * shape.cluster_columns)
        return self.batches * shape.splits * down * across * shape.cluster_columns

    def cycles(self, shape: TileShape, blocks: int) -> float:
        area, is_split = shape.height * shape.width, shape.splits > 1
        step = (
            area
            * STEP
            / MULTIPLY_RATE
            * SHAPES[TileShape(shape.height, shape.width, shape.in_turns, shape.consumers)]
        )
        step *= 1 + UNSHARED * (shape.cluster == 1)
        step *= 1 + STACKED * (shape.height == shape.width and shape.cluster_rows > 1)
        copied = shape.height / shape.cluster_columns + shape.width / shape.cluster_rows
        step = max(step, 2 * STEP * copied / CACHE_RATE)
        lines = shape.height * self.gathers[0] + shape.width * self.gathers[1]
        loop = ceil(self.depth, STEP * shape.splits) * max(step, GATHER_LINE * lines)
        work = (INSTRUCTION * self.instructions + BYTE * self.result_bytes) / self.sums
        work *= 1 if self.is_aligned else UNALIGNED_EPILOGUE
        epilogue = TILE_OVERHEAD + area / 128 * (BYTE * SPLIT_BYTES if is_split else work)
        waves = ceil(self.tiles(shape), blocks)
        waves_at_full_load = waves - IDLE_GAIN * (waves - self.tiles(shape) / blocks)
        if shape.in_turns:
            tile = max(
                loop + HIDDEN_SHARE * epilogue, (loop + LONE_WARP * epilogue) / shape.consumers
            )
            busy = waves_at_full_load * tile + (LONE_WARP - HIDDEN_SHARE) * epilogue
        else:
            busy = waves_at_full_load * (loop + epilogue)
        partial_bytes = 4 * shape.splits + self.result_bytes if is_split else self.sums_columns / 2
        merging = self.batches * self.rows * self.columns * partial_bytes / (MERGE_RATE * blocks)
        later = LAUNCH + merging if partial_bytes else 0
        start = LAUNCH + FIRST_STAGE + CLUSTER_START * (shape.cluster > 1)
        memory = self._memory_cycles(self.result_bytes, blocks)
        return start + max(busy + MEMORY_SHARE * memory, memory) + later

    def _memory_cycles(self, result_bytes: int, blocks: int) -> float:
        weights = self.columns * self.sums * max(self.row_groups, 1)
        operands = 2 * self.depth * (self.rows + weights)
        return (
            self.batches
            * (operands + self.rows * self.columns * result_bytes)
            / (MEMORY_RATE * blocks)
        )

    def best(self, blocks: int) -> TileShape:
        return min(self.shapes(), key=lambda shape: self.cycles(shape, blocks))

    def tile_cycles(self, blocks: int) -> float:
        return self.cycles(self.best(blocks), blocks)

    def library_cycles(self, blocks: int) -> float:
        """For the products alone. The library has so many shapes that its waves are full."""
        rows = self.rows + self.row_groups * LIBRARY_GROUP_ROWS
        depth = self.depth + LIBRARY_DEPTH + self.is_depth_ragged * LIBRARY_GROUP_ROWS / 2
        work = self.batches * rows * self.columns * self.sums * depth / (MULTIPLY_RATE * blocks)
        launches = self.sums * (1 + self.is_grouped) * (LAUNCH + FIRST_STAGE + CLUSTER_START)
        work *= 1 if self.is_aligned else UNALIGNED_LIBRARY
        return launches + max(work, self._memory_cycles(2 * self.sums, blocks))


def _instructions(node: Scalar) -> float:
    """Casts to 16 bits come in pairs, and most casts from them vanish into paired arithmetic."""
    return 0.25 if isinstance(node, Apply) and node.function == "cast" else cost(node)


def kernel_cycles(parts: Sequence[Part], blocks: int) -> float:
    """For a launch that memory bounds."""
    moved = sum(typical_bytes(access) for part in parts for access in part.accesses)
    return LAUNCH + moved / (MEMORY_RATE * blocks)
