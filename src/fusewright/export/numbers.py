"""Arithmetic on Python floats, such as `x.shape[-1] ** -0.5`, as ops that every export has."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch

from fusewright import ops
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ir.rewrite import rewrite
from fusewright.ops import elementwise as ew

_ARITHMETIC: dict[Any, Callable[..., Value]] = {
    operator.add: ew.add,
    operator.mul: ew.mul,
    operator.neg: ew.neg,
    operator.pow: ew.pow,
    operator.sub: ew.sub,
    operator.truediv: ew.div,
    operator.abs: ew.abs,
    operator.mod: ew.remainder,
    torch.sym_float: lambda x: x,
    torch.sym_max: ew.maximum,
    torch.sym_min: ew.minimum,
}


def with_float_arithmetic_in_tensors(graph: Graph, device: torch.device) -> Graph:
    """Each Python float is computed as a 0-d float64 tensor on `device`, which kernels inline."""
    computed: dict[Value, Value] = {}

    def tensor(number: Value) -> Value:
        return computed[number] if number in computed else ops.host_scalar(number, device)

    def rule(node: Node) -> Value | None:
        op = node.op
        if isinstance(op, ops.HostScalar) and op.device == device:
            return tensor(node.operands[0])
        if not _is_float_arithmetic(node):
            return None
        assert isinstance(op, ops.TorchCall)
        operands = (
            ops.cast(tensor(node.operands[x.position]), torch.float64)
            if isinstance(x, ops.Slot)
            else ops.full((), x, torch.float64, device)
            for x in op.arguments
        )
        result = _ARITHMETIC[op.function](*operands)
        number = ops.Item()(result)
        computed[number] = result
        return number

    return rewrite(graph, rule) if any(map(_is_float_arithmetic, graph.nodes)) else graph


def _is_float_arithmetic(node: Node) -> bool:
    is_arithmetic = isinstance(node.op, ops.TorchCall) and node.op.function in _ARITHMETIC
    return is_arithmetic and node.results[0].dtype is torch.float64
