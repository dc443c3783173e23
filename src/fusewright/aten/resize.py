"""`interpolate` as one operator, which tracing does not take apart into gathers and scatters.

Kernels compute it, except where eager's own kernels depart from one formula. Then they run.

- A fractional factor can leave an axis at its size, or at exactly twice its size. Some kernels
  then ignore the factor, depending on the mode, device, layout, size and direction.
- Some find the nearest pixels of a float64 image in float32, and others in float64.
- They refuse most integers, and blend bytes in fixed point.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright import ops, torch_private
from fusewright.ir.graph import Node, Value
from fusewright.ops.calls import CALL_RULES, CallRules, per_dim
from fusewright.torch_private import shapes, tracing

_KERNELS = {
    "nearest": "upsample_nearest{}d",
    "nearest-exact": "_upsample_nearest_exact{}d",
    **{mode: f"upsample_{mode}{{}}d" for mode in ("linear", "bilinear", "trilinear", "bicubic")},
}


def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    # This also checks the arguments, and gives the result's sizes and its dtype under autocast.
    usual: Tensor = F.interpolate(
        input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
    )
    if antialias or mode not in _KERNELS:
        return usual
    old, new = input.shape[2:], usual.shape[2:]
    has_factors = scale_factor is not None and not recompute_scale_factor
    factors = [float(x) for x in per_dim(scale_factor, len(old))] if has_factors else []
    departs = not align_corners and any(map(_drops_fraction, old, factors))
    if not input.is_floating_point():
        departs |= not ("nearest" in mode and input.dtype is torch.uint8)
    if "nearest" in mode and input.dtype is torch.float64:
        departs |= any(shapes.guard_or_true(b % a != 0) for a, b in zip(old, new, strict=True))
    if not departs and not tracing.sees_plain_calls(input):
        return usual
    kernel = _KERNELS[mode].format(len(old))
    x, shape = input.to(usual.dtype), list(usual.shape)
    for dim, factor in enumerate(factors, 2):
        if factor == int(factor):  # PyTorch multiplies in floats, which hides a symbolic multiple.
            shape[dim] = x.shape[dim] * int(factor)
    result: Tensor = _resize(x, shape, kernel, bool(align_corners), factors, departs, False)
    return result


def upsample_bilinear(input: Tensor, size: Any = None, scale_factor: Any = None) -> Tensor:
    return interpolate(input, size, scale_factor, "bilinear", align_corners=True)


def antialiased_bicubic_backward(
    grad: Tensor, _: Sequence[int], shape: Sequence[int], align_corners: bool, *scales: float | None
) -> Any:
    """PyTorch cannot trace its own operator for this with symbolic sizes."""
    if all(isinstance(size, int) for size in (*grad.shape, *shape)):
        return NotImplemented
    factors = [scale for scale in scales if scale is not None]
    return _resize(grad, shape, "_upsample_bicubic2d_aa", align_corners, factors, False, True)


def _drops_fraction(size: int, factor: float) -> bool:
    """Whether `factor` gives the same size as a factor of exactly 1 or 2 would."""
    whole = int(factor)
    if whole not in (1, 2) or whole == factor:
        return False
    # Comparing with the largest such size keeps the guard on a symbolic size in integers.
    largest = int(1 / (factor - whole)) + 1
    while int(largest * factor) > largest * whole:
        largest -= 1
    return shapes.guard_or_true(size <= largest)


@torch.library.custom_op("fusewright::resize", mutates_args=())
def _resize(
    x: Tensor,
    shape: Sequence[int],
    kernel: str,
    align_corners: bool,
    factors: Sequence[float],
    departs: bool,
    backward: bool,
) -> Tensor:
    """An ATen kernel under a name that tracing does not decompose. `shape` is the result's."""
    options = [*([] if "nearest" in kernel else [align_corners]), *factors]
    if backward:
        y = getattr(torch.ops.aten, f"{kernel}_backward").default(x, x.shape[2:], shape, *options)
    else:
        y = getattr(torch.ops.aten, kernel).default(x, shape[2:], *options)
    result: Tensor = y.contiguous(memory_format=torch_private.memory_format_of(x))
    return result


@_resize.register_fake
def _result(x: Tensor, shape: Sequence[int], *_: Any) -> Tensor:
    memory_format = torch_private.memory_format_of(x)
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=memory_format)


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    x, _, *options, backward = inputs
    ctx.arguments = x.shape, *options, not backward


def _gradient(node: Node, call: SimpleNamespace, grad: Value) -> dict[Value, Value]:
    """For traced programs, which do not use PyTorch's autograd."""
    op, x = node.op, call.x
    assert isinstance(op, ops.TorchCall)
    arguments = ops.Slot(0), x.shape, *op.arguments[2:-1], not call.backward
    reverse = dataclasses.replace(op.resized([x.type]), arguments=arguments)
    return {x: reverse(ops.materialize(grad, op.strides[0]))}


_resize.register_autograd(
    lambda ctx, grad: (_resize(grad, *ctx.arguments), *[None] * 6), setup_context=_save
)
CALL_RULES["fusewright.resize.default"] = CallRules(gradient=_gradient)
