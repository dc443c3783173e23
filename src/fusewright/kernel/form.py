"""The kernel form: independent parts, each one iteration space with a DAG of scalars."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias, TypeVar

from fusewright.ir import scalar
from fusewright.ir.scalar import TRUE, Buffer, Combiner, Load, Reduce, Scalar, Scan, State
from fusewright.ir.symbolic import (
    Axis,
    Int,
    Symbol,
    axes_of,
    coefficient,
    extent_of,
    hint,
    substitute,
    symbols,
)

N = TypeVar("N", bound=Scalar)


class Store(Scalar):
    """The root of an expression: one write for each value of the axes in `domain`."""

    def __init__(
        self,
        buffer: Buffer,
        index: Int,
        value: Scalar,
        domain: frozenset[Axis],
        mask: Scalar,
        lookups: State,
        combiner: Combiner | None,
        is_distinct: bool = False,
    ) -> None:
        self._describe(value.dtype, (value, mask, *lookups))
        self.axes = domain
        self.buffer = buffer
        self.index = index
        self.value = value
        self.mask = mask
        self.lookups = lookups
        self.combiner = combiner
        self.is_distinct = is_distinct

    def rebuild(self, operands: Sequence[Scalar], index: Callable[[Int], Int]) -> Scalar:
        value, mask, *lookups = operands
        domain = frozenset().union(*(axes_of(index(axis)) for axis in self.axes))
        place = index(self.index)
        how = mask, tuple(lookups), self.combiner, self.is_distinct
        return Store(self.buffer, place, value, domain, *how)


Access: TypeAlias = Load | Store


def store(buffer: Buffer, index: Int, value: Scalar, domain: Iterable[Axis]) -> Store:
    return Store(buffer, index, value, frozenset(domain), TRUE, (), None, False)


def redirected(access: Access, buffer: Buffer) -> Access:
    """The same access to another buffer."""
    if isinstance(access, Load):
        return Load(buffer, access.index, access.mask, access.lookups)
    a = access
    return Store(buffer, a.index, a.value, a.axes, a.mask, a.lookups, a.combiner, a.is_distinct)


def stride(access: Access, axis: Axis) -> Int | None:
    """How far `access` moves for one step of `axis`, or None if that is not constant."""
    if any(axis in lookup.axes for lookup in access.lookups):
        return None
    return coefficient(access.index, axis)


def typical_bytes(access: Access) -> int:
    return hint(extent_of(access.axes)) * access.dtype.itemsize


def fastest_axis(access: Access) -> Axis | None:
    """The axis along which `access` moves least, if it moves regularly along any."""
    steps = {axis: stride(access, axis) for axis in sorted(access.axes, key=str)}
    moving = {
        axis: abs(hint(step)) for axis, step in steps.items() if step is not None and step != 0
    }
    return min(moving, key=moving.__getitem__, default=None)


def integers_in(node: Scalar) -> tuple[Int, ...]:
    if isinstance(node, Load | Store | Scan | scalar.Position | scalar.Negative):
        return (node.index,)
    return (node.extent,) if isinstance(node, scalar.Checked) else ()


@dataclass(frozen=True)
class Part:
    """Each store runs over all of `axes`, or over what a reduction among them leaves."""

    axes: tuple[Axis, ...]
    """Roughly in memory order, outermost first."""
    stores: tuple[Store, ...]

    @cached_property
    def nodes(self) -> list[Scalar]:
        return scalar.walk(self.stores)

    def find(self, kind: type[N]) -> list[N]:
        return [node for node in self.nodes if isinstance(node, kind)]

    @cached_property
    def accesses(self) -> list[Access]:
        return [*self.find(Load), *self.stores]

    @cached_property
    def reductions(self) -> list[Reduce | Scan]:
        return [node for node in self.nodes if isinstance(node, Reduce | Scan)]

    @cached_property
    def levels(self) -> Mapping[Scalar, int]:
        """How many reductions must finish, one after another, before each node is known."""
        levels: dict[Scalar, int] = {}
        for node in self.nodes:
            deepest = max((levels[operand] for operand in node.operands), default=0)
            levels[node] = deepest + isinstance(node, Reduce)
        return levels

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        """The sizes that the part depends on."""
        integers = [axis.extent for axis in self.axes]
        integers += [value for node in self.nodes for value in integers_in(node)]
        return frozenset(s for value in integers for s in symbols(value) if not isinstance(s, Axis))

    def rewritten(
        self,
        rule: Callable[[Scalar], Scalar | None] = lambda _: None,
        *,
        axes: Iterable[Axis] | None = None,
        replacements: Mapping[Symbol, Int] | None = None,
        known: Mapping[Scalar, Scalar] | None = None,
    ) -> Part:
        """See `scalar.transform`. `axes` replaces the part's own."""
        new = scalar.transform(self.stores, rule, replacements, known)
        stores = tuple(s for old in self.stores if isinstance(s := new[old], Store))
        return Part(self.axes if axes is None else tuple(axes), stores)

    def with_sizes(self, sizes: Mapping[Symbol, Int]) -> Part:
        """Replace symbols, in the extents of the axes too."""
        axes = {axis: Axis(axis.name, substitute(axis.extent, sizes)) for axis in self.axes}
        replacements: dict[Symbol, Int] = {**sizes}
        replacements.update(axes.items())
        return self.rewritten(axes=axes.values(), replacements=replacements)

    def keeping(self, stores: Iterable[Store]) -> Part:
        """A part with these stores, over the axes that they need."""
        kept = tuple(stores)
        used = set().union(*(node.axes for node in kept))
        used.update(*(node.over for node in Part(self.axes, kept).reductions))
        return Part(tuple(axis for axis in self.axes if axis in used), kept)


@dataclass(frozen=True)
class Kernel:
    """Parts that one call runs. Equal computations on other tensors are equal kernels."""

    parts: tuple[Part, ...]
    buffers: tuple[Buffer, ...]
    settled: frozenset[Buffer] = frozenset()
    """Buffers that neither this call nor the launch before it writes, so reads need not wait."""

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        return tuple(sorted(frozenset().union(*(part.symbols for part in self.parts)), key=str))
