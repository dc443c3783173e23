"""Products of few rows. A block takes a few columns, and its warps divide the depth among them.

The weights are read once, so all that matters is to have enough of them in flight. What decides the
order of a row's additions (lanes, warps, splits) is chosen without a look at the rows.
"""

from __future__ import annotations

from dataclasses import astuple, dataclass

from fusewright.cuda.device import VECTOR_BYTES, Device
from fusewright.cuda.schedulers.layout import merged
from fusewright.ir.rounding import ceil, power_of_two, round_up
from fusewright.ir.symbolic import ceil_divide, extent_of, hint, known_divisor
from fusewright.kernel.products import Product
from fusewright.kernel.sizes import SizeClass
from fusewright.loops.multipliers import GROUPS, MEMBERS, TensorCores, multiplier_for
from fusewright.schedule.builder import ScheduleBuilder
from fusewright.schedule.nest import Loop

MOST_ROWS = 32
MOST_LANES = 32
MOST_WARPS = 16
WARP_DEPTH = 256
"""A warp takes about this much of the depth, or its sums would cost more to merge than to make."""
MOST_UNROLLED = 16
RING_REGISTERS = 64
"""For the weights that a thread has in flight. More would keep the next launch from starting."""
SUM_REGISTERS = 64
WAVES = 2
"""Tiles grow only while each multiprocessor still gets this many, or one if the rows are many."""
FULL_WAVE = 0.95
"""The share of the multiprocessors from which a wave counts as full."""
RAGGED_BLOCKS = 3, 15
"""Between these counts for each multiprocessor, the last blocks leave much of the device idle."""
MOST_COLUMNS = 8
"""For one thread. With up to 8 rows there is little work on them to share, and half is best."""
BATCH_WARPS = 64
"""Each multiprocessor should get this many warps from a batch of small products."""
BLOCK_BYTES = 128 << 10
"""One multiprocessor reads this much in the time of the launch that adds the splits up."""
TRANSPOSED_BYTES = 10 << 20
TRANSPOSED_SPLITS = 4
"""A transposed weight of this size is split, where that lets its tiles read longer runs."""


@dataclass(frozen=True)
class Tiling:
    splits: int
    lanes: int
    warps: int
    height: int
    width: int
    unroll: int
    ahead: int


def choose_tiling(product: Product, sizes: SizeClass, device: Device) -> Tiling:
    splits, lanes = count_splits(product, sizes, device), _lanes(product, sizes)
    steps = ceil(sizes.rough(product.depth.extent, 1 << 20), splits * MEMBERS * lanes)
    warps = _warps(product, sizes, steps, lanes, device)
    if splits > 1:  # There are two blocks for each multiprocessor, and both should fit on it.
        warps = min(
            warps, MOST_WARPS // (4 if _is_large_and_transposed(product) and lanes > 4 else 2)
        )
    height = sizes.rough(extent_of(product.rows), MOST_ROWS)
    width = _width(product, sizes, height, warps, splits, device)
    return Tiling(
        splits,
        lanes,
        warps,
        height,
        width,
        *_pipeline(product, ceil(steps, warps), lanes, height, width, splits),
    )


def _pipeline(
    product: Product, steps: int, lanes: int, height: int, width: int, splits: int
) -> tuple[int, int]:
    """How many of a warp's steps are unrolled, and how many it reads ahead."""
    step_registers = width // GROUPS * lanes * max(_bytes_of_weight(product), 0.5) / 4
    if known_divisor(product.depth.extent) % 2 and not product.runs_along_columns:
        step_registers *= 2  # A vector that is not aligned is cut out of two that are.
    ahead = max(int(RING_REGISTERS / step_registers), 1)
    # Without tensor cores a step is many instructions for each row.
    most = (
        MOST_UNROLLED
        if multiplier_for(product) is TensorCores
        else max(MOST_UNROLLED // power_of_two(height), 2)
    )
    unroll = steps if steps == 1 else round_up(steps, 2)
    if isinstance(product.depth.extent, int) and splits == 1 and unroll <= most:
        return unroll, min(ahead, unroll)
    unroll = min(unroll, max(most // 2, 2))
    return unroll, next(n for n in range(min(ahead, unroll), 0, -1) if unroll % n == 0)


def schedule_product(schedule: ScheduleBuilder, device: Device) -> bool:
    sizes, product = schedule.sizes, Product.of(schedule.part)
    if product is None or sizes.at_most(product.depth.extent, 3) or not device.shared_bytes:
        return False
    schedule.two_pass([product.depth])
    schedule.keep_integers(in_pairs=True)
    product = Product.of(schedule.part)
    assert product is not None
    splits, lanes, warps, height, width, unroll, ahead = astuple(
        choose_tiling(product, sizes, device)
    )
    depth, row = product.depth, None
    grid = list(product.batch)
    if splits > 1:
        # More rows may unroll less, which must not move the ends of the splits.
        steps = ceil(sizes.rough(depth.extent, 1 << 20), splits * warps * MEMBERS * lanes)
        trip = warps * _pipeline(product, steps, lanes, 1, width, splits)[0] * MEMBERS * lanes
        split, depth = schedule.split(depth, ceil_divide(depth.extent, splits * trip) * trip)
        schedule.rfactor(split)
    tiles, column = schedule.split(merged(schedule, product.columns), width)
    grid.append(tiles)
    if product.rows:
        blocks, row = schedule.split(merged(schedule, product.rows), height)
        grid.append(blocks)
    schedule.reorder(*grid)
    for loop in grid:
        schedule.bind(loop, Loop.GRID)
    schedule.multiply(column, depth, lanes, warps, unroll, ahead, row)
    for load in product.weight_loads():
        if product.bytes_of(load) and not load.lookups:
            schedule.stream(load)
    return True


def count_splits(product: Product, sizes: SizeClass, device: Device) -> int:
    """Among how many blocks the depth is divided, where the columns cannot fill the device."""
    tiles = _tiles(product, sizes, 2 * GROUPS, device.multiprocessors)
    shortest = int(BLOCK_BYTES / (2 * GROUPS * max(_bytes_of_weight(product), 1)))
    if 4 * tiles > 3 * device.multiprocessors or sizes.at_most(product.depth.extent, shortest):
        full = int(FULL_WAVE * device.multiprocessors)
        is_narrow = (
            _is_large_and_transposed(product) and _tiles(product, sizes, 4 * GROUPS, full) < full
        )
        return TRANSPOSED_SPLITS if is_narrow else 1
    widest = _tiles(product, sizes, 8 * GROUPS, tiles) if product.runs_along_columns else tiles
    return min(WAVES * device.multiprocessors // widest, shortest // WARP_DEPTH)


def _is_large_and_transposed(product: Product) -> bool:
    weights = hint(extent_of(product.columns) * product.depth.extent)
    is_large = weights * _bytes_of_weight(product) >= TRANSPOSED_BYTES
    return is_large and product.runs_along_columns and not product.batch


def _bytes_of_weight(product: Product) -> float:
    return sum(map(product.bytes_of, product.weight_loads()))


def _tiles(product: Product, sizes: SizeClass, width: int, limit: int) -> int:
    columns = ceil_divide(extent_of(product.columns), width)
    return max(sizes.rough(extent_of(product.batch) * columns, limit), 1)


def _lanes(product: Product, sizes: SizeClass) -> int:
    """A full vector of the weights if they run along the depth, and else of the activations."""
    size = max(map(product.bytes_of, product.weight_loads()), default=0)
    if product.runs_along_columns or not size:
        size = 2 if multiplier_for(product) is TensorCores else 4
    lanes = max(min(int(VECTOR_BYTES / size), MOST_LANES), 4)
    while lanes > 4 and sizes.at_most(product.depth.extent, lanes - 1):
        lanes //= 2
    return lanes


def _warps(product: Product, sizes: SizeClass, steps: int, lanes: int, device: Device) -> int:
    """The fewer the tiles, the more warps share one.

    Products of the same rows share a launch only if they have the same warps, so at the depths of
    most models the columns make no difference unless they are very many.
    """
    depth, count = steps * MEMBERS * lanes, device.multiprocessors
    has_tensor_cores = multiplier_for(product) is TensorCores
    warps = min(depth // WARP_DEPTH, MOST_WARPS // 2)
    if not product.batch and depth >= 2 * WARP_DEPTH:
        warps = max(warps, MOST_WARPS // 4)
    if product.batch or product.runs_along_columns:
        warps = max(
            warps, count * BATCH_WARPS // _tiles(product, sizes, 4 * GROUPS, count * BATCH_WARPS)
        )
    elif (tiles := _tiles(product, sizes, 2 * GROUPS, 8 * count)) < 8 * count:
        is_usual = has_tensor_cores and 4 * WARP_DEPTH < depth < 32 * WARP_DEPTH
        warps = min(MOST_WARPS // (2 if is_usual or tiles > count else 1), steps // 2)
    is_sparse = _tiles(product, sizes, 2 * GROUPS, 2 * count) <= count
    most = MOST_WARPS if has_tensor_cores or is_sparse else MOST_WARPS // 2
    return max(power_of_two(min(warps, most, steps) + 1) // 2, 1)


def _width(
    product: Product, sizes: SizeClass, height: int, warps: int, splits: int, device: Device
) -> int:
    """Wider tiles share the work on the rows, and read longer runs of a transposed weight."""
    is_light, sums = height <= GROUPS and not product.runs_along_columns, len(product.sums)
    wanted = int(device.multiprocessors * FULL_WAVE * (WAVES if is_light else 1))
    rows = ceil(height, GROUPS) * 2 if multiplier_for(product) is TensorCores else height
    if multiplier_for(product) is not TensorCores and height > GROUPS:
        rows, wanted = height // 2, wanted // 2  # Such a thread is bound by its reads of the rows.
    shares_little = is_light and _bytes_of_weight(product) >= 2 * sums and not product.batch
    # A run of 32 such weights is as long as a line of the cache, or already straddles two.
    is_long = _bytes_of_weight(product) >= 4 or known_divisor(product.columns[-1].extent) % 2
    for count in (4,) if product.runs_along_columns and is_long else (8, 4):
        width = count * GROUPS
        scratch = warps * height * width * sums * 4
        fits = (
            count * sums <= (MOST_COLUMNS // 2 if is_light else MOST_COLUMNS)
            and count * sums * rows <= SUM_REGISTERS
            and scratch <= device.shared_bytes // 3
        )
        is_wide = not sizes.at_most(extent_of(product.columns), width // 2)
        fills = _tiles(product, sizes, width, wanted) * splits >= wanted
        if (
            fits
            and is_wide
            and fills
            and not (shares_little and _is_ragged(product, sizes, width, device))
        ):
            return width
    return 2 * GROUPS


def _is_ragged(product: Product, sizes: SizeClass, width: int, device: Device) -> bool:
    fewest, most = (count * device.multiprocessors for count in RAGGED_BLOCKS)
    return fewest < _tiles(product, sizes, width, most) < most
