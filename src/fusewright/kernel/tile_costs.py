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
MULTIPLY_RATE = 2048
"""Multiply-adds in a cycle. This and the next two are for one multiprocessor."""
CACHE_RATE = 44
MEMORY_RATE = 18
"""Bytes in a cycle, from L2 and from memory."""
LAUNCH = 3500
FIRST_STAGE = 2500
TILE_OVERHEAD = 500
STAGING_INSTRUCTIONS = 3
"""For each result, to round it, to turn it into vectors and to store it."""
COLUMN_SUM_INSTRUCTIONS = 3
LIBRARY_SHARE = 0.97
"""The library's time for a plain product, over ours at our best shape."""
GROUPED_LIBRARY_SHARE = 1.15
SMALL_TILE_SHARE = 2


@dataclass(frozen=True)
class TileShape:
    """Two consumers share each tile, or take whole tiles in turns."""

    height: int
    width: int
    """Of all sums together."""
    in_turns: bool
    cluster_rows: int = 1
    cluster_columns: int = 1
    """The tiles of a cluster, whose blocks each copy a share of what they have in common."""
    splits: int = 1
    """Among how many blocks the depth is divided."""


SHAPES = {
    TileShape(128, 256, False): 1.0,
    TileShape(256, 128, False): 1.01,
    TileShape(128, 192, True): 1.02,
    TileShape(128, 128, True): 1.06,
    TileShape(128, 192, False): 1.04,
    TileShape(128, 128, False): 1.1,
    TileShape(64, 256, True): 1.08,
    TileShape(128, 64, True): 1.4,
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
        )

    @property
    def is_grouped(self) -> bool:
        return self.row_groups > 0 or self.is_depth_ragged

    def shapes(self) -> Iterator[TileShape]:
        is_plain = self.sums == 1 and not (
            self.is_grouped or any(self.gathers) or self.sums_columns
        )
        for shape in SHAPES:
            # 192 sums a thread leave few registers for anything else.
            is_tight = shape.in_turns and shape.height * shape.width > 128 * 128
            is_light = is_plain and self.result_bytes <= 4 and self.instructions <= 12
            if shape.width % (64 * self.sums) or (is_tight and not is_light):
                continue
            yield shape
            if not self.row_groups and not self.gathers[1]:
                yield replace(shape, cluster_rows=2)
            if not self.gathers[0]:
                yield replace(shape, cluster_columns=2)
            for splits in (2, 3, 4, 5, 6, 7, 8, 12, 16) if is_plain and not shape.in_turns else ():
                if self.depth >= splits * 8 * STEP:
                    yield replace(shape, cluster_rows=2, splits=splits)

    def tiles(self, shape: TileShape) -> int:
        """With those that only fill a cluster. A group's last tile is half empty on average."""
        rows = self.rows + self.row_groups * shape.height // 2
        down = ceil(rows, shape.height * shape.cluster_rows) * shape.cluster_rows
        across = ceil(self.columns * self.sums, shape.width * shape.cluster_columns)
        return self.batches * shape.splits * down * across * shape.cluster_columns

    def cycles(self, shape: TileShape, blocks: int) -> float:
        plain = TileShape(shape.height, shape.width, shape.in_turns)
        area, waves = shape.height * shape.width, ceil(self.tiles(shape), blocks)
        lines = shape.height / shape.cluster_columns + shape.width / shape.cluster_rows
        step = max(area * STEP / MULTIPLY_RATE * SHAPES[plain], 2 * lines * STEP / CACHE_RATE)
        loop = ceil(self.depth, STEP * shape.splits) * step
        # A multiprocessor issues an instruction for 128 threads in a cycle.
        own = self.instructions / self.sums if shape.splits == 1 else 0
        moved = self.result_bytes / self.sums if shape.splits == 1 else 4
        epilogue = TILE_OVERHEAD + area * max((own + STAGING_INSTRUCTIONS) / 128, moved / 32)
        if shape.in_turns:
            # A lone warp cannot issue in every cycle.
            tile = max(loop, (loop + 1.5 * epilogue) / 2, epilogue)
            busy = waves * tile + 1.5 * epilogue
        else:
            busy = waves * (loop + epilogue)
        results = self.batches * self.rows * self.columns
        weights = self.columns * self.sums * max(self.row_groups, 1)
        traffic = 2 * self.batches * self.depth * (self.rows + weights)
        traffic += results * self.result_bytes
        merging = LAUNCH + 4 * results * shape.splits / (CACHE_RATE / 2 * blocks)
        longest = max(busy, traffic / (MEMORY_RATE * blocks))
        return (
            LAUNCH * (1 + self.sums_columns) + FIRST_STAGE + longest + merging * (shape.splits > 1)
        )

    def best(self, blocks: int) -> TileShape:
        return min(self.shapes(), key=lambda shape: self.cycles(shape, blocks))

    def tile_cycles(self, blocks: int) -> float:
        return self.cycles(self.best(blocks), blocks)

    def library_cycles(self, blocks: int) -> float:
        """For the products alone, from operands in memory."""
        plain = replace(
            self, sums=1, sums_columns=False, gathers=(False, False), instructions=0, result_bytes=2
        )
        share = GROUPED_LIBRARY_SHARE if self.is_grouped else LIBRARY_SHARE
        # The library also has tiles far smaller than ours, for products that fill few blocks.
        work = self.batches * self.rows * self.columns * self.depth
        in_small_tiles = LAUNCH + FIRST_STAGE + SMALL_TILE_SHARE * work / (MULTIPLY_RATE * blocks)
        return self.sums * min(share * plain.tile_cycles(blocks), in_small_tiles)


def _instructions(node: Scalar) -> float:
    """Casts to 16 bits come in pairs, and most casts from them vanish into paired arithmetic."""
    return 0.25 if isinstance(node, Apply) and node.function == "cast" else cost(node)


def kernel_cycles(parts: Sequence[Part], blocks: int) -> float:
    """For a launch that memory bounds."""
    moved = sum(typical_bytes(access) for part in parts for access in part.accesses)
    return LAUNCH + moved / (MEMORY_RATE * blocks)
