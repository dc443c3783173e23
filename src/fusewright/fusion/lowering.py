"""Lowers a node by asking for "the value of this tensor at this index", down to memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from fusewright.ir import scalar
from fusewright.ir.graph import Node, Value
from fusewright.ir.layout import Index, Shape
from fusewright.ir.scalar import FALSE, TRUE, Buffer, Lookup, Scalar, State
from fusewright.ir.symbolic import Axis, Int, Symbol, at_most, dot, substitute, symbols
from fusewright.ir.target import Target
from fusewright.kernel.form import Store
from fusewright.ops import Map, Placed


@dataclass(frozen=True)
class Window:
    """Where a value lies in memory."""

    buffer: Buffer
    strides: Shape
    offset: Int = 0

    def place(self, index: Index) -> Int:
        return self.offset + dot(index, self.strides)


class StatementBuilder:
    """The scalars of one statement. Values without a window are computed where they are read."""

    def __init__(
        self, windows: Mapping[Value, Window], names: Iterator[int], target: Target
    ) -> None:
        self.target = target
        self._windows = windows
        self._names = names
        self._elements: dict[tuple[Value, Index, Scalar], Scalar] = {}
        self._lookups: dict[Scalar, Axis] = {}
        self.axes: list[Axis] = []
        self.nodes: dict[Node, None] = {}

    def new_axes(self, shape: Sequence[Int]) -> Index:
        index = tuple(0 if size == 1 else Axis(f"a{next(self._names)}", size) for size in shape)
        self.axes += [axis for axis in index if isinstance(axis, Axis)]
        return index

    def site(self, node: Node, index: Index, mask: Scalar = TRUE) -> _LoweringSite:
        self.nodes[node] = None
        return _LoweringSite(self, self.target, node.operands, index, mask)

    def element(self, value: Value, index: Index, mask: Scalar = TRUE) -> Scalar:
        # A looked-up index is only checked, and so only in range, where the mask holds.
        is_looked_up = any(not symbols(i).isdisjoint(self._lookups.values()) for i in index)
        if mask.axes and not is_looked_up and _is_needless(mask, index, value.shape):
            mask = TRUE
        key = (value, index, mask)
        if key not in self._elements:
            if mask is FALSE:
                element = scalar.constant(0, value.dtype)
            elif (window := self._windows.get(value)) is not None:
                place, lookups = self.closed(window.place(index))
                element = scalar.Load(window.buffer, place, mask, lookups)
            else:
                assert isinstance(value.node.op, Map)
                element = value.node.op.lower(self.site(value.node, index, mask))
            self._elements[key] = element
        return self._elements[key]

    def store(self, window: Window, write: Placed) -> Store:
        place, lookups = self.closed(window.place(write.index))
        domain = frozenset(axis for axis in write.domain if isinstance(axis, Axis))
        how = write.mask, lookups, write.combiner, write.is_distinct
        return Store(window.buffer, place, write.value, domain, *how)

    def lookup(self, value: Scalar, extent: Int, mask: Scalar) -> Int:
        known: Int | None = None
        if isinstance(value, scalar.Constant):
            known = int(value.value)
        elif isinstance(value, scalar.Position) and not value.operands:
            known = value.index
        if known is not None and at_most(0, known) and at_most(known + 1, extent):
            return known
        checked = scalar.Checked(value, mask, extent, scalar.Fault.INDEX_OUT_OF_RANGE)
        if checked not in self._lookups:
            self._lookups[checked] = Axis(f"g{next(self._names)}", extent)
        return self._lookups[checked]

    def closed(self, index: Int) -> tuple[Int, State]:
        """`index` with its looked-up values numbered from zero, and those values."""
        used = [(value, axis) for value, axis in self._lookups.items() if axis in symbols(index)]
        numbered: dict[Symbol, Int] = {
            axis: Lookup(number, axis.extent) for number, (_, axis) in enumerate(used)
        }
        return substitute(index, numbered), tuple(value for value, _ in used)


def _is_needless(mask: Scalar, index: Index, shape: Shape) -> bool:
    """Whether it only tests other axes. The taps of a window can then share a channel's scale."""
    return (
        all(mask.axes.isdisjoint(symbols(i)) for i in index)
        and all(at_most(0, i) and at_most(i + 1, n) for i, n in zip(index, shape, strict=True))
        and not any(isinstance(node, scalar.Load) for node in scalar.walk([mask]))
    )


@dataclass(frozen=True)
class _LoweringSite:
    """Implements `ops.Site`."""

    lowering: StatementBuilder
    target: Target
    operands: tuple[Value, ...]
    index: Index
    mask: Scalar

    def read(self, operand: Value, index: Index, mask: Scalar = TRUE) -> Scalar:
        return self.lowering.element(operand, index, scalar.all_of(self.mask, mask))

    def axes(self, shape: Sequence[Int]) -> Index:
        return self.lowering.new_axes(shape)

    def lookup(self, value: Scalar, extent: Int, mask: Scalar = TRUE) -> Int:
        return self.lowering.lookup(value, extent, scalar.all_of(self.mask, mask))

    def position(self, index: Int) -> Scalar:
        return scalar.position(*self.lowering.closed(index))

    def less(self, left: Int, right: Int) -> Scalar:
        return scalar.negative(*self.lowering.closed(left - right))
