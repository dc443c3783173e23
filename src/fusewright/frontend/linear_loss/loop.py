"""The operator that walks over the chunks, and gives the losses and the gradients together."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from fusewright import torch_private
from fusewright.debug.check import check_if_asked
from fusewright.frontend.linear_loss.chunk import LossChunk, loss_dtype, steps_from_text
from fusewright.ir import dtypes
from fusewright.ir.rounding import ceil, round_up
from fusewright.ir.target import Target
from fusewright.runtime import plan_cache
from fusewright.runtime.backends import backend_for
from fusewright.runtime.driver import compile_graph
from fusewright.runtime.executable import Arguments, CallPolicy, Executable

FEWEST_LOGITS = 1 << 24
"""With few classes a chunk takes more rows, so that its work outweighs its launches."""
TILE_ROWS = 128
"""Chunks start at multiples of this, so that no tile of a product is cut but the very last."""


def most_rows(classes: int, target: Target) -> int:
    """The rows of the largest chunk."""
    return max(target.product_rows, round_up(ceil(FEWEST_LOGITS, classes), TILE_ROWS))


@torch.library.custom_op("fusewright::linear_cross_entropy", mutates_args=())
def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    counts: Tensor,
    factors: Sequence[Tensor],
    classes: int,
    steps: str,
    smoothing: float,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """Each row's loss, then the `wanted` gradients of their sum: for `x`, `weight` and `bias`.

    Gradients are not rounded to 16 bits, and are scaled as in `LossChunk.graph`. A row for which
    `counts` is false adds nothing, but its label too must be below `classes`.
    """
    results = _allocate(x, weight, bias, steps, wanted)
    if not len(x):
        return [result.zero_() for result in results]
    losses, found = results[0], iter(results[1:])
    of_x, of_weight, of_bias = (next(found) if is_wanted else None for is_wanted in wanted)
    target = backend_for(x.device).target
    most = most_rows(classes, target)
    run = _executable(
        LossChunk(
            x.device,
            x.dtype,
            most,
            tuple(weight.shape),
            weight.stride(),
            classes,
            None if bias is None else bias.dtype,
            steps_from_text(steps),
            smoothing,
            has_gradient=any(wanted),
            has_bias_gradient=of_bias is not None,
        )
    )
    shared = [*([] if bias is None else [bias]), *factors]
    size = round_up(ceil(len(x), ceil(len(x), most)), TILE_ROWS)
    with torch.no_grad(), torch_private.without_autocast():
        for start in range(0, len(x), size):
            rows = slice(start, start + size)
            try:
                grads = run([x[rows], weight, labels[rows], counts[rows], losses[rows], *shared])
            except IndexError:  # On a GPU the kernel's check is a device-side assertion.
                label = labels[(labels < 0) | (labels >= classes)][0].item()
                raise IndexError(
                    f"cross_entropy: the label {label} is out of range for {classes} classes, "
                    "and is not ignore_index"
                ) from None
            if of_x is not None:
                _multiply_into(of_x[rows], grads[0], weight, target, adds=False)
            if of_weight is not None:
                _multiply_into(of_weight, grads[0].T, x[rows], target, adds=start > 0)
            if of_bias is not None:
                (of_bias.add_ if start else of_bias.copy_)(grads[1])
            del grads  # The next chunk's logits take this memory.
    return results


@linear_cross_entropy.register_fake
def _fake(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> list[Tensor]:
    *_, steps, _, wanted = rest
    return _allocate(x, weight, bias, steps, wanted)


def _allocate(
    x: Tensor, weight: Tensor, bias: Tensor | None, steps: str, wanted: Sequence[bool]
) -> list[Tensor]:
    wide = dtypes.computation_dtype(x.dtype)
    operands = (t for t, is_wanted in zip((x, weight, bias), wanted, strict=True) if is_wanted)
    grads = [torch.empty_like(t, dtype=wide) for t in operands if t is not None]
    return [x.new_empty(x.shape[0], dtype=loss_dtype(x.dtype, steps_from_text(steps))), *grads]


@lru_cache(maxsize=64)
def _executable(chunk: LossChunk) -> Executable:
    graph = chunk.graph()
    policy = CallPolicy(Arguments.ANY_LAYOUT, inspect=partial(check_if_asked, graph, None))
    compile = partial(plan_cache.cached_plan, identity=repr(chunk), compile=compile_graph)
    return Executable(graph, policy, compile)


def _multiply_into(total: Tensor, a: Tensor, b: Tensor, target: Target, *, adds: bool) -> None:
    """`total` is float32 if the operands are 16-bit floats, and otherwise has their dtype."""
    if a.dtype in dtypes.HALVES and target.widens_products:
        torch.addmm(total, a, b, out_dtype=total.dtype, beta=int(adds), out=total)
    elif a.dtype is torch.bfloat16 and a.dtype not in target.slow_products:
        # Rounding each chunk's share costs about as much accuracy as rounding their sum.
        (total.add_ if adds else total.copy_)(a @ b)
    else:
        total.addmm_(a.to(total.dtype), b.to(total.dtype), beta=int(adds))
