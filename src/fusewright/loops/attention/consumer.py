"""A warpgroup that multiplies: 64 rows of each job, one step of columns after another.

    for each job:
        compute the scores of step 0, and weigh them
        for each later step:   compute its scores and the sums of the step before; weigh
        compute the sums of the last step
        store the results

The weights stay in registers, where they are the left operand of the sums.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch

from fusewright.ir.rounding import ceil
from fusewright.ir.scalar import Scalar
from fusewright.ir.symbolic import Int, hint
from fusewright.kernel.attention import TileRole, TileValue
from fusewright.loops import form as loops
from fusewright.loops.attention.block import AttentionBlock, ColumnStep, Job
from fusewright.loops.attention.rows import ThreadRows
from fusewright.loops.attention.schedule import CONSUMERS, Order
from fusewright.loops.form import Operand, SharedMatrix, Variable
from fusewright.loops.warpgroups import GROUP_ROWS, MANY, PRODUCT_DEPTH
from fusewright.schedule.nest import WARPGROUP

TURN_BARRIERS = 1
OWN_BARRIERS = TURN_BARRIERS + CONSUMERS
"""The first of the named barriers of each kind. There is one for each consumer."""


class Consumer:
    def __init__(self, block: AttentionBlock) -> None:
        self._block, self._builder, self._groups = block, block.builder, block.groups
        self._attention, self._schedule = block.attention, block.schedule
        self._rows = ThreadRows(block)
        self._summed = [x.operands[0] for x in block.attention.find(TileRole.SUM)]
        self._only_scored = [x for x in block.attention.streamed if x not in self._summed]

    def emit(self) -> None:
        block, builder, groups = self._block, self._builder, self._groups
        value, axes = block.indices.value, self._attention.axes
        steps_before = builder.variable(value(0))
        builder.branch(block.indices.is_negative(-groups.consumer), self._pass_turn)
        with builder.loop(value(MANY)) as counter:
            number = block.named(counter, MANY)
            block.jobs.await_full(number)
            *place, steps = block.read_note(block.job_notes, number)
            steps = block.from_first_lane(steps)
            block.leave_loop_if(block.compare("lt", steps, 0))
            extents = axes.batch.extent, self._attention.row_head.extent, block.row_tiles, MANY
            job = Job(*map(block.named, (*place, steps), extents))
            first = block.named(builder.fetch(steps_before), MANY)
            builder.append(loops.Assign(steps_before, value(first + job.steps)))
            self._rows.begin(job)

            def skip() -> None:
                # With no product to keep the warps together, one might not have read the note.
                groups.call("named_barrier", OWN_BARRIERS + groups.consumer, WARPGROUP)
                block.jobs.release(number)

            builder.branch(
                block.compare("gt", steps, 0), lambda: self._run(number, job, first), skip
            )
            self._rows.store()
        # The first consumer takes the last turn that was passed, which leaves its barrier clear.
        builder.branch(block.indices.is_negative(groups.consumer - 1), self._await_turn)

    def _run(self, number: Int, job: Job, first: Int) -> None:
        block, rows = self._block, self._rows
        self._await_full(self._scored, first)
        with self._turn():
            step = self._start_scores(number, first)
        self._end_scores(0, number, first, job.steps - 2)
        rows.weigh(step, first)
        rows.round_weights()
        with self._builder.loop(block.indices.value(job.steps - 1)) as counter:
            done = block.named(counter, MANY)
            self._advance(number, block.named(first + done + 1, MANY), job.steps - done - 3)
        last = block.named(first + job.steps - 1, MANY)
        self._await_full(self._only_summed, last)
        with self._turn():
            self._start_sums(last)
        self._end_sums(0, last)

    def _advance(self, number: Int, turn: Int, later: Int) -> None:
        """The scores of `turn` and the sums of the one before. `later` is negative at the last."""
        order, rows, before = self._schedule.order, self._rows, self._block.named(turn - 1, MANY)
        if order is Order.OVERLAPPED:
            self._await_full(self._scored, turn)
            with self._turn():
                step = self._start_scores(number, turn)
                self._await_full(self._only_summed, before)
                self._start_sums(before)
            self._end_scores(1, number, turn, later)
            rows.weigh(step, turn)
            self._end_sums(0, before)
        else:
            self._await_full(self._only_summed, before)
            with self._turn():
                self._start_sums(before)
                self._await_full(self._scored, turn)
                step = self._start_scores(number, turn, before if order is Order.DRAINED else None)
            if order is Order.CHAINED:
                self._end_sums(1, before)
            self._end_scores(0, number, turn, later)
            rows.weigh(step, turn)
        rows.rescale_sums()
        rows.round_weights()

    @property
    def _scored(self) -> list[Scalar]:
        factors = [x.operands[1] for x in self._rows.products]
        return [x for x in self._attention.streamed if x in factors]

    @property
    def _only_summed(self) -> list[Scalar]:
        return [x for x in self._attention.streamed if x not in self._scored]

    def _await_full(self, matrices: Sequence[Scalar], turn: Int) -> None:
        for matrix in matrices:
            self._block.rings[matrix].await_full(turn)

    def _start_scores(self, number: Int, turn: Int, drained: Int | None = None) -> ColumnStep:
        """The last product waits for the sums of the turn `drained`, if one is given."""
        block, products = self._block, list(self._rows.products.items())
        # It is read first, because the end of the products lets the producer overwrite it.
        note = block.read_note(block.step_notes, turn)
        if drained is not None:
            self._start_products(products[:-1], number, turn)
            self._end_sums(len(products) - 1, drained)
            products = products[-1:]
        self._start_products(products, number, turn)
        extents = self._attention.axes.head.extent, MANY, self._schedule.columns + 1, 2
        return ColumnStep(*map(block.named, note, extents))

    def _start_products(
        self, products: Sequence[tuple[TileValue, Variable]], number: Int, turn: Int
    ) -> None:
        block, first = self._block, self._groups.consumer * GROUP_ROWS
        with self._products() if products else nullcontext():
            for product, scores in products:
                left, right = product.operands
                rows, columns = block.tile(left, number), block.tile(right, turn)
                for k in range(ceil(hint(self._attention.width_of(left).extent), PRODUCT_DEPTH)):
                    self._multiply(scores, rows.along_depth(first, k), columns.along_depth(0, k), k)

    def _end_scores(self, pending: int, number: Int, turn: Int, later: Int) -> None:
        self._builder.append(loops.AwaitProducts(pending, tuple(self._rows.products.values())))
        for matrix in self._only_scored:
            self._block.rings[matrix].release(turn)
        self._block.jobs.release(number, later)

    def _start_sums(self, turn: Int) -> None:
        builder = self._builder
        weights = {x: builder.fetch(variable) for x, variable in self._rows.rounded.items()}
        with self._products():
            for (node, sums), matrix in zip(self._rows.sums.items(), self._summed, strict=True):
                tile = self._block.tile(matrix, turn)
                for k in range(self._schedule.columns // PRODUCT_DEPTH):
                    left = builder.lanes(weights[node], 8 * k, 8)
                    self._multiply(sums, left, tile.across_depth(0, k), 1)

    def _end_sums(self, pending: int, turn: Int) -> None:
        self._builder.append(loops.AwaitProducts(pending, tuple(self._rows.sums.values())))
        for matrix in self._summed:
            self._block.rings[matrix].release(turn)

    def _multiply(
        self, sums: Variable, left: SharedMatrix | Operand, right: SharedMatrix, adds: int
    ) -> None:
        flag = self._builder.constant(bool(adds), torch.bool)
        self._builder.append(loops.WarpgroupProduct(sums, left, right, flag))

    @contextmanager
    def _products(self) -> Iterator[None]:
        self._groups.call("begin_products")
        yield
        self._groups.call("commit_products")

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """The consumers issue products in turn, so that one's run under the other's arithmetic."""
        self._await_turn()
        yield
        self._pass_turn()

    def _await_turn(self) -> None:
        own = TURN_BARRIERS + self._groups.consumer
        self._groups.call("named_barrier", own, CONSUMERS * WARPGROUP)

    def _pass_turn(self) -> None:
        other = TURN_BARRIERS + 1 - self._groups.consumer
        self._groups.call("signal_barrier", other, CONSUMERS * WARPGROUP)
