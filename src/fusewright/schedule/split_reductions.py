"""Splits a reduction whose runs of memory are too short for vectors into two stages.

A group norm over channels-last images reduces the pixels and a few adjacent channels. Reducing
the pixels first keeps every channel, so whole rows are read, and few results are left to merge.
"""

from __future__ import annotations

from fusewright.ir import scalar
from fusewright.ir.layout import flatten
from fusewright.ir.scalar import Component, Reduce, Scalar, Scan
from fusewright.ir.symbolic import Axis, extent_of, product
from fusewright.kernel.canonical import simplify_axes
from fusewright.kernel.form import Part, Store, store, typical_bytes
from fusewright.kernel.products import Product, has_products
from fusewright.kernel.sizes import SizeClass
from fusewright.kernel.tiled_products import has_tiles
from fusewright.schedule.partials import Allocate

SHORTEST_OUTER = 16
"""With fewer elements in each first sum, the sums would be a large share of the traffic."""
FEWEST_ELEMENTS = 1 << 20
"""Smaller work gains less than the further launches cost."""


def has_short_runs(part: Part, sizes: SizeClass, vector_bytes: int) -> bool:
    """Whether the innermost axis is reduced, is short or odd, and follows an axis that is kept."""
    kinds = {reduction.over for reduction in part.reductions}
    is_product = has_products(part) or has_tiles(part)
    if len(kinds) != 1 or is_product or part.find(Scan) or len(part.axes) < 3:
        return False
    (over,), (*_, kept, inner) = kinds, part.axes
    length = inner.extent
    lanes = max(vector_bytes // max(part.accesses, key=typical_bytes).dtype.itemsize, 1)
    return (
        inner in over
        and kept not in over
        and isinstance(length, int)
        and length <= (4 if length % lanes == 0 else 32) * lanes
        and not sizes.at_most(extent_of(over - {inner}), SHORTEST_OUTER - 1)
        and not sizes.at_most(extent_of(part.axes), FEWEST_ELEMENTS)
    )


def split_reductions(part: Part, allocate: Allocate) -> list[Part]:
    """Parts to run in order: the first reductions, their merging, and any work that follows."""
    inner, first = part.axes[-1], [r for r in part.find(Reduce) if part.levels[r] == 1]
    kept = [axis for axis in part.axes if axis not in first[0].over]
    partial: list[Store] = []
    merged: dict[Scalar, Scalar] = {}
    for reduction in first:
        state = scalar.reduced(reduction.combiner, reduction.operands, reduction.over - {inner})
        loads = tuple(_saved(value, [*kept, inner], partial, allocate) for value in state)
        totals = scalar.reduced(reduction.combiner, loads, [inner])
        merged |= {Component(reduction, position): x for position, x in enumerate(totals)}

    def is_total(node: Scalar) -> bool:
        """What depends on the totals alone, such as a reciprocal root, is computed only once."""
        is_value = not isinstance(node, Reduce | Store | scalar.Checked)
        return is_value and part.levels[node] == 1 and node.axes <= frozenset(kept)

    later = [x for x in part.stores if x.axes != frozenset(kept) or part.levels[x] > 1]
    due = [x for x in part.stores if x not in later]
    needed = filter(is_total, scalar.walk(later, is_total))
    finished = {x: _saved(x, kept, due, allocate) for x in needed}
    return _as_parts(part, (partial, {}), (due, merged), (later, finished))


def split_statistics(part: Part, roles: Product, allocate: Allocate) -> list[Part]:
    """A product's statistics in a part of their own, for blocks that each see a piece of a row."""
    stores: list[Store] = []
    results = [x for x in part.find(Component) if x.operands[0] in roles.statistics]
    rows = [*roles.batch, *roles.rows]
    saved: dict[Scalar, Scalar] = {x: _saved(x, rows, stores, allocate) for x in results}
    return _as_parts(part, (stores, {}), (list(part.stores), saved))


def _saved(value: Scalar, axes: list[Axis], stores: list[Store], allocate: Allocate) -> Scalar:
    """Add a store of `value` to `stores`, and give the load that reads it back."""
    extents = [axis.extent for axis in axes]
    buffer, place = allocate(value.dtype, product(extents)), flatten(axes, extents)
    stores.append(store(buffer, place, value, axes))
    return scalar.load(buffer, place)


def _as_parts(whole: Part, *pieces: tuple[list[Store], dict[Scalar, Scalar]]) -> list[Part]:
    parts = (Part(whole.axes, tuple(stores)).rewritten(known=known) for stores, known in pieces)
    return [simplify_axes(part.keeping(part.stores)) for part in parts if part.stores]
