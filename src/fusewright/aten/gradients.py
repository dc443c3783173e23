"""What a lowering must add for our own gradient rules to give PyTorch's gradient.

A lowering promises equal values only. At a kink or a padded row the derivative of our primitives
can differ from the one that PyTorch defines for the whole op.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import Any

import torch

from fusewright import ops
from fusewright.aten.lowering import Call, qualified
from fusewright.aten.operands import as_tensor
from fusewright.aten.sources import name_of
from fusewright.ir.graph import Value
from fusewright.ir.symbolic import Int
from fusewright.ops import elementwise as ew

DIFFERENTIATED = "fusewright_differentiated"
"""Set in the `meta` of an FX node whose gradient our rules may be asked for."""
REFUSAL = "fusewright_refusal"
"""In the `meta` of a `detach`: what it stands for, which cannot be differentiated."""
_FIRST_WINS_TIES = torch.__version__ < "2.14.0.dev0"
"""In `clamp`, `fmax` and `fmin`. Later, tensors share the gradient and a number blocks it."""


def with_pytorch_gradient(call: Call, result: Value, /, *arguments: Any, **keywords: Any) -> Value:
    correction = _CORRECTIONS.get(name_of(call.node))
    if correction and call.node.meta.get(DIFFERENTIATED) and result.dtype.is_floating_point:
        return correction(call, result, *arguments, **keywords)
    return result


def _constant_where(condition: Value, y: Value) -> Value:
    return ops.where(condition, ops.StopGradient()(y), y)


def _detach(call: Call, y: Value, *_: Any) -> Value:
    return ops.StopGradient(call.node.meta.get(REFUSAL))(y)


def _embedding(
    call: Call,
    y: Value,
    _: Value,
    rows: Value,
    padding: Int = -1,
    by_frequency: bool = False,
    *__: Any,
) -> Value:
    if by_frequency:
        return ops.StopGradient("an embedding with scale_grad_by_freq")(y)
    if padding == -1:
        return y
    return _constant_where(ops.unsqueeze(ew.eq(rows, padding), [rows.rank]), y)


def _ties_to_first(y: Value, x: Value) -> Value:
    return ops.where(ew.eq(as_tensor(x, y.type), y), as_tensor(x, y.type), y)


def _clamp_to_numbers(call: Call, y: Value, x: Value, *bounds: Any, **named: Any) -> Value:
    if _FIRST_WINS_TIES:
        return _ties_to_first(y, x)
    given = (bound for bound in (*bounds, *named.values()) if bound is not None)
    return _constant_where(reduce(or_, (ew.eq(y, as_tensor(b, y.type)) for b in given)), y)


def _clamp_to_tensors(call: Call, y: Value, x: Value, *_: Any, **__: Any) -> Value:
    return _ties_to_first(y, x) if _FIRST_WINS_TIES else y


def _extreme_of_numbers(call: Call, y: Value, a: Value, b: Value) -> Value:
    if _FIRST_WINS_TIES:
        return _ties_to_first(y, a)
    a, b = as_tensor(a, y.type), as_tensor(b, y.type)
    return ops.where(ew.eq(a, b), ew.maximum(a, b), y)


def _hardtanh(call: Call, y: Value, _: Value, low: float = -1, high: float = 1) -> Value:
    return _constant_where(ew.le(y, low) | ew.ge(y, high), y)


def _hardsigmoid(call: Call, y: Value, x: Value) -> Value:
    return _constant_where(ew.ge(ew.abs(x), 3), y)


def _hardswish(call: Call, y: Value, x: Value) -> Value:
    return ops.where(ew.ge(x, 3), x, _constant_where(ew.le(x, -3), y))


def _root(call: Call, y: Value, *_: Any, **__: Any) -> Value:
    return _constant_where(ew.eq(y, 0), y)


_CORRECTIONS: dict[str, Callable[..., Value]] = {
    qualified(name): correction
    for correction, names in (
        (_detach, "detach"),
        (_embedding, "embedding"),
        (_clamp_to_numbers, "clamp clamp_min clamp_max"),
        (_clamp_to_tensors, "clamp.Tensor clamp_min.Tensor clamp_max.Tensor"),
        (_extreme_of_numbers, "fmax fmin"),
        (_hardtanh, "hardtanh"),
        (_hardsigmoid, "hardsigmoid"),
        (_hardswish, "hardswish"),
        (_root, "linalg_vector_norm std.correction"),
    )
    for name in names.split()
}
