"""Reductions and scans. 16-bit floats accumulate in float32 and are rounded once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from fusewright.ir import dtypes, scalar
from fusewright.ir.graph import TensorType, Value
from fusewright.ir.layout import flatten
from fusewright.ir.scalar import Scalar, State
from fusewright.ir.symbolic import Axis, Int
from fusewright.ops import combiners
from fusewright.ops.base import Site, Sweep

Kind: TypeAlias = Literal["sum", "prod", "max", "min"]


@dataclass(frozen=True)
class _Reduction(Sweep):
    """The reduced dims are dropped from the result."""

    dims: tuple[int, ...]

    def kept(self, x: TensorType, accepted: frozenset[torch.dtype]) -> TensorType:
        self.require_dtype(x, accepted)
        self.require_dims(self.dims, x.rank)
        return x.with_shape(size for dim, size in enumerate(x.shape) if dim not in self.dims)

    def element(self, site: Site) -> tuple[Scalar, list[Axis], Int]:
        """One element of the run, the axes that run over it, and its row-major position."""
        (x,) = site.operands
        dims = sorted(self.dims)
        sizes = [x.shape[dim] for dim in dims]
        inner = site.axes(sizes)
        moving, fixed = iter(inner), iter(site.index)
        value = site.read(x, tuple(next(moving if d in dims else fixed) for d in range(x.rank)))
        wide = scalar.cast(value, dtypes.computation_dtype(x.dtype))
        return wide, [axis for axis in inner if isinstance(axis, Axis)], flatten(inner, sizes)

    def as_rows(self, x: Tensor) -> Tensor:
        """`x` with the reduced dims joined into one last dim."""
        kept = [dim for dim in range(x.ndim) if dim not in self.dims]
        return x.permute([*kept, *sorted(self.dims)]).unsqueeze(-1).flatten(len(kept))


@dataclass(frozen=True)
class Reduce(_Reduction):
    """Keeps the dtype. An empty run gives the identity; on bool, max is any and min is all."""

    kind: Kind

    def infer(self, *operands: TensorType) -> TensorType:
        ordering = self.kind in ("max", "min")
        return self.kept(operands[0], dtypes.KERNEL_DTYPES if ordering else dtypes.NUMBERS)

    def reference(self, *operands: Tensor) -> Tensor:
        rows = self.as_rows(operands[0])
        if rows.shape[-1] == 0:
            return rows.new_full(
                rows.shape[:-1], *combiners.BY_NAME[self.kind].identity(rows.dtype)
            )
        wide = rows.to(dtypes.computation_dtype(rows.dtype))
        method = {"max": "amax", "min": "amin"}.get(self.kind, self.kind)
        result: Tensor = getattr(wide, method)(-1)
        return result.to(rows.dtype)

    def lower(self, site: Site) -> State:
        value, axes, _ = self.element(site)
        (result,) = scalar.reduced(combiners.BY_NAME[self.kind], (value,), axes)
        return (scalar.cast(result, site.operands[0].dtype),)


@dataclass(frozen=True)
class ArgReduce(_Reduction):
    """The extreme value, and its row-major position among the reduced dims."""

    kind: Literal["max", "min"]

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        (x,) = operands
        result = self.kept(x, dtypes.NUMBERS)
        if any(x.shape[dim] == 0 for dim in self.dims):
            self.refuse(f"cannot find an extreme over an empty dim of {list(x.shape)}")
        return result, result.with_dtype(torch.int64)

    def reference(self, *operands: Tensor) -> tuple[Tensor, ...]:
        return tuple(getattr(self.as_rows(operands[0]), self.kind)(-1))

    def lower(self, site: Site) -> State:
        value, axes, place = self.element(site)
        combiner = combiners.ARGMAX if self.kind == "max" else combiners.ARGMIN
        extreme, found = scalar.reduced(combiner, (value, site.position(place)), axes)
        return scalar.cast(extreme, site.operands[0].dtype), found


@dataclass(frozen=True)
class Welford(_Reduction):
    """The mean and the sum of squared deviations from it."""

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (self.kept(operands[0], dtypes.FLOATS - dtypes.HALVES),) * 2

    def reference(self, *operands: Tensor) -> tuple[Tensor, ...]:
        rows = self.as_rows(operands[0])
        if rows.numel() == 0:
            return rows.sum(-1), rows.sum(-1)
        variance, mean = torch.var_mean(rows, -1, correction=0)
        return mean, variance * rows.shape[-1]

    def lower(self, site: Site) -> State:
        value, axes, _ = self.element(site)
        if not axes:
            return value, value - value  # NaN for an infinity, as a variance is.
        zero, one = (scalar.constant(number, value.dtype) for number in (0, 1))
        return scalar.reduced(combiners.WELFORD, (value, zero, one), axes)[:2]


@dataclass(frozen=True)
class Cumulative(Sweep):
    """An inclusive scan along `dim`. Keeps the dtype."""

    dim: int
    kind: Kind

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        self.require_dtype(x, dtypes.NUMBERS)
        self.require_dims([self.dim], x.rank)
        return x

    def reference(self, *operands: Tensor) -> Tensor:
        (x,) = operands
        result = getattr(x.to(dtypes.computation_dtype(x.dtype)), f"cum{self.kind}")(self.dim)
        running: Tensor = result if isinstance(result, Tensor) else result.values
        return running.to(x.dtype)

    def lower(self, site: Site) -> State:
        (x,) = site.operands
        value, along = site.read(x, site.index), site.index[self.dim]
        if isinstance(along, int):
            return (value,)
        # PyTorch's CPU scans carry float32 in float64, and a long row shows the difference.
        precise = x.dtype is torch.float32 and x.device.type == "cpu"
        carried = torch.float64 if precise else dtypes.computation_dtype(x.dtype)
        running = scalar.Scan(combiners.BY_NAME[self.kind], scalar.cast(value, carried), along)
        return (scalar.cast(running, x.dtype),)


def reduce(kind: Kind, x: Value, dims: Sequence[int]) -> Value:
    return Reduce(tuple(sorted(dims)), kind)(x) if dims else x


def arg_reduce(kind: Literal["max", "min"], x: Value, dims: Sequence[int]) -> tuple[Value, ...]:
    return ArgReduce(tuple(sorted(dims)), kind).results(x)


def welford(x: Value, dims: Sequence[int]) -> tuple[Value, ...]:
    return Welford(tuple(sorted(dims))).results(x)


def cumulative(kind: Kind, x: Value, dim: int) -> Value:
    return Cumulative(dim, kind)(x)
