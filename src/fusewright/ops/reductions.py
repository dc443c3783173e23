"""Reductions and scans. 16-bit floats accumulate in float32 and are rounded once."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from fusewright import ops
from fusewright.ir import dtypes, scalar
from fusewright.ir.graph import Node, TensorType, Value
from fusewright.ir.layout import flatten
from fusewright.ir.scalar import Scalar, State
from fusewright.ir.symbolic import Axis, Int, at_most, maximum, product
from fusewright.ops import combiners, hlo
from fusewright.ops import elementwise as ew
from fusewright.ops.base import Gradients, Reduction, Site
from fusewright.ops.factories import full, full_like, iota
from fusewright.ops.factors import Factors, Merge, labels
from fusewright.ops.function import Function, cast, where, widen
from fusewright.ops.movement import flip, reshape, restore
from fusewright.ops.python_text import literal

Kind: TypeAlias = Literal["sum", "prod", "max", "min"]
ScanKind: TypeAlias = Kind | Literal["logsumexp"]


def _log_add_exp(a: Value, b: Value) -> Value:
    return ew.maximum(a, b) + ew.log1p(ew.exp(where(ew.eq(a, b), 0, -ew.abs(a - b))))


_MERGES: dict[str, Callable[..., Value]] = {
    "logsumexp": _log_add_exp,
    "sum": ew.add,
    "prod": ew.mul,
    "max": ew.maximum,
    "min": ew.minimum,
}


def _identity(kind: ScanKind, like: Value) -> Value:
    return full((), combiners.BY_NAME[kind].identity(like.dtype)[0], like.dtype, like.device)


@dataclass(frozen=True)
class _OverDims(Reduction):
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

    def count(self, x: Value) -> Int:
        return product(x.shape[dim] for dim in self.dims)

    def merged_by(self, merge: Merge, node: Node) -> Factors:
        every = labels(node.operands[0].rank)
        kept = tuple(dim for dim in every if dim not in self.dims)
        return Factors((every,), (kept,) * len(node.results), merge)

    def spread(self, result: Value, x: Value) -> Value:
        return restore(result, self.dims, x.shape)

    def rows_python(self, node: Node, name: str) -> str:
        """Source for `as_rows`."""
        (x,) = node.operands
        if self.dims == (x.rank - 1,):
            return name
        order = [*(dim for dim in range(x.rank) if dim not in self.dims), *sorted(self.dims)]
        shape = (*node.results[0].shape, self.count(x))
        return f"{name}.permute({order}).reshape({literal(shape)})"


@dataclass(frozen=True)
class ReduceDims(_OverDims):
    """Keeps the dtype. An empty run gives the identity; on bool, max is any and min is all."""

    kind: Kind

    @property
    def name(self) -> str:
        return "reduce"

    @classmethod
    def names(cls) -> Sequence[str]:
        return ["reduce"]

    def infer(self, *operands: TensorType) -> TensorType:
        ordering = self.kind in ("max", "min")
        return self.kept(operands[0], dtypes.KERNEL_DTYPES if ordering else dtypes.NUMBERS)

    def reference(self, *operands: Tensor) -> Tensor:
        rows = self.as_rows(operands[0])
        if rows.shape[-1] == 0:
            return rows.new_full(
                rows.shape[:-1], *combiners.BY_NAME[self.kind].identity(rows.dtype)
            )
        wide = dtypes.widen(rows)
        method = {"max": "amax", "min": "amin"}.get(self.kind, self.kind)
        result: Tensor = getattr(wide, method)(-1)
        return result.to(rows.dtype)

    def lower(self, site: Site) -> State:
        value, axes, _ = self.element(site)
        (result,) = scalar.reduced(combiners.BY_NAME[self.kind], (value,), axes)
        return (scalar.cast(result, site.operands[0].dtype),)

    def factors(self, node: Node) -> Factors:
        return self.merged_by(self.kind, node)

    def gradient(self, node: Node, *grads: Value) -> Gradients:
        (x,), (y,) = node.operands, node.results
        if self.kind == "sum":
            return [self.spread(grads[0], x)]
        grad, wide = self.spread(widen(grads[0]), x), widen(x)
        is_special = ew.eq(x, 0 if self.kind == "prod" else self.spread(y, x))
        count = self.spread(reduce("sum", cast(is_special, wide.dtype), self.dims), x)
        if self.kind != "prod":
            return [cast(grad / count * cast(is_special, wide.dtype), x.dtype)]
        # The product of the others, which is 0 if any of them is.
        factors = where(is_special, 1, wide)
        others = self.spread(reduce("prod", factors, self.dims), x) / factors
        has_other_zero = ew.gt(count, cast(is_special, wide.dtype))
        return [cast(where(has_other_zero, 0, grad * others), x.dtype)]

    def python(self, node: Node, *operands: str) -> str:
        (x,), rows = node.operands, self.rows_python(node, operands[0])
        if self.kind in ("sum", "prod"):
            wide = dtypes.computation_dtype(x.dtype)
            rounding = "" if wide is x.dtype else f".to({x.dtype})"
            return f"{rows}.{self.kind}(-1, dtype={wide}){rounding}"
        if not at_most(1, self.count(x)):
            (identity,) = combiners.BY_NAME[self.kind].identity(x.dtype)
            shape = literal((*node.results[0].shape, 1))
            rows = f"torch.cat([{rows}, {operands[0]}.new_full({shape}, {literal(identity)})], -1)"
        return f"{rows}.a{self.kind}(-1)"

    def stablehlo(self, node: Node) -> Value:
        x, (result,) = widen(node.operands[0]), node.results
        reduced = hlo.apply(
            "reduce",
            [x, _identity(self.kind, x)],
            result.type.with_dtype(x.dtype),
            hlo.region(_MERGES[self.kind], x, x),
            dimensions=hlo.array(self.dims),
        )
        return cast(reduced, result.dtype)


@dataclass(frozen=True)
class ArgReduce(_OverDims):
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

    def positions(self, x: Value) -> Value:
        """The position of each element in its run."""
        run = [size if dim in self.dims else 1 for dim, size in enumerate(x.shape)]
        return ops.expand(reshape(iota([self.count(x)], 0, x.device), run), x.shape)

    def decompose(self, node: Node) -> tuple[Value, ...]:
        (x,) = node.operands
        extreme = reduce(self.kind, x, self.dims)
        is_extreme = ew.eq(x, self.spread(extreme, x)) | ew.isnan(x)
        candidates = where(is_extreme, self.positions(x), self.count(x))
        return extreme, reduce("min", candidates, self.dims)

    def gradient(self, node: Node, *grads: Value) -> Gradients:
        (x,) = node.operands
        is_chosen = ew.eq(self.positions(x), self.spread(node.results[1], x))
        return [where(is_chosen, self.spread(grads[0], x), 0)]

    def python(self, node: Node, *operands: str) -> str:
        return f"{self.rows_python(node, operands[0])}.{self.kind}(-1)"

    def requirements(self, node: Node) -> Sequence[Int]:
        return [1 - node.operands[0].shape[dim] for dim in self.dims]


@dataclass(frozen=True)
class Welford(_OverDims):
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
            return value, value - value  # An infinity gives NaN, as in a variance.
        zero, one = (scalar.constant(number, value.dtype) for number in (0, 1))
        mean, squares, _ = scalar.reduced(combiners.WELFORD, (value, zero, one), axes)
        # An infinity among the last elements merged leaves the squares infinite, not NaN.
        return mean, squares + (mean - mean)

    def factors(self, node: Node) -> Factors:
        return self.merged_by("moments", node)

    def decompose(self, node: Node) -> tuple[Value, ...]:
        (x,) = node.operands
        mean = reduce("sum", x, self.dims) / maximum(self.count(x), 1)
        deviation = x - self.spread(mean, x)
        return mean, reduce("sum", deviation * deviation, self.dims)

    def gradient(self, node: Node, *grads: Value | None) -> Gradients:
        (x,), (of_mean, of_squares) = node.operands, grads
        grad = full_like(x, 0) if of_mean is None else self.spread(of_mean / self.count(x), x)
        if of_squares is not None:
            grad += self.spread(2 * of_squares, x) * (x - self.spread(node.results[0], x))
        return [grad]


@dataclass(frozen=True)
class ExponentialSum(_OverDims):
    """A log-sum-exp as two results: the largest element, and the sum of `exp(x - largest)`."""

    is_internal = True
    exp: str
    """The name of the function that readers of the results apply to the same differences."""

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (self.kept(operands[0], dtypes.FLOATS - dtypes.HALVES),) * 2

    def reference(self, *operands: Tensor) -> tuple[Tensor, ...]:
        peak = ReduceDims(self.dims, "max").reference(*operands)
        return peak, (self.as_rows(operands[0]) - peak.unsqueeze(-1)).exp().sum(-1)

    def lower(self, site: Site) -> State:
        value, axes, _ = self.element(site)
        state = value, scalar.constant(1, value.dtype)
        peak, total = scalar.reduced(combiners.EXPONENTIAL_SUMS[self.exp], state, axes)
        # An infinite peak makes the plain sum NaN, which merging alone would hide.
        return peak, total + (peak - peak)

    def decompose(self, node: Node) -> tuple[Value, ...]:
        (x,) = node.operands
        peak = reduce("max", x, self.dims)
        return peak, reduce("sum", ew.exp(x - self.spread(peak, x)), self.dims)


@dataclass(frozen=True)
class Cumulative(Reduction):
    """An inclusive scan along `dim`. Keeps the dtype."""

    dim: int
    kind: ScanKind

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        self.require_dtype(x, dtypes.FLOATS if self.kind == "logsumexp" else dtypes.NUMBERS)
        self.require_dims([self.dim], x.rank)
        return x

    def reference(self, *operands: Tensor) -> Tensor:
        (x,) = operands
        method = "logcumsumexp" if self.kind == "logsumexp" else f"cum{self.kind}"
        result = getattr(dtypes.widen(x), method)(self.dim)
        running: Tensor = result if isinstance(result, Tensor) else result.values
        return running.to(x.dtype)

    def lower(self, site: Site) -> State:
        (x,) = site.operands
        value, along = site.read(x, site.index), site.index[self.dim]
        if isinstance(along, int):
            return (value,)
        precise = x.dtype is torch.float32 and site.target.scans_in_float64
        carried = torch.float64 if precise else dtypes.computation_dtype(x.dtype)
        running = scalar.Scan(combiners.BY_NAME[self.kind], scalar.cast(value, carried), along)
        return (scalar.cast(running, x.dtype),)

    def gradient(self, node: Node, *grads: Value) -> Gradients:
        x, y, grad = map(widen, (*node.operands, *node.results, *grads))
        dim = self.dim

        def sum_of_later(terms: Value) -> Value:
            return flip(cumulative("sum", flip(terms, [dim]), dim), [dim])

        if self.kind == "sum":
            found = sum_of_later(grad)
        elif self.kind == "logsumexp":
            # The sum of `grad * exp(x - y)` is taken in logarithms, so each sign goes alone.
            def of_sign(is_chosen: Value) -> Value:
                terms = flip(where(is_chosen, ew.log(ew.abs(grad)) - y, -math.inf), [dim])
                return ew.exp(x + flip(cumulative("logsumexp", terms, dim), [dim]))

            found = of_sign(~ew.le(grad, 0)) - of_sign(ew.lt(grad, 0))
        elif self.kind == "prod":
            # Dividing by `x` fails at a zero. Only the first zero of a row has any effect.
            is_zero = ew.eq(x, 0)
            zeros = cumulative("sum", cast(is_zero, torch.int64), dim)
            is_first = is_zero & ew.eq(zeros, 1)
            at_first = sum_of_later(grad * cumulative("prod", where(is_first, 1, x), dim))
            found = where(ew.eq(zeros, 0), sum_of_later(grad * y) / x, where(is_first, at_first, 0))
        else:
            leads = where(ew.eq(x, y) | ew.isnan(x), iota(x.shape, dim, x.device), 0)
            leaders = ops.along(cumulative("max", leads, dim), dim)
            found = ops.scatter(full_like(x, 0), grad, leaders, range(x.rank), mode="add")
        return [cast(found, grads[0].dtype)]

    def python(self, node: Node, *operands: str) -> str:
        dtype = node.operands[0].dtype
        if self.kind in ("max", "min"):
            return f"{operands[0]}.cum{self.kind}({self.dim}).values"
        wide = dtypes.computation_dtype(dtype)
        if self.kind == "logsumexp":
            return f"{operands[0]}.to({wide}).logcumsumexp({self.dim}).to({dtype})"
        return f"{operands[0]}.cum{self.kind}({self.dim}, dtype={wide}).to({dtype})"

    def stablehlo(self, node: Node) -> Value:
        if 0 in node.operands[0].shape:
            return node.operands[0]
        x = widen(node.operands[0])
        window = [size if dim == self.dim else 1 for dim, size in enumerate(x.shape)]
        running = hlo.apply(
            "reduce_window",
            [x, _identity(self.kind, x)],
            x.type,
            hlo.region(_MERGES[self.kind], x, x),
            window_dimensions=hlo.array(window),
            padding=hlo.pairs([(size - 1, 0) for size in window]),
        )
        return cast(running, node.results[0].dtype)


def reduce(kind: Kind, x: Value, dims: Sequence[int]) -> Value:
    return ReduceDims(tuple(sorted(dims)), kind)(x) if dims else x


def arg_reduce(kind: Literal["max", "min"], x: Value, dims: Sequence[int]) -> tuple[Value, ...]:
    return ArgReduce(tuple(sorted(dims)), kind).results(x)


def welford(x: Value, dims: Sequence[int]) -> tuple[Value, ...]:
    return Welford(tuple(sorted(dims))).results(x)


def exponential_sum(x: Value, dims: Sequence[int], exp: Function) -> tuple[Value, ...]:
    return ExponentialSum(tuple(sorted(dims)), exp.name).results(x)


def cumulative(kind: ScanKind, x: Value, dim: int) -> Value:
    return Cumulative(dim, kind)(x)
