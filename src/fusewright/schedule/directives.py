"""Steps that keep the loops as they are, and say how the work inside them is carried out."""

from __future__ import annotations

from dataclasses import replace

from fusewright.errors import ScheduleError
from fusewright.ir.scalar import TRUE, Load, Reduce, Scalar
from fusewright.ir.symbolic import Axis, Int, axes_of, total
from fusewright.kernel.form import Store
from fusewright.kernel.products import Product
from fusewright.kernel.ragged import ragged_slots, skipped_rows
from fusewright.kernel.tiled_products import TiledProduct
from fusewright.ops.combiners import SUM
from fusewright.schedule.nest import Fragments, Loop, LoopNest, Storage, TilePipeline
from fusewright.schedule.steps import LoopStep


class Unswitch(LoopStep[None]):
    """Give the iterations of a serial `loop` that no tail touches a body without masks.

    With no loop, a thread of elementwise work does so for the tails that cut its vectors.
    """

    loop: Axis | None = None

    def apply(self, nest: LoopNest) -> LoopNest:
        if self.loop is not None:
            nest.require_known(self.loop)
        elif nest.part.reductions:
            raise ScheduleError("cannot unswitch a whole body in which threads wait for each other")
        return replace(nest, unswitched=nest.unswitched | {self.loop})


class Stage(LoopStep[None]):
    """Hold `value` from one sweep of a row to the next. Other values are computed again."""

    value: Scalar
    storage: Storage

    def apply(self, nest: LoopNest) -> LoopNest:
        if self.value not in nest.part.levels:
            raise ScheduleError("cannot stage a value that the kernel does not compute")
        return replace(nest, staged=nest.staged | {self.value: self.storage})


class Prefetch(LoopStep[None]):
    """Read ahead along a serial loop over rows: into scratch by `distance`, otherwise by 1."""

    loop: Axis
    distance: int

    def apply(self, nest: LoopNest) -> LoopNest:
        if nest.bound(Loop.SERIAL, swept=False) != [self.loop] or self.distance < 1:
            raise ScheduleError(f"cannot prefetch {self.loop}: it is not the one loop over rows")
        return replace(nest, prefetched=(self.loop, self.distance))


class Stop(LoopStep[None]):
    """End the outermost loop of a ragged axis at its length. No loop may be reshaped afterwards.

    With `at_least_once`, the first iteration need not wait for the length to be read.
    """

    loop: Axis
    at_least_once: bool = False

    def apply(self, nest: LoopNest) -> LoopNest:
        loop, ragged = self.loop, ragged_slots(nest.part, nest.sizes) or skipped_rows(nest.part)
        nest.require_free(loop)
        if ragged is None or nest.roots[loop] != {ragged.axis}:
            raise ScheduleError(f"cannot stop {loop}: it does not run along a ragged axis")
        varies = axes_of(total(nest.traversal.index[axis] for axis in ragged.length.axes))
        apart = nest.bound(Loop.UNROLL, Loop.VECTOR)
        if nest.part.reductions and not nest.is_swept(loop):
            # Threads that reduce together must all take the same number of steps.
            apart += nest.bound(Loop.THREAD)
        if varies.intersection(apart):
            raise ScheduleError(f"cannot stop {loop}: the work of one step has no single length")
        return replace(nest, stopped=nest.stopped | {loop: (ragged, self.at_least_once)})


class Realign(LoopStep[None]):
    """Read a table of one axis from a copy that is aligned as the run from `start` is."""

    table: Load
    start: Int

    def apply(self, nest: LoopNest) -> LoopNest:
        table = self.table
        if nest.edge is None or table.axes != nest.edge.roots or table.operands != (TRUE,):
            raise ScheduleError(f"cannot realign {table.buffer}: it is no table of a peeled axis")
        return replace(nest, realigned=nest.realigned | {table: self.start})


class Widen(LoopStep[None]):
    """Accumulate a sum in float64, in at most `lanes` lanes, so that its error stays small."""

    sum: Reduce
    lanes: int

    def apply(self, nest: LoopNest) -> LoopNest:
        if self.sum.combiner is not SUM or not self.sum.dtype.is_floating_point:
            raise ScheduleError(f"cannot widen a {self.sum.combiner.name} of {self.sum.dtype}")
        return replace(nest, widened=nest.widened | {self.sum: self.lanes})


class Warm(LoopStep[None]):
    """During one sweep, ask a CPU's cache for what lies `distance` elements past `load`."""

    load: Load
    distance: Int
    sweep: int

    def apply(self, nest: LoopNest) -> LoopNest:
        ahead = Load(self.load.buffer, self.load.index + self.distance, TRUE, self.load.lookups)
        return replace(nest, warmed=(*nest.warmed, (ahead, self.sweep)))


class Stream(LoopStep[None]):
    """Pass the cache by: a CPU fetches no lines for a store, and a GPU keeps none of a load."""

    access: Load | Store

    def apply(self, nest: LoopNest) -> LoopNest:
        return replace(nest, streamed=nest.streamed | {self.access.buffer})


class Jam(LoopStep[None]):
    """Compute each value for all unrolled copies before the next, and read each element once.

    The copies of a window then advance together, and hold only the row of taps that they share.
    """

    def apply(self, nest: LoopNest) -> LoopNest:
        if nest.part.reductions:
            raise ScheduleError("cannot jam the copies of a reduction")
        return replace(nest, is_jammed=True)


class Occupy(LoopStep[None]):
    """Limit registers so that this many blocks fit on one multiprocessor."""

    blocks: int

    def apply(self, nest: LoopNest) -> LoopNest:
        return replace(nest, resident_blocks=self.blocks)


class Multiply(LoopStep[None]):
    """Give the three loops that are left of a product to the warps of a block, as fragments.

    Each warp takes a slice of the depth, `unroll` steps at a time. In a step, 8 groups of 4 threads
    lie across the columns, and a thread takes `lanes` of the depth. Weights are read `ahead` steps
    before they are used. The warps' sums meet in scratch, and a thread then finishes one result.
    """

    column: Axis
    depth: Axis
    lanes: int
    warps: int
    unroll: int
    ahead: int
    row: Axis | None = None

    def apply(self, nest: LoopNest) -> LoopNest:
        loops = [loop for loop in (self.row, self.column, self.depth) if loop is not None]
        nest.require_free(*loops)
        if (product := Product.of(nest.part)) is None:
            raise ScheduleError("cannot multiply: the part is no product")
        roles = [product.rows] * (self.row is not None) + [product.columns, (product.depth,)]
        others = {loop for loop in nest.loops if loop.extent != 1} - set(loops)
        fits = [nest.roots[loop] for loop in loops] == list(map(frozenset, roles))
        if not fits or others != set(nest.bound(Loop.GRID)):
            raise ScheduleError(f"cannot multiply {loops}: all other loops must be on the grid")
        if (
            nest.count(self.column) % 16
            or self.lanes % 4
            or self.ahead > self.unroll
            or self.unroll % 2 > (self.unroll == 1)
        ):
            raise ScheduleError("fragments have 16 columns and 4 lanes, and are unrolled in pairs")
        if nest.sizes.at_most(product.depth.extent, self.lanes - 1):
            raise ScheduleError(f"cannot read {self.lanes} lanes of a shorter depth")
        shape = self.lanes, self.warps, self.unroll, self.ahead
        return replace(nest, fragments=Fragments(self.row, self.column, self.depth, *shape))


class Pipeline(LoopStep[None]):
    """Cut the three loops that are left of a product into tiles, for `blocks` persistent blocks.

    One warpgroup copies operands into a ring of `stages`, 64 of the depth at a time. Two or three
    `consumers` multiply them. They share each tile of `height` by `width` results, or take whole
    tiles `in_turns`, so that one's epilogue runs under another's products. The blocks of a cluster
    take neighbouring tiles, and each copies a share of their common operand.
    """

    row: Axis
    column: Axis
    depth: Axis
    height: int
    width: int
    stages: int
    blocks: int
    in_turns: bool = False
    cluster_rows: int = 1
    cluster_columns: int = 1
    consumers: int = 2

    def apply(self, nest: LoopNest) -> LoopNest:
        loops = self.row, self.column, self.depth
        nest.require_free(*loops)
        if (product := TiledProduct.of(nest.part)) is None:
            raise ScheduleError("cannot pipeline: the part is no product of operands in memory")
        counted = {product.groups.number} if product.groups else set()
        others = {loop for loop in nest.loops if loop.extent != 1} - {*loops, *counted}
        fits = loops[:2] == (product.row, product.column) and nest.roots[loops[2]] == {
            product.depth
        }
        if not fits or others != set(nest.bound(Loop.GRID)):
            raise ScheduleError(f"cannot pipeline {loops}: all other loops must be on the grid")
        slabs, rest = divmod(self.height, 64 * (1 if self.in_turns else self.consumers))
        width = self.width * len(product.sums)
        if (
            rest
            or self.width % 64
            or width > 256
            or not 0 < slabs * width <= {2: 384, 3: 256}.get(self.consumers, 0)
        ):
            raise ScheduleError(
                f"cannot pipeline tiles of {self.height} x {width}",
                hint="sides are multiples of 64; a thread has 192 sums, or 128 with 3 consumers",
            )
        cannot_share_right = product.has_ragged_rows or any(x.is_gathered for x in product.rights)
        if (
            (self.cluster_rows > 1 and cannot_share_right)
            or (self.cluster_columns > 1 and product.left.is_gathered)
            or self.cluster_rows * self.cluster_columns > 2
            or self.blocks % (self.cluster_rows * self.cluster_columns)
        ):
            raise ScheduleError("a cluster is two blocks that copy the same box of an operand")
        if self.stages < 2:
            raise ScheduleError("a pipeline needs a stage to fill while another is multiplied")
        return replace(nest, pipeline=TilePipeline(**vars(self)))
