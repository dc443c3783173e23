"""Convolutions in which each channel has filters of its own, and their two gradients."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from fusewright import ops
from fusewright.ir import dtypes, scalar
from fusewright.ir.graph import Node, TensorType, Value
from fusewright.ir.layout import Index, Shape, dense_strides
from fusewright.ir.scalar import Scalar, State
from fusewright.ir.symbolic import Axis, Int
from fusewright.ops import combiners
from fusewright.ops.base import Gradients, Reduction, Site, concrete
from fusewright.ops.calls import aten_call
from fusewright.ops.factors import Factors
from fusewright.ops.movement import differ
from fusewright.ops.stencils import Stencil, exist
from fusewright.ops.windows import Sliding

aten = torch.ops.aten


@dataclass(frozen=True)
class _Depthwise(Stencil):
    """Channel `c` of the image makes the `multiplier` channels from `c * multiplier` on."""

    windows: tuple[Sliding, ...]
    multiplier: int = 1

    most_unrolled: ClassVar[int] = 128
    work: ClassVar[int] = 3

    @property
    def kernel(self) -> Shape:
        return tuple(w.kernel for w in self.windows)

    def geometry(self, channels: Int) -> list[Any]:
        """The last arguments of `aten.convolution`."""
        fields = zip(*((w.stride, w.padding, w.dilation) for w in self.windows), strict=True)
        return [*fields, False, (0,) * self.rank, channels]

    def require_filters(self, x: TensorType, weight: TensorType, channels: Int) -> None:
        self.require_dtype(x, dtypes.FLOATS)
        self.require_alike(x, weight)
        shape = (channels, 1, *self.kernel)
        if not x.rank == weight.rank == len(shape) or any(map(differ, weight.shape, shape)):
            self.refuse(f"expected filters of shape {list(shape)} for {x}, got {weight}")

    def lowered(self, *operands: Value) -> Value:
        """The channels of one tap lie side by side, so that a vector of them is one read."""
        x, weight, *bias = operands
        by_tap = dense_strides(weight.shape, (*range(1, weight.rank), 0))
        return super().lowered(x, ops.materialize(weight, by_tap), *bias)

    def backward(self, position: int, grad: Tensor, other: Tensor) -> Tensor:
        """PyTorch's gradient of the operand at `position`, from the other operand."""
        wide, channels = dtypes.computation_dtype(grad.dtype), grad.shape[1] // self.multiplier
        shapes = (len(grad), channels, *self.sizes), (grad.shape[1], 1, *self.kernel)
        operands = [other.to(wide)]
        operands.insert(position, grad.new_empty(concrete(shapes[position]), dtype=wide))
        mask = [n == position for n in range(3)]
        found = aten.convolution_backward(
            grad.to(wide), *operands, None, *self.geometry(channels), mask
        )
        result: Tensor = found[position].to(grad.dtype)
        return result

    def factors(self, node: Node) -> Factors:
        channel, rest = 1 if self.multiplier == 1 else None, (None,) * self.rank
        image = (0, channel, *rest)
        operands = image, (channel, None, *rest), (channel,)
        return Factors(operands[: len(node.operands)], (image,))


@dataclass(frozen=True)
class DepthwiseConvolution(_Depthwise):
    """Takes the image, the filters and perhaps a bias."""

    def result_type(self, *operands: TensorType) -> TensorType:
        x, weight, *bias = operands
        channels = x.shape[1] * self.multiplier
        self.require_filters(x, weight, channels)
        self.require_alike(x, *bias)
        return x.with_shape((x.shape[0], channels, *super().result_type(x).shape[2:]))

    def reference(self, *operands: Tensor) -> Tensor:
        x, weight, *bias = map(dtypes.widen, operands)
        y: Tensor = aten.convolution(x, weight, next(iter(bias), None), *self.geometry(x.shape[1]))
        return y.to(operands[0].dtype)

    def as_calls(self, node: Node) -> tuple[Value, ...]:
        arguments = [*(*node.operands, None)[:3], *self.geometry(node.operands[0].shape[1])]
        return aten_call(aten.convolution.default, arguments, node.results[0].type)

    def stablehlo(self, node: Node) -> tuple[Value, ...]:
        return self.as_calls(node)

    def term(self, site: Site, step: Index) -> Scalar:
        (x, weight, *_), (n, c, *_), taps = site.operands, site.index, self.taps(site, step)
        value = self.or_identity(
            exist(site, taps), self.read(site, x, taps, n, c // self.multiplier)
        )
        return value * scalar.cast(site.read(weight, (c, 0, *step)), value.dtype)

    def finish(self, site: Site, merged: Scalar) -> Scalar:
        for bias in site.operands[2:]:
            merged += scalar.cast(site.read(bias, site.index[1:2]), merged.dtype)
        return super().finish(site, merged)

    def gradient(self, node: Node, *grads: Value) -> Gradients:
        (x, weight, *_), (grad,) = node.operands, grads
        of_x = DepthwiseInputGradient(self.windows, self.multiplier)(grad, weight)
        of_weight = DepthwiseWeightGradient(self.windows, self.multiplier)(grad, x)
        return [
            ops.reshape(of_x, x.shape),
            ops.reshape(of_weight, weight.shape),
            ops.reduce("sum", grad, [0, *range(2, x.rank)]),
        ]


@dataclass(frozen=True)
class DepthwiseInputGradient(_Depthwise):
    """Takes the result's gradient and the filters."""

    is_internal = True
    is_transposed: ClassVar[bool] = True

    @property
    def steps(self) -> Shape:
        return self.multiplier, *super().steps

    def result_type(self, *operands: TensorType) -> TensorType:
        grad, weight = operands
        self.require_filters(grad, weight, grad.shape[1])
        n, channels, *sizes = super().result_type(grad).shape
        return grad.with_shape((n, channels // self.multiplier, *sizes))

    def reference(self, *operands: Tensor) -> Tensor:
        return self.backward(0, *operands)

    def term(self, site: Site, step: Index) -> Scalar:
        (grad, weight), (n, c, *_), taps = site.operands, site.index, self.taps(site, step)
        channel = c * self.multiplier + step[0]
        value = self.or_identity(exist(site, taps), self.read(site, grad, taps, n, channel))
        # This mask ignores the edges of the image, so most filters are read outside its loops.
        numbers = zip(taps, self.kernel, strict=True)
        is_tap = scalar.all_of(*(site.less(tap.number, size) for tap, size in numbers))
        factor = site.read(weight, (channel, 0, *(tap.number for tap in taps)), is_tap)
        return value * self.or_identity(is_tap, scalar.cast(factor, value.dtype))


@dataclass(frozen=True)
class DepthwiseWeightGradient(_Depthwise):
    """Takes the result's gradient and the image."""

    is_internal = True

    def result_type(self, *operands: TensorType) -> TensorType:
        self.require_alike(*operands)
        return operands[0].with_shape((operands[0].shape[1], 1, *self.kernel))

    def reference(self, *operands: Tensor) -> Tensor:
        return self.backward(1, *operands)

    def summed(self, site: Site, channel: Int, numbers: Index, over: Index) -> Scalar:
        """The gradient of one tap. `over` runs over the batch and the windows."""
        (grad, x), (n, *outputs) = site.operands, over
        taps = [w.tap(i, k) for w, i, k in zip(self.windows, outputs, numbers, strict=True)]
        value = self.read(site, x, taps, n, channel // self.multiplier)
        factor = scalar.cast(site.read(grad, (n, channel, *outputs)), value.dtype)
        term = self.or_identity(exist(site, taps), value) * factor
        axes = (axis for axis in over if isinstance(axis, Axis))
        return self.finish(site, *scalar.reduced(combiners.SUM, (term,), axes))

    def looped(self, site: Site) -> Scalar:
        over = site.axes((site.operands[0].shape[0], *self.counts))
        return self.summed(site, site.index[0], site.index[2:], over)

    def expand(self, *operands: Value) -> Value:
        sums = [ops.unsqueeze(x, [1]) for x in TapSums(self).results(*operands)]
        shape = self.result_type(*(x.type for x in operands)).shape
        return ops.reshape(ops.concatenate(sums, 1), shape)

    def decompose(self, node: Node) -> Value:
        return ops.LoopedStencil(self)(*node.operands)

    def factors(self, node: Node) -> Factors:
        image, filters = super().factors(node).operands
        return Factors((image, image), (filters,), "sum")


@dataclass(frozen=True)
class TapSums(Reduction):
    """A weight gradient as one result for each tap, so that one pass over memory makes them all."""

    is_internal = True
    stencil: DepthwiseWeightGradient

    @property
    def _taps(self) -> list[Index]:
        return list(itertools.product(*map(range, concrete(self.stencil.kernel))))

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (operands[0].with_shape(operands[0].shape[1:2]),) * len(self._taps)

    def reference(self, *operands: Tensor) -> tuple[Tensor, ...]:
        return self.stencil.reference(*operands).flatten(1).unbind(1)

    def lower(self, site: Site) -> State:
        over = site.axes((site.operands[0].shape[0], *self.stencil.counts))
        return tuple(self.stencil.summed(site, site.index[0], tap, over) for tap in self._taps)

    def decompose(self, node: Node) -> list[Value]:
        shape = node.results[0].shape
        whole = ops.reshape(self.stencil.decompose(node), (*shape, len(node.results)))
        return [ops.reshape(ops.narrow(whole, 1, n, 1), shape) for n in range(len(node.results))]

    def factors(self, node: Node) -> Factors:
        image = self.stencil.factors(node).operands[0]
        return Factors((image, image), (image[1:2],) * len(node.results), "sum")
