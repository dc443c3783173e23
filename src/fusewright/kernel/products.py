"""A part that computes matrix products, with its axes and reductions sorted by their roles."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fusewright.ir import scalar
from fusewright.ir.scalar import Apply, Load, Reduce, Scalar
from fusewright.ir.symbolic import Axis, coefficient, substitute
from fusewright.kernel.form import Part
from fusewright.ops.combiners import DOT

MOST_PACKED = 16
"""The most weights that are recognised as packed into one stored element."""


@dataclass(frozen=True)
class Product:
    """Activations over `rows` times weights over `columns`, summed over `depth`, for each batch."""

    sums: tuple[Reduce, ...]
    statistics: tuple[Reduce, ...]
    """Other reductions over the depth, such as a norm's. They do not vary with the columns."""
    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    depth: Axis

    @staticmethod
    def of(part: Part) -> Product | None:
        sums = tuple(r for r in part.find(Reduce) if is_dot(r))
        if not sums or len({r.over for r in part.reductions}) > 1 or len(sums[0].over) > 1:
            return None
        if any(total.dtype is not torch.float32 for total in sums):
            return None
        (depth,), statistics = sums[0].over, tuple(r for r in part.find(Reduce) if r not in sums)
        left = frozenset().union(*(x.axes for x in (*statistics, *(factors(r)[0] for r in sums))))
        right = frozenset().union(*(factors(r)[1].axes for r in sums))
        kept = [axis for axis in part.axes if axis is not depth]
        columns = tuple(axis for axis in kept if axis not in left)
        is_flat = len({part.levels[r] for r in sums}) == 1
        if not (columns and is_flat) or any(part.levels[factors(r)[1]] for r in sums):
            return None
        batch = tuple(axis for axis in kept if axis in left and axis in right)
        rows = tuple(axis for axis in kept if axis not in (*batch, *columns))
        return Product(sums, statistics, batch, rows, columns, depth)

    @property
    def activations(self) -> list[Scalar]:
        return list(dict.fromkeys(factors(r)[0] for r in self.sums))

    @property
    def weights(self) -> list[Scalar]:
        return [factors(r)[1] for r in self.sums]

    def weight_loads(self) -> list[Load]:
        """The reads that bring in the weights, most bytes first. Lookups in tables are left out."""
        loads = (
            x
            for x in scalar.walk(self.weights)
            if isinstance(x, Load) and self.depth in x.axes
            if not any(self.depth in lookup.axes for lookup in x.lookups)
        )
        return sorted(loads, key=lambda x: -self.bytes_of(x))

    def bytes_of(self, load: Load) -> float:
        """What `load` reads for one weight, or 0 if it reads much less, as a group's scale does."""
        packings = (packing(load, axis) for axis in (self.depth, self.columns[-1]))
        is_dense = self.columns[-1] in load.axes and (found := next(filter(None, packings), None))
        return load.dtype.itemsize / found if is_dense and found else 0

    @property
    def runs_along_columns(self) -> bool:
        """Whether the weights lie with their columns innermost."""
        return any(
            packing(x, self.columns[-1]) and not packing(x, self.depth)
            for x in self.weight_loads()[:1]
        )


def is_dot(node: Scalar) -> bool:
    """Partial sums are merged by the same combiner, but have no factors."""
    term = node.operands[0] if isinstance(node, Reduce) and node.combiner is DOT else None
    return isinstance(term, Apply) and term.function == "mul"


def has_products(part: Part) -> bool:
    return any(map(is_dot, part.reductions))


def factors(total: Reduce) -> tuple[Scalar, ...]:
    """The activation and the weight."""
    return total.operands[0].operands


def packing(load: Load, axis: Axis) -> int | None:
    """How many steps of `axis` share each element, if `load` runs through memory along it."""
    for count in (1 << n for n in range(MOST_PACKED.bit_length())):
        within = Axis("within", count) if count > 1 else 0
        index = substitute(load.index, {axis: axis * count + within})
        if coefficient(index, axis) == 1 and index == substitute(load.index, {axis: axis * count}):
            return count
    return None
