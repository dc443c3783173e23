"""Schedules products. A block takes a strip of the columns, in three phases.

It computes its rows into scratch, multiplies them in tiles of registers, and runs the epilogue
along the strip. Weights are read as they lie and widened in registers, so nothing is packed.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from fusewright.cpu.processor import CACHE_LINE, Processor
from fusewright.cpu.schedulers import tiling
from fusewright.ir import scalar
from fusewright.ir.dtypes import HALVES
from fusewright.ir.layout import position_of
from fusewright.ir.rounding import ceil, round_up
from fusewright.ir.scalar import Component, Load, Reduce, Scalar
from fusewright.ir.symbolic import Axis, Int, extent_of
from fusewright.kernel.form import Store, stride
from fusewright.kernel.products import Product, packing
from fusewright.ops.combiners import SUM
from fusewright.schedule.builder import ScheduleBuilder
from fusewright.schedule.nest import Loop

MOST_ROWS = 32
"""In one block. Their activations are read again for each tile, so they must stay in the cache."""
STRIP_WEIGHTS = 1 << 15
NARROWEST_STRIP = 32
"""Each strip computes the rows again, which many columns must repay."""
CHAIN = 64
"""Terms that one accumulator adds in turn before the next level takes over. Bounds the error."""
READ_AHEAD_ROWS = 16
"""How far ahead a transposed weight is asked for."""
READ_AHEAD_COLUMNS = 4
"""The same for a weight that runs along the depth."""
MOST_CODES = 8


@dataclass(frozen=True)
class _Block:
    product: Product
    height: int
    width: int

    @property
    def row(self) -> Int:
        return position_of(self.product.rows) % self.height

    @property
    def column(self) -> Int:
        return position_of(self.product.columns) % self.width


def schedule_product(schedule: ScheduleBuilder, processor: Processor) -> bool:
    if (product := Product.of(schedule.part)) is None:
        return False
    schedule.two_pass([product.depth])
    schedule.keep_integers(in_pairs=False)
    sizes, product = schedule.sizes, Product.of(schedule.part)
    assert product is not None
    lanes, depth = processor.vector_bytes // 4, sizes.rough(product.depth.extent, 1 << 30, CHAIN)
    height = sizes.rough(extent_of(product.rows), MOST_ROWS)
    tile = _register_tile(product, height, processor)
    step = tile[1] * (lanes if product.runs_along_columns else 1)
    unit = step if step % lanes == 0 else step * lanes // (step & -step)
    width = round_up(
        max(STRIP_WEIGHTS // (depth * len(product.sums)), NARROWEST_STRIP, 3 * height), unit
    )
    block = _Block(
        product, height, min(width, round_up(sizes.rough(extent_of(product.columns), width), unit))
    )

    outer, count = (*product.batch, *product.rows), len(schedule.part.stores)
    results = tuple(Component(total, 0) for total in product.sums)
    place = block.row * block.width + block.column
    sums = _cache(
        schedule, results, slice(count), (*outer, *product.columns), place, height * block.width
    )
    known = scalar.walk(schedule.part.stores[:count], lambda x: isinstance(x, Component))
    statistics = [x for x in known if isinstance(x, Component)]
    _cache(schedule, statistics, slice(count), outer, block.row, height)
    codes = _codes_in_element(product)
    made = [x for x in product.activations if codes > 1 or not _is_in_memory(x, product)]
    length = round_up(depth, lanes) + lanes  # Rows a power of two apart would share lines of L1.
    # The codes in one place of their elements make a vector, so their activations lie together.
    place = block.row * length + product.depth % codes * (depth // codes) + product.depth // codes
    _cache(schedule, made, sums, (*outer, product.depth), place, height * length)

    stores = schedule.part.stores
    is_precise = any(store.dtype not in HALVES for store in stores[:count])
    if prologue := stores[sums.stop :]:
        _start_phase(schedule, block, prologue)
        elements = _unroll_codes(schedule, product.depth, codes)
        tiling.vectorize(schedule, elements, lanes, 2 if codes == 1 else 1)
        for total in schedule.nest.part.find(Reduce) if is_precise else ():
            # Roundings of repeated terms lean one way, and add up.
            if total.combiner is SUM and total.dtype.is_floating_point:
                schedule.widen(total, lanes // 2)
        tiling.unswitch_innermost(schedule)
    _multiply(schedule, block, stores[sums], tile, lanes)
    _, column = _start_phase(schedule, block, stores[:count])
    tiling.vectorize(schedule, column, lanes, 1)
    tiling.unswitch_innermost(schedule)
    return True


def _is_in_memory(activation: Scalar, product: Product) -> bool:
    is_plain = isinstance(activation, Load) and activation.operands == (scalar.TRUE,)
    return isinstance(activation, Load) and is_plain and stride(activation, product.depth) == 1


def _codes_in_element(product: Product) -> int:
    """How many weights along the depth are packed into each element that is read."""
    depth, counts = (
        product.depth.extent,
        (packing(x, product.depth) for x in product.weight_loads()[:1]),
    )
    count = next(counts, None) or 1
    is_whole = isinstance(depth, int) and depth % count == 0 and count <= MOST_CODES
    return count if is_whole and not product.runs_along_columns else 1


def _unroll_codes(schedule: ScheduleBuilder, depth: Axis, codes: int) -> Axis:
    """Gives the loop over the elements."""
    if codes > 1:
        depth, code = schedule.split(depth, codes)
        schedule.bind(code, Loop.UNROLL)
    return depth


def _register_tile(product: Product, height: int, processor: Processor) -> tuple[int, int]:
    """Rows, and columns or vectors of them. A quarter of the registers is left for operands."""
    sums = processor.vector_registers * 3 // 4 // len(product.sums)
    most = 4 if len(product.sums) == 1 else max(min(6, sums), 1)
    rows = ceil(height, ceil(height, most))
    # The scales of packed weights take registers too.
    streams = 8 if product.runs_along_columns else 2 if _codes_in_element(product) > 1 else 4
    return rows, max(min(sums // rows, streams // len(product.sums)), 1)


def _cache(
    schedule: ScheduleBuilder,
    values: Sequence[Scalar],
    readers: slice,
    axes: tuple[Axis, ...],
    place: Int,
    size: int,
) -> slice:
    """Gives the positions of the stores that fill the scratch."""
    start = len(schedule.part.stores)
    schedule.cache_read(tuple(values), schedule.part.stores[readers], axes, place, size)
    return slice(start, len(schedule.part.stores))


def _start_phase(
    schedule: ScheduleBuilder, block: _Block, stores: tuple[Store, ...]
) -> tuple[Axis | None, Axis]:
    """Gives the loops over the block's rows and columns. All phases have the same grid."""
    product = block.product
    is_epilogue = all(product.depth not in node.axes for node in scalar.walk(stores))
    outer = (*product.batch, *product.rows, *product.columns)
    if is_epilogue:
        schedule.phase(stores, outer, product.columns)
    else:
        schedule.phase(stores, (*outer, product.depth), (product.depth,))
    strips, column = schedule.tile(reduce(schedule.merge, product.columns), block.width)
    grid, row = [*product.batch, strips], None
    if product.rows:
        blocks, row = schedule.tile(reduce(schedule.merge, product.rows), block.height)
        grid.append(blocks)
    schedule.reorder(*grid)
    for loop in grid:
        schedule.bind(loop, Loop.GRID)
    return row, column


def _multiply(
    schedule: ScheduleBuilder,
    block: _Block,
    stores: tuple[Store, ...],
    tile: tuple[int, int],
    lanes: int,
) -> None:
    product = block.product
    row, column = _start_phase(schedule, block, stores)
    depth, unrolled, copies = product.depth, [], 1
    weights = [x for x in product.weight_loads() if product.bytes_of(x)]
    if product.runs_along_columns:
        column, lane = schedule.split(column, lanes)
    else:
        codes = _codes_in_element(product)
        depth, lane = schedule.split(_unroll_codes(schedule, depth, codes), lanes)
        # One step covers a line of the cache, so that it asks for each line ahead only once.
        size = max((product.bytes_of(x) for x in weights), default=4) * codes
        most = max((4 if tile[0] == 1 else 2) // codes, 1)
        if (copies := min(ceil(int(CACHE_LINE / size), lanes), most)) > 1:
            depth, copy = schedule.split(depth, copies)
            unrolled.append(copy)
        copies *= codes
    schedule.bind(lane, Loop.VECTOR)
    tiles, copy = schedule.split(column, tile[1])
    if row is not None:
        row_tiles, row = schedule.split(row, tile[0])
        schedule.reorder(tiles, row_tiles)
        unrolled.append(row)
    for loop in (*unrolled, copy):
        schedule.bind(loop, Loop.UNROLL)
    if not schedule.sizes.at_most(depth.extent * copies, CHAIN * 3 // 2):
        tiling.tile_evenly(schedule, depth, CHAIN // copies)
    tiling.unswitch_innermost(schedule)
    for load in weights:
        along, count = (
            (product.depth, READ_AHEAD_ROWS)
            if product.runs_along_columns
            else (product.columns[-1], max(tile[1], READ_AHEAD_COLUMNS))
        )
        if not load.lookups and (step := stride(load, along)) is not None:
            schedule.warm(load, step * count, 0)
