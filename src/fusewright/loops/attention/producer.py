"""The warp that takes jobs, reads the lists of their tiles, and starts the copies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch

from fusewright.ir.scalar import Buffer, Scalar
from fusewright.ir.symbolic import Axis, Int, ceil_divide, hint, maximum, minimum, substitute, total
from fusewright.kernel.attention import AttentionPass, load_of
from fusewright.loops import form as loops
from fusewright.loops.attention.block import AttentionBlock, ColumnStep, Job
from fusewright.loops.form import Operand, TensorMap
from fusewright.loops.instances import Instance
from fusewright.loops.warpgroups import LINE, MANY, VECTOR, Ring
from fusewright.ops.tiled_attention import TILE
from fusewright.schedule.nest import WARP

BAND_BYTES = 24 << 20
"""The heads that are under way together should stream no more than this, to stay in L2."""
BAND_JOBS = 3
"""For each block. With fewer, the longest jobs of the last band would end long after the rest."""


def count_jobs(attention: AttentionPass) -> Int:
    heads = attention.axes.batch.extent * attention.row_head.extent
    return heads * ceil_divide(attention.row.extent, TILE)


def dims_of(attention: AttentionPass, matrix: Scalar) -> tuple[Axis, ...]:
    """Innermost first."""
    axes = attention.axes
    is_query = axes.query in matrix.axes
    tokens = (axes.query, axes.head) if is_query else (axes.key, axes.key_head)
    return attention.width_of(matrix), *tokens, axes.batch


def layout_of(attention: AttentionPass, matrix: Scalar) -> tuple[Int, list[Int]]:
    """The offset, and the stride of each of `dims_of`."""
    dims = dims_of(attention, matrix)
    offset = substitute(load_of(matrix).index, dict.fromkeys(dims, 0))
    moved = (substitute(load_of(matrix).index, {x: int(x is dim) for x in dims}) for dim in dims)
    return offset, [
        VECTOR if x.extent == 1 else n - offset for x, n in zip(dims, moved, strict=True)
    ]


class Producer:
    def __init__(self, block: AttentionBlock, counter: Buffer, place: int, blocks: Int) -> None:
        """The integer at `place` of `counter` is zero at first. `blocks` is the grid's size."""
        self._block, self._builder, self._groups = block, block.builder, block.groups
        self._attention, self._counter, self._blocks = block.attention, (counter, place), blocks
        self._value = block.indices.value
        self._turn = block.builder.variable(self._value(0))

    def emit(self) -> None:
        block, builder, jobs = self._block, self._builder, count_jobs(self._attention)
        number = builder.variable(builder.parameter("block", builder.index_dtype))
        with builder.loop(self._value(MANY)) as counter:
            turn, current = block.named(counter, MANY), builder.fetch(number)

            def finish() -> None:
                self._lead(lambda: self._publish(turn, Job(0, 0, 0, -1), ()))
                builder.append(loops.Break())

            builder.branch(block.compare("ge", current, jobs), finish)
            job = self._job(block.named(current, jobs))
            self._lead(lambda: self._publish(turn, job, self._attention.held))
            self._for_each_head(job, partial(self._walk, job))
            # Rows differ in length, so a block takes its next job only when it is ready for one.
            ticket = builder.variable(builder.constant(0, torch.int32))
            place = self._groups.place(*self._counter)
            self._lead(lambda: builder.append(loops.Assign(ticket, builder.increment(place))))
            taken = block.named(block.from_first_lane(builder.fetch(ticket)), MANY)
            builder.append(loops.Assign(number, self._value(self._blocks + taken)))

    def _job(self, number: Int) -> Job:
        """Within a band of heads, the rows that a causal mask makes longest come first."""
        block, attention = self._block, self._attention
        per_batch, tiles = attention.row_head.extent, block.row_tiles
        heads = attention.axes.batch.extent * per_batch
        line = sum(2 * hint(attention.width_of(x).extent) for x in attention.streamed)
        most = BAND_BYTES // line // attention.column.extent
        most = most // attention.group if attention.is_transposed else most * attention.group
        most = maximum(most, ceil_divide(BAND_JOBS * self._blocks, tiles))
        band = ceil_divide(heads, ceil_divide(heads, maximum(most, 1)))
        first = block.named(number // (band * tiles) * band, heads)
        within = block.named(number - first * tiles, MANY)
        height = block.named(minimum(band, heads - first), MANY)
        rank = block.named(within // height, tiles)
        head = block.named(first + within - rank * height, heads)
        job = Job(
            block.named(head // per_batch, attention.axes.batch.extent),
            block.named(head % per_batch, per_batch),
            rank if attention.is_transposed else block.named(tiles - 1 - rank, tiles),
            0,
        )
        listed = self._builder.variable(self._value(0))

        def count(head: Int) -> None:
            before = block.named(self._builder.fetch(listed), MANY)
            after = self._value(before + total(self._counts(job, head)))
            self._builder.append(loops.Assign(listed, after))

        self._for_each_head(job, count)
        steps = block.named(self._builder.fetch(listed), MANY) * (TILE // block.schedule.columns)
        return job._replace(steps=steps)

    def _for_each_head(self, job: Job, visit: Callable[[Int], None]) -> None:
        attention = self._attention
        if not attention.is_transposed or attention.group == 1:
            visit(job.head)
            return
        with self._builder.loop(self._value(attention.group)) as counter:
            head = job.head * attention.group + self._block.named(counter, MANY)
            visit(self._block.named(head, attention.axes.head.extent))

    def _counts(self, job: Job, head: Int) -> list[Int]:
        """Of the partial tiles, and of the full ones."""
        block, axes = self._block, self._attention.axes
        if not (lists := self._attention.lists):
            return [ceil_divide(self._attention.column.extent, TILE)]
        instance = block.instance(job, head, {})
        pairs = zip(lists[::2], (axes.partial_entry, axes.full_entry), strict=True)
        return [self._bounded(count, instance, entry.extent) for count, entry in pairs]

    def _bounded(self, entry: Scalar, instance: Instance, most: Int) -> Int:
        """An entry of a list, which is the user's and may hold anything."""
        builder = self._builder
        value = builder.cast(self._block.values().of(entry, instance), builder.index_dtype)
        value = builder.compute("maximum", value, self._value(0))
        return self._block.named(builder.compute("minimum", value, self._value(most)), most + 1)

    def _walk(self, job: Job, head: Int) -> None:
        block, attention, builder = self._block, self._attention, self._builder
        length, columns = attention.column.extent, block.schedule.columns
        entries, tiles = attention.axes[-2:], ceil_divide(length, TILE)
        for is_full, count in enumerate(self._counts(job, head)):
            with builder.loop(self._value(count * (TILE // columns))) as counter:
                number = block.named(counter, MANY)
                tile, part = number // (TILE // columns), number % (TILE // columns) * columns
                if attention.lists:
                    instance = block.instance(job, head, {entries[is_full]: tile})
                    tile = self._bounded(attention.lists[2 * is_full + 1], instance, tiles)
                first = block.named(minimum(tile, tiles - 1) * TILE + part, MANY)
                exist = minimum(maximum(length - tile * TILE - part, 0), columns)
                self._step(job, ColumnStep(head, first, exist, is_full))

    def _step(self, job: Job, step: ColumnStep) -> None:
        block, builder, attention = self._block, self._builder, self._attention
        turn, schedule = block.named(builder.fetch(self._turn), MANY), block.schedule
        builder.append(loops.Assign(self._turn, self._value(turn + 1)))
        vectors: list[tuple[Buffer, Int, Operand]] = []
        for start in range(0, schedule.columns, WARP):
            column = start + self._groups.thread % WARP
            position = block.clamped(step.first + column, attention.column)
            instance = block.instance(job, step.head, {attention.column: position})
            place = block.staged_at(turn) + column
            vectors += [
                (buffer, place, block.values().of(x.operands[0], instance))
                for x, buffer in block.staged.items()
            ]
        block.rings[attention.streamed[0]].await_empty(turn)
        for buffer, place, value in vectors:
            builder.append(loops.Write(self._groups.place(buffer, place), value))
        self._groups.call("warp_barrier")

        def start_copies() -> None:
            block.write_note(block.step_notes, turn, step)
            head = step.head if attention.is_transposed else step.head // attention.group
            for number, (matrix, ring) in enumerate(block.rings.items()):
                if number:
                    ring.await_empty(turn)
                self._copy([matrix], ring, turn, (step.first, head, job.batch))

        self._lead(start_copies)

    def _publish(self, turn: Int, job: Job, matrices: Sequence[Scalar]) -> None:
        block = self._block
        block.jobs.await_empty(turn)
        block.write_note(block.job_notes, turn, job)
        self._copy(matrices, block.jobs, turn, (job.tile * TILE, job.head, job.batch))

    def _copy(
        self, matrices: Sequence[Scalar], ring: Ring, turn: Int, corner: Sequence[Int]
    ) -> None:
        tiles = {matrix: self._block.tile(matrix, turn) for matrix in matrices}
        size = sum(tile.size * matrix.dtype.itemsize for matrix, tile in tiles.items())
        self._groups.call("arrive_expecting", ring.full(turn), size)
        for matrix, tile in tiles.items():
            offset, (_, *strides) = layout_of(self._attention, matrix)
            extents = tuple(x.extent for x in dims_of(self._attention, matrix))
            source = TensorMap(
                load_of(matrix).buffer, offset, extents, tuple(strides), (LINE, tile.rows, 1, 1)
            )
            tile.fetch(source, [0, *corner], ring.full(turn))

    def _lead(self, work: Callable[[], None]) -> None:
        """Only the first thread does it."""
        self._builder.branch(self._block.indices.is_negative(self._groups.thread - 1), work)
