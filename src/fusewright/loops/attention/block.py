"""What the producer and the consumers of a block share: its scratch and its barriers.

A *job* is one row of tiles of one head. The producer takes jobs from a counter, and walks the lists
of their tiles in *steps*. Beside the operands of each job and of each step it leaves a note in
scratch, so the consumers read no lists.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from fusewright.ir.scalar import Buffer, Scalar
from fusewright.ir.symbolic import Axis, Int, Symbol, ceil_divide, known_divisor, minimum
from fusewright.kernel.attention import AttentionPass
from fusewright.kernel.sizes import SizeClass
from fusewright.loops import form as loops
from fusewright.loops.attention.schedule import CONSUMERS, AttentionSchedule, padded_width
from fusewright.loops.builder import InstructionBuilder
from fusewright.loops.form import Address, Operand
from fusewright.loops.indices import Indices
from fusewright.loops.instances import Instance
from fusewright.loops.values import Values
from fusewright.loops.warpgroups import LINE, SWIZZLE_BYTES, Ring, SharedTile, Warpgroups
from fusewright.ops.tiled_attention import TILE
from fusewright.schedule.nest import Traversal

NOTE = 4
"""The integers in a note."""
ALIGNMENT = 16


class Job(NamedTuple):
    batch: Int
    head: Int
    """The key head, if the rows are keys."""
    tile: Int
    steps: Int
    """In a note, -1 says that no jobs are left."""


class ColumnStep(NamedTuple):
    head: Int
    first: Int
    """Its first column."""
    columns: Int
    """How many of them exist."""
    is_full: Int


def fills_tiles(axis: Axis) -> bool:
    return known_divisor(axis.extent) % TILE == 0


class AttentionBlock:
    def __init__(
        self,
        attention: AttentionPass,
        schedule: AttentionSchedule,
        builder: InstructionBuilder,
        sizes: SizeClass,
    ) -> None:
        self.attention, self.schedule, self.builder = attention, schedule, builder
        self._sizes, self.indices = sizes, Indices(builder, None, sizes, ALIGNMENT)
        self.groups = Warpgroups(builder, self.indices, CONSUMERS)
        self.row_tiles = ceil_divide(attention.row.extent, TILE)
        self._tiles = {x: self._allocate(x) for x in (*attention.held, *attention.streamed)}
        self.jobs = Ring(self.groups, schedule.held_stages, 1, CONSUMERS)
        self.rings = {
            x: Ring(self.groups, schedule.stages, 1, CONSUMERS) for x in attention.streamed
        }
        """The first also guards the note of a step, and its vectors."""
        self.job_notes = builder.new_scratch(torch.int32, schedule.held_stages * NOTE)
        self.step_notes = builder.new_scratch(torch.int32, schedule.stages * NOTE)
        self.staged = {
            x: builder.new_scratch(x.dtype, (schedule.stages + 1) * schedule.columns)
            for x in attention.column_vectors
        }

    def staged_at(self, turn: Int) -> Int:
        """Vectors are still being read when their stage is released, so they have one more."""
        places = self.schedule.stages + 1
        return self.named(turn % places, places) * self.schedule.columns

    def tile(self, matrix: Scalar, turn: Int) -> SharedTile:
        buffer, rows, stages = self._tiles[matrix]
        panels = padded_width(self.attention, matrix) // LINE
        start = self.named(turn % stages, stages) * (rows * panels * LINE)
        return SharedTile(self.groups, buffer, start, rows, panels)

    def named(self, value: Int | Operand, extent: Int) -> Int:
        """An axis for a value in `range(extent)`, which keeps later expressions small."""
        if isinstance(value, int) or extent == 1:
            return value if isinstance(value, int) else 0
        operand = value if isinstance(value, Operand) else self.indices.value(value)
        return self.indices.named(operand, extent)

    def values(self, lane: Axis | None = None) -> Values:
        indices = Indices(self.builder, lane, self._sizes, ALIGNMENT)
        indices.loops = self.indices.loops
        return Values(self.builder, indices)

    def instance(self, job: Job, head: Int, more: Mapping[Axis, Int]) -> Instance:
        """`head` is the query head."""
        axes, attention = self.attention.axes, self.attention
        key_head = job.head if attention.is_transposed else head // attention.group
        index: dict[Symbol, Int] = {axes.batch: job.batch, axes.tile: job.tile}
        index.update([(axes.head, head), (axes.key_head, key_head), *more.items()])
        return Instance(Traversal(index), 1, 0, 0, False)

    def clamped(self, position: Int, axis: Axis) -> Int:
        """Functions see only indices that exist. What they give for the others is not used."""
        return position if fills_tiles(axis) else minimum(position, axis.extent - 1)

    def write_note(self, notes: Buffer, turn: Int, note: Sequence[Int | Operand]) -> None:
        given = (x if isinstance(x, Operand) else self.indices.value(x) for x in note)
        words = [self.builder.cast(x, torch.int32) for x in given]
        self.builder.append(
            loops.Write(self._note(notes, turn), self.builder.shuffle(words, range(NOTE)))
        )

    def read_note(self, notes: Buffer, turn: Int) -> list[Operand]:
        words = self.builder.read(self._note(notes, turn))
        return [self.builder.lanes(words, number, 1) for number in range(NOTE)]

    def from_first_lane(self, value: Operand) -> Operand:
        """It also shows the compiler that a whole warp has the same value."""
        word, zero = self.builder.cast(value, torch.int32), self.builder.constant(0, torch.int32)
        shared = self.builder.intrinsic("word_from", word, zero, like=word)
        assert shared is not None
        return shared

    def compare(self, function: str, value: Operand, limit: Int) -> Operand:
        other = self.builder.cast(self.indices.value(limit), value.dtype)
        return self.builder.compute(function, value, other, dtype=torch.bool)

    def leave_loop_if(self, condition: Operand) -> None:
        self.builder.branch(condition, lambda: self.builder.append(loops.Break()))

    def _note(self, notes: Buffer, turn: Int) -> Address:
        first = self.groups.place(notes, turn % (notes.size // NOTE) * NOTE)
        return Address(first.buffer, first.offset, first.displacement, NOTE, None, NOTE)

    def _allocate(self, matrix: Scalar) -> tuple[Buffer, int, int]:
        """Its scratch, the rows of one tile, and how many tiles that holds."""
        schedule = self.schedule
        rows, stages = schedule.columns, schedule.stages
        if matrix in self.attention.held:
            rows, stages = TILE, schedule.held_stages
        size = stages * rows * padded_width(self.attention, matrix)
        return self.builder.new_scratch(matrix.dtype, size, SWIZZLE_BYTES), rows, stages
