"""Conditions that hold by construction, such as the `arange(n) >= 0` of a mask with no padding."""

from __future__ import annotations

import torch

from fusewright import ops
from fusewright.ir.graph import Value
from fusewright.ir.symbolic import Sym, at_most
from fusewright.ops import elementwise as ew

_REARRANGING = (ops.Expand, ops.Materialize, ops.Permute, ops.Reshape, ops.Slice)


def always_holds(condition: Value) -> bool:
    """Whether every element is sure to be true."""
    node = _origin(condition).node
    if not _applies(node.results[0], ew.ge):
        return _constant(condition) is True
    left, limit = _origin(node.operands[0]), _constant(node.operands[1])
    if _applies(left, ew.add) and _constant(left.node.operands[1]) == 0:
        left = _origin(left.node.operands[0])
    count = left.node.op
    if not (isinstance(count, ops.Iota) and left.dtype is torch.int64 and type(limit) is int):
        return False
    return at_most(0, count.step) and at_most(limit, count.start)


def _origin(x: Value) -> Value:
    """A value that has every element that `x` has."""
    while isinstance(x.node.op, _REARRANGING):
        x = x.node.operands[0]
    return x


def _constant(x: Value) -> float | None:
    op = _origin(x).node.op
    return op.value if isinstance(op, ops.Full) and not isinstance(op.value, Sym) else None


def _applies(x: Value, function: ops.Function) -> bool:
    return getattr(x.node.op, "function", None) is function
