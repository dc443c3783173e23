"""The passes, in the order in which they run."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial

from fusewright.ir.graph import Graph
from fusewright.ir.rewrite import verify
from fusewright.ir.target import Targets
from fusewright.passes.aliasing import keep_writes_apart
from fusewright.passes.composites import expand_composites
from fusewright.passes.convolutions import choose_layouts
from fusewright.passes.few_rows import generate_few_rows
from fusewright.passes.in_place import overwrite_mutated_slices
from fusewright.passes.limits import check_limits
from fusewright.passes.products import pad_products
from fusewright.passes.simplify import simplify
from fusewright.passes.softmax import declare_softmaxes
from fusewright.passes.sparse_sums import compact_sparse_sums
from fusewright.passes.tiled_attention import generate_attention

Pass = Callable[[Graph], Graph]


def passes_for(targets: Targets) -> dict[str, Pass]:
    return {
        "check_limits": check_limits,
        # Attention is still one op here, and what these two leave becomes a call of PyTorch's.
        "generate_few_rows": partial(generate_few_rows, targets=targets),
        "generate_attention": partial(generate_attention, targets=targets),
        "expand_composites": expand_composites,
        # Some convolutions become products, which may then be padded.
        "choose_layouts": partial(choose_layouts, targets=targets),
        "pad_products": partial(pad_products, targets=targets),
        # Sees the casts and views that expansion adds, and merges what two composites share.
        "simplify": simplify,
        # Simplifying has put each sum next to the cast that rounds it.
        "compact_sparse_sums": compact_sparse_sums,
        # These two match a value against another use of it, so equal nodes must be merged.
        "declare_softmaxes": declare_softmaxes,
        "overwrite_mutated_slices": overwrite_mutated_slices,
    }


def optimize(graph: Graph, targets: Targets) -> Graph:
    for graph_pass in passes_for(targets).values():
        graph = keep_writes_apart(graph, graph_pass(graph))
        if os.environ.get("FUSEWRIGHT_VERIFY"):
            verify(graph)
    return graph
