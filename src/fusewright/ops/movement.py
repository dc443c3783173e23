"""Ops that move elements and compute nothing. In a kernel they only rewrite indices."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import ClassVar

import torch
from torch import Tensor

from fusewright.ir import dtypes, scalar
from fusewright.ir.dtypes import Number
from fusewright.ir.graph import TensorType, Value
from fusewright.ir.layout import Index, Shape, flatten, span, unflatten
from fusewright.ir.scalar import Scalar
from fusewright.ir.symbolic import Int, at_most, bounds, dot, product, total
from fusewright.ops.base import Map, Primitive, Site, Update, View, Write, concrete
from fusewright.ops.factories import full


def differ(a: Int, b: Int) -> bool:
    """Whether two sizes are known to be unequal. Front ends answer for the undecided cases."""
    return a != b and (at_most(a + 1, b) or at_most(b + 1, a))


@dataclass(frozen=True)
class Reshape(View):
    shape: Shape

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        negative = any(bounds(size)[1] < 0 for size in self.shape)
        if negative or differ(product(self.shape), product(x.shape)):
            self.refuse(f"cannot turn the shape {list(x.shape)} into {list(self.shape)}")
        return x.with_shape(self.shape)

    def reference(self, *operands: Tensor) -> Tensor:
        return operands[0].reshape(concrete(self.shape))

    def source(self, index: Index, shape: Shape) -> Index:
        # Dims are regrouped in the shortest runs of equal size, which keeps divisions local.
        source: list[Int] = []
        start = 0
        for end in range(1, len(self.shape) + 1):
            run, rest = self.shape[start:end], shape[len(source) :]
            counts = range(len(rest) + 1) if end < len(self.shape) else [len(rest)]
            for count in counts:
                if end == len(self.shape) or product(rest[:count]) == product(run):
                    source += unflatten(flatten(index[start:end], run), rest[:count])
                    start = end
                    break
        return (*source, *[0] * (len(shape) - len(source)))


@dataclass(frozen=True)
class Permute(View):
    """Dim `i` of the result is dim `dims[i]` of the operand."""

    dims: tuple[int, ...]

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        if sorted(self.dims) != list(range(x.rank)):
            self.refuse(f"dims must be a permutation of range({x.rank}), got {list(self.dims)}")
        return x.with_shape(x.shape[dim] for dim in self.dims)

    def reference(self, *operands: Tensor) -> Tensor:
        return operands[0].permute(self.dims)

    def source(self, index: Index, shape: Shape) -> Index:
        return tuple(index[self.dims.index(dim)] for dim in range(len(shape)))


@dataclass(frozen=True)
class Expand(View):
    """Stretches dims of size 1. The rank stays."""

    shape: Shape

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        if len(self.shape) != x.rank or any(
            old not in (1, new) or bounds(new)[1] < 0
            for old, new in zip(x.shape, self.shape, strict=True)
        ):
            self.refuse(f"cannot expand the shape {list(x.shape)} to {list(self.shape)}")
        return x.with_shape(self.shape)

    def reference(self, *operands: Tensor) -> Tensor:
        return operands[0].expand(concrete(self.shape))

    def source(self, index: Index, shape: Shape) -> Index:
        return tuple(0 if size == 1 else i for i, size in zip(index, shape, strict=True))


def _require_window(
    op: Primitive, whole: Shape, starts: Shape, sizes: Shape, steps: tuple[int, ...]
) -> None:
    if not len(whole) == len(starts) == len(sizes) == len(steps) or 0 in steps:
        op.refuse(f"expected {len(whole)} starts, sizes and non-zero steps")
    for extent, start, size, step in zip(whole, starts, sizes, steps, strict=True):
        ends = (start, start + (size - 1) * step)
        outside = any(at_most(end, -1) or at_most(extent, end) for end in ends)
        if at_most(size, -1) or (outside and at_most(1, size)):
            op.refuse(f"{size} elements from {start} in steps of {step} do not fit in {extent}")


@dataclass(frozen=True)
class Slice(View):
    """`sizes` elements of each dim from `starts`. A negative step runs backwards."""

    starts: Shape
    sizes: Shape
    steps: tuple[int, ...]

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        _require_window(self, x.shape, self.starts, self.sizes, self.steps)
        return x.with_shape(self.sizes)

    def reference(self, *operands: Tensor) -> Tensor:
        (x,) = operands
        window = zip(concrete(self.starts), concrete(self.sizes), self.steps, strict=True)
        for dim, (start, size, step) in enumerate(window):
            if step < 0:
                x, start = x.flip(dim), x.shape[dim] - 1 - start
            x = x[(*[builtins.slice(None)] * dim, builtins.slice(start, None, abs(step)))]
            x = x.narrow(dim, 0, size)
        return x

    def source(self, index: Index, shape: Shape) -> Index:
        return tuple(
            a + i * step for a, i, step in zip(self.starts, index, self.steps, strict=True)
        )


@dataclass(frozen=True)
class Strided(View):
    """Any strided window on a 1-d operand. Elements may repeat."""

    shape: Shape
    strides: Shape
    offset: Int

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        if x.rank != 1 or len(self.shape) != len(self.strides):
            self.refuse(f"expected a 1-d operand and a stride for each size, got {x}")
        negative = any(at_most(n, -1) for n in (*self.shape, *self.strides, self.offset))
        end = self.offset + span(self.shape, self.strides)
        if negative or (0 not in self.shape and at_most(x.shape[0] + 1, end)):
            self.refuse(f"the window does not fit in {x}")
        return x.with_shape(self.shape)

    def reference(self, *operands: Tensor) -> Tensor:
        x = operands[0].contiguous()
        offset = concrete([self.offset])[0] + int(x.storage_offset())
        return x.as_strided(concrete(self.shape), concrete(self.strides), offset)

    def source(self, index: Index, shape: Shape) -> Index:
        return (self.offset + dot(index, self.strides),)


@dataclass(frozen=True)
class Pad(Map):
    """The first operand framed by the second, a 0-d tensor. Negative widths crop."""

    before: Shape
    after: Shape

    def infer(self, *operands: TensorType) -> TensorType:
        x, fill = operands
        self.require_dtype(x, dtypes.KERNEL_DTYPES)
        self.require_alike(x, fill)
        if fill.shape or not len(self.before) == len(self.after) == x.rank:
            self.refuse(f"expected a 0-d fill and {x.rank} widths on each side")
        shape = [total(sizes) for sizes in zip(self.before, x.shape, self.after, strict=True)]
        if any(at_most(size, -1) for size in shape):
            self.refuse(f"cropping {list(x.shape)} leaves the shape {shape}")
        return x.with_shape(shape)

    def reference(self, *operands: Tensor) -> Tensor:
        x, fill = operands
        widths = list(zip(concrete(self.before), x.shape, concrete(self.after), strict=True))
        framed = fill.expand([max(a, 0) + n + max(b, 0) for a, n, b in widths]).clone()
        framed[tuple(builtins.slice(max(a, 0), max(a, 0) + n) for a, n, _ in widths)] = x
        kept = (builtins.slice(max(-a, 0), max(-a, 0) + a + n + b) for a, n, b in widths)
        return framed[tuple(kept)]

    def lower(self, site: Site) -> Scalar:
        x, fill = site.operands
        inner = tuple(i - before for i, before in zip(site.index, self.before, strict=True))
        inside = scalar.all_of(
            *(site.less(-1, i) for i, a in zip(inner, self.before, strict=True) if a != 0),
            *(
                site.less(i, n)
                for i, n, b in zip(inner, x.shape, self.after, strict=True)
                if b != 0
            ),
        )
        return scalar.where(inside, site.read(x, inner, inside), site.read(fill, ()))


@dataclass(frozen=True)
class _Joining(Primitive):
    dim: int

    def infer(self, *operands: TensorType) -> TensorType:
        if not operands:
            self.refuse("expected at least one tensor")
        first = operands[0]
        self.require_dtype(first, dtypes.KERNEL_DTYPES)
        self.require_alike(*operands)
        self.require_dims([self.dim], first.rank)
        for x in operands:
            if x.rank != first.rank or replace_at(x.shape, self.dim, 0) != replace_at(
                first.shape, self.dim, 0
            ):
                self.refuse(
                    f"{list(first.shape)} and {list(x.shape)} differ outside dim {self.dim}"
                )
        length = total(x.shape[self.dim] for x in operands)
        return first.with_shape(replace_at(first.shape, self.dim, length))

    def reference(self, *operands: Tensor) -> Tensor:
        return torch.cat(operands, self.dim)

    def starts(self, operands: Sequence[Value]) -> list[Int]:
        return list(accumulate((x.shape[self.dim] for x in operands), initial=0))


@dataclass(frozen=True)
class Concatenate(_Joining, Map):
    """Lowered as a choice among masked reads, so it fuses with whatever reads it."""

    def lower(self, site: Site) -> Scalar:
        along, starts = site.index[self.dim], self.starts(site.operands)
        result = None
        for x, start in zip(site.operands, starts, strict=False):
            reached = scalar.TRUE if result is None else site.less(start - 1, along)
            end = start + x.shape[self.dim]
            inside = reached if end == starts[-1] else scalar.all_of(reached, site.less(along, end))
            piece = site.read(x, replace_at(site.index, self.dim, along - start), inside)
            result = piece if result is None else scalar.where(reached, piece, result)
        assert result is not None
        return result


@dataclass(frozen=True)
class Assemble(_Joining, Update):
    """A concatenation lowered as one write for each piece, for when there are many."""

    has_base: ClassVar[bool] = False

    def writes(self, site: Site) -> list[Write]:
        writes = []
        for x, start in zip(site.operands, self.starts(site.operands), strict=False):
            index = site.axes(x.shape)
            place = replace_at(index, self.dim, index[self.dim] + start)
            writes.append(Write(index, place, site.read(x, index)))
        return writes


@dataclass(frozen=True)
class _Patching(Primitive):
    """The first operand, with the second in place of the slice at `starts`."""

    starts: Shape
    steps: tuple[int, ...]

    def infer(self, *operands: TensorType) -> TensorType:
        base, patch = operands
        self.require_dtype(base, dtypes.KERNEL_DTYPES)
        self.require_alike(base, patch)
        _require_window(self, base.shape, self.starts, patch.shape, self.steps)
        if min(self.steps, default=1) < 1:
            self.refuse(f"steps must be positive, got {list(self.steps)}")
        return base

    def reference(self, *operands: Tensor) -> Tensor:
        base, patch = operands
        result = base.clone(memory_format=torch.contiguous_format)
        Slice(self.starts, tuple(patch.shape), self.steps).reference(result).copy_(patch)
        return result


@dataclass(frozen=True)
class Overwrite(_Patching, Update):
    """Lowered as a write of the patch alone, for when the base can be updated in place."""

    def writes(self, site: Site) -> list[Write]:
        base, patch = site.operands
        index = site.axes(patch.shape)
        place = Slice(self.starts, patch.shape, self.steps).source(index, base.shape)
        return [Write(index, place, site.read(patch, index))]


@dataclass(frozen=True)
class SliceUpdate(_Patching, Map):
    """Lowered as a choice between patch and base, so it fuses with whatever reads it."""

    def lower(self, site: Site) -> Scalar:
        base, patch = site.operands
        inner, conditions = [], []
        window = zip(site.index, self.starts, self.steps, patch.shape, base.shape, strict=True)
        for i, start, step, size, extent in window:
            inner.append((i - start) // step)
            if size != extent:
                aligned = site.less((i - start) % step, 1)
                conditions += [site.less(start - 1, i), site.less(inner[-1], size), aligned]
        inside = scalar.all_of(*conditions)
        patched = site.read(patch, tuple(inner), inside)
        return scalar.where(inside, patched, site.read(base, site.index))


def replace_at(items: Sequence[Int], dim: int, item: Int) -> Shape:
    return (*items[:dim], item, *items[dim + 1 :])


def reshape(x: Value, shape: Sequence[Int]) -> Value:
    return x if tuple(shape) == x.shape else Reshape(tuple(shape))(x)


def permute(x: Value, dims: Sequence[int]) -> Value:
    return x if list(dims) == list(range(x.rank)) else Permute(tuple(dims))(x)


def expand(x: Value, shape: Sequence[Int]) -> Value:
    """Broadcast to `shape`, adding leading dims as PyTorch does."""
    x = reshape(x, (*[1] * (len(shape) - x.rank), *x.shape))
    return x if tuple(shape) == x.shape else Expand(tuple(shape))(x)


def unsqueeze(x: Value, dims: Sequence[int]) -> Value:
    """Insert dims of size 1 at these positions of the result."""
    sizes = iter(x.shape)
    return reshape(x, [1 if dim in dims else next(sizes) for dim in range(x.rank + len(dims))])


def restore(x: Value, dims: Sequence[int], shape: Sequence[Int]) -> Value:
    """Broadcast the result of a reduction over `dims` back to `shape`."""
    return expand(unsqueeze(x, dims), shape)


def narrow(x: Value, dim: int, start: Int, size: Int, step: int = 1) -> Value:
    steps = tuple(step if other == dim else 1 for other in range(x.rank))
    return Slice(replace_at([0] * x.rank, dim, start), replace_at(x.shape, dim, size), steps)(x)


def pad(x: Value, before: Sequence[Int], after: Sequence[Int], fill: Value | Number = 0) -> Value:
    border = fill if isinstance(fill, Value) else full((), fill, x.dtype, x.device)
    return Pad(tuple(before), tuple(after))(x, border)


def concatenate(pieces: Sequence[Value], dim: int) -> Value:
    return Concatenate(dim)(*pieces)
