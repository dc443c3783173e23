"""A part whose products are computed in tiles, with its axes and operands sorted by role."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch

from fusewright.ir import scalar
from fusewright.ir.dtypes import HALVES
from fusewright.ir.scalar import TRUE, Apply, Constant, Load, Lookup, Reduce, Scalar
from fusewright.ir.symbolic import (
    Axis,
    Int,
    at_most,
    axes_of,
    coefficient,
    extent_of,
    hint,
    known_divisor,
    substitute,
)
from fusewright.kernel.form import Part, Store, stride
from fusewright.ops.combiners import GROUP, SUM, TILED_DOT

ALIGNMENT = 8
"""Operands move in pieces of 16 bytes, which is this many elements."""
MOST_DIMS = 5
MOST_GROUPS = 1023
"""A block keeps a table of the groups in scratch."""


@dataclass(frozen=True)
class TileOperand:
    """A matrix in memory. Its lines are the runs along `inner`, one for each step of `outer`."""

    load: Load
    inner: Axis
    outer: Axis
    runs_along_depth: bool
    is_gathered: bool
    """Whether each line has an address of its own, so that threads must copy it."""
    is_kept: Scalar
    """The lines for which this is false are zero."""

    @property
    def strides(self) -> dict[Axis, Int]:
        """The stride of each axis and lookup but `inner`, `outer` first. It is 0 if it varies."""
        others = sorted(axes_of(self.load.index) - {self.inner, self.outer}, key=str)
        steps = {axis: coefficient(self.load.index, axis) for axis in (self.outer, *others)}
        return {axis: 0 if step is None else step for axis, step in steps.items()}

    @property
    def offset(self) -> Int:
        return substitute(self.load.index, dict.fromkeys(axes_of(self.load.index), 0))

    @property
    def suits_threads(self) -> bool:
        """Whether each piece of a line is aligned, and lies wholly inside the matrix or outside."""
        steering = (*self.load.operands, self.is_kept)
        is_aligned = _is_aligned(self.load.index - self.inner) and _is_aligned(self.inner.extent)
        return is_aligned and all(self.inner not in x.axes for x in steering)

    @property
    def suits_copy_engine(self) -> bool:
        strides = self.strides.values()
        is_regular = all(not axes_of(x) and at_most(1, x) for x in strides)
        is_aligned = all(map(_is_aligned, (*strides, self.offset)))
        return is_regular and is_aligned and len(strides) < MOST_DIMS


@dataclass(frozen=True)
class Groups:
    """Runs of one axis, which end where a tensor says."""

    ends: Load
    number: Axis
    """The axis of `ends`."""
    divided: Axis
    own: Axis | None
    """If the depth is divided, the axis of the results that says which group a sum is over."""


@dataclass(frozen=True)
class TiledProduct:
    """One left operand over `row` times each right one over `column`, for each batch."""

    part: Part
    sums: tuple[Reduce, ...]
    left: TileOperand
    rights: tuple[TileOperand, ...]
    batch: tuple[Axis, ...]
    row: Axis
    column: Axis
    depth: Axis
    groups: Groups | None

    @staticmethod
    def of(part: Part) -> TiledProduct | None:
        """None if the part is no such product, or if its operands cannot be copied as tiles."""
        sums = tuple(r for r in part.find(Reduce) if r.combiner is TILED_DOT and _factors(r))
        if not sums or len({(r.over, _factors(r)[0]) for r in sums}) > 1:
            return None
        if sum(r.combiner is GROUP for r in part.find(Reduce)) > 1:
            return None  # A tile lies in one group, so all products must have the same ends.
        (depth,), (a, b), groups = sums[0].over, _factors(sums[0]), _groups(part, sums[0])
        kept = [x for x in part.axes if x is not depth and not (groups and x is groups.number)]
        in_right = b.axes - ({groups.divided} if groups else set())
        rows = [x for x in kept if x in a.axes and x not in in_right]
        columns = [x for x in kept if x in in_right and x not in a.axes]
        if not (rows and columns):
            return None
        row, column = (max(axes, key=lambda x: hint(x.extent)) for axes in (rows, columns))
        left = _operand(a, row, depth, groups)
        rights = tuple(x for r in sums if (x := _operand(_factors(r)[1], column, depth, groups)))
        if left is None or len(rights) < len(sums) or len({x.inner for x in rights}) > 1:
            return None
        batch = tuple(x for x in kept if x not in (row, column))
        found = TiledProduct(part, sums, left, rights, batch, row, column, depth, groups)
        return found if found._can_be_copied() else None

    def _can_be_copied(self) -> bool:
        groups, has_ragged_depth = self.groups, self.has_ragged_depth
        count = groups.number.extent if groups else 0
        if not isinstance(count, int) or count > MOST_GROUPS:
            return False
        return all(
            (x.suits_threads or not (x.is_gathered or has_ragged_depth))
            and (x.is_gathered or x.suits_copy_engine)
            and not (has_ragged_depth and x.runs_along_depth)
            for x in self.operands
        )

    @property
    def operands(self) -> tuple[TileOperand, ...]:
        return self.left, *self.rights

    @property
    def has_ragged_rows(self) -> bool:
        return self.groups is not None and self.groups.own is None

    @property
    def has_ragged_depth(self) -> bool:
        return self.groups is not None and self.groups.own is not None

    @property
    def batches(self) -> Int:
        return extent_of(self.batch)

    @cached_property
    def rounded(self) -> tuple[Scalar, ...]:
        """Each sum with its bias, in 16 bits. It is empty if partial sums are stored instead."""
        found = []
        for total in self.sums:
            later = scalar.dependents(self.part.nodes, [total])
            found += [x for x in self.part.nodes if x in later and x.dtype in HALVES][:1]
        return tuple(found)

    @cached_property
    def epilogue(self) -> list[Scalar]:
        """All nodes that follow the sums."""
        return scalar.walk(self.part.stores, lambda node: node in self.sums)

    @cached_property
    def lanes(self) -> int:
        """How many neighbouring columns the epilogue reads and writes at once; 0 if it cannot."""
        accesses = (x for x in self.epilogue if isinstance(x, Load | Store))
        large = [x for x in accesses if {self.row, self.column} <= x.axes]
        if any(self.column in lookup.axes for x in large for lookup in x.lookups):
            return 0
        lane = Axis("lane", ALIGNMENT)
        vector = Axis("vector", self.column.extent // ALIGNMENT) * ALIGNMENT
        starts = (substitute(x.index, {self.column: vector + lane}) - lane for x in large)
        if _is_aligned(self.column.extent) and all(map(_is_aligned, starts)):
            return ALIGNMENT
        return int(not self.column_sums and all(stride(x, self.column) == 1 for x in large))

    @cached_property
    def column_sums(self) -> list[Reduce]:
        """Sums of results over all rows, as the gradient of a bias is."""
        reductions = (x for x in self.epilogue if isinstance(x, Reduce) and x.over == {self.row})
        return [x for x in reductions if x.combiner is SUM and x.dtype is torch.float32]


def has_tiles(part: Part) -> bool:
    return any(r.combiner is TILED_DOT and _factors(r) for r in part.find(Reduce))


def _factors(total: Reduce) -> tuple[Scalar, ...]:
    """The two 16-bit factors. The sums that merge partial results have none."""
    match total.operands[0]:
        case Apply("mul", [a, b]) | Apply("where", [_, Apply("mul", [a, b]), _]):
            return a.operands[0], b.operands[0]
    return ()


def _groups(part: Part, total: Reduce) -> Groups | None:
    count = next((r for r in part.find(Reduce) if r.combiner is GROUP), None)
    if count is None:
        return None
    (ends,) = (x for x in scalar.walk([count]) if isinstance(x, Load))
    (number,), (divided,) = count.over, count.axes
    match total.operands[0]:
        case Apply("where", [is_own, _, _]):
            return Groups(ends, number, divided, *is_own.axes - {divided})
    return Groups(ends, number, divided, None)


def _operand(factor: Scalar, kept: Axis, depth: Axis, groups: Groups | None) -> TileOperand | None:
    load, is_kept = _zeroed_unless(factor)
    if not isinstance(load, Load) or not {kept, depth} <= load.axes:
        return None
    inner = next((x for x in (depth, kept) if coefficient(load.index, x) == 1), None)
    if inner is None:
        return None
    lookups = [x for x in axes_of(load.index) if isinstance(x, Lookup)]
    is_by_group = groups is not None and groups.own is None and kept is not groups.divided
    is_gathered = len(lookups) > is_by_group or load.mask is not TRUE or is_kept is not TRUE
    if is_gathered and is_by_group:
        return None
    outer = kept if inner is depth else depth
    return TileOperand(load, inner, outer, inner is depth, is_gathered, is_kept)


def _zeroed_unless(factor: Scalar) -> tuple[Scalar, Scalar]:
    """A value and a condition, such that `factor` is that value where it holds and else zero."""
    match factor:
        case Apply("where", [holds, value, Constant() as other]) if _is_zero(other):
            return value, holds
        case Apply("where", [holds, Constant() as other, value]) if _is_zero(other):
            return value, ~holds
    return factor, TRUE


def _is_zero(constant: Constant) -> bool:
    return repr(constant.value) == "0.0"


def _is_aligned(count: Int) -> bool:
    return known_divisor(count) % ALIGNMENT == 0
