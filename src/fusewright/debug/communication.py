"""Recognises the collectives among a plan's calls: ours, and PyTorch's functional ones."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from fusewright import ops
from fusewright.ir.graph import HOST, Node, Source, Value
from fusewright.ir.symbolic import Symbol, evaluate, product, symbols
from fusewright.ops.collectives import Collective, Wait

_NAMESPACES = ("_c10d_functional", "_c10d_functional_autograd", "c10d_functional", "_dtensor")
_PATTERNS = {
    "all_gather": "all_gather",
    "all_reduce": "all_reduce",
    "all_to_all": "all_to_all",
    "broadcast": "broadcast",
    "reduce_scatter": "reduce_scatter",
    "shard_dim_alltoall": "all_to_all",
    "batch_p2p": "send_receive",
    "isend": "send_receive",
    "irecv": "send_receive",
}
"""By how the name of PyTorch's operator begins."""


@dataclass(frozen=True)
class CollectiveReport:
    op: str
    bytes: int
    """Of this rank's operands or of its results, whichever are larger."""
    location: Source | None


def _operator(node: Node) -> str:
    namespace, _, name = node.op.name.partition(".")
    return name if isinstance(node.op, ops.TorchCall) and namespace in _NAMESPACES else ""


def is_wait(node: Node) -> bool:
    return isinstance(node.op, Wait) or _operator(node).startswith(("wait_", "_wrap_tensor"))


def collective_report(node: Node, sizes: Mapping[Symbol, int]) -> CollectiveReport | None:
    """Sizes that data decide are guessed."""
    found = [pattern for start, pattern in _PATTERNS.items() if _operator(node).startswith(start)]
    if not (found or isinstance(node.op, Collective)):
        return None

    def size_of(value: Value) -> int:
        count = product(value.shape)
        known = {s: sizes.get(s, s.hint) for s in symbols(count)}
        return 0 if value.device == HOST else evaluate(count, known) * value.dtype.itemsize

    size = max(sum(map(size_of, side)) for side in (node.operands, node.results))
    return CollectiveReport(found[0] if found else node.op.name, size, node.source)
