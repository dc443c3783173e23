"""Eager PyTorch with other roundings, as a second right implementation would have."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from benchmarks import accuracy

JITTERED_RUNS = 96
_COMPOSITE = re.compile("norm|softmax|var|mean|logsumexp|cumsum")
"""These round on the way even where the result comes out exact."""
_ACCUMULATING = re.compile("index_put|index_add|scatter_add|cumsum|unfold_backward")
"""Eager may round these to 16 bits after each addition."""
_FUSED = re.compile("norm|scaled_dot_product")
_SUMS = (torch.ops.aten.sum.default, torch.ops.aten.sum.dim_IntList, torch.ops.aten.mean.dim)
_PRODUCTS = [getattr(torch.ops.aten, name).default for name in ("mm", "addmm", "bmm", "baddbmm")]
_SOFTMAXES = (torch.ops.aten._softmax.default, torch.ops.aten._log_softmax.default)
_SCATTERS = (torch.ops.aten.scatter_add.default, torch.ops.aten.index_add.default)


def _variance(
    x: Tensor, dim: list[int] | None = None, *, correction: float = 1, keepdim: bool = False
) -> Tensor:
    squares = (x - x.mean(dim, keepdim=True)).square().sum(dim, keepdim)
    return squares / max(x.numel() // max(squares.numel(), 1) - correction, 0)


def _running_sum(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    """As a tree: each round adds the sums that end twice as far back."""
    sums = torch.atleast_1d(x).movedim(dim, 0)
    for power in range(len(sums).bit_length()):
        sums = torch.cat([sums[: 2**power], sums[2**power :] + sums[: -(2**power)]])
    return sums.movedim(0, dim).reshape(x.shape)


def _running_log_sum(x: Tensor, dim: int) -> Tensor:
    peak = x.amax(dim, keepdim=True) if x.numel() else x
    spelled = (x - peak).exp().cumsum(dim).log() + peak
    return torch.where(spelled.isfinite(), spelled, x.logcumsumexp(dim))


_ROW_OPS = ["_softmax", "_log_softmax", "native_batch_norm", "native_batch_norm_backward"]
_SPELLED_OUT = {
    **get_decompositions([getattr(torch.ops.aten, name) for name in _ROW_OPS]),
    torch.ops.aten.var.correction: _variance,
    torch.ops.aten.cumsum.default: _running_sum,
    torch.ops.aten.logcumsumexp.default: _running_log_sum,
}
"""Eager's own add a long row term by term, which loses digits that float64 results show."""


def is_ill_conditioned(
    run: Callable[[], Tensor], actual: Tensor, eager: Tensor, reference: Tensor
) -> bool:
    """Whether other roundings make `run` break the rule too, with an error as large as ours."""
    if not actual.is_floating_point() or actual.shape != eager.shape:
        return False
    # An infinity whose sign rests on a rounding was multiplied by about 0, and exactly 0 makes NaN.
    is_undecided = eager.isinf() & (eager == -reference) & ~actual.isfinite()
    actual = torch.where(is_undecided, eager, actual)
    if is_undecided.any() and not accuracy.find_fault(actual, eager, reference):
        return True
    ours, largest = _error(actual, reference), 0.0
    for seed in range(JITTERED_RUNS):
        # The fused kernels of attention take no float64, from which other roundings are made.
        attention = contextlib.nullcontext() if seed % 2 else sdpa_kernel(SDPBackend.MATH)
        with Jitter(seed), attention:
            other = run()
        error = _error(other, reference)
        if ours <= 4 * error and accuracy.find_fault(other, eager, reference):
            return True
        largest = max(largest, error)
        if seed >= 4 and ours > 1000 * largest:  # A gross fault needs no more runs.
            break
    return False


class Jitter(TorchDispatchMode):
    """Moves the operands and the result of each op that rounds by about one rounding error.

    With an odd seed, sums, norms and attention are instead left to eager's own kernels, a sum with
    its terms in another order. With seed 0 nothing is moved: each op is computed in float64 and
    rounded once.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._generator = torch.Generator().manual_seed(seed)
        self._keeps_kernels, self._is_exact = seed % 2 == 1, seed == 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        floats = [x.dtype for x in tree_leaves(args) if _is_float(x)]
        if not floats or func.is_view or "empty" in str(func):
            return func(*args, **kwargs)
        if func in _SUMS and self._is_exact and floats[0] is torch.float64:
            return sum(func(part, *args[1:], **kwargs) for part in _coarse_and_fine(args[0]))
        if func in _SUMS and self._keeps_kernels:
            return func(self._shuffled(*args[:2]), *args[1:], **kwargs)
        if self._keeps_kernels and floats[0] is torch.float64:
            # No wider dtype can show how the sum inside rounds, but another order of it does.
            if func in _SOFTMAXES:
                with self:
                    return _SPELLED_OUT[func](*args, **kwargs)
            if func in _PRODUCTS:
                *bias, left, right = args
                order = torch.randperm(left.shape[-1], generator=self._generator)
                return func(*bias, left[..., order], right[..., order, :], **kwargs)
        if _FUSED.search(str(func)) and self._keeps_kernels:
            return func(*args, **kwargs)
        if func in _SCATTERS and self._keeps_kernels:
            # Atomics may add in any order, and so also one term after another, as the CPU does.
            base, dim, index, terms = tree_map_only(Tensor, Tensor.cpu, args)
            if index.ndim and terms.ndim:
                along = dim % index.ndim
                order = torch.randperm(index.shape[along], generator=self._generator)
                index, terms = index.index_select(along, order), terms.index_select(dim, order)
            return func(base, dim, index, terms, **kwargs).to(args[0].device)
        if func is torch.ops.aten.index_put.default and self._keeps_kernels:
            # Eager adds in the order of the index's strides. Dense copies give the logical order.
            dense = tree_map_only(Tensor, lambda x: x.cpu().contiguous(), args)
            return func(*dense, **kwargs).to(args[0].device)
        if "convolution" in str(func) and self._keeps_kernels:
            # The library has other kernels, which add in other orders, for channels innermost.
            return func(*tree_map_only(Tensor, _channels_last, args), **kwargs)
        unit = _unit(floats[0], func)

        def wide(spread: float) -> list[Any]:
            moved = tree_map(lambda x: self._moved(x, spread), (args, kwargs))
            return tree_leaves(_SPELLED_OUT.get(func, func)(*moved[0], **moved[1]))

        exact, moved = wide(0), wide(unit / 2)
        result = func(*args, **kwargs)
        for ours, precise, other in zip(tree_leaves(result), exact, moved, strict=True):
            if _is_float(ours) and (
                _COMPOSITE.search(str(func)) or not ours.double().allclose(precise, 0, 0, True)
            ):
                ours.copy_(self._moved(other, _unit(ours.dtype, func)))
        return result

    def _shuffled(self, x: Tensor, dims: Sequence[int] | None = None) -> Tensor:
        for dim in (dims or range(x.ndim)) if x.ndim else ():
            order = torch.randperm(x.shape[dim], generator=self._generator)
            x = x.index_select(dim, order.to(x.device))
        return x

    def _moved(self, x: Any, spread: float) -> Any:
        if isinstance(x, torch.dtype) and x.is_floating_point:
            return torch.float64
        if not _is_float(x):
            return x.clone() if isinstance(x, Tensor) else x
        if self._is_exact:
            return x.to(torch.float64, memory_format=torch.contiguous_format, copy=True)
        noise = torch.rand(x.shape, generator=self._generator, dtype=torch.float64).to(x.device)
        return x.double().contiguous() * (1 + (2 * noise - 1) * spread)


def _coarse_and_fine(x: Tensor) -> tuple[Tensor, Tensor]:
    """The coarse parts have so few bits that they add up exactly, in any order."""
    bound = 4 * x.abs().nan_to_num(0, 0).sum()
    coarse = ((x + bound) - bound).nan_to_num(0, 0, 0)
    return coarse, x - coarse


def _channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.ndim > 2 else x


def _error(x: Tensor, reference: Tensor) -> float:
    same = (x == reference) | (x.isnan() & reference.isnan())
    return float(torch.where(same, 0, x - reference).abs().nan_to_num(torch.inf).max())


def _is_float(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


def _unit(dtype: torch.dtype, func: object) -> float:
    if dtype.itemsize == 2 and not _ACCUMULATING.search(str(func)):
        dtype = torch.float32
    return torch.finfo(dtype).eps
