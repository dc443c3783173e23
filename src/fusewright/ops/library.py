"""Ops that run in PyTorch between kernels, fed strided views."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ir.graph import HoldsSizes, TensorType, Value
from fusewright.ir.layout import Shape
from fusewright.ir.symbolic import Int
from fusewright.ops.base import LibraryCall


@dataclass(frozen=True)
class Matmul(LibraryCall):
    """`[..., m, k]` by `[..., k, n]`, with equal leading dims."""

    def infer(self, *operands: TensorType) -> TensorType:
        a, b = operands
        if not (
            a.rank == b.rank >= 2
            and (a.dtype, a.device) == (b.dtype, b.device)
            and (*a.shape[:-2], a.shape[-1]) == b.shape[:-1]
        ):
            self.refuse(f"cannot multiply {a} by {b}")
        return a.with_shape((*a.shape[:-1], b.shape[-1]))

    def reference(self, *operands: Tensor) -> Tensor:
        return torch.matmul(*operands)


@dataclass(frozen=True)
class Linear(LibraryCall):
    """`x @ weight.T`, plus a bias of rank 1 if there is a third operand."""

    def infer(self, *operands: TensorType) -> TensorType:
        x, weight, *bias = operands
        if not (
            weight.rank == 2
            and x.shape[-1:] == weight.shape[1:]
            and [b.shape for b in bias] in ([], [weight.shape[:1]])
            and len({(operand.dtype, operand.device) for operand in operands}) == 1
        ):
            self.refuse(f"the operands do not fit: {', '.join(map(str, operands))}")
        return x.with_shape((*x.shape[:-1], weight.shape[0]))

    def reference(self, *operands: Tensor) -> Tensor:
        return F.linear(*operands)


@dataclass(frozen=True)
class Slot:
    """Stands for an operand among the arguments of a `TorchCall`."""

    position: int


@dataclass(frozen=True)
class Result(HoldsSizes):
    """One result of a `TorchCall`."""

    path: tuple[int, ...]
    """The indices that lead to it in what the function returns."""
    size: Int | None = None
    """For an integer, the expression that it binds."""


@dataclass(frozen=True, eq=False)
class TorchCall(LibraryCall):
    """Any PyTorch function. A symbol first seen in a result's shape or strides is bound by it."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    """Constants, integer expressions and `Slot`s, in nested tuples."""
    keywords: tuple[tuple[str, Any], ...]
    returns: tuple[Result, ...]
    types: tuple[TensorType, ...]
    strides: tuple[Shape, ...]
    reason: str | None = None
    aliases: bool = False
    has_effects: bool = False

    @property
    def name(self) -> str:
        return str(self.function)

    @property
    def is_pure(self) -> bool:  # type: ignore[override]
        return not self.has_effects

    @property
    def may_alias(self) -> bool:
        return self.aliases

    @property
    def fallback_reason(self) -> str | None:
        return self.reason

    def infer(self, *_: TensorType) -> tuple[TensorType, ...]:
        return self.types

    def result_strides(self, results: Sequence[TensorType]) -> tuple[Shape, ...]:
        return self.strides

    def reference(self, *operands: Any) -> tuple[Any, ...]:
        def filled(template: Any) -> Any:
            if isinstance(template, Slot):
                return operands[template.position]
            return [filled(item) for item in template] if type(template) is tuple else template

        keywords = {name: filled(template) for name, template in self.keywords}
        returned = self.function(*filled(self.arguments), **keywords)
        results = []
        for result in self.returns:
            value = returned
            for position in result.path:
                value = value[position]
            results.append(value)
        return tuple(results)


def matmul(a: Value, b: Value) -> Value:
    return Matmul()(a, b)


def linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    return Linear()(x, weight) if bias is None else Linear()(x, weight, bias)
