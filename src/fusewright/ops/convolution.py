"""The rules of `aten.convolution`. Its gradients are convolutions too."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch

from fusewright.ir.graph import Node, Value
from fusewright.ir.layout import dense_strides
from fusewright.ir.symbolic import Int
from fusewright.ops import hlo
from fusewright.ops.calls import CALL_RULES, CallRules, Result, Slot, TorchCall, per_dim
from fusewright.ops.function import cast, widen
from fusewright.ops.movement import Slice, flip, permute, reshape
from fusewright.ops.reductions import reduce


def _convolve(
    x: Value,
    weight: Value,
    geometry: Sequence[Sequence[Int]],
    groups: Int,
    transposed_to: Sequence[Int] | None = None,
) -> Value:
    """`geometry` is the strides, paddings and dilations. A transposed one is told its sizes."""
    sides = list(zip(x.shape[2:], weight.shape[2:], *geometry, strict=True))
    if transposed_to is None:
        sizes = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in sides]
        shape, extra = (x.shape[0], weight.shape[0], *sizes), (0,) * len(sides)
    else:
        least = [(n - 1) * s - 2 * p + d * (k - 1) + 1 for n, k, s, p, d in sides]
        shape = (x.shape[0], weight.shape[1] * groups, *transposed_to)
        extra = tuple(size - low for size, low in zip(transposed_to, least, strict=True))
    return TorchCall(
        torch.ops.aten.convolution.default,
        (Slot(0), Slot(1), None, *map(tuple, geometry), transposed_to is not None, extra, groups),
        (),
        (Result(()),),
        (x.type.with_shape(shape),),
        (dense_strides(shape),),
    )(x, weight)


def _geometry(call: SimpleNamespace) -> list[list[Any]]:
    return [per_dim(x, call.input.rank - 2) for x in (call.stride, call.padding, call.dilation)]


def _swap_within_groups(x: Value, groups: Int, *, leading: bool) -> Value:
    """`[g*a, b]` as `[g*b, a]` if the groups are `leading`, and else `[a, g*b]` as `[b, g*a]`."""
    first, second, *rest = x.shape
    trailing = range(3, x.rank + 1)
    if leading:
        split = reshape(x, (groups, first // groups, second, *rest))
        return reshape(
            permute(split, [0, 2, 1, *trailing]), (groups * second, first // groups, *rest)
        )
    split = reshape(x, (first, groups, second // groups, *rest))
    return reshape(permute(split, [2, 1, 0, *trailing]), (second // groups, groups * first, *rest))


def _corner(x: Value, shape: Sequence[Int]) -> Value:
    return Slice((0,) * x.rank, tuple(shape), (1,) * x.rank)(x)


def _gradient(node: Node, call: SimpleNamespace, grad: Value) -> dict[Value, Value]:
    x, weight, (stride, padding, dilation) = call.input, call.weight, _geometry(call)
    sizes = None if call.transposed else x.shape[2:]
    of_x = _convolve(grad, weight, (stride, padding, dilation), call.groups, sizes)
    # With batch and channels exchanged, the smaller image slides over the larger as a filter.
    larger, smaller = (grad, x) if call.transposed else (x, grad)
    exchange = [1, 0, *range(2, x.rank)]
    images = _swap_within_groups(larger, call.groups, leading=False)
    taps = _convolve(images, permute(smaller, exchange), (dilation, padding, stride), call.groups)
    found = {x: _corner(of_x, x.shape)}
    of_weight = _corner(permute(taps, exchange), weight.shape)
    found[weight] = found[x] + of_weight if weight is x else of_weight
    if call.bias is not None:
        found[call.bias] = reduce("sum", grad, [0, *range(2, x.rank)])
    return found


def _stablehlo(node: Node, call: SimpleNamespace) -> Value:
    x, weight, (stride, padding, dilation) = widen(call.input), widen(call.weight), _geometry(call)
    (result,), ones = node.results, [1] * len(stride)
    edges = [(p, p) for p in padding]
    if call.transposed:
        weight = flip(_swap_within_groups(weight, call.groups, leading=True), range(2, x.rank))
        extra = per_dim(call.output_padding, len(stride))
        sides = zip(weight.shape[2:], dilation, padding, extra, strict=True)
        edges = [(d * (k - 1) - p, d * (k - 1) - p + more) for k, d, p, more in sides]
    axes = ", ".join(map(str, range(len(stride))))
    y = hlo.apply(
        "convolution",
        [x, weight],
        result.type.with_dtype(x.dtype),
        window_strides=hlo.array(ones if call.transposed else stride),
        padding=hlo.pairs(edges),
        lhs_dilation=hlo.array(stride if call.transposed else ones),
        rhs_dilation=hlo.array(dilation),
        dimension_numbers=f"#stablehlo.conv<[b, f, {axes}]x[o, i, {axes}]->[b, f, {axes}]>",
        feature_group_count=hlo.integer(call.groups),
        batch_group_count=hlo.integer(1),
        precision_config=hlo.FULL_PRECISION,
    )
    if call.bias is not None:
        y += reshape(widen(call.bias), (y.shape[1], *ones))
    return cast(y, result.dtype)


CALL_RULES["aten.convolution.default"] = CallRules(gradient=_gradient, stablehlo=_stablehlo)
