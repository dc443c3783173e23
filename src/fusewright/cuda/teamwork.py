"""How threads merge their states: by shuffles within a warp, then through shared memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from fusewright.cuda.device import VECTOR_BYTES, WARP
from fusewright.ir.scalar import Combiner
from fusewright.ir.symbolic import Int
from fusewright.kernel import loops
from fusewright.kernel.loops import Address, Operand
from fusewright.kernel.target import Team
from fusewright.kernel.values import Operands, Values

FEW_ENTRIES = 4
"""Up to this many, each thread reads all the warps' states; shuffles would take longer."""


class WarpTeamwork:
    def combine(
        self, values: Values, team: Team, states: Sequence[tuple[Combiner, Operands]]
    ) -> list[Operands]:
        crew = _Crew(values, team)
        merged = [crew.butterfly(combiner, state, crew.in_warp) for combiner, state in states]
        if crew.entries == 1:
            return merged
        readers = crew.publish(merged, crew.in_warp_position)
        results = []
        for (combiner, _), read in zip(states, readers, strict=True):
            width = (
                1
                if crew.entries <= FEW_ENTRIES
                else min(crew.in_warp, 1 << (crew.entries - 1).bit_length())
            )
            places = [start + crew.member % width for start in range(0, crew.entries, width)]
            parts = [crew.masked(combiner, read, place, place - crew.entries) for place in places]
            results.append(crew.butterfly(combiner, values.merge_all(combiner, parts), width))
        crew.finish()
        return results

    def scan(
        self, values: Values, team: Team, combiner: Combiner, state: Operands
    ) -> tuple[Operands, Operands]:
        crew = _Crew(values, team)
        position = crew.in_warp_position

        def earlier(state: Operands, distance: int) -> Operands:
            moved = crew.shuffled("word_from", state, team.thread - distance * team.stride)
            return values.masked(
                combiner, moved, values.indices.is_negative(distance - 1 - position)
            )

        for step in range(crew.in_warp.bit_length() - 1):
            state = values.merge(combiner, earlier(state, 1 << step), state)
        before = values.identity(combiner, state)
        if crew.in_warp > 1:
            before = earlier(state, 1)
            state = crew.shuffled(
                "word_from", state, team.thread + (crew.in_warp - 1 - position) * team.stride
            )
        if crew.entries == 1:
            return before, state
        (read,) = crew.publish([state], position)
        totals = [read(entry, None) for entry in range(crew.entries)]
        own = crew.member // crew.in_warp
        ahead = [
            values.masked(combiner, x, values.indices.is_negative(i - own))
            for i, x in enumerate(totals)
        ]
        crew.finish()
        return values.merge(combiner, values.merge_all(combiner, ahead), before), values.merge_all(
            combiner, totals
        )


_Reader = Callable[[Int, Operand | None], Operands]


class _Crew:
    """A team as the hardware sees it: groups of `in_warp` threads, each with one entry to share."""

    def __init__(self, values: Values, team: Team) -> None:
        self._values, self._team, self._builder = values, team, values.builder
        threads = team.thread.extent
        assert isinstance(threads, int)
        shuffles = threads % WARP == 0 and WARP % team.stride == 0
        self.in_warp = math.gcd(team.count, WARP // team.stride) if shuffles else 1
        self.entries = team.count // self.in_warp * team.blocks
        thread = team.thread if threads > 1 else 0
        self.member = thread // team.stride % team.count
        self.in_warp_position = self.member % self.in_warp
        self._teams = threads // team.count
        self._number = thread // (team.stride * team.count) * team.stride + thread % team.stride

    def shuffled(self, kind: str, state: Operands, where: Int) -> Operands:
        place = self._values.indices.value(where)
        moved = (self._builder.intrinsic(kind, value, place, like=value) for value in state)
        return tuple(value for value in moved if value is not None)

    def butterfly(self, combiner: Combiner, state: Operands, width: int) -> Operands:
        for distance in (1 << step for step in range(width.bit_length() - 1)):
            other = self.shuffled("word_xor", state, distance * self._team.stride)
            if not combiner.commutes:
                # Both partners must merge in the same order to end with the same bits.
                low = self._values.indices.is_negative(self.member // distance % 2 - 1)
                pairs = list(zip(state, other, strict=True))
                state = tuple(self._builder.select(low, a, b) for a, b in pairs)
                other = tuple(self._builder.select(low, b, a) for a, b in pairs)
            state = self._values.merge(combiner, state, other)
        return state

    def masked(self, combiner: Combiner, read: _Reader, entry: Int, excess: Int) -> Operands:
        exists = self._builder.all_of([self._values.indices.is_negative(excess)])
        return self._values.masked(combiner, read(entry, exists), exists)

    def publish(self, states: Sequence[Operands], position: Int) -> list[_Reader]:
        """Store each group's states where the whole team can read them, and wait for all."""
        builder, indices, team = self._builder, self._values.indices, self._team
        entry = team.block * (team.count // self.in_warp) + self.member // self.in_warp
        readers = []
        for state in states:
            places = [self._places(value) for value in state]
            for place, value in zip(places, state, strict=True):
                # The threads of a group divide the blocks of the cluster among them.
                for block in (start + position for start in range(0, team.blocks, self.in_warp)):
                    address = place(
                        entry, builder.all_of([indices.is_negative(block - team.blocks)])
                    )
                    if team.blocks == 1:
                        builder.append(loops.Write(address, value))
                    else:
                        builder.intrinsic("write_to_block", address, indices.value(block), value)
            readers.append(self._reader(places))
        self._wait()
        return readers

    def finish(self) -> None:
        if len(self._builder.counters) > 1:
            self._wait()

    def _wait(self) -> None:
        self._builder.intrinsic("barrier" if self._team.blocks == 1 else "cluster_barrier")

    def _reader(self, places: Sequence[Callable[[Int, Operand | None], Address]]) -> _Reader:
        return lambda entry, mask: tuple(self._builder.read(place(entry, mask)) for place in places)

    def _places(self, value: Operand) -> Callable[[Int, Operand | None], Address]:
        """In a loop, iterations use two halves in turn, so one barrier each keeps them apart."""
        builder, indices, lanes = self._builder, self._values.indices, value.lanes
        size, alternates = self.entries * self._teams * lanes, len(builder.counters) == 1
        buffer = builder.new_scratch(value.dtype, size * (1 + alternates))

        def address(entry: Int, mask: Operand | None) -> Address:
            offset = indices.value((entry * self._teams + self._number) * lanes)
            if alternates:
                odd = builder.compute("bitwise_and", builder.counters[0], indices.value(1))
                offset = builder.compute(
                    "index_add", offset, builder.compute("index_mul", odd, indices.value(size))
                )
            return Address(
                buffer, offset, 0, lanes, mask, min(lanes, VECTOR_BYTES // value.dtype.itemsize)
            )

        return address
