"""Decides which results are written over memory that is dead, inputs included."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from fusewright import ops
from fusewright.fusion.placement import LibraryNode, Placement
from fusewright.fusion.segmenter import Segment
from fusewright.ir import scalar
from fusewright.ir.layout import is_dense
from fusewright.ir.scalar import TRUE, Buffer, Load, Memory
from fusewright.ir.symbolic import Axis
from fusewright.kernel.form import Part, Store
from fusewright.kernel.tiled_products import has_tiles


def assign_aliases(
    placement: Placement, steps: Sequence[Segment | LibraryNode]
) -> dict[Buffer, Buffer]:
    """For each buffer that needs no memory of its own, the buffer whose memory it uses."""
    return _Planner(placement, steps).aliases


class _Planner:
    def __init__(self, placement: Placement, steps: Sequence[Segment | LibraryNode]) -> None:
        self.aliases: dict[Buffer, Buffer] = {}
        self._placement, self._steps = placement, steps
        self._first_store: dict[Buffer, tuple[int, Part, Store]] = {}
        self._last_read: dict[Buffer, float] = defaultdict(lambda: -1)
        self._survey()
        for target, value in placement.mutations.items():
            self._write_into(placement.windows[target].buffer, placement.windows[value].buffer)
        taken: set[Buffer] = set()
        for buffer, (_, part, _) in self._first_store.items():
            for donor in (load.buffer for load in part.find(Load)):
                free = (
                    buffer not in self.aliases and donor not in taken and self._is_temporary(donor)
                )
                if free and self._can_overwrite(buffer, donor):
                    self.aliases[buffer] = self.aliases.get(donor, donor)
                    taken.add(donor)

    def _survey(self) -> None:
        windows = self._placement.windows
        views: list[tuple[Buffer, list[Buffer]]] = []
        for number, step in enumerate(self._steps):
            if isinstance(step, LibraryNode):
                reads = [windows[value].buffer for value in step.operands]
                if not isinstance(step.node.op, ops.LibraryCall) or step.node.op.may_alias:
                    views += [(windows[value].buffer, reads) for value in step.node.results]
            else:
                reads = [load.buffer for part in step.parts for load in part.find(Load)]
                for part, store in ((p, s) for p in step.parts for s in p.stores):
                    self._first_store.setdefault(store.buffer, (number, part, store))
            self._last_read.update(dict.fromkeys(reads, number))
        targets = self._placement.mutations
        results = [*(v for v in self._placement.outputs if v not in targets), *targets.values()]
        self._last_read.update({windows[value].buffer: len(self._steps) for value in results})
        for alias, sources in reversed(views):
            for source in sources:
                # The half step keeps even the kernel that reads the alias from overwriting it.
                self._last_read[source] = max(self._last_read[source], self._last_read[alias] + 0.5)

    def _write_into(self, target: Buffer, result: Buffer) -> None:
        """Put a mutation's result in its input, with as much of its chain of updates as fits."""
        chain = [result]
        while chain[-1] in self._first_store:
            base = self._first_store[chain[-1]][2].value
            if not (isinstance(base, Load) and self._is_temporary(base.buffer)):
                break
            if not self._can_overwrite(chain[-1], base.buffer):
                break
            chain.append(base.buffer)
        while chain and not self._can_overwrite(chain[-1], target):
            chain.pop()
        self.aliases.update(dict.fromkeys(chain, target))

    def _is_temporary(self, buffer: Buffer) -> bool:
        allocations = self._placement.allocations
        return (
            buffer.memory is Memory.GLOBAL and allocations[self.aliases.get(buffer, buffer)].is_own
        )

    def _footprint(self, buffer: Buffer) -> tuple[object, ...]:
        """A tensor with gaps is matched only by its like: the gaps may belong to another."""
        allocation = self._placement.allocations[buffer]
        layout = (allocation.value.shape, allocation.strides)
        return buffer.dtype, buffer.size, allocation.value.device, is_dense(*layout) or layout

    def _can_overwrite(self, buffer: Buffer, donor: Buffer) -> bool:
        """Whether each element of `donor` has been read by the time `buffer`'s replaces it."""
        if buffer not in self._first_store or self._footprint(buffer) != self._footprint(donor):
            return False
        number, part, store = self._first_store[buffer]
        if self._last_read[donor] != number:
            return self._last_read[donor] < number
        step = self._steps[number]
        assert isinstance(step, Segment)
        reads = [(p, x) for p in step.parts for x in p.find(Load) if x.buffer == donor]
        summed: set[Axis] = set()
        if has_tiles(part):
            # The stores of an epilogue are written one by one, and one that does not wait for the
            # product may run in an earlier launch. So this one must itself need all the reads.
            if not part.levels[store] or not {x for _, x in reads} <= set(scalar.walk([store])):
                return False
            summed.update(*(reduction.over for reduction in part.reductions))
        is_plain = not store.lookups and store.mask is TRUE
        covers = is_plain and store.axes == frozenset(part.axes).difference(summed)
        return covers and all(
            p is part and x.index == store.index and not x.lookups for p, x in reads
        )
