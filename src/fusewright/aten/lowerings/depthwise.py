"""Depthwise convolution and its gradients. Every other convolution stays a call of the library."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import fx

from fusewright import ops
from fusewright.aten.calls import laid_out
from fusewright.aten.lowering import Call, Unsupported, lowers
from fusewright.aten.operands import resized
from fusewright.ir.graph import Value
from fusewright.ir.layout import Shape
from fusewright.ir.symbolic import Int, at_most, exact_quotient, product
from fusewright.ops.calls import aten_call, per_dim
from fusewright.ops.windows import Sliding

MOST_TAPS_ON_THE_CPU = 9
"""Each tap is a load, where oneDNN keeps filters and pixels in registers."""
MOST_SUMMED_TAPS = 25
"""The gradient of the filters keeps one running sum for each tap in registers."""


def is_generated(op: ops.DepthwiseConvolution, x: Value) -> bool:
    """Whether kernels compute this depthwise convolution of `x`, and the gradient of `x`."""
    if x.device.type == "cpu" and not at_most(product(op.kernel), MOST_TAPS_ON_THE_CPU):
        return False
    # With one channel it is a plain convolution, which a few more filters make a matrix product.
    return op.is_unrolled and op.multiplier <= (3 if x.shape[1] == 1 else 8)


def is_weight_gradient_generated(op: ops.DepthwiseConvolution, x: Value) -> bool:
    return at_most(product(op.kernel), MOST_SUMMED_TAPS)


def _depthwise(x: Value, weight: Value, counts: Shape, *geometry: Any) -> ops.DepthwiseConvolution:
    """`geometry` is the last arguments of `aten.convolution`."""
    *fields, transposed, _, groups = geometry
    multiplier = exact_quotient(weight.shape[0], x.shape[1])
    is_depthwise = groups == x.shape[1] and not transposed and isinstance(multiplier, int)
    is_plain = x.rank == weight.rank and x.dtype is weight.dtype and x.dtype.is_floating_point
    if not (is_depthwise and is_plain) or 0 in (*x.shape, *weight.shape, *counts):
        raise Unsupported
    assert isinstance(multiplier, int)
    each = (per_dim(field, len(counts)) for field in fields)
    windows = tuple(map(Sliding, x.shape[2:], counts, weight.shape[2:], *each))
    op = ops.DepthwiseConvolution(windows, multiplier)
    if not is_generated(op, x):
        raise Unsupported
    return op


@lowers("convolution")
def convolution(call: Call, x: Value, weight: Value, bias: Value | None, *geometry: Any) -> Value:
    op = _depthwise(x, weight, call.shape[2:], *geometry)
    if bias is None:
        return op(x, weight)
    if bias.dtype is not x.dtype or bias.shape != weight.shape[:1]:
        raise Unsupported
    return op(x, weight, bias)


@lowers("convolution_backward")
def convolution_backward(
    call: Call, grad: Value, x: Value, weight: Value, bias_shape: Sequence[Int] | None, *rest: Any
) -> list[Value | None]:
    *geometry, (wants_x, wants_weight, wants_bias) = rest
    op = _depthwise(x, weight, grad.shape[2:], *geometry)
    of_x = ops.DepthwiseInputGradient(op.windows, op.multiplier)
    if grad.dtype is not x.dtype or not of_x.is_unrolled:
        raise Unsupported
    sized = resized(grad, (x.shape[0], weight.shape[0], *op.counts))
    of_weight = None
    if wants_weight and is_weight_gradient_generated(op, x):
        of_weight = ops.DepthwiseWeightGradient(op.windows, op.multiplier)(sized, x)
    elif wants_weight:
        of_weight = _weight_gradient_from_library(call, op, grad, x, weight)
    return [
        of_x(sized, weight) if wants_x else None,
        of_weight,
        ops.reduce("sum", grad, [0, *range(2, grad.rank)]) if wants_bias else None,
    ]


def _weight_gradient_from_library(call: Call, op: ops.DepthwiseConvolution, *given: Value) -> Value:
    sources = (source for source in call.node.args if isinstance(source, fx.Node))
    operands = map(laid_out, given, map(call.context.strides_of, sources))
    arguments = [*operands, None, *op.geometry(given[1].shape[1]), (False, True, False)]
    strides = tuple(map(call.context.size, call.node.meta["val"][1].stride()))
    return aten_call(call.node.target, arguments, None, call.result(1), strides=[strides])[0]
