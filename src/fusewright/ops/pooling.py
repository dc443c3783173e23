"""Max and average pooling over two or three dims, in sliding or adaptive windows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import mul
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor

from fusewright import ops
from fusewright.ir import dtypes, scalar
from fusewright.ir.graph import Node, TensorType, Value
from fusewright.ir.layout import Index, Shape, flatten
from fusewright.ir.scalar import Combiner, Scalar
from fusewright.ir.symbolic import Axis, Int, at_most, product
from fusewright.ops import combiners
from fusewright.ops.base import Gradients, Site, concrete
from fusewright.ops.calls import CALL_RULES, CallRules, aten_call, per_dim
from fusewright.ops.stencils import Stencil, exist
from fusewright.ops.windows import Adaptive, Sliding, Tap, Windows

aten = torch.ops.aten


@dataclass(frozen=True)
class _Pool(Stencil):
    @property
    def is_adaptive(self) -> bool:
        return isinstance(self.windows[0], Adaptive)

    @property
    def is_global(self) -> bool:
        """Whether one window holds the whole image and no padding."""
        return all(
            w.count == 1 and w.length == w.size and w.tap(0, 0).source == 0 for w in self.windows
        )

    def term(self, site: Site, step: Index) -> Scalar:
        taps = self.taps(site, step)
        return self.or_identity(exist(site, taps), self.read(site, site.operands[0], taps))

    def reduced(self, kind: Any, x: Value) -> Value:
        dims = range(x.rank - self.rank, x.rank)
        return ops.unsqueeze(ops.reduce(kind, x, dims), dims)

    def arguments(self, *names: str) -> list[Any]:
        """As ATen takes them: the sizes of an adaptive result, or else these fields."""
        if self.is_adaptive:
            return [self.counts]
        fields = [tuple(getattr(w, name) for w in self.windows) for name in names]
        return [*fields, any(isinstance(w, Sliding) and w.ceil_mode for w in self.windows)]


@dataclass(frozen=True)
class _Average(_Pool):
    counts_padding: bool = True
    divisor: int | None = None

    def divided(self, site: Site, value: Scalar, outputs: Sequence[Int]) -> Scalar:
        if self.divisor is not None:
            return value / self.divisor
        pairs = zip(self.windows, outputs, strict=True)
        sides = [w.covered(i, with_padding=self.counts_padding) for w, i in pairs]
        if isinstance(area := product(sides), int):
            return value / area
        return value / reduce(mul, (scalar.cast(site.position(n), value.dtype) for n in sides))

    def call(self) -> tuple[Any, ...]:
        arguments = self.arguments("kernel", "stride", "padding")
        if self.is_adaptive:
            return getattr(aten, f"_adaptive_avg_pool{self.rank}d").default, *arguments
        operator = getattr(aten, f"avg_pool{self.rank}d").default
        return operator, *arguments, self.counts_padding, self.divisor


@dataclass(frozen=True)
class AveragePool(_Average):
    def result_type(self, *operands: TensorType) -> TensorType:
        self.require_dtype(operands[0], dtypes.FLOATS)
        return super().result_type(*operands)

    def reference(self, *operands: Tensor) -> Tensor:
        (x,), (operator, *arguments) = operands, self.call()
        result: Tensor = operator(dtypes.widen(x), *arguments)
        return result.to(x.dtype)

    def as_calls(self, node: Node) -> Value:
        x, (y,), (operator, *arguments) = ops.widen(node.operands[0]), node.results, self.call()
        (wide,) = aten_call(operator, [x, *arguments], y.type.with_dtype(x.dtype))
        return ops.cast(wide, y.dtype)

    def finish(self, site: Site, merged: Scalar) -> Scalar:
        return super().finish(site, self.divided(site, merged, site.index[-self.rank :]))

    def expand(self, *operands: Value) -> Value:
        if not self.is_global:
            return self.lowered(*operands)
        total = self.reduced("sum", ops.widen(operands[0]))
        return ops.cast(total / (self.divisor or product(self.sizes)), operands[0].dtype)

    def gradient(self, node: Node, *grads: Value) -> Gradients:
        return [AveragePoolGradient(self.windows, self.counts_padding, self.divisor)(*grads)]


@dataclass(frozen=True)
class AveragePoolGradient(_Average):
    is_internal = True
    is_transposed: ClassVar[bool] = True
    work: ClassVar[int] = 6

    def reference(self, *operands: Tensor) -> Tensor:
        (grad,), (operator, *arguments) = operands, self.call()
        wide = dtypes.widen(grad)
        x = wide.new_empty((*grad.shape[: -self.rank], *concrete(self.sizes)))
        backward = getattr(aten, f"{operator.overloadpacket.__name__}_backward")
        result: Tensor = backward(wide, x, *([] if self.is_adaptive else arguments))
        return result.to(grad.dtype)

    @property
    def _divides_once(self) -> bool:
        return self.divisor is not None or all(
            isinstance(w.covered(Axis("i", w.count), with_padding=self.counts_padding), int)
            for w in self.windows
        )

    def term(self, site: Site, step: Index) -> Scalar:
        taps = self.taps(site, step)
        share = self.read(site, site.operands[0], taps)
        if not self._divides_once:
            share = self.divided(site, share, [tap.output for tap in taps])
        return self.or_identity(exist(site, taps), share)

    def finish(self, site: Site, merged: Scalar) -> Scalar:
        once = self._divides_once
        return super().finish(site, self.divided(site, merged, [0] * self.rank) if once else merged)

    def gradient(self, node: Node, *grads: Value) -> Gradients:
        return [AveragePool(self.windows, self.counts_padding, self.divisor)(*grads)]


@dataclass(frozen=True)
class _Max(_Pool):
    """A position is PyTorch's int64 index into the image, or a byte that numbers the tap."""

    @property
    def lengths(self) -> Shape:
        return tuple(w.length for w in self.windows)

    @property
    def smallest_position(self) -> torch.dtype:
        taps = product(self.lengths)
        return torch.uint8 if not self.is_adaptive and at_most(taps, 256) else torch.int64

    def position(self, site: Site, taps: Sequence[Tap], dtype: torch.dtype) -> Scalar:
        if dtype is torch.int64:
            return site.position(flatten([tap.source for tap in taps], self.sizes))
        number = flatten([tap.number for tap in taps], self.lengths)
        return scalar.cast(site.position(number), torch.int32)

    def call(self) -> tuple[Any, ...]:
        name = "adaptive_max_pool{}d" if self.is_adaptive else "max_pool{}d_with_indices"
        arguments = self.arguments("kernel", "stride", "padding", "dilation")
        return getattr(aten, name.format(self.rank)).default, *arguments

    def recoded(self, positions: Tensor, dtype: torch.dtype) -> Tensor:
        """Positions of one kind as those of the other."""
        if positions.dtype is dtype:
            return positions
        old, new = (self.lengths, self.sizes)[:: 1 if dtype is torch.int64 else -1]
        rest, result = positions.long(), torch.zeros_like(positions, dtype=torch.int64)
        for dim, w in reversed(list(enumerate(self.windows))):
            rest, digit = rest // old[dim], rest % old[dim]  # type: ignore[operator]
            starts = [w.tap(i, 0).source for i in range(*concrete([w.count]))]
            start = rest.new_tensor(starts).view(-1, *[1] * (self.rank - 1 - dim))
            (step,) = concrete([w.dilation if isinstance(w, Sliding) else 1])
            digit = start + digit * step if dtype is torch.int64 else (digit - start) // step
            result += digit * concrete([product(new[dim + 1 :])])[0]
        return result.to(dtype)


@dataclass(frozen=True)
class MaxPool(_Max):
    """The largest elements, PyTorch's indices, and the smallest positions that a gradient can use.

    Each is an op of its own once expanded, so only those that are used are computed.
    """

    combiner: ClassVar[Combiner] = combiners.MAX

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        self.require_dtype(operands[0], dtypes.NUMBERS)
        y = self.result_type(*operands)
        return y, y.with_dtype(torch.int64), y.with_dtype(self.smallest_position)

    def reference(self, *operands: Tensor) -> tuple[Tensor, ...]:
        operator, *arguments = self.call()
        y, indices = operator(*operands, *arguments)
        return y, indices, self.recoded(indices, self.smallest_position)

    def as_calls(self, node: Node) -> tuple[Value, ...]:
        (x,), (operator, *arguments) = node.operands, self.call()
        y, indices = aten_call(operator, [x, *arguments], *(y.type for y in node.results[:2]))
        return y, indices, MaxPosition(self.windows, self.smallest_position)(x, y)

    def expand(self, *operands: Value) -> tuple[Value, ...]:
        (x,) = operands
        y = self.reduced("max", x) if self.is_global else self.lowered(x)
        kinds = torch.int64, self.smallest_position
        return y, *(MaxPosition(self.windows, dtype)(x, y) for dtype in kinds)

    def gradient(self, node: Node, *grads: Value) -> Gradients:
        return [MaxPoolGradient(self.windows)(grads[0], node.results[2])]


@dataclass(frozen=True)
class MaxPosition(_Max):
    """From an image and its pooled values. As in PyTorch, the first of a tie or the last NaN."""

    dtype: torch.dtype

    is_internal = True
    combiner: ClassVar[Combiner] = combiners.MAX
    work: ClassVar[int] = 5

    def result_type(self, *operands: TensorType) -> TensorType:
        return super().result_type(*operands).with_dtype(self.dtype)

    def reference(self, *operands: Tensor) -> Tensor:
        return self.recoded(MaxPool(self.windows).reference(operands[0])[1], self.dtype)

    def _candidate(self, site: Site, step: Index) -> tuple[Scalar, Scalar, Scalar]:
        """A tap's position, whether it holds the largest value, and whether it holds NaN."""
        (x, y), taps = site.operands, self.taps(site, step)
        inside = exist(site, taps)
        value = self.or_identity(inside, self.read(site, x, taps))
        largest = scalar.cast(site.read(y, site.index), value.dtype)
        is_largest = scalar.all_of(inside, scalar.compare("eq", value, largest))
        return self.position(site, taps, self.dtype), is_largest, scalar.compare("ne", value, value)

    def unrolled(self, site: Site, steps: Sequence[Index]) -> Scalar:
        candidates = [self._candidate(site, step) for step in steps]
        found = candidates[-1][0]
        for position, is_largest, _ in reversed(candidates):
            found = scalar.where(is_largest, position, found)
        for position, _, is_nan in candidates if site.operands[0].dtype.is_floating_point else ():
            found = scalar.where(is_nan, position, found)
        return scalar.cast(found, self.dtype)

    def term(self, site: Site, step: Index) -> Scalar:
        # Ties rank below zero and in reverse, so that one maximum serves both rules.
        position, is_largest, is_nan = self._candidate(site, step)
        return scalar.where(is_nan, position, self.or_identity(is_largest, ~position))

    def finish(self, site: Site, merged: Scalar) -> Scalar:
        return scalar.cast(scalar.apply("maximum", merged, ~merged), self.dtype)


@dataclass(frozen=True)
class MaxPoolGradient(_Max):
    """From the gradient of the pooled values, and their positions."""

    is_internal = True
    is_transposed: ClassVar[bool] = True
    work: ClassVar[int] = 6

    def reference(self, *operands: Tensor) -> Tensor:
        grad, positions = operands
        wide = dtypes.widen(grad).flatten(-self.rank)
        indices = self.recoded(positions, torch.int64).flatten(-self.rank)
        summed = wide.new_zeros((*grad.shape[: -self.rank], *concrete(self.sizes)))
        summed.flatten(-self.rank).scatter_add_(-1, indices, wide)
        return summed.to(grad.dtype)

    def term(self, site: Site, step: Index) -> Scalar:
        (grad, positions), taps = site.operands, self.taps(site, step)
        own = self.position(site, taps, positions.dtype)
        is_own = scalar.compare("eq", scalar.cast(self.read(site, positions, taps), own.dtype), own)
        is_chosen = scalar.all_of(exist(site, taps), is_own)
        return self.or_identity(is_chosen, self.read(site, grad, taps))


def windows_of(call: SimpleNamespace, sizes: Shape, counts: Shape) -> tuple[Windows, ...]:
    """From the arguments of an ATen pooling, or of its gradient, by name."""
    if not hasattr(call, "kernel_size"):
        return tuple(map(Adaptive, sizes, counts))
    given = call.kernel_size, call.stride or call.kernel_size, call.padding
    fields = (
        per_dim(x, len(sizes)) for x in (*given, getattr(call, "dilation", 1), call.ceil_mode)
    )
    return tuple(map(Sliding, sizes, counts, *fields))


def average_options(call: SimpleNamespace) -> tuple[bool, int | None]:
    return bool(getattr(call, "count_include_pad", True)), getattr(call, "divisor_override", None)


def _average(rank: int, node: Node, call: SimpleNamespace) -> Value:
    windows = windows_of(call, call.self.shape[-rank:], node.results[0].shape[-rank:])
    return AveragePool(windows, *average_options(call))(call.self)


def _largest(rank: int, node: Node, call: SimpleNamespace) -> Sequence[Value]:
    windows = windows_of(call, call.self.shape[-rank:], node.results[0].shape[-rank:])
    return MaxPool(windows).results(call.self)[:2]


# Saved files hold poolings as these calls.
for _rank in (2, 3):
    for _name in ("avg_pool{}d", "_adaptive_avg_pool{}d"):
        CALL_RULES[f"aten.{_name.format(_rank)}.default"] = CallRules(partial(_average, _rank))
    for _name in ("max_pool{}d_with_indices", "adaptive_max_pool{}d"):
        CALL_RULES[f"aten.{_name.format(_rank)}.default"] = CallRules(partial(_largest, _rank))
