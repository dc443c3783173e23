"""Rules for attention."""

from __future__ import annotations

import torch

from fusewright.ir.graph import TensorType
from fusewright.ir.layout import Shape, dense_strides
from fusewright.nvfuser.enums import DataType
from fusewright.nvfuser.record.statements import Scalar
from fusewright.nvfuser.record.tensor_view import TensorView
from fusewright.nvfuser.translation.attention_library import attention, attention_backward
from fusewright.nvfuser.translation.parts import Parts, call, split
from fusewright.nvfuser.translation.translator import Translator, rule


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
    output, logsumexp, *state = call(
        attention, [*tensors, *options], types, strides, has_effects=dropout_p.value != 0
    )
    return [(output,), (logsumexp,), *(split(x, DataType.UInt64) for x in state)]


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
    return [(x,) for x in call(attention_backward, [*operands, *options], types, strides)]
