"""Declares the log-sum-exp in a softmax that is spelled out, as in every nvFuser program.

A precise exponential and a division for each element make a 16-bit kernel compute-bound, and only
a declared sum can be taken in the same sweep as its maximum.
"""

from __future__ import annotations

import torch

from fusewright import ops
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ir.rewrite import rewrite_with_origin
from fusewright.ops import elementwise as ew
from fusewright.ops.movement import restore


def declare_softmaxes(graph: Graph) -> Graph:
    exposed = {*graph.outputs, *(mutation.value for mutation in graph.mutations)}
    declared: dict[Node, ops.ExponentialSum] = {}  # By the node of the maximum.
    peak_of: dict[Node, Node] = {}  # For each exponential, and each of its readers.
    for node in graph.nodes:
        if (dims := _shifted_dims(node)) is None or (weights := node.results[0]) in exposed:
            continue
        # Tiny weights lose their last digits, which only the sum and the shares of it cannot show.
        shares = [x for x in graph.users[weights] if x.op != ops.ReduceDims(dims, "sum")]
        peak = _repeated(node.operands[0].node.operands[1]).node
        if peak not in declared and all(_is_share(x, weights, dims) for x in shares):
            exp = ew.softmax_exp if shares else ew.approximate_exp
            declared[peak] = ops.ExponentialSum(dims, exp.name)
            peak_of |= dict.fromkeys([node, *graph.users[weights]], peak)
    totals: dict[Node, Value] = {}

    def rule(node: Node, old: Node) -> Value | None:
        if old in declared:
            largest, totals[old] = declared[old].results(*node.operands)
            return largest
        if old not in peak_of or _applies(node, ew.mul):
            return None
        op = declared[peak_of[old]]
        if _applies(node, ew.div):
            weights, total = node.operands
            return weights * restore(1 / _repeated(total), op.dims, weights.shape)
        is_exponential = _applies(node, ew.exp)
        return ops.FUNCTIONS[op.exp](*node.operands) if is_exponential else totals[peak_of[old]]

    return rewrite_with_origin(graph, rule) if declared else graph


def _shifted_dims(node: Node) -> tuple[int, ...] | None:
    """The dims of the maximum, if `node` is `exp(x - max(x))` in float32."""
    if not _applies(node, ew.exp) or node.results[0].dtype is not torch.float32:
        return None
    if not _applies(difference := node.operands[0].node, ew.sub):
        return None
    x, peaks = difference.operands
    match _repeated(peaks).node:
        case Node(ops.ReduceDims(dims, "max"), [source]) if source is x:
            return dims if _runs_along(peaks, dims) else None
    return None


def _is_share(node: Node, weights: Value, dims: tuple[int, ...]) -> bool:
    """Whether `node` divides the weights by their sum, or multiplies them by its reciprocal."""
    others = [x for x in node.operands if x is not weights]
    if len(others) != 1 or not _runs_along(others[0], dims):
        return False
    factor = _repeated(others[0]).node
    if _applies(node, ew.mul) and _applies(factor, ew.div):
        numerator, total = _repeated(factor.operands[0]).node.op, factor.operands[1]
        if not isinstance(numerator, ops.Full) or numerator.value != 1:
            return False
        factor = _repeated(total).node
    elif not _applies(node, ew.div) or node.operands[0] is not weights:
        return False
    return factor.op == ops.ReduceDims(dims, "sum") and factor.operands[0] is weights


def _runs_along(value: Value, dims: tuple[int, ...]) -> bool:
    """Whether `value` repeats one element for each position of the other dims, in their order."""
    narrow = tuple(1 if dim in dims else size for dim, size in enumerate(value.shape))
    return isinstance(value.node.op, ops.Expand) and value.node.operands[0].shape == narrow


def _repeated(value: Value) -> Value:
    """What lies beneath an expand and a reshape."""
    for view in (ops.Expand, ops.Reshape):
        if isinstance(value.node.op, view):
            (value,) = value.node.operands
    return value


def _applies(node: Node, function: ops.Function) -> bool:
    return node.op == ops.Elementwise(function)
