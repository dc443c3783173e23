"""The pieces of a block whose warpgroups have roles: one copies tiles, and the others multiply.

A warpgroup is four warps. These intrinsics serve them:

| Intrinsic | Effect |
|---|---|
| `open_barrier` | Sets how many arrivals end each phase of a barrier in scratch |
| `arrive`, `arrive_in_block` | Arrive at one, in this block or in another of the cluster |
| `arrive_expecting` | Arrives, and holds the phase until tile copies have brought so many bytes |
| `arrive_after_copies` | Arrives once this thread's `Copy` instructions have ended |
| `await_phase` | Waits until the phase with this parity has ended |
| `warp_barrier`, `cluster_barrier` | Order scratch among the threads of a warp, or of a cluster |
| `named_barrier`, `signal_barrier` | Wait at one of 16 barriers of the block, or only arrive |
| `fence_scratch` | Lets products see what threads have written to scratch |
| `shrink_registers`, `grow_registers` | Move registers from one warpgroup to another |
| `store_matrices` | Stores a warp's 16 x 16 fragment. Each thread gives the place of half a row |
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch

from fusewright.ir.scalar import Buffer
from fusewright.ir.symbolic import Int
from fusewright.loops import form as loops
from fusewright.loops.builder import InstructionBuilder
from fusewright.loops.form import Address, Operand, SharedMatrix, TensorMap
from fusewright.loops.indices import Indices
from fusewright.schedule.nest import WARP, WARP_ROWS, WARPGROUP

LINE = 64
"""The 16-bit elements in one swizzled row of scratch."""
VECTOR = 8
"""The swizzle moves pieces of this many elements."""
SWIZZLE_BYTES = 1024
"""The swizzle repeats every 8 rows, and counts them from a multiple of this."""
GROUP_ROWS = 64
PRODUCT_DEPTH = 16
MANY = 1 << 30
"""The extent of a counter that has no other bound."""


class Warpgroups:
    """A thread's place in its block. Group 0 is the producer."""

    def __init__(self, builder: InstructionBuilder, indices: Indices, consumers: int) -> None:
        self.builder, self.indices, self.consumers = builder, indices, consumers
        threads = (consumers + 1) * WARPGROUP
        number = builder.parameter("thread", builder.index_dtype)
        self.in_block = indices.named(number, threads)
        self.thread = self._named(self.in_block % WARPGROUP, WARPGROUP)
        # A shuffle shows the compiler that all of a warp has the same value, which wgmma needs.
        own = builder.cast(indices.value(self.in_block // WARP), torch.int32)
        warp = builder.intrinsic("word_from", own, builder.constant(0, torch.int32), like=own)
        assert warp is not None
        self._warp_in_block = indices.named(warp, threads // WARP)
        self.warp = self._named(self._warp_in_block % 4, 4)
        self.consumer = self._named(self._warp_in_block // 4 - 1, consumers)
        self.quad = self._named(self.thread // 4 % 8, 8)
        self.member = self._named(self.thread % 4, 4)
        """A fragment gives a row to each quad of threads, and two columns to each member."""

    def _named(self, index: Int, extent: int) -> Int:
        return self.indices.named(self.indices.value(index), extent) if extent > 1 else 0

    def call(self, name: str, *operands: Int | Address) -> None:
        given = (x if isinstance(x, Address) else self.indices.value(x) for x in operands)
        self.builder.intrinsic(name, *given)

    def place(self, buffer: Buffer, index: Int, *excesses: Int) -> Address:
        """One element of scratch, which counts only where each of `excesses` is negative."""
        mask = self.builder.all_of([self.indices.is_negative(x) for x in excesses])
        return self.indices.address(buffer, index, 1, mask)

    def swizzled(self, buffer: Buffer, start: Int, row: Int, piece: Int) -> Address:
        """A vector of a row. Pieces swap places by the row, so that a column spans all banks."""
        indices, compute = self.indices, self.builder.compute
        moved = compute("bitwise_xor", indices.value(piece), indices.value(row % 8))
        moved = compute("index_mul", moved, indices.value(VECTOR))
        first = indices.address(buffer, start + row * LINE, 1, None)
        offset = compute("index_add", first.offset, moved)
        return Address(first.buffer, offset, first.displacement, VECTOR, None, VECTOR)

    def open(self, barriers: Buffer, arrivals: int) -> None:
        """A barrier of the block, or of its cluster, must follow before any is used."""
        excess = self.in_block - barriers.size
        self.call("open_barrier", self.place(barriers, self.in_block, excess), arrivals)

    def divide(
        self, produce: Callable[[], None], consume: Callable[[], None], producer_registers: int
    ) -> None:
        """The producer gives the registers that it does not need to the consumers."""
        at_launch = 512 // (self.consumers + 1) // 8 * 8
        spare = (at_launch - producer_registers) // self.consumers // 8 * 8

        def role(work: Callable[[], None], change: str, registers: int) -> Callable[[], None]:
            def run() -> None:
                if self.consumers > 1:
                    self.call(change, registers)
                work()

            return run

        self.builder.branch(
            self.indices.is_negative(self._warp_in_block - 4),
            role(produce, "shrink_registers", producer_registers),
            role(consume, "grow_registers", at_launch + spare),
        )


class Ring:
    """Stages of scratch that a producer fills and consumers empty, one turn after another."""

    def __init__(
        self, groups: Warpgroups, stages: int, writers: int, readers: int, cluster: int = 1
    ) -> None:
        """In a turn, `writers` threads arrive and `readers` warpgroups of each block release."""
        self._groups, self.stages, self._cluster = groups, stages, cluster
        self._full, self._empty = (groups.builder.new_scratch(torch.int64, stages) for _ in "fe")
        groups.open(self._full, writers)
        groups.open(self._empty, readers * cluster)

    def full(self, turn: Int) -> Address:
        """The barrier at which the writers of a turn arrive."""
        return self._groups.place(self._full, turn % self.stages)

    def await_full(self, turn: Int) -> None:
        self._groups.call("await_phase", self.full(turn), turn // self.stages % 2)

    def await_empty(self, turn: Int) -> None:
        """In the first lap this returns at once."""
        empty = self._groups.place(self._empty, turn % self.stages)
        self._groups.call("await_phase", empty, (turn // self.stages + 1) % 2)

    def release(self, turn: Int, *excesses: Int) -> None:
        """Call it from a whole warpgroup, after its products of that turn have ended."""
        groups = self._groups
        own = groups.thread - self._cluster
        empty = groups.place(self._empty, turn % self.stages, own, *excesses)
        if self._cluster == 1:
            groups.call("arrive", empty)
        else:
            groups.call("arrive_in_block", empty, groups.thread)


@dataclass(frozen=True)
class SharedTile:
    """A 16-bit matrix in scratch, as panels of `rows` swizzled lines."""

    groups: Warpgroups
    buffer: Buffer
    start: Int
    rows: int
    panels: int

    @property
    def size(self) -> int:
        return self.panels * self.rows * LINE

    def line(self, row: Int, panel: Int = 0) -> Int:
        return self.start + (panel * self.rows + row) * LINE

    def along_depth(self, first: Int, step: int) -> SharedMatrix:
        """As an operand whose lines run along the depth: 16 of it, in the rows from `first`."""
        panel, within = divmod(step * PRODUCT_DEPTH, LINE)
        return SharedMatrix(self.groups.place(self.buffer, self.line(first, panel) + within))

    def across_depth(self, panel: Int, step: int) -> SharedMatrix:
        """As an operand with a line for each step of the depth: 16 of them, from `panel` on."""
        start = self.groups.place(self.buffer, self.line(step * PRODUCT_DEPTH, panel))
        return SharedMatrix(start, self.rows * LINE * self.buffer.dtype.itemsize)

    def fetch(
        self, source: TensorMap, corner: list[Int], barrier: Address, rank: Int = 0, blocks: int = 1
    ) -> None:
        """Each of the `blocks` of a cluster copies one box, its share of the rows, to all."""
        first, value = rank * (self.rows // blocks), self.groups.indices.value
        for panel in range(self.panels):
            at = (corner[0] + panel * LINE, corner[1] + first, *corner[2:])
            place = self.groups.place(self.buffer, self.line(first, panel))
            copy = loops.TileCopy(place, source, tuple(map(value, at)), barrier, blocks)
            self.groups.builder.append(copy)


class Transposer:
    """Turns a warp's fragment of 16 x 64 results into vectors along the rows, through scratch."""

    def __init__(self, groups: Warpgroups, dtype: torch.dtype) -> None:
        size = WARP_ROWS * LINE
        self._groups, self._start = groups, (groups.consumer * 4 + groups.warp) * size
        self._buffer = groups.builder.new_scratch(dtype, groups.consumers * 4 * size, 128)

    def store(self, fragment: Operand) -> None:
        """It takes 32 lanes. A "warp_barrier" must part it from the reads before and after."""
        groups = self._groups
        for block in range(LINE // 16):
            row, piece = groups.thread % 16, 2 * block + groups.thread // 16 % 2
            place = groups.swizzled(self._buffer, self._start, row, piece)
            lanes = groups.builder.lanes(fragment, 8 * block, 8)
            groups.builder.intrinsic("store_matrices", place, lanes)

    def places(self, lanes: int = VECTOR) -> Iterator[tuple[Int, Int]]:
        """The row and the first column of each of this thread's vectors, or single elements."""
        for number in range(WARP_ROWS * LINE // (WARP * lanes)):
            position = (number * WARP + self._groups.thread % WARP) * lanes
            yield position // LINE, position % LINE

    def read(self, row: Int, column: Int, lanes: int = VECTOR) -> Operand:
        groups = self._groups
        start = self._start + column % VECTOR
        place = groups.swizzled(self._buffer, start, row, column // VECTOR)
        return groups.builder.read(replace(place, lanes=lanes, alignment=lanes))
