"""Loss functions and their gradients."""

from __future__ import annotations

import torch

from fusewright import ops
from fusewright.aten.lowering import Call, lowers
from fusewright.aten.lowerings.activations import log_sigmoid
from fusewright.aten.lowerings.reductions import mean_over
from fusewright.aten.operands import as_tensor, common_shape, promote, resized
from fusewright.ir.graph import Value
from fusewright.ir.symbolic import Int, product
from fusewright.ops import elementwise as ew

NONE, MEAN, SUM = range(3)
"""ATen's numbers for the ways to reduce a loss."""


def _reduced(losses: Value, reduction: int) -> Value:
    if reduction == NONE:
        return losses
    dims = range(losses.rank)
    return mean_over(losses, dims) if reduction == MEAN else ops.reduce("sum", losses, dims)


def _wide(call: Call, *operands: Value) -> list[Value]:
    return promote(operands, call.type.with_shape(common_shape(operands)), wide=True)


def _class_weights(
    x: Value, target: Value, weight: Value | None, ignored: Int
) -> tuple[Value, Value, Value]:
    """Whether each sample counts, a class for it that is safe to look up, and its weight."""
    target = ops.cast(target, torch.int64)
    target = (
        resized(target, (*x.shape[:1], *x.shape[2:])) if x.rank > 1 else ops.reshape(target, ())
    )
    counts = ew.ne(target, ignored)
    target = ops.where(counts, target, 0)
    if weight is None:
        return counts, target, ops.cast(counts, x.dtype)
    return (
        counts,
        target,
        ops.where(counts, ops.cast(ops.gather(weight, [target], [0]), x.dtype), 0),
    )


@lowers("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(
    call: Call, x: Value, target: Value, weight: Value | None, reduction: int, ignored: Int
) -> tuple[Value, Value]:
    x = ops.widen(x)
    counts, target, weights = _class_weights(x, target, weight, ignored)
    indices = [ops.iota(target.shape, dim, x.device) for dim in range(target.rank)]
    indices.insert(1, target)
    losses = ops.where(counts, -ops.gather(x, indices, range(x.rank)) * weights, 0)
    if reduction == NONE and x.rank > 1:
        return losses, as_tensor(0, call.result(1))
    total, total_weight = _reduced(losses, SUM), _reduced(weights, SUM)
    return total / total_weight if reduction == MEAN else total, total_weight


@lowers("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    call: Call,
    grad: Value,
    x: Value,
    target: Value,
    weight: Value | None,
    reduction: int,
    ignored: Int,
    total_weight: Value,
) -> Value:
    x, classes = ops.widen(x), min(x.rank - 1, 1)
    counts, target, weights = _class_weights(x, target, weight, ignored)
    grad = as_tensor(grad if target.rank else ops.reshape(grad, ()), weights.type)
    grad = grad / as_tensor(total_weight, grad.type) if reduction == MEAN else grad
    hit = ew.eq(ops.iota(x.shape, classes, x.device), ops.unsqueeze(target, [classes]))
    return ops.where(hit, ops.unsqueeze(ops.where(counts, -grad * weights, 0), [classes]), 0)


@lowers("mse_loss")
def mse_loss(call: Call, x: Value, target: Value, reduction: int = MEAN) -> Value:
    gap = ew.sub(*_wide(call, x, target))
    return _reduced(gap * gap, reduction)


def _per_element(grad: Value, reduction: int) -> Value:
    return grad / product(grad.shape) if reduction == MEAN else grad


@lowers("mse_loss_backward")
def mse_loss_backward(call: Call, grad: Value, x: Value, target: Value, reduction: int) -> Value:
    grad, x, target = _wide(call, grad, x, target)
    return (x - target) * _per_element(grad * 2, reduction)


@lowers("huber_loss")
def huber_loss(
    call: Call, x: Value, target: Value, reduction: int = MEAN, delta: float = 1
) -> Value:
    gap = ew.abs(ew.sub(*_wide(call, x, target)))
    losses = ops.where(ew.lt(gap, delta), gap * gap * 0.5, (gap - 0.5 * delta) * delta)
    return _reduced(losses, reduction)


@lowers("huber_loss_backward")
def huber_loss_backward(
    call: Call, grad: Value, x: Value, target: Value, reduction: int, delta: float
) -> Value:
    grad, x, target = _wide(call, grad, x, target)
    return ew.minimum(ew.maximum(x - target, -delta), delta) * _per_element(grad, reduction)


@lowers("smooth_l1_loss")
def smooth_l1_loss(
    call: Call, x: Value, target: Value, reduction: int = MEAN, beta: float = 1
) -> Value:
    gap = ew.abs(ew.sub(*_wide(call, x, target)))
    return _reduced(
        ops.where(ew.lt(gap, beta), gap * gap * 0.5 / beta, gap - 0.5 * beta), reduction
    )


@lowers("smooth_l1_loss_backward")
def smooth_l1_loss_backward(
    call: Call, grad: Value, x: Value, target: Value, reduction: int, beta: float
) -> Value:
    grad, x, target = _wide(call, grad, x, target)
    gap = x - target
    slope = ops.where(ew.ge(ew.abs(gap), beta), ew.sign(gap), gap / beta)
    return slope * _per_element(grad, reduction)


@lowers("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    call: Call,
    x: Value,
    target: Value,
    weight: Value | None = None,
    positive_weight: Value | None = None,
    reduction: int = MEAN,
) -> Value:
    x, target = _wide(call, x, target)
    log_probability = log_sigmoid(x)
    if positive_weight is not None:
        log_probability *= (as_tensor(positive_weight, x.type) - 1) * target + 1
    losses = (1 - target) * x - log_probability
    return _reduced(losses if weight is None else losses * as_tensor(weight, x.type), reduction)
