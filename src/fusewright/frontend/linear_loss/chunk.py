"""The graph for one chunk of rows: their logits, their losses and the gradient of the logits."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fusewright import ops
from fusewright.ir import dtypes
from fusewright.ir.graph import Graph, Mutation, Value
from fusewright.ir.symbolic import Int, symbol
from fusewright.ops import elementwise as ew

SCALINGS = {"mul": ew.mul, "div": ew.div}
"""The steps that take a factor."""


class LogitStep(NamedTuple):
    """An elementwise op between the product and the loss, and the dtype that it rounds to."""

    kind: str
    """`cast`, `tanh`, `bias` for a bias that is added after the product, or one of `SCALINGS`."""
    dtype: torch.dtype


def steps_as_text(steps: Sequence[LogitStep]) -> str:
    """An operator's arguments have no type for a list of pairs."""
    return " ".join(f"{kind}:{dtypes.name(dtype)}" for kind, dtype in steps)


def steps_from_text(text: str) -> tuple[LogitStep, ...]:
    pairs = (word.split(":") for word in text.split())
    return tuple(LogitStep(kind, getattr(torch, dtype)) for kind, dtype in pairs)


def loss_dtype(product: torch.dtype, steps: Sequence[LogitStep]) -> torch.dtype:
    return dtypes.computation_dtype(steps[-1].dtype if steps else product)


def gradient_gain(dtype: torch.dtype) -> float:
    """What the logits' gradient, which lies within ±1, is multiplied by before it is rounded.

    Most probabilities would underflow in float16, and the user's loss scale is not yet known.
    """
    return 2.0**15 if dtype is torch.float16 else 1.0


@dataclass(frozen=True)
class LossChunk:
    """All that the graph depends on."""

    device: torch.device
    dtype: torch.dtype
    most_rows: int
    weight_shape: tuple[int, ...]
    weight_strides: tuple[int, ...]
    classes: int
    """The weight's rows from here on are padding."""
    bias_dtype: torch.dtype | None
    steps: tuple[LogitStep, ...]
    smoothing: float
    has_gradient: bool
    has_bias_gradient: bool

    def graph(self) -> Graph:
        """Takes rows, weight, labels, which rows count, their losses, any bias, and the factors.

        It writes the losses. With `has_gradient` it returns the gradient of the product, without
        the factors and times `gradient_gain`, and with `has_bias_gradient` also its column sums.
        """
        rows = symbol("rows", 1, self.most_rows, hint=self.most_rows)
        columns, width = self.weight_shape
        x = self._input("x", [rows, width], self.dtype)
        weight = self._input("weight", self.weight_shape, self.dtype, self.weight_strides)
        labels = self._input("labels", [rows], torch.int64)
        counts = self._input("counts", [rows], torch.bool)
        losses = self._input("losses", [rows], loss_dtype(self.dtype, self.steps))
        bias = [self._input("bias", [columns], self.bias_dtype)] if self.bias_dtype else []
        factors = [
            self._input(f"factor{number}", [], dtypes.computation_dtype(step.dtype))
            for number, step in enumerate(self.steps)
            if step.kind in SCALINGS
        ]
        late = bias if any(step.kind == "bias" for step in self.steps) else []
        product = ops.linear(x, weight, *([] if late else bias))

        logits, slopes = self._logits(product, iter([*late, *factors]))
        column = ops.iota(logits.shape, 1, self.device)
        # Looking each label up among the classes checks its range.
        checked = ops.gather(ops.iota([self.classes], 0, self.device), [labels], [0])
        is_label = ew.eq(column, _per_row(ops.Boundary()(checked)))
        # With a lookup in place of this sum, the gradient could not be written over the product.
        picked = ops.reduce("sum", ops.where(is_label, logits, 0), [1])

        def within_classes(value: Value, padding: float) -> Value:
            is_padded = self.classes < columns
            return ops.where(ew.lt(column, self.classes), value, padding) if is_padded else value

        logits = within_classes(logits, -math.inf)
        peak, total = ops.exponential_sum(logits, [1], ew.softmax_exp)
        shifted, gap = logits - _per_row(peak), peak - picked
        if self.smoothing:
            mean = ops.reduce("sum", within_classes(shifted, 0), [1]) / self.classes
            gap = gap * (1 - self.smoothing) - mean * self.smoothing
        written = Mutation(losses, ops.where(counts, gap + ew.log(total), 0))

        results = []
        if self.has_gradient:
            share = ops.cast(counts, logits.dtype) * gradient_gain(self.dtype)
            grad = ew.softmax_exp(shifted) * _per_row(share / total)
            grad = ops.where(is_label, grad - _per_row(share * (1 - self.smoothing)), grad)
            if self.smoothing:
                grad = within_classes(grad - _per_row(share * (self.smoothing / self.classes)), 0)
            for slope in slopes:
                grad *= ops.cast(slope, grad.dtype)
            # The boundary keeps the column sums from reading the product once more.
            results.append(ops.materialize(ops.Boundary()(ops.cast(grad, self.dtype))))
        if self.has_bias_gradient:
            results.append(ops.reduce("sum", ops.widen(results[0]), [0]))
        inputs = x, weight, labels, counts, losses, *bias, *factors
        return Graph(inputs, tuple(results), (written,))

    def _logits(self, x: Value, operands: Iterator[Value]) -> tuple[Value, list[Value]]:
        """Applies the steps, rounding as eager does. Also gives the slope of each `tanh`."""
        slopes = []
        for kind, dtype in self.steps:
            wide = dtypes.computation_dtype(dtype)
            x = ops.cast(x, wide)
            if kind == "bias":
                x = x + ops.cast(next(operands), wide)
            elif kind in SCALINGS:
                x = SCALINGS[kind](x, next(operands))
            x = ops.cast(ew.tanh(x) if kind == "tanh" else x, dtype)
            if kind == "tanh":
                slopes.append(1 - ops.widen(x) * ops.widen(x))
        return ops.widen(x), slopes

    def _input(
        self,
        label: str,
        shape: Sequence[Int],
        dtype: torch.dtype,
        strides: Sequence[int] | None = None,
    ) -> Value:
        return ops.tensor_input(label, shape, dtype, self.device, strides)


def _per_row(x: Value) -> Value:
    return ops.unsqueeze(x, [1])
