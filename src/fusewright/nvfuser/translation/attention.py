"""Rules for attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fusewright import ops
from fusewright.ir.graph import TensorType, Value
from fusewright.ir.layout import Shape, dense_strides
from fusewright.nvfuser.record.statements import Scalar
from fusewright.nvfuser.record.tensor_view import TensorView
from fusewright.nvfuser.translation.attention_library import attention, attention_backward
from fusewright.nvfuser.translation.translator import Translator, rule
from fusewright.ops.attention import factors_by_head
from fusewright.ops.factors import CALL_FACTORS
from fusewright.ops.parts import Parts, split

CALL_FACTORS.update(dict.fromkeys([attention, attention_backward], factors_by_head))


def _require_sizes(t: Translator, query: TensorView, key: TensorView, value: TensorView) -> None:
    heads, length, width = range(query.ndim - 3, query.ndim)
    for dim in range(heads):
        t.matched([(query, dim), (key, dim), (value, dim)])
    t.matched([(query, width), (key, width)])
    t.matched([(key, length), (value, length)])
    shared = t.matched([(key, heads), (value, heads)])
    if not t.sizes.equal(t.size((query, heads)) % shared, 0):
        t.matched([(query, heads), (key, heads)])


def _like(t: Translator, operand: TensorView, result: object, shape: Shape) -> Shape:
    """The strides of a result that is laid out as `operand`, as the flash kernels do it."""
    assert isinstance(result, TensorView)
    order = t.orders[operand]
    t.orders[result] = order if order[-1] == len(order) - 1 else tuple(range(len(order)))
    return dense_strides(shape, t.orders[result])


def _declared(
    kind: type[ops.Attention | ops.AttentionBackward],
    results: Sequence[Value],
    leading: Sequence[Value],
    options: Sequence[Any],
) -> Sequence[Value]:
    """The call as the op `kind`, unless one of its options is only known at run time."""
    if any(isinstance(option, Value) for option in options):
        return results
    dropout, causal, scale = options
    is_masked = kind is ops.Attention and len(leading) > 3
    op = kind(scale, bool(causal), bool(causal) and not is_masked, dropout)
    return op.declaring(results[0].node, leading)


@rule("sdpfa_fwd")
def _forward(
    t: Translator,
    query: TensorView,
    key: TensorView,
    value: TensorView,
    dropout_p: Scalar,
    is_causal: Scalar,
    bias: TensorView | None = None,
    mask: TensorView | None = None,
    scale: Scalar | None = None,
) -> list[Parts]:
    _require_sizes(t, query, key, value)
    rows = t.shape(query)[:-1]
    for extra in (bias, mask):
        for dim in range(0 if extra is None else extra.ndim):
            if extra is not None and t.size((extra, dim)) != 1:
                t.matched([(query, dim) if dim < len(rows) else (key, dim - 1), (extra, dim)])
    tensors = [None if x is None else t.joined(x) for x in (query, key, value, bias, mask)]
    types = [
        t.joined(query).type.with_shape((*rows, t.shape(value)[-1])),
        TensorType(rows, torch.float32, t.device),
        TensorType((2,), torch.uint64, t.device),
        TensorType((), torch.uint64, t.device),
    ]
    strides = [dense_strides(x.shape) for x in types]
    strides[0] = _like(t, query, t.result, types[0].shape)
    options = [t.option(x) for x in (dropout_p, is_causal, scale)]
    results = ops.python_call(
        attention, [*tensors, *options], types, strides, has_effects=dropout_p.value != 0
    )
    operands = [x for x in tensors if x is not None]
    output, logsumexp, *state = _declared(ops.Attention, results, operands, options)
    return [(output,), (logsumexp,), *(split(x) for x in state)]


@rule("sdpfa_bwd")
def _backward(
    t: Translator,
    *tensors: TensorView,
    dropout_p: Scalar,
    is_causal: Scalar,
    philox_seed: TensorView,
    philox_offset: TensorView,
    scale: Scalar | None,
) -> list[Parts]:
    grad_output, query, key, value, output, logsumexp = tensors
    _require_sizes(t, query, key, value)
    for dim in range(logsumexp.ndim):
        t.matched([(x, dim) for x in (query, grad_output, output, logsumexp)])
    t.matched([(x, query.ndim - 1) for x in (value, grad_output, output)])
    operands = [t.joined(x) for x in (*tensors, philox_seed, philox_offset)]
    options = [t.option(x) for x in (dropout_p, is_causal, scale)]
    types = [x.type for x in operands[1:4]]
    pairs = zip((query, key, value), t.expr.results, strict=True)
    strides = [_like(t, x, result, t.shape(x)) for x, result in pairs]
    results = ops.python_call(attention_backward, [*operands, *options], types, strides)
    leading = [operands[n] for n in (1, 2, 3, 0, 4, 5)]
    return [(x,) for x in _declared(ops.AttentionBackward, results, leading, options)]
