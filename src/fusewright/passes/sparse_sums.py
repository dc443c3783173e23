"""Sums rows that are scattered into a large 16-bit table in a small float32 buffer.

The gradient of an embedding adds a few thousand rows into a table of a hundred thousand. The sums
need float32, and a whole table of it would be cleared, written and read once more to be rounded.
"""

from __future__ import annotations

import torch

from fusewright import ops
from fusewright.ir.dtypes import HALVES
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ir.rewrite import rewrite_with_origin
from fusewright.ir.symbolic import at_most, hint, product
from fusewright.ops import elementwise as ew
from fusewright.ops.masked import MaskedGather

FEWEST_ELEMENTS = 1 << 22
"""A smaller table stays in the cache, and costs less than the kernels that assign the slots."""
SHORTEST_ROW = 16


def compact_sparse_sums(graph: Graph) -> Graph:
    sparse = {node for node in graph.nodes if _is_sparse_sum(node, graph)}
    if not sparse:
        return graph
    return rewrite_with_origin(graph, lambda node, old: _compacted(node) if old in sparse else None)


def _is_sparse_sum(node: Node, graph: Graph) -> bool:
    if not isinstance(op := node.op, ops.Scatter) or op.mode != "add" or len(op.dims) != 1:
        return False
    (base, _, index), users = node.operands, graph.users[node.results[0]]
    count, rows, elements = product(index.shape), base.shape[op.dims[0]], product(base.shape)
    is_rounded = all(isinstance(x.op, ops.Cast) and x.results[0].dtype in HALVES for x in users)
    return (
        base.dtype is torch.float32
        and isinstance(base.node.op, ops.Full | ops.Cast)
        and is_rounded
        and node.results[0] not in graph.outputs
        and at_most(1, count)
        and 2 * hint(count) <= hint(rows)
        and hint(elements) >= max(FEWEST_ELEMENTS, SHORTEST_ROW * hint(rows))
    )


def _compacted(node: Node) -> Value:
    """Of the terms that go to one row, any one lends its position as the slot of their sum."""
    op = node.op
    assert isinstance(op, ops.Scatter)
    (base, terms, index), (dim,) = node.operands, op.dims
    count, rest = product(index.shape), terms.shape[index.rank :]
    positions = ops.reshape(ops.iota([count], 0, base.device), index.shape)
    unused = ops.full(base.shape[dim : dim + 1], -1, positions.dtype, base.device)
    slots = ops.scatter(unused, positions, [index], [0], wrap=op.wrap)
    zeros = ops.full((count, *rest), 0, base.dtype, base.device)
    own = ops.gather(slots, [index], [0], wrap=op.wrap)
    sums = ops.scatter(zeros, terms, [own], [0], mode="add")
    is_used = ew.ge(slots, 0)
    order = [*range(1, dim + 1), 0, *range(dim + 1, base.rank)]
    added = base + ops.permute(MaskedGather()(sums, is_used, slots), order)
    return ops.where(ops.reshape(is_used, (*is_used.shape, *[1] * len(rest[dim:]))), added, base)
