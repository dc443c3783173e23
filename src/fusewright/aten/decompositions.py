"""The ops that are taken apart while tracing, before the importer sees them."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from fusewright.aten import random, resize
from fusewright.aten.lowerings.losses import MEAN, NONE
from fusewright.ir import dtypes

aten = torch.ops.aten


def _is(size: int | torch.SymInt, number: int) -> bool:
    """False for a symbolic size, since comparing one would add a guard."""
    return isinstance(size, int) and size == number


def _has_float_rows(x: Tensor, dim: int) -> bool:
    return x.dtype in dtypes.FLOATS and x.ndim > 0 and not _is(x.shape[dim], 0)


def _shifted(x: Tensor, dim: int) -> Tensor:
    wide = dtypes.widen(x.contiguous())
    return wide - wide.amax(dim, keepdim=True)


def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Any:
    if not _has_float_rows(x, dim):
        return NotImplemented
    weights = _shifted(x, dim).exp()
    result = weights * weights.sum(dim, keepdim=True).reciprocal()
    return result if half_to_float else result.to(x.dtype)


def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Any:
    if not _has_float_rows(x, dim):
        return NotImplemented
    shifted = _shifted(x, dim)
    result = shifted - shifted.exp().sum(dim, keepdim=True).log()
    return result if half_to_float else result.to(x.dtype)


def _softmax_backward(grad: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    grad, y = dtypes.widen(grad), dtypes.widen(y)
    return (y * (grad - (grad * y).sum(dim, keepdim=True))).to(dtype).contiguous()


def _log_softmax_backward(grad: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    grad = dtypes.widen(grad)
    return (grad - dtypes.widen(y).exp() * grad.sum(dim, keepdim=True)).to(dtype).contiguous()


def _nll_loss_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total_weight: Tensor,
) -> Any:
    """Reads only the shape of `x`, so the log-probabilities need not be saved for it."""
    if x.ndim < 2:
        return NotImplemented
    target = target.long().unsqueeze(1)
    counts = target != ignored
    share = -dtypes.widen(grad.unsqueeze(1) if reduction == NONE else grad)
    share = share / total_weight if reduction == MEAN else share
    share = share if weight is None else share * weight[target * counts]
    classes = torch.arange(x.shape[1], device=x.device).view(-1, *[1] * (x.ndim - 2))
    share = torch.where(counts, share, 0).to(x.dtype)
    return torch.where(classes == target, share, 0).contiguous()


def _weighted_sparse_bags_backward(
    grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _bags: Tensor,
    _sizes: Tensor,
    largest: Tensor,
    rows: int,
    by_frequency: bool,
    mode: int,
    is_sparse: bool,
    weights: Tensor | None,
    padding: int = -1,
) -> Any:
    """PyTorch cannot trace this with weights, so each index becomes a bag that has none."""
    if not is_sparse or weights is None:
        return NotImplemented
    places = torch.arange(indices.shape[0], dtype=indices.dtype, device=indices.device)
    bags = torch.searchsorted(offsets[: grad.shape[0]], places, right=True) - 1
    singles = indices, places, places, torch.ones_like(places), largest
    return aten._embedding_bag_backward(
        grad[bags] * weights[:, None], *singles, rows, by_frequency, mode, True, None, padding
    )


def _transpose(x: Tensor, first: int, second: int) -> Tensor:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return x.permute(order)


def _scatter_into_copy(
    scatter: Callable[..., Tensor], base: Tensor, *rest: Any, **named: Any
) -> Any:
    """Eager writes into a dense copy of an expanded base.

    PyTorch 2.11 traces the result with the base's own strides, where its elements would collide.
    """
    # The copy of an empty base keeps its strides, and has no elements to collide.
    if not _is_expanded(base) or _is_expanded(dense := base.clone()):
        return NotImplemented
    return scatter(dense, *rest, **named)


def _is_expanded(x: Tensor) -> bool:
    dims = zip(x.shape, x.stride(), strict=True)
    return any(_is(stride, 0) and not _is(size, 1) for size, stride in dims)


ALWAYS: dict[Any, Callable[..., Any]] = {
    **{
        scatter.default: partial(_scatter_into_copy, scatter.default)
        for scatter in (aten.slice_scatter, aten.select_scatter, aten.diagonal_scatter)
    },
    aten._embedding_bag_backward.default: _weighted_sparse_bags_backward,
    aten._upsample_bicubic2d_aa_backward.default: resize.antialiased_bicubic_backward,
}

FOR_TRAINING: dict[Any, Callable[..., Any]] = {
    aten._softmax.default: _softmax,
    aten._log_softmax.default: _log_softmax,
    aten._softmax_backward_data.default: _softmax_backward,
    aten._log_softmax_backward_data.default: _log_softmax_backward,
    aten.nll_loss_backward.default: _nll_loss_backward,
    aten.nll_loss2d_backward.default: _nll_loss_backward,
    aten.transpose.int: _transpose,
    aten.detach.default: aten.alias.default,
}
"""Min-cut does not recompute these ops, so left whole they would make it save more tensors."""


@cache
def decompositions(*, training: bool, fuse_random: bool = True) -> dict[Any, Callable[..., Any]]:
    """The table to trace with. Either table is right for any graph; `training` saves memory."""
    table = ALWAYS | (FOR_TRAINING if training else {})
    return table | (random.DECOMPOSITIONS if fuse_random else {})
