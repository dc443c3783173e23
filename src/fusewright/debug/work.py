"""The bytes and the arithmetic that a step of a plan cannot avoid."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from fusewright import ops, torch_private
from fusewright.fusion.placement import Placement
from fusewright.ir.graph import HOST, Node, Value
from fusewright.ir.symbolic import Int, Symbol, evaluate, product, symbols
from fusewright.runtime.descriptions import bytes_moved
from fusewright.runtime.instructions import LaunchKernel, Work

_PRODUCTS = {"mm": 0, "bmm": 0, "_int_mm": 0, "_scaled_mm": 0, "addmm": 1, "baddbmm": 1}
"""ATen's matrix products, each with the position of its left factor."""


@dataclass(frozen=True)
class Effort:
    bytes: int
    flops: int
    """Multiplications and additions of products, convolutions and attention. Others count as 0."""
    dtype: torch.dtype
    """Of the factors."""


def effort_of(step: Work, placement: Placement, sizes: Mapping[Symbol, int]) -> Effort:
    """Sizes that data decide are guessed."""

    def known(size: Int) -> int:
        return evaluate(size, {s: sizes.get(s, s.hint) for s in symbols(size)})

    def bytes_of(value: Value) -> int:
        window = placement.windows.get(value)
        strides = window.strides if window else (1,) * value.rank
        held = (n for n, stride in zip(value.shape, strides, strict=True) if stride != 0)
        return 0 if value.device == HOST else known(product(held)) * value.dtype.itemsize

    if isinstance(step, LaunchKernel):
        nodes = step.segment.nodes
        moved = bytes_moved(step.runner.kernel, step.kernel_sizes(sizes))
    else:
        nodes = [step.node]
        moved = sum(map(bytes_of, {*step.node.operands, *step.node.results}))
    counts = {node: count for node in nodes if (count := known(_flops(node)))}
    dtype = next((node.operands[0].dtype for node in counts), torch.float32)
    return Effort(moved, sum(counts.values()), dtype)


def _flops(node: Node) -> Int:
    op = ops.as_run(node.op)
    if isinstance(op, ops.Contraction | ops.DotProducts):
        return 2 * _elements(node.results[0]) * node.operands[0].shape[-1]
    if isinstance(op, ops.TorchCall) and op.name.startswith("fusewright.linear_cross_entropy"):
        # One product gives the logits, and one more the gradient of each factor.
        loss = op.named(node)
        multiplications: Int = _elements(loss.x) * loss.weight.shape[0]
        return 2 * multiplications * (1 + int(sum(loss.wanted[:2])))
    if not isinstance(op, ops.TorchCall) or not op.name.startswith("aten."):
        return 0
    if not torch_private.is_operator(op.unverified().function):
        return 0
    name, call = op.name.split(".")[1], op.named(node)
    if name in _PRODUCTS:
        return 2 * _elements(node.results[0]) * node.operands[_PRODUCTS[name]].shape[-1]
    if name in ("convolution", "convolution_backward"):
        output = node.results[0] if name == "convolution" else call.grad_output
        passes = 1 if name == "convolution" else sum(call.output_mask[:2])
        points = _elements(call.input if call.transposed else output)
        return 2 * passes * points * product(call.weight.shape[1:])
    if "scaled_dot_product" in name:
        # The forward pass has two products and the backward pass five. A causal mask hides half.
        products = 5 if name.endswith("backward") else 2
        keys: Int = call.key.shape[-2]
        return (1 if call.is_causal else 2) * products * _elements(call.query) * keys
    return 0


def _elements(value: Value) -> Int:
    return product(value.shape)
