"""The passes, in the order in which they run."""

from __future__ import annotations

from collections.abc import Callable

from fusewright.ir.graph import Graph
from fusewright.passes.aliasing import keep_writes_apart
from fusewright.passes.composites import expand_composites
from fusewright.passes.in_place import overwrite_mutated_slices
from fusewright.passes.limits import check_limits
from fusewright.passes.products import pad_products
from fusewright.passes.simplify import simplify
from fusewright.passes.softmax import shorten_softmaxes

PASSES: list[Callable[[Graph], Graph]] = [
    check_limits,
    expand_composites,
    pad_products,
    # Sees the casts and views that expansion adds, and merges what two composites share.
    simplify,
    # These two match a value against another use of it, so equal nodes must be merged.
    shorten_softmaxes,
    overwrite_mutated_slices,
]


def optimize(graph: Graph) -> Graph:
    for graph_pass in PASSES:
        graph = keep_writes_apart(graph, graph_pass(graph))
    return graph
