"""Reading and writing at indices that come from tensors. Every such index is checked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fusewright.ir import dtypes, scalar
from fusewright.ir.graph import TensorType, Value
from fusewright.ir.layout import Index, Shape
from fusewright.ir.scalar import Scalar
from fusewright.ops import combiners
from fusewright.ops.base import Map, Primitive, Site, Update, Write
from fusewright.ops.factories import iota


@dataclass(frozen=True)
class _Indexed(Primitive):
    """One index tensor for each of `dims`, all of one shape.

    The selection has that shape followed by the sizes of the dims that are not indexed.
    """

    dims: tuple[int, ...]
    wrap: bool
    """Whether a negative index counts from the end."""

    def selection(self, x: TensorType, indices: Sequence[TensorType]) -> Shape:
        self.require_dtype(x, dtypes.KERNEL_DTYPES)
        self.require_dims(self.dims, x.rank)
        if not indices or len(indices) != len(self.dims):
            self.refuse(f"expected {len(self.dims)} index tensors, got {len(indices)}")
        for index in indices:
            self.require_dtype(index, dtypes.INTEGERS)
            if (index.shape, index.device) != (indices[0].shape, x.device):
                self.refuse(f"expected indices like {indices[0]} on {x.device}, got {index}")
        rest = (size for dim, size in enumerate(x.shape) if dim not in self.dims)
        return (*indices[0].shape, *rest)

    def place(self, site: Site, shape: Shape, indices: Sequence[Value], at: Index) -> Index:
        """Where element `at` of the selection lies in a tensor of `shape`."""
        found = {}
        for dim, index in zip(self.dims, indices, strict=True):
            value = scalar.cast(site.read(index, at[: index.rank]), torch.int64)
            if self.wrap:
                # A known index stays an expression, which keeps the access free of lookups.
                below = (
                    scalar.negative(value.index, value.operands)
                    if isinstance(value, scalar.Position)
                    else scalar.compare("lt", value, 0)
                )
                value = scalar.where(below, value + site.position(shape[dim]), value)
            found[dim] = site.lookup(value, shape[dim])
        rest = iter(at[indices[0].rank :])
        return tuple(found[dim] if dim in found else next(rest) for dim in range(len(shape)))

    def indexed_first(self, x: Tensor) -> Tensor:
        return x.movedim(self.dims, tuple(range(len(self.dims))))

    def checked(self, x: Tensor, indices: Sequence[Tensor]) -> tuple[Tensor, ...]:
        for dim, index in zip(self.dims, indices, strict=True):
            size = x.shape[dim]
            if ((index.long() < -size * self.wrap) | (index.long() >= size)).any():
                raise IndexError(f"{self.name}: an index is out of range for the size {size}")
        return tuple(index.long() for index in indices)


@dataclass(frozen=True)
class Gather(_Indexed, Map):
    """`gather(x, *indices)` is the selection."""

    @property
    def cost(self) -> int:
        return 4

    def infer(self, *operands: TensorType) -> TensorType:
        x, *indices = operands
        return x.with_shape(self.selection(x, indices))

    def reference(self, *operands: Tensor) -> Tensor:
        x, *indices = operands
        return self.indexed_first(x)[self.checked(x, indices)].clone()

    def lower(self, site: Site) -> Scalar:
        x, *indices = site.operands
        return site.read(x, self.place(site, x.shape, indices, site.index))


@dataclass(frozen=True)
class Scatter(_Indexed, Update):
    """`scatter(base, values, *indices)` is `base` with `values` set in or added to the selection.

    Where indices repeat, "set" keeps any one of the values.
    """

    mode: Literal["set", "add"] = "set"

    def infer(self, *operands: TensorType) -> TensorType:
        base, values, *indices = operands
        self.require_alike(base, values)
        if values.shape != (selection := self.selection(base, indices)):
            self.refuse(f"expected values of shape {list(selection)}, got {list(values.shape)}")
        return base

    def reference(self, *operands: Tensor) -> Tensor:
        base, values, *indices = operands
        result = base.clone(memory_format=torch.contiguous_format)
        checked = self.checked(base, indices)
        self.indexed_first(result).index_put_(checked, values, accumulate=self.mode == "add")
        return result

    def writes(self, site: Site) -> list[Write]:
        base, values, *indices = site.operands
        at = site.axes(values.shape)
        combiner = combiners.SUM if self.mode == "add" else None
        place = self.place(site, base.shape, indices, at)
        return [Write(at, place, site.read(values, at), combiner)]


def gather(x: Value, indices: Sequence[Value], dims: Sequence[int], *, wrap: bool = False) -> Value:
    return Gather(tuple(dims), wrap)(x, *indices)


def scatter(
    base: Value,
    values: Value,
    indices: Sequence[Value],
    dims: Sequence[int],
    *,
    wrap: bool = False,
    mode: Literal["set", "add"] = "set",
) -> Value:
    return Scatter(tuple(dims), wrap, mode)(base, values, *indices)


def along(index: Value, dim: int) -> list[Value]:
    """Indices for every dim that follow `index` on `dim` alone, as `torch.gather` does."""
    return [index if d == dim else iota(index.shape, d, index.device) for d in range(index.rank)]
