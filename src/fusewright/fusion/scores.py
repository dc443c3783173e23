"""Lowers a score function or a mask to scalars, in a form that is cheap for each score."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch

from fusewright import ops
from fusewright.fusion.lowering import StatementBuilder, Window
from fusewright.ir import scalar
from fusewright.ir.fragments import with_sizes
from fusewright.ir.graph import Graph, Value
from fusewright.ir.layout import Index
from fusewright.ir.scalar import TRUE, Apply, Constant, Position, Scalar
from fusewright.ir.symbolic import Int, Symbol, substitute
from fusewright.ir.target import Target
from fusewright.ops.binding import bindings

SMALL_INTEGER = 1 << 24
"""Constants under this become part of an index. A larger one may be meant to overflow."""
MODERATE = 2.0**-40, 2.0**40
"""Factors in this range can be multiplied together, or inverted, with no overflow."""


def lower_function(
    graph: Graph,
    scalars: Sequence[Scalar],
    captured: Sequence[tuple[Value, Window]],
    target: Target,
) -> Scalar:
    """The first output of a subgraph of FlexAttention."""
    graph = with_sizes(graph, _outer_sizes(graph.inputs[len(scalars) :], captured))
    windows = dict(zip(graph.inputs[len(scalars) :], (x for _, x in captured), strict=True))
    lowering = _FunctionBuilder(windows, itertools.count(), target)
    lowering.given = dict(zip(graph.inputs, scalars, strict=False))
    root = lowering.element(graph.outputs[0], ())
    return scalar.transform([root], _cheaper)[root]


def without_factor(x: Scalar) -> tuple[Scalar, float]:
    """`x` as another value times a positive constant."""
    match x:
        case Apply("mul", [inner, Constant() as factor]) if _is_moderate(factor.value):
            return (inner, factor.value) if factor.value > 0 else (x, 1)
    return x, 1


class _FunctionBuilder(StatementBuilder):
    given: dict[Value, Scalar]

    def element(self, value: Value, index: Index, mask: Scalar = TRUE) -> Scalar:
        if isinstance(value.node.op, ops.Size):
            return scalar.position(value.node.op.size)
        return self.given.get(value) or super().element(value, index, mask)


def _outer_sizes(
    inputs: Sequence[Value], captured: Sequence[tuple[Value, Window]]
) -> dict[Symbol, Int]:
    """A subgraph has symbols of its own, which its inputs bind."""
    outer, sizes = dict(zip(inputs, captured, strict=True)), dict[Symbol, Int]()
    for binding in bindings([x.node for x in inputs]):
        measure = binding.measure
        value, window = outer[measure.value]
        if isinstance(value.node.op, ops.Size):
            measured = value.node.op.size
        else:
            measured = (value.shape if measure.kind == "size" else window.strides)[measure.dim]
        sizes[binding.symbol] = (measured - substitute(binding.offset, sizes)) // binding.scale
    return sizes


def _cheaper(node: Scalar) -> Scalar | None:
    if not isinstance(node, Apply):
        return None
    if node.dtype is torch.float32:
        return _fewer_roundings(node)
    # As indices, positions are narrow integers, and neighbouring scores differ by constants.
    indices = [x for x in map(_as_index, node.operands) if x is not None]
    match node.function, indices:
        case "add", [a, b]:
            return scalar.position(a + b)
        case "sub", [a, b]:
            return scalar.position(a - b)
        case "lt" | "le", [a, b]:
            return scalar.negative(a - b - (node.function == "le"))
        case "gt" | "ge", [a, b]:
            return scalar.negative(b - a - (node.function == "ge"))
    return None


def _as_index(x: Scalar) -> Int | None:
    if isinstance(x, Constant) and x.dtype is torch.int64 and abs(x.value) < SMALL_INTEGER:
        return int(x.value)
    return x.index if isinstance(x, Position) and not x.operands else None


def _fewer_roundings(node: Apply) -> Scalar | None:
    """These change last bits of float32, far below the rounding of the weights to 16 bits."""
    match node:
        case Apply("div", [x, Constant() as divisor]) if _is_moderate(divisor.value):
            return _scaled(x, 1 / divisor.value)
        case Apply("mul", [x, Constant() as factor] | [Constant() as factor, x]):
            return _scaled(x, factor.value) if _is_moderate(factor.value) else None
        case Apply("add", [Apply("mul", [a, b]), c] | [c, Apply("mul", [a, b])]):
            return scalar.apply("fma", a, b, c)
    return None


def _scaled(x: Scalar, factor: float) -> Scalar:
    inner, earlier = without_factor(x)
    return inner * (earlier * factor)


def _is_moderate(x: float) -> bool:
    return math.isfinite(x) and MODERATE[0] < abs(x) < MODERATE[1]
