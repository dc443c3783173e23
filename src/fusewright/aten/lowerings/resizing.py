"""Resizing, reflection and replication padding, and their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fusewright import ops, torch_private
from fusewright.aten.lowering import Call, Unsupported, lowers
from fusewright.ir.graph import Value
from fusewright.ir.symbolic import Int, at_most, hint, product
from fusewright.ops.interpolation import LONGEST_ROUNDED, Scaled, scaled
from fusewright.ops.resizing import KERNELS
from fusewright.ops.separable import Border

MOST_BORDER_TAPS = 9
"""Every element tests each tap that only an edge has, where PyTorch adds each gradient once."""


def _kernels_disagree(w: Scaled, dtype: torch.dtype) -> bool:
    """Whether eager's own kernels may differ on these windows. `aten/resize.py` says how."""
    whole = int(w.factor or 0)
    if whole in (1, 2) and whole != w.factor and not at_most(w.size * whole + 1, w.count):
        return True
    return "nearest" in w.mode and dtype is torch.float64 and w.ratio[0] != 1


def _resized(
    call: Call,
    x: Value,
    kernel: str,
    align_corners: bool,
    factors: Sequence[float | None],
    backward: bool,
    is_settled: bool = False,
) -> Value:
    """`is_settled` says that tracing has already found eager's kernels to agree."""
    mode, antialias, rank = KERNELS[kernel]
    picks_bytes = "nearest" in mode and x.dtype is torch.uint8 and not backward
    if not (x.dtype.is_floating_point or picks_bytes) or 0 in (*x.shape, *call.shape):
        raise Unsupported
    if not all(f is None or (isinstance(f, int | float) and f > 0) for f in factors):
        raise Unsupported
    sizes, counts = (x.shape[2:], call.shape[2:])[:: -1 if backward else 1]
    sides = zip(sizes, counts, factors or [None] * rank, strict=True)
    windows = tuple(scaled(n, m, mode, antialias, align_corners, f) for n, m, f in sides)
    # Eager's antialiasing on the CPU gives a result that is one pixel wide the same row throughout.
    # Its gradient takes one axis after the other, and so far fewer taps than ours.
    if antialias and (counts[-1] == 1 or backward) and x.device.type == "cpu":
        raise Unsupported
    if not is_settled and any(_kernels_disagree(w, x.dtype) for w in windows):
        raise Unsupported
    op = (ops.ResizeGradient if backward else ops.Resize)(windows)
    is_far_off = backward and any(
        w.is_rounded and hint(w.size + w.count) > LONGEST_ROUNDED for w in windows
    )
    if is_far_off or not isinstance(product(op.steps), int):
        raise Unsupported
    return op(x)


@lowers(*KERNELS, *(f"{name}_backward" for name in KERNELS))
def upsample(call: Call, x: Value, *arguments: Any, **keywords: Any) -> Value:
    name = str(call.node.target).split(".")[1]
    given = torch_private.arguments_by_name(call.node.target, (x, *arguments), keywords)
    factors = [value for key, value in given.items() if key.startswith("scales")]
    kernel = name.removesuffix("_backward")
    return _resized(call, x, kernel, given.get("align_corners", False), factors, name != kernel)


@lowers("fusewright::resize")
def resize(call: Call, x: Value, shape: Sequence[Int], *options: Any) -> Value:
    kernel, align_corners, factors, departs, backward = options
    if departs:
        raise Unsupported
    _, antialias, _ = KERNELS[kernel]
    return _resized(call, x, kernel, align_corners, factors, backward, is_settled=not antialias)


def _borders(
    call: Call, inner: Sequence[Int], outer: Sequence[Int], widths: Sequence[Int]
) -> tuple[Border, ...]:
    """PyTorch lists the widths in pairs, from the last dim to the first."""
    rank, reflects = len(widths) // 2, "reflection" in str(call.node.target)
    sides = zip(inner[-rank:], outer[-rank:], widths[-2::-2], strict=True)
    return tuple(Border(size, count, before, reflects) for size, count, before in sides)


_PADS = [f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)]


@lowers(*_PADS)
def pad(call: Call, x: Value, widths: Sequence[Int]) -> Value:
    return ops.BorderPad(_borders(call, x.shape, call.shape, widths))(x)


@lowers(*(f"{name}_backward" for name in _PADS))
def pad_backward(call: Call, grad: Value, x: Value, widths: Sequence[Int]) -> Value:
    op = ops.BorderPadGradient(_borders(call, x.shape, grad.shape, widths))
    if not all(at_most(taps, MOST_BORDER_TAPS) for taps in op.steps):
        raise Unsupported
    return op(grad)
