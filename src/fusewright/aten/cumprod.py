"""`cumprod` with a gradient of a few scans.

PyTorch 2.11 traces its own gradient into steps for each element of the axis.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fusewright.torch_private import tracing


def cumprod(input: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    usual: Tensor = torch.cumprod(input, *arguments, **keywords)  # This checks the arguments.
    dim = arguments[0] if arguments else keywords.get("dim")
    is_plain = usual.is_floating_point() and input.is_floating_point() and isinstance(dim, int)
    if not (is_plain and usual.ndim and usual.requires_grad and tracing.sees_plain_calls(input)):
        return usual
    result: Tensor = _CumulativeProduct.apply(input.to(usual.dtype), dim)  # type: ignore[no-untyped-call]
    return result


class _CumulativeProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int) -> Tensor:
        ctx.save_for_backward(x)
        ctx.dim = dim
        return x.cumprod(dim)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        """An element's gradient is the sum of the later terms, each without that factor.

        Up to the first zero, the factor is divided out. That zero is replaced by one, and every
        term of a later element still holds it.
        """
        (given,), (grad,), dim = ctx.saved_tensors, grads, ctx.dim
        if torch.is_grad_enabled():  # Our formula has no second derivative at a zero.
            return torch.ops.aten.cumprod_backward(grad, given, dim, given.cumprod(dim)), None
        x = given.to(torch.promote_types(grad.dtype, torch.float32))
        is_zero = x == 0
        zeros = is_zero.cumsum(dim)
        is_before, is_first = zeros == 0, is_zero & (zeros == 1)
        terms = grad * torch.where(is_first, 1, x).cumprod(dim)
        before = torch.where(is_before, terms, 0).flip(dim).cumsum(dim).flip(dim) / x
        first = torch.where(zeros == 1, terms, 0).sum(dim, keepdim=True)
        found = torch.where(is_before, before, torch.where(is_first, first, 0))
        return found.to(given.dtype), None
