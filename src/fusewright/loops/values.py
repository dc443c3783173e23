"""Scalar expressions as instructions, for one instance at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import TypeAlias

import torch

from fusewright.ir import dtypes, scalar
from fusewright.ir.scalar import TRUE, Combiner, Load, Memory, Scalar
from fusewright.ir.symbolic import Axis, Int, substitute
from fusewright.kernel.form import Access, Store
from fusewright.loops import form as loops
from fusewright.loops.builder import InstructionBuilder, is_available
from fusewright.loops.form import Address, Operand
from fusewright.loops.indices import Indices
from fusewright.loops.instances import Instance
from fusewright.loops.permutes import read_nearby

Operands: TypeAlias = tuple[Operand, ...]


class Values:
    """Emits each node once for each distinct view that an instance has of its axes."""

    def __init__(
        self, builder: InstructionBuilder, indices: Indices, permuted: Axis | None = None
    ) -> None:
        """`permuted` is the vectorised loop, if the target can permute a vector of its length."""
        self._permuted = permuted
        self.builder = builder
        self.indices = indices
        self.recall: Callable[[Scalar, Instance], Operand | None] = lambda *_: None
        """Asked for a value before it is computed."""
        self.retain: Callable[[Scalar, Instance, Operand], None] = lambda *_: None
        """Told of a value once it is computed."""
        self._known: dict[tuple[Scalar, tuple[object, ...]], Operand] = {}

    def of(self, root: Scalar, instance: Instance) -> Operand:
        pending = [root]
        while pending:
            node = pending[-1]
            if self.peek(node, instance) is None:
                value = self.recall(node, instance)
                if value is None:
                    missing = [x for x in node.operands if self.peek(x, instance) is None]
                    if missing:
                        pending += reversed(missing)
                        continue
                    value = self._emit(node, instance)
                    self.retain(node, instance, value)
                self.define(node, instance, value)
            pending.pop()
        return self._known[root, instance.view(root.axes)]

    def peek(self, node: Scalar, instance: Instance) -> Operand | None:
        value = self._known.get((node, instance.view(node.axes)))
        return value if value is not None and is_available(value) else None

    def define(self, node: Scalar, instance: Instance, value: Operand) -> None:
        self._known[node, instance.view(node.axes)] = value

    def forget(self, nodes: Iterable[Scalar], instance: Instance) -> None:
        for node in nodes:
            self._known.pop((node, instance.view(node.axes)), None)

    def in_range(self, axes: frozenset[Axis], instance: Instance) -> Operand | None:
        return self.builder.all_of([self.indices.is_negative(t) for t in instance.tails(axes)])

    def address(
        self, access: Access, instance: Instance, lanes: int = 1, *also: Operand | None
    ) -> Address:
        lookups = [self.of(lookup, instance) for lookup in access.lookups]
        mask = self._mask(access, instance, *also)
        index = self._index(access.index, instance)
        lanes = max(lanes, self.indices.lanes_of(index, [mask, *lookups]))
        return self.indices.address(access.buffer, index, lanes, mask, lookups)

    def read(self, load: Load, instance: Instance) -> Operand:
        """The elements in memory. Where neighbouring lanes share one, it is read only once."""
        index = self._index(load.index, instance)
        if (count := self._packing(load, instance)) == 1:
            nearby = self._read_nearby(load, index, instance)
            return nearby or self.builder.read(self.address(load, instance))
        lookups = [self.of(lookup, instance) for lookup in load.lookups]
        mask = self._mask(load, instance)
        return self.builder.read(self.indices.packed(load.buffer, index, count, mask, lookups))

    def unpacked(self, load: Load, instance: Instance, elements: Operand) -> Operand:
        """What `read` gave, with one element in each lane."""
        count = self._packing(load, instance)
        return self.builder.shuffle([elements], [i // count for i in range(elements.lanes * count)])

    def _read_nearby(self, load: Load, index: Int, instance: Instance) -> Operand | None:
        if (lane := self._permuted) is None or load.lookups:
            return None
        builder, mask = self.builder, self._mask(load, instance)
        if self.indices.lanes_of(index, [mask]) == 1:
            return None
        found = read_nearby(builder, self.indices, load.buffer, index, lane)
        return found and builder.select(mask, found, builder.constant(0, load.dtype))

    def _packing(self, load: Load, instance: Instance) -> int:
        count = self.indices.packing(self._index(load.index, instance))
        if count == 1:
            return 1
        steering = [self._mask(load, instance), *(self.of(x, instance) for x in load.lookups)]
        return count if all(x is None or x.lanes == 1 for x in steering) else 1

    def _mask(self, access: Access, instance: Instance, *also: Operand | None) -> Operand | None:
        own = None if access.mask is TRUE else self.of(access.mask, instance)
        return self.builder.all_of([self.in_range(access.axes, instance), own, *also])

    def write(self, store: Store, instance: Instance, lanes: int, leads: Operand | None) -> None:
        value = self.of(store.value, instance)
        address = self.address(store, instance, lanes, leads)
        merge = None
        if store.combiner is not None:
            (merged,), _ = _merge_template(store.combiner, (store.dtype,))
            assert isinstance(merged, scalar.Apply)
            merge = merged.function
        self.builder.append(loops.Write(address, value, merge))

    def identity(self, combiner: Combiner, state: Sequence[Scalar | Operand]) -> Operands:
        types = [component.dtype for component in state]
        pairs = zip(combiner.identity(*types), types, strict=True)
        return tuple(self.builder.constant(number, dtype) for number, dtype in pairs)

    def merge(self, combiner: Combiner, first: Operands, second: Operands) -> Operands:
        results, nodes = _merge_template(combiner, tuple(operand.dtype for operand in first))
        arguments, values = first + second, dict[Scalar, Operand]()
        for node in nodes:
            if isinstance(node, scalar.Placeholder):
                values[node] = arguments[node.position]
            else:
                values[node] = self._arithmetic(node, [values[x] for x in node.operands])
        return tuple(values[result] for result in results)

    def spreads(
        self, combiner: Combiner, state: Sequence[Scalar], varies: Sequence[bool]
    ) -> list[bool]:
        """Which components vary once merged, given which do at first. Welford's count does not."""
        results, _ = _merge_template(combiner, tuple(component.dtype for component in state))
        return [
            any(
                varies[x.position % len(state)]
                for x in scalar.walk([result])
                if isinstance(x, scalar.Placeholder)
            )
            for result in results
        ]

    def merge_all(self, combiner: Combiner, states: Sequence[Operands]) -> Operands:
        """Pairwise, which shortens both the chain of dependent instructions and the error."""
        if len(states) == 1:
            return states[0]
        halves = states[: len(states) // 2], states[len(states) // 2 :]
        return self.merge(combiner, *(self.merge_all(combiner, half) for half in halves))

    def fold_lanes(self, combiner: Combiner, state: Operands, lanes: int, to: int = 1) -> Operands:
        while (lanes := lanes // 2) >= to:
            low, high = (
                tuple(self.builder.lanes(x, at, lanes) for x in state) for at in (0, lanes)
            )
            state = self.merge(combiner, low, high)
        return state

    def across_threads(
        self, combiner: Combiner, state: Operands, count: int, stride: int = 1
    ) -> Operands:
        """The state merged over `count` threads that are `stride` apart, as the first sees it."""
        for distance in (self.indices.value(stride << n) for n in range(count.bit_length() - 1)):
            moved = (self.builder.intrinsic("word_xor", x, distance, like=x) for x in state)
            state = self.merge(combiner, state, tuple(x for x in moved if x is not None))
        return state

    def masked(self, combiner: Combiner, state: Operands, mask: Operand | None) -> Operands:
        pairs = zip(state, self.identity(combiner, state), strict=True)
        return tuple(self.builder.select(mask, value, neutral) for value, neutral in pairs)

    def _index(self, index: Int, instance: Instance) -> Int:
        return substitute(index, instance.traversal.index)

    def _emit(self, node: Scalar, instance: Instance) -> Operand:
        builder = self.builder
        operands = [self._known[x, instance.view(x.axes)] for x in node.operands]
        if isinstance(node, Load) and node.buffer.memory is Memory.ARGUMENT:
            passed = torch.float64 if node.dtype.is_floating_point else torch.int64
            value = builder.parameter(node.buffer, passed)
            return builder.cast(
                builder.cast(value, dtypes.computation_dtype(node.dtype)), node.dtype
            )
        if isinstance(node, Load):
            return self.unpacked(node, instance, self.read(node, instance))
        if isinstance(node, scalar.Position):
            return builder.cast(
                self.indices.value(self._index(node.index, instance), operands), node.dtype
            )
        if isinstance(node, scalar.Negative):
            return self.indices.is_negative(self._index(node.index, instance), operands)
        if isinstance(node, scalar.Checked):
            value, mask = operands
            low = builder.compute("lt", value, builder.constant(0, value.dtype), dtype=torch.bool)
            extent = builder.cast(self.indices.value(node.extent), value.dtype)
            outside = builder.compute(
                "bitwise_or", low, builder.compute("ge", value, extent, dtype=torch.bool)
            )
            failed = builder.all_of([outside, mask, self.in_range(node.axes, instance)])
            assert failed is not None
            return builder.check(value, failed, node.fault)
        return self._arithmetic(node, operands)

    def _arithmetic(self, node: Scalar, operands: Sequence[Operand]) -> Operand:
        if isinstance(node, scalar.Constant):
            return self.builder.constant(node.value, node.dtype)
        assert isinstance(node, scalar.Apply), f"{type(node).__name__} is read before it is known"
        if (
            node.function == "where"
            and isinstance(operands[0], loops.Immediate)
            and operands[0].lanes == 1
        ):
            return operands[1] if operands[0].values[0] else operands[2]
        return self.builder.compute(node.function, *operands, dtype=node.dtype)


@cache
def _merge_template(
    combiner: Combiner, types: tuple[torch.dtype, ...]
) -> tuple[scalar.State, list[Scalar]]:
    arguments = tuple(scalar.Placeholder(number, dtype) for number, dtype in enumerate(types * 2))
    results = combiner.merge(arguments[: len(types)], arguments[len(types) :])
    return results, scalar.walk(results)
