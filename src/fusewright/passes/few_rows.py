"""Replaces library calls that are bound by reading their weights with ops that kernels compute.

Those are products with few rows, the same for experts, and attention for few queries. What is
known of a symbolic number of rows comes from the graph's `Require` nodes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from fusewright import ops
from fusewright.ir.dtypes import FLOATS, HALVES
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ir.rewrite import rewrite_with_origin
from fusewright.ir.symbolic import Int, at_most, hint, product, symbols
from fusewright.ir.target import Targets
from fusewright.ops import elementwise as ew
from fusewright.ops.boundary import unpinned
from fusewright.ops.constants import constant_of, origin_of
from fusewright.ops.contraction import transposed
from fusewright.ops.movement import resized

FEW_ROWS = 32
FEW_QUERIES = 16
LARGE_BYTES = 16 << 20
FEWEST_WEIGHTS = 4096
SHORTEST_SIDE = 16
"""A smaller product takes no longer than its launch, whoever makes it."""
CUDNN_FILL = -65504
"""What PyTorch adds to the scores that a bool mask hides, when it calls cuDNN."""
BEYOND_ANY_SCORE = 1e30

Bound = tuple[Int, int]
"""A size, and the most that it may be."""


def generate_few_rows(graph: Graph, targets: Targets) -> Graph:
    given = {(x.op.left, x.op.right) for x in graph.effects if isinstance(x.op, ops.Require)}

    def is_generated(node: Node) -> bool:
        if (bound := _bound(node, graph)) is None:
            return False
        target, dtype = targets(node.results[0].device), node.results[0].dtype
        is_slow = isinstance(node.op, ops.Contraction) and dtype in target.slow_products
        return target.generates_products and (is_slow or at_most(*bound) or bound in given)

    chosen = set(filter(is_generated, graph.nodes))

    def rule(node: Node, origin: Node) -> Sequence[Value] | None:
        if origin not in chosen:
            return None
        op, operands = node.op, list(map(unpinned, node.operands))
        if isinstance(op, ops.Contraction):
            return [op.as_sum(*operands)]
        assert isinstance(op, ops.DeclaredCall)
        found = _attention(op, *operands) if isinstance(op, ops.Attention) else _experts(*operands)
        # Other library calls, and the caller, still get the strides that were traced.
        strides = op.result_strides([x.type for x in node.results])[0]
        return [ops.materialize(found, strides), *node.results[1:]]

    return rewrite_with_origin(graph, rule) if chosen else graph


def open_bounds(graph: Graph) -> list[Bound]:
    """The bounds that decide what is generated, and that only the sizes of a call can settle."""
    bounds = (_bound(node, graph) for node in graph.nodes)
    return list({x: None for x in bounds if x and not at_most(*x) and not at_most(x[1] + 1, x[0])})


def _bound(node: Node, graph: Graph) -> Bound | None:
    """What must hold for `node` to be generated, if it can be."""
    op = node.op
    if not isinstance(op, ops.Contraction | ops.GroupedMatmul | ops.Attention):
        return None
    (a, b, *_), (result, *saved) = node.operands, node.results
    is_plain = result.dtype in (torch.float32, *HALVES)
    if not (is_plain and op.is_pure) or any(0 in x.shape for x in node.operands):
        return None
    if isinstance(op, ops.Attention):
        is_simple = a.rank == 4 and not any(graph.users[x] or x in graph.outputs for x in saved)
        return (a.shape[2], FEW_QUERIES) if is_simple and a.shape[0] == b.shape[0] else None
    if isinstance(op, ops.GroupedMatmul):
        # With more rows than experts, the library reads each expert once, and we would not.
        return (a.shape[0], max(FEW_ROWS, hint(b.shape[0]))) if b.rank == 3 else None
    if a.shape[-1] == 1:  # An outer product is elementwise work.
        return 0, FEW_ROWS
    rows, columns = product(a.shape[:-1]), result.shape[-1]
    if not op.is_linear:
        rows, columns = sorted(result.shape[-2:], key=lambda n: (hint(n), n != a.shape[-2]))
    if result.rank > 2 and not op.is_linear and symbols(columns) & symbols(a.shape[-1]):
        return None  # Both sides of such scores grow with a length, through many size classes.
    sides = hint(columns), hint(a.shape[-1])
    is_large = min(sides) >= SHORTEST_SIDE and math.prod(sides) >= FEWEST_WEIGHTS
    weights = a if not op.is_linear and rows != a.shape[-2] else b
    return (rows, _most_rows(weights, a.shape[-1])) if is_large else None


def _most_rows(weights: Value, depth: Int) -> int:
    """Every tile reads all the rows, which for many of them costs more than fusing saves.

    That does not hold for weights that are computed, since a library would need them built first.
    """
    while isinstance(weights.node.op, ops.View):
        weights = weights.node.operands[0]
    if not isinstance(weights.node.op, ops.Input | ops.Weight):
        return FEW_ROWS
    if weights.dtype is torch.float32 and hint(depth) % 4:
        return FEW_ROWS // 8
    return FEW_ROWS if weights.type.typical_bytes < LARGE_BYTES else FEW_ROWS // 2


def _experts(rows: Value, weights: Value, ends: Value) -> Value:
    """Each row is a product of its own, with the weights of the group that it lies in."""
    shape = (rows.shape[0], *ends.shape)
    has_ended = ew.le(ops.cast(ends, torch.int64), ops.iota(shape, 0, rows.device))
    expert = ew.minimum(ops.reduce("sum", ops.cast(has_ended, torch.int64), [1]), shape[1] - 1)
    chosen = transposed(ops.gather(weights, [expert], [0]))
    total = ops.DotProducts("grouped_matmul")(ops.unsqueeze(rows, [1]), chosen)
    return ops.cast(ops.reshape(total, (shape[0], weights.shape[2])), rows.dtype)


def _attention(op: ops.Attention, q: Value, k: Value, v: Value, *masks: Value) -> Value:
    """Two products with a softmax between them. Keys that no query sees are not read."""
    k, v = (_for_each_head(x, q.shape[1]) for x in (k, v))
    k, v = resized(k, (*k.shape[:3], q.shape[3])), resized(v, (*k.shape[:3], v.shape[3]))
    biases = [_bias(mask, (*q.shape[:3], k.shape[2])) for mask in masks]
    if op.causal:
        query, key = (ops.iota((q.shape[2], k.shape[2]), dim, q.device) for dim in (0, 1))
        shift = k.shape[2] - q.shape[2] if op.bottom_right else 0
        biases.append(_bias(ew.le(key, query + shift), (1, 1, *query.shape)))
    if biases:
        # All layers share this mask, so it is worked out once.
        is_seen = ~_is_hidden(sum(biases[1:], biases[0]), masks)
        is_seen = ops.unsqueeze(ops.Boundary()(ops.reduce("max", is_seen, [2])), [3])
        k, v = (ops.ReadWhere()(ops.expand(is_seen, x.shape), x) for x in (k, v))
    scores = ops.DotProducts("attention")(q, k)
    width = ops.full((), q.shape[3], scores.dtype, q.device)
    scores *= ew.rsqrt(width) if op.scale is None else op.scale
    scores = ops.materialize(sum(biases, scores))
    peak = ops.unsqueeze(ops.reduce("max", scores, [3]), [3])
    # A query that sees no key gives zeros, as PyTorch's kernels do.
    weights = ew.softmax_exp(scores - ops.where(ew.eq(peak, -math.inf), 0, peak))
    total = ops.unsqueeze(ops.reduce("sum", weights, [3]), [3])
    mixed = ops.DotProducts("attention")(ops.cast(weights, v.dtype), transposed(v))
    return ops.cast(mixed / ops.where(ew.eq(total, 0), 1, total), q.dtype)


def _is_hidden(bias: Value, masks: Sequence[Value]) -> Value:
    """Where a key has no weight, whatever its score.

    A finite bias hides a key only if another key of the same query has a far higher one. PyTorch
    turns a bool mask into a finite bias for cuDNN, and many models mask with the lowest float.
    """
    fills = [_fill_of(mask) for mask in masks]
    is_hidden = ew.eq(bias, -math.inf)
    if all(fill == -math.inf for fill in fills):
        return is_hidden
    gap = -CUDNN_FILL / 2 if max(fills, default=0) <= CUDNN_FILL else BEYOND_ANY_SCORE
    return is_hidden | ew.ge(ops.unsqueeze(ops.reduce("max", bias, [3]), [3]) - bias, gap)


def _fill_of(mask: Value) -> float:
    """The constant that the mask adds to the scores that it hides, or 0 if there is none."""
    mask = origin_of(mask)
    # PyTorch pads a mask's rows to align them.
    while isinstance(mask.node.op, ops.Pad | ops.Cast) and mask.node.operands[0].dtype in FLOATS:
        mask = origin_of(mask.node.operands[0])
    if mask.dtype is torch.bool:
        return -math.inf
    choices = mask.node.operands[1:] if isinstance(mask.node.op, ops.Where) else ()
    values = [constant_of(x) for x in choices]
    return min(x or 0 for x in values) if 0 in values else 0


def _for_each_head(x: Value, heads: Int) -> Value:
    """`x` with a head for each query head, as a view.

    Fusion later finds the query heads that share keys, and makes them rows of one product.
    """
    batch, own, *rest = x.shape
    if own == heads:
        return x
    runs = ops.expand(ops.unsqueeze(x, [2]), (batch, own, heads // own, *rest))
    return ops.reshape(runs, (batch, heads, *rest))


def _bias(mask: Value, scores: Sequence[Int]) -> Value:
    """What a mask adds to the scores, with size 1 in the dims that it is only stretched over."""
    while isinstance(mask.node.op, ops.Expand):
        mask = unpinned(mask.node.operands[0])
    mask = ops.reshape(mask, (*[1] * (4 - mask.rank), *mask.shape))
    mask = resized(
        mask, [1 if n == 1 else full for n, full in zip(mask.shape, scores, strict=True)]
    )
    if mask.dtype is torch.bool:
        return ops.where(mask, ops.full((), 0, torch.float32, mask.device), -math.inf)
    return ops.cast(mask, torch.float32)
