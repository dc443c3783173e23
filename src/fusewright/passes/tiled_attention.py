"""Chooses the attention that runs in generated tiles: FlexAttention, masked and causal."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from fusewright import ops
from fusewright.ir.dtypes import HALVES, KERNEL_DTYPES
from fusewright.ir.graph import HOST, Graph, Node, Value
from fusewright.ir.layout import Shape, memory_order
from fusewright.ir.rewrite import rewrite_with_origin
from fusewright.ir.symbolic import at_most, ceil_divide, hint, product, symbol
from fusewright.ir.target import Targets
from fusewright.ops import elementwise as ew
from fusewright.ops.boundary import unpinned
from fusewright.ops.constants import constant_of
from fusewright.ops.flex_attention import FlexAttention, FlexAttentionBackward
from fusewright.ops.movement import resized
from fusewright.ops.tiled_attention import LISTS, TILE, TiledAttention
from fusewright.passes.capture_gradients import capture_gradient, capture_terms
from fusewright.passes.composites import expand_composites
from fusewright.passes.simplify import simplify
from fusewright.passes.tile_lists import (
    causal_kinds,
    kinds_of_bias,
    kinds_of_blocks,
    kinds_of_tiles,
    lists_of,
)

WIDTHS = range(32, 257, 8)
"""Of a head. The copy engine needs rows that are multiples of 16 bytes."""
MOST_NODES = 120
"""In a score function or a mask. Each is written out for every score that a thread holds."""
SHORTEST_MASKED = 4 * TILE
"""With fewer queries or keys, too few tiles are empty or full to repay the marking of them."""
WIDEST_CAUSAL = 128
"""For wider heads, and in the forward pass, the library's causal kernels are as fast as ours."""
FEWEST_CAUSAL_JOBS = 1.4
"""Tiles of keys for each block. A block takes one through all its heads, so few leave some idle."""


def generate_attention(graph: Graph, targets: Targets) -> Graph:
    kinds = FlexAttention | FlexAttentionBackward | ops.Attention | ops.AttentionBackward
    chosen = {
        x
        for x in graph.nodes
        if isinstance(x.op, kinds) and targets(x.operands[0].device).tile_blocks and _fits(x)
    }
    checks: list[Node] = []

    def rule(node: Node, origin: Node) -> Sequence[Value] | None:
        if origin not in chosen:
            return None
        if isinstance(node.op, FlexAttention | FlexAttentionBackward):
            return _flex(node.op, node.operands, checks)
        is_used = [bool(graph.users[x]) or x in graph.outputs for x in origin.results]
        return _in_tiles(node, is_used, targets(node.operands[0].device).tile_blocks)

    if not chosen:
        return graph
    rewritten = rewrite_with_origin(graph, rule)
    return replace(rewritten, effects=(*rewritten.effects, *checks))


def _fits(node: Node) -> bool:
    q, k, v = tensors = node.operands[:3]
    return (
        node.op.is_pure
        and all(x.rank == 4 and x.dtype is q.dtype for x in tensors)
        and all(at_most(1, size) for x in tensors for size in x.shape)
        and q.dtype in HALVES
        and all(isinstance(x.shape[3], int) and x.shape[3] in WIDTHS for x in tensors)
        and q.shape[0] == k.shape[0]
        and k.shape[:3] == v.shape[:3]
    )


def _flex(
    op: FlexAttention | FlexAttentionBackward, operands: Sequence[Value], checks: list[Node]
) -> Sequence[Value] | None:
    terms = capture_terms(op, operands) if isinstance(op, FlexAttentionBackward) else []
    if terms is None or not (functions := _functions(op, *(x.function for x in terms))):
        return None
    (q, k, *_), given, captured = op.grouped(operands)
    lengths, is_backward = (q.shape[2], k.shape[2]), isinstance(op, FlexAttentionBackward)
    blocks, lists = [], list(given)
    if op.block is not None:
        rows, columns = map(ceil_divide, lengths, op.block)
        needed = [*[rows] * LISTS, *[columns] * LISTS * is_backward]
        is_short = any(at_most(x.shape[2] + 1, columns) for x in given[LISTS:])
        if op.block != (TILE, TILE) or len(given) != len(needed) or is_short:
            given = given[:LISTS]
            blocks = [kinds_of_blocks(given, lengths, op.block)]
            lists = _lists(kinds_of_tiles(blocks[0], lengths, op.block), is_backward)
        # Kernels read the lists unchecked, and PyTorch does not check their lengths either.
        problem = "flex_attention: the block mask is too small for the rows of blocks"
        for pair in dict.fromkeys(zip(needed, (x.shape[2] for x in given), strict=False)):
            checks += [] if at_most(*pair) else [ops.Require(*pair, False, problem)().node]
    learned: Sequence[int] = ()
    if isinstance(op, FlexAttentionBackward):
        learned, op = op.learned, replace(op, joint=functions[2], learned=())
    summed = tuple(x.is_summed for x in terms)
    tiled = TiledAttention(op, functions, len(operands), has_kinds=bool(blocks), terms=summed)
    found = tiled.results(*operands, *blocks, *lists)
    return [*found[:3], *(capture_gradient(x, captured, terms, found[3:]) for x in learned)]


def _lists(kinds: Value, is_backward: bool) -> list[Value]:
    by_column = lists_of(ops.permute(kinds, [0, 1, 3, 2])) if is_backward else []
    return [*lists_of(kinds), *by_column]


def _functions(op: FlexAttention | FlexAttentionBackward, *terms: Graph) -> tuple[Graph, ...]:
    """Nothing if one of the subgraphs cannot be computed where a score is."""
    given = [op.score, op.mask]
    if isinstance(op, FlexAttentionBackward):
        given += [Graph(op.joint.inputs, op.joint.outputs[:1]), *terms]
    graphs = tuple(simplify(expand_composites(graph)) for graph in given)

    def is_inlined(node: Node) -> bool:
        is_map = isinstance(node.op, ops.Map | ops.Input | ops.Size)
        return is_map and node.results[0].dtype in KERNEL_DTYPES

    fit = all(len(x.nodes) <= MOST_NODES and all(map(is_inlined, x.nodes)) for x in graphs)
    return graphs if fit else ()


@dataclass(frozen=True)
class _Masking:
    """How scores are hidden, in the terms of FlexAttention."""

    score: Graph
    mask: Graph
    joint: Graph
    kinds: Value
    bias: tuple[Value, ...] = ()
    """The tensor that the score function reads, if there is one."""


def _in_tiles(node: Node, is_used: Sequence[bool], blocks: int) -> Sequence[Value] | None:
    """Either pass can be generated without the other, since both keep PyTorch's log-sum-exp."""
    op = node.op
    assert isinstance(op, ops.Attention | ops.AttentionBackward)
    is_backward = isinstance(op, ops.AttentionBackward)
    end = 3 + op.masks if isinstance(op, ops.AttentionBackward) else None
    q, k, v, *masks = map(unpinned, node.operands[:end])
    is_masked_once = len(masks) == (0 if op.causal else 1)
    if op.call is None or op.dropout or not is_masked_once or (is_backward and any(is_used[3:])):
        return None
    if min(hint(q.shape[2]), hint(k.shape[2])) < SHORTEST_MASKED:
        return None
    if not (masking := _by_bias(q, k, *masks) if masks else _causal(op, q, k, v, blocks)):
        return None
    scale = 1 / math.sqrt(hint(q.shape[3])) if op.scale is None else op.scale
    fields = masking.score, masking.mask, scale, None
    orders = tuple(map(memory_order, op.call.strides[:3]))
    flex: FlexAttention | FlexAttentionBackward = FlexAttention(*fields, orders[:1])
    own = [q, k, v]
    if is_backward:
        flex = FlexAttentionBackward(*fields, orders, masking.joint, ())
        grad, output, lse, *_ = map(unpinned, node.operands[3 + len(masks) :])
        own += _rows(grad, output, lse, (*q.shape[:3], v.shape[3]))
    own += masking.bias
    tiled = TiledAttention(flex, _functions(flex), len(own), is_flex=False, adds_bias=bool(masks))
    found = list(tiled.results(*own, *_lists(masking.kinds, is_backward)))
    if not is_backward:
        found[1:] = [_as_saved(found[1], node.results[1].shape)] if is_used[1] else []
    return _as_results(op.call, node, found, is_used)


def _causal(
    op: ops.Attention | ops.AttentionBackward, q: Value, k: Value, v: Value, blocks: int
) -> _Masking | None:
    is_narrow = at_most(q.shape[3], WIDEST_CAUSAL) and at_most(v.shape[3], WIDEST_CAUSAL)
    is_shifted = op.bottom_right and q.shape[2] != k.shape[2]
    is_spread = hint(product(k.shape[:3])) >= FEWEST_CAUSAL_JOBS * blocks * TILE
    if not (isinstance(op, ops.AttentionBackward) and is_narrow and is_spread) or is_shifted:
        return None
    inputs = score, grad, _, _, query, key = _score_inputs(q.device)
    unchanged, mask, joint = (Graph(inputs, (x,)) for x in (score, ew.le(key, query), grad))
    return _Masking(unchanged, mask, joint, causal_kinds((q.shape[2], k.shape[2]), q.device))


def _by_bias(q: Value, k: Value, mask: Value) -> _Masking | None:
    if mask.rank > 4 or mask.dtype is torch.bool:
        return None
    source, as_bias = _source_of(mask)
    source = ops.reshape(source, (*[1] * (4 - source.rank), *source.shape))
    # A bias for each head, such as a table of positions, is seldom zero over a whole tile.
    if source.shape[1] != 1:
        return None
    scores = zip(source.shape, (*q.shape[:3], k.shape[2]), strict=True)
    source = resized(source, [1 if own == 1 else whole for own, whole in scores])
    kinds = kinds_of_bias(as_bias(source), (q.shape[2], k.shape[2]))
    return _Masking(*_subgraphs(source, as_bias), kinds, (source,))


def _score_inputs(device: torch.device) -> tuple[Value, ...]:
    """A score, its gradient, and its batch, head, query and key."""
    kinds = [torch.float32] * 2 + [torch.int64] * 4
    return tuple(ops.tensor_input("scalar", (), dtype, device) for dtype in kinds)


def _source_of(mask: Value) -> tuple[Value, Callable[[Value], Value]]:
    """The smallest tensor that the bias is made from, element by element, and how it is made."""
    mask = unpinned(mask)
    match mask.node:
        case Node(ops.Expand(), [x]):
            return _source_of(x)
        case Node(ops.Cast() | ops.Elementwise(ew.bitwise_not) as op, [x]):
            source, inner = _source_of(x)
            return source, lambda y: op(inner(y))
        case Node(ops.Where(), [x, *choices]):
            shown, hidden = map(constant_of, choices)
            if shown is not None and hidden is not None:
                source, inner = _source_of(x)
                chosen = ops.full((), shown, mask.dtype, mask.device)
                return source, lambda y: ops.where(inner(y), chosen, hidden)
    return mask, lambda y: y


def _subgraphs(source: Value, as_bias: Callable[[Value], Value]) -> tuple[Graph, Graph, Graph]:
    """The score function, the mask and the gradient of FlexAttention that adds this bias."""
    device, (score, grad, *index) = source.device, _score_inputs(source.device)
    shape = [n if isinstance(n, int) else symbol(f"mask{i}", 1) for i, n in enumerate(source.shape)]
    table = ops.tensor_input("mask", shape, source.dtype, device)
    places = [ops.full_like(i, 0) if n == 1 else i for i, n in zip(index, shape, strict=True)]
    bias = ops.cast(as_bias(ops.gather(table, places, range(4))), score.dtype)
    inputs, is_seen = (score, grad, *index, table), ops.full((), True, torch.bool, device)
    return Graph(inputs, (score + bias,)), Graph(inputs, (is_seen,)), Graph(inputs, (grad,))


def _rows(grad: Value, output: Value, lse: Value, shape: Shape) -> list[Value]:
    """The output's gradient, the log-sum-exp and `delta`."""
    grad, output = resized(grad, shape), resized(output, shape)
    lse = resized(ops.reshape(lse, lse.shape[:3]), shape[:3])
    return [grad, lse, ops.reduce("sum", ops.widen(output) * ops.widen(grad), [3])]


def _as_saved(lse: Value, shape: Shape) -> Value:
    """One of PyTorch's kernels pads each head's rows, and another adds a dim."""
    if (extra := shape[2] - lse.shape[2]) != 0:
        lse = ops.pad(lse, (0, 0, 0), (0, 0, extra), math.inf)
    return ops.reshape(lse, shape)


def _as_results(
    call: ops.TorchCall, node: Node, found: Sequence[Value], is_used: Sequence[bool]
) -> Sequence[Value] | None:
    """The results after `found` are sizes, and random seeds that nothing reads without dropout."""
    results = list(node.results)
    for number, old in enumerate(node.results):
        if is_used[number] and old.device == HOST:
            if (size := call.returns[number].size) is None:
                return None
            results[number] = ops.Size(size)()
        elif is_used[number]:
            new = found[number] if number < len(found) else ops.full_like(old, 0)
            results[number] = ops.materialize(resized(new, old.shape), call.strides[number])
    return results
