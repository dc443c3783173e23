"""Separates reductions that blocks cannot finish alone into partial results and later parts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from fusewright.ir import scalar
from fusewright.ir.layout import position_of
from fusewright.ir.scalar import Buffer, Component, Reduce, Scalar
from fusewright.ir.symbolic import Axis, Int, ceil_divide, extent_of
from fusewright.kernel.canonical import simplify_axes
from fusewright.kernel.form import Part, Store, store
from fusewright.kernel.tiled_products import TiledProduct
from fusewright.schedule.nest import PARALLEL, WARP_ROWS, LoopNest

Allocate = Callable[[torch.dtype, Int], Buffer]


def separate_partials(nest: LoopNest, allocate: Allocate) -> tuple[LoopNest, list[list[Part]]]:
    """The loops of the first launch, and the parts of each launch that must follow it."""
    part = nest.part
    unfinished = [r for r in part.find(Reduce) if r.over != nest.swept or nest.partials]
    if nest.pipeline is not None and not nest.partials:
        return _separate_column_sums(nest, allocate)
    if not unfinished:
        return nest, []
    waits: dict[Scalar, frozenset[Reduce]] = {}
    for node in part.nodes:
        own = [node] if isinstance(node, Reduce) and node in unfinished else []
        waits[node] = frozenset(own).union(*(waits[operand] for operand in node.operands))
    first = [r for r in unfinished if len(waits[r]) == 1]
    leading: list[Store] = []
    finishes: list[Part] = []
    finished: dict[Scalar, Scalar] = {}
    # A store that does not span what blocks share would be repeated by each, and may be a sum.
    shared = {r.over for r in unfinished}
    remaining = [s for s in part.stores if waits[s] or any(not s.axes & x for x in shared)]
    unblocked = [s for s in part.stores if s not in remaining]
    for over in dict.fromkeys(r.over for r in first):
        group = [r for r in first if r.over == over]
        kept = [axis for axis in part.axes if axis not in over]
        owners = nest.bound(*PARALLEL, swept=over == nest.swept)
        owners = [x for x in owners if over != nest.swept or x in nest.partials]
        partial = Axis("partial", extent_of(owners))
        merged: dict[Scalar, Scalar] = {}
        for reduction in group:
            stores, state = _exchange(reduction, owners, partial, kept, allocate)
            leading += stores
            merged |= {Component(reduction, i): value for i, value in enumerate(state)}
        due = [s for s in remaining if s.axes == frozenset(kept) and waits[s] <= set(group)]
        remaining = [s for s in remaining if s not in due]
        for component in (node for node in scalar.walk(remaining) if node in merged):
            result = allocate(component.dtype, extent_of(kept))
            due.append(store(result, position_of(kept), component, kept))
            finished[component] = scalar.load(result, position_of(kept))
        finish = Part((partial, *kept), tuple(due)).rewritten(known=merged)
        finishes.append(simplify_axes(finish.keeping(finish.stores)))
    # A store may overwrite what the part reads, so it stays with the last launch that reads.
    rest = part.keeping([*remaining, *unblocked]).rewritten(known=finished) if remaining else None
    started = Part(part.axes, (*leading, *(() if remaining else unblocked)))
    launch = replace(
        nest, part=started, staged={x: at for x, at in nest.staged.items() if x in started.levels}
    )
    return launch, [finishes] + ([[simplify_axes(rest.keeping(rest.stores))]] if rest else [])


def _separate_column_sums(nest: LoopNest, allocate: Allocate) -> tuple[LoopNest, list[list[Part]]]:
    """In a tiled product, each warp leaves the sums of its own rows."""
    part, tiled = nest.part, TiledProduct.of(nest.part)
    assert tiled is not None
    if not tiled.column_sums:
        return nest, []
    row, column, late = tiled.row, tiled.column, scalar.dependents(part.nodes, tiled.column_sums)
    warp = Axis("partial", ceil_divide(row.extent, WARP_ROWS))
    leading, merged = [x for x in part.stores if x not in late], dict[Scalar, Scalar]()
    for total in tiled.column_sums:
        workspace = allocate(total.dtype, warp.extent * column.extent)
        place = row // WARP_ROWS * column.extent + column
        leading.append(store(workspace, place, Component(total, 0), [row, column]))
        partials = scalar.load(workspace, position_of([warp, column]))
        (merged[Component(total, 0)],) = scalar.reduced(total.combiner, (partials,), [warp])
    finish = Part((warp, column), tuple(x for x in part.stores if x in late)).rewritten(
        known=merged
    )
    return replace(nest, part=Part(part.axes, tuple(leading))), [[simplify_axes(finish)]]


def _exchange(
    reduction: Reduce,
    owners: Sequence[Axis],
    partial: Axis,
    kept: Sequence[Axis],
    allocate: Allocate,
) -> tuple[list[Store], scalar.State]:
    """The stores of each owner's state, and the state that merging them gives."""
    stores, loads = [], []
    merged = [] if partial.extent == 1 else [partial]
    for position, operand in enumerate(reduction.operands):
        workspace = allocate(operand.dtype, extent_of((partial, *kept)))
        value = Component(reduction, position)
        stores.append(store(workspace, position_of([*owners, *kept]), value, [*owners, *kept]))
        loads.append(scalar.load(workspace, position_of([*merged, *kept])))
    return stores, scalar.reduced(reduction.combiner, tuple(loads), merged)
