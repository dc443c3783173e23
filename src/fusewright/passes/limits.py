"""The largest graphs that are compiled. Both limits are far above what real models need."""

from __future__ import annotations

from fusewright.errors import LimitError
from fusewright.ir.graph import Graph

MAX_NODES = 500_000
MAX_RANK = 32


def check_limits(graph: Graph) -> Graph:
    if len(graph.nodes) > MAX_NODES:
        raise LimitError(
            f"a graph of {len(graph.nodes):,} nodes is over the limit of {MAX_NODES:,}",
            hint="compile the body of a long loop, not the loop",
        )
    for node in graph.nodes:
        for result in node.results:
            if result.rank > MAX_RANK:
                raise LimitError(
                    f"a tensor of rank {result.rank} is over the limit of {MAX_RANK}",
                    at=node.source,
                    hint="merge dims that are always used together",
                )
    return graph
