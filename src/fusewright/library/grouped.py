"""Matrix products in groups, by PyTorch's grouped kernel where it applies."""

from __future__ import annotations

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.errors import InputError

MAX_GROUPS = 1023
"""PyTorch's kernels prepare each group in one thread of a single block."""


def grouped_product(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """PyTorch's kernel where it applies, else a product for each group. Autograd follows both.

    The second way reads the ends on the host, so a caller that has them there leaves them there.
    """
    if _has_kernel(a, b, len(ends)) and ends.dtype is torch.int32:
        return F.grouped_mm(a, b, offs=ends.to(a.device, non_blocking=True).contiguous())
    *sizes, rest = group_sizes(a, b, ends)
    if not sizes:
        return a.new_zeros(*[0] * (a.ndim == b.ndim), a.shape[-2], b.shape[-1])
    # Experts store `b` transposed. Taking it apart that way gives its gradient the same layout.
    weights = (
        b.mT.unbind() if b.ndim == 3 else b.mT.split([*sizes, rest], 0 if a.ndim == 3 else 1)[:-1]
    )
    rows = a.unbind() if a.ndim == 3 else a.split([*sizes, rest], 0 if b.ndim == 3 else 1)[:-1]
    products = [F.linear(x, weight) for x, weight in zip(rows, weights, strict=True)]
    if a.ndim == b.ndim:
        return torch.stack(products)
    dim, after = (0, (0, 0, 0, rest)) if b.ndim == 3 else (1, (0, rest))
    return F.pad(torch.cat(products, dim), after) if rest else torch.cat(products, dim)


def group_sizes(a: Tensor, b: Tensor, ends: Tensor) -> list[int]:
    """The size of each group, then that of what follows the last."""
    length = a.shape[0] if b.ndim == 3 else b.shape[a.ndim - 2]
    listed = ends.tolist()
    sizes = [end - start for start, end in pairwise([0, *listed, length])]
    if min(sizes) < 0:
        raise InputError(f"grouped_mm: expected offsets that rise from 0 to {length}, got {listed}")
    return sizes


def _has_kernel(a: Tensor, b: Tensor, groups: int) -> bool:
    return (
        b.ndim == 3
        and capability(a)[0] in (9, 10)
        and a.dtype is b.dtype is torch.bfloat16
        and a.stride(1) == 1
        and 0 < groups <= MAX_GROUPS
        and is_aligned(a)
        and is_aligned(b)
    )


def capability(x: Tensor) -> tuple[int, int]:
    """The compute capability of the tensor's GPU, or zeros on the CPU."""
    return torch.cuda.get_device_capability(x.device) if x.is_cuda else (0, 0)


def is_aligned(x: Tensor) -> bool:
    """Whether one matrix dim is dense and all else falls on 16 bytes, as tensor cores need."""
    outer = [stride for stride in x.stride() if stride != 1]
    return (
        x.numel() > 0
        and 1 in x.stride()[-2:]
        and len(outer) == x.ndim - 1
        and (torch.compiler.is_compiling() or x.data_ptr() % 16 == 0)
        and all(n and n * x.element_size() % 16 == 0 for n in (*outer, x.shape[-1]))
    )
