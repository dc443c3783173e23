"""One tree of splits and merges over the axes of a kernel, shared by all of its tensors.

A tensor's loop is named by how it is made from the kernel's axes, so loops that two tensors made
alike are one node, and each step is applied to the kernel's schedule once.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TypeAlias

from fusewright.ir.layout import position_of
from fusewright.ir.scalar import Lookup
from fusewright.ir.symbolic import Axis, Int, axes_of, ceil_divide, coefficient, hint, product
from fusewright.schedule.builder import ScheduleBuilder

Node: TypeAlias = "tuple[Axis | SplitSide, ...]"
"""A loop, as the axes and split sides merged into it, outermost first. Size 1 has none."""


@dataclass(frozen=True)
class SplitSide:
    """The outer (0) or the inner (1) side of a split."""

    whole: Node
    factor: int
    inner_split: bool
    side: int

    @property
    def extent(self) -> Int:
        is_factor = self.side == self.inner_split
        return self.factor if is_factor else ceil_divide(extent(self.whole), self.factor)


def extent(node: Node) -> Int:
    return product(member.extent for member in node)


def roots(node: Node) -> frozenset[Axis]:
    found = ([x] if isinstance(x, Axis) else roots(x.whole) for x in node)
    return frozenset().union(*found)


def of_index(index: Int) -> Node | None:
    """The node that a tensor's axis runs along, or None if its index is not a plain position."""
    steps = {axis: coefficient(index, axis) for axis in sorted(axes_of(index), key=str)}
    known = {axis: step for axis, step in steps.items() if step is not None and not axes_of(step)}
    if len(known) < len(steps) or any(isinstance(axis, Lookup) for axis in steps):
        return None
    axes = sorted(known, key=lambda axis: -hint(known[axis]))
    is_position = not axes_of(index - position_of(axes))
    return tuple(axes) if is_position else None


def split(node: Node, factor: int, inner_split: bool) -> tuple[Node, Node]:
    """A split that only undoes a merge, as that of a reshape may, gives its members back."""
    for place in range(len(node) + 1):
        if extent(node[place:] if inner_split else node[:place]) == factor or not node:
            return node[:place], node[place:]
    return (SplitSide(node, factor, inner_split, 0),), (SplitSide(node, factor, inner_split, 1),)


class Tree:
    def __init__(self, schedule: ScheduleBuilder) -> None:
        self._schedule = schedule
        self._loops: dict[Node, Axis] = {(axis,): axis for axis in schedule.part.axes}
        self.reserved: set[Node] = set()
        """Nodes that will be bound, so that no other tensor may split or merge them."""

    def loop(self, node: Node) -> Axis | None:
        """The kernel's loop for `node`, made if need be. None if its axes went another way."""
        if node not in self._loops and node:
            if len(node) > 1:
                self._merge(node)
            elif isinstance(node[0], SplitSide):
                self._split(node[0])
        found = self._loops.get(node)
        return found if found in self._schedule.nest.loops else None

    def _split(self, piece: SplitSide) -> None:
        whole = self._free(piece.whole)
        if whole is not None:
            sides = self._schedule.split(whole, piece.factor, inner=piece.inner_split)
            for side, loop in enumerate(sides):
                self._loops[(replace(piece, side=side),)] = loop

    def _merge(self, node: Node) -> None:
        places = range(len(node) - 1, 0, -1)
        made = (n for n in places if node[:n] in self._loops and node[n:] in self._loops)
        place = next(made, None) or next((n for n in places if node[:n] in self._loops), 1)
        outer, inner = self._free(node[:place]), self._free(node[place:])
        if outer is None or inner is None or outer is inner:
            return
        if self._schedule.nest.is_swept(outer) == self._schedule.nest.is_swept(inner):
            self._loops[node] = self._schedule.merge(outer, inner)

    def _free(self, node: Node) -> Axis | None:
        return None if node in self.reserved else self.loop(node)
