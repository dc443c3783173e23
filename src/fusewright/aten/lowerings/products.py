"""Matrix products, as the library calls that cost the least host time."""

from __future__ import annotations

from typing import Any

from fusewright import ops
from fusewright.aten.lowering import Call, Unsupported, lowers
from fusewright.aten.operands import resized
from fusewright.ir.graph import Value


def _aligned(a: Value, b: Value) -> Value:
    return resized(b, (*a.shape[:-2], a.shape[-1], b.shape[-1]))


def _transposed(x: Value) -> Value:
    is_transpose = x.node.op == ops.Permute((1, 0))
    return x.node.operands[0] if is_transpose else ops.permute(x, [1, 0])


@lowers("mm", "bmm")
def matmul(call: Call, a: Value, b: Value) -> Value:
    if a.dtype is not b.dtype:
        raise Unsupported
    b = _aligned(a, b)
    # `linear` transposes its weight itself, which saves making that view on every call.
    return ops.linear(a, _transposed(b)) if b.node.op == ops.Permute((1, 0)) else ops.matmul(a, b)


@lowers("addmm")
def addmm(call: Call, bias: Value, a: Value, b: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    if (
        beta != 1
        or alpha != 1
        or bias.shape != b.shape[1:]
        or len({x.dtype for x in (bias, a, b)}) > 1
    ):
        raise Unsupported
    return ops.linear(a, _transposed(_aligned(a, b)), bias)


@lowers("linear")
def linear(call: Call, x: Value, weight: Value, bias: Value | None = None) -> Value:
    """This and attention reach us whole only from `trace`."""
    weight = resized(weight, (call.shape[-1], x.shape[-1]))
    return ops.linear(x, weight, bias and resized(bias, call.shape[-1:]))


@lowers("scaled_dot_product_attention")
def attention(
    call: Call,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    *,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Value:
    k = resized(k, (q.shape[0], k.shape[1] if enable_gqa else q.shape[1], k.shape[2], q.shape[3]))
    v = resized(v, (*k.shape[:3], v.shape[3]))
    if mask is None:
        return ops.Attention(scale, is_causal)(q, k, v)
    scores = (*q.shape[:3], k.shape[2])[4 - mask.rank :]
    sizes = [1 if size == 1 else full for size, full in zip(mask.shape, scores, strict=True)]
    return ops.Attention(scale, is_causal)(q, k, v, resized(mask, sizes))
