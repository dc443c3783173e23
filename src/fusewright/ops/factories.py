"""Tensors made from nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fusewright import ops
from fusewright.ir import dtypes, scalar
from fusewright.ir.dtypes import Number
from fusewright.ir.graph import Node, TensorType, Value
from fusewright.ir.scalar import Scalar
from fusewright.ir.symbolic import Int, Sym, bounds
from fusewright.ops import hlo
from fusewright.ops.base import Map, Site, concrete
from fusewright.ops.python_text import literal, tensor_options


@dataclass(frozen=True)
class Factory(Map):
    type: TensorType

    @property
    def cost(self) -> int:
        return 0

    def infer(self, *_: TensorType) -> TensorType:
        self.require_dtype(self.type, dtypes.KERNEL_DTYPES)
        if any(bounds(size)[1] < 0 for size in self.type.shape):
            self.refuse(f"sizes cannot be negative, got {list(self.type.shape)}")
        return self.type

    def resized(self, results: Sequence[TensorType]) -> Factory:
        return replace(self, type=results[0])


@dataclass(frozen=True, eq=False)
class Full(Factory):
    value: Number | Sym

    # Compared by text, because `0.0 == -0.0` and `nan != nan`.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Full) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def _key(self) -> tuple[TensorType, str]:
        return self.type, repr(self.value)

    def reference(self, *_: Tensor) -> Tensor:
        assert not isinstance(self.value, Sym)
        shape, dtype = concrete(self.type.shape), self.type.dtype
        value = dtypes.convert(self.value, dtype)
        return torch.full(shape, value, dtype=dtype, device=self.type.device)

    def lower(self, site: Site) -> Scalar:
        if isinstance(self.value, Sym):
            return scalar.cast(site.position(self.value), self.type.dtype)
        return scalar.constant(self.value, self.type.dtype)

    def python(self, node: Node, *_: str) -> str:
        options = tensor_options(self.type)
        return f"torch.full({literal(self.type.shape)}, {literal(self.value)}, {options})"

    def stablehlo(self, node: Node) -> Value:
        assert not isinstance(self.value, Sym)
        return hlo.constant(self.value, self.type)


@dataclass(frozen=True)
class Iota(Factory):
    """`start + step * i`, in exact integer arithmetic, at position `i` of `dim`."""

    dim: int
    start: Int = 0
    step: Int = 1

    def infer(self, *_: TensorType) -> TensorType:
        self.require_dims([self.dim], self.type.rank)
        return super().infer()

    def reference(self, *_: Tensor) -> Tensor:
        shape, (start, step) = concrete(self.type.shape), concrete((self.start, self.step))
        line = torch.arange(shape[self.dim], device=self.type.device) * step + start
        along = [-1 if dim == self.dim else 1 for dim in range(len(shape))]
        return line.to(self.type.dtype).view(along).expand(shape)

    def lower(self, site: Site) -> Scalar:
        value = self.start + self.step * site.index[self.dim]
        return scalar.cast(site.position(value), self.type.dtype)

    def python(self, node: Node, *_: str) -> str:
        shape = self.type.shape
        line = f"torch.arange({shape[self.dim]}, device={str(self.type.device)!r})"
        if (self.start, self.step) != (0, 1):
            line = f"({line} * ({self.step}) + ({self.start}))"
        along = [size if dim == self.dim else 1 for dim, size in enumerate(shape)]
        return f"{line}.to({self.type.dtype}).view({literal(along)}).expand({literal(shape)})"

    def stablehlo(self, node: Node) -> Value:
        exact = self.type.with_dtype(torch.int64)
        positions = hlo.apply("iota", (), exact, iota_dimension=hlo.integer(self.dim))
        return ops.cast(positions * self.step + self.start, self.type.dtype)


def full(
    shape: Sequence[Int], value: Number | Sym, dtype: torch.dtype, device: torch.device
) -> Value:
    exact = value if isinstance(value, Sym) else dtypes.convert(value, dtype)
    return Full(TensorType(tuple(shape), dtype, device), exact)()


def full_like(x: Value, value: Number | Sym) -> Value:
    return full(x.shape, value, x.dtype, x.device)


def iota(
    shape: Sequence[Int], dim: int, device: torch.device, start: Int = 0, step: Int = 1
) -> Value:
    return Iota(TensorType(tuple(shape), torch.int64, device), dim, start, step)()
