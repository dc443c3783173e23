"""The matrix product, with both its library form and its lowering as a sum of products."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright import ops
from fusewright.ir import dtypes, scalar
from fusewright.ir.graph import Node, TensorType, Value
from fusewright.ir.scalar import Scalar, State
from fusewright.ir.symbolic import Axis, Int, axes_of, hint, product
from fusewright.ops import combiners, hlo
from fusewright.ops.base import Gradients, LibraryCall, Map, Primitive, Reduction, Site
from fusewright.ops.factors import Factors, Labels, labels
from fusewright.ops.movement import expand, permute, reshape


class Tileable(LibraryCall):
    """A product that stays with the library, unless fusion finds that tiles would be faster."""

    def lower_in_tiles(self, site: Site) -> Scalar | None:
        """An element of the result, from one `TILED_DOT`. None if it has no such form."""
        raise NotImplementedError


def tiled_dot(a: Scalar, b: Scalar, depth: Int, counts: Scalar = scalar.TRUE) -> Scalar:
    """The float32 sum over `depth` of the terms where `counts` holds."""
    term = scalar.cast(a, torch.float32) * scalar.cast(b, torch.float32)
    term = scalar.where(counts, term, scalar.constant(0, term.dtype))
    return scalar.reduced(combiners.TILED_DOT, (term,), axes_of(depth))[0]


@dataclass(frozen=True)
class Contraction(Primitive, Tileable):
    """A sum of products over the last dim of the first operand.

    As a matmul it takes `[..., m, k]` and `[..., k, n]`, with equal leading dims. As a linear
    layer it takes `[..., k]`, a weight of `[n, k]`, and perhaps a bias of `[n]`.
    """

    is_linear: bool

    @classmethod
    def names(cls) -> Sequence[str]:
        return "matmul", "linear"

    @property
    def name(self) -> str:
        return self.names()[self.is_linear]

    @property
    def attributes(self) -> dict[str, Any]:
        return {}

    def subscripts(self, rank: int) -> tuple[Labels, ...]:
        """For each operand, its dims as those of a result of `rank`. The summed dim is `rank`."""
        *rows, n, k = labels(rank + 1)
        return ((*rows, k), (n, k), (n,)) if self.is_linear else ((*rows, k), (*rows[:-1], k, n))

    def infer(self, *operands: TensorType) -> TensorType:
        a, b, *bias = operands
        if self.is_linear:
            fits = b.rank == 2 and a.shape[-1:] == b.shape[1:]
            fits = fits and [x.shape for x in bias] in ([], [b.shape[:1]])
        else:
            fits = not bias and a.rank == b.rank >= 2
            fits = fits and (*a.shape[:-2], a.shape[-1]) == b.shape[:-1]
        if not fits or len({(x.dtype, x.device) for x in operands}) > 1:
            self.refuse(f"cannot multiply {' by '.join(map(str, operands))}")
        return a.with_shape((*a.shape[:-1], b.shape[0 if self.is_linear else -1]))

    def reference(self, *operands: Tensor) -> Tensor:
        return F.linear(*operands) if self.is_linear else torch.matmul(*operands)

    def as_sum(self, *operands: Value) -> Value:
        """The same result from ops that kernels compute."""
        a, b, *bias = operands
        if self.is_linear:
            total = DotProducts(self.name)(a, expand(b, (*a.shape[:-2], *b.shape)))
        elif hint(b.shape[-1]) < hint(a.shape[-2]):  # The operand with fewer rows comes first.
            total = transposed(DotProducts(self.name)(transposed(b), a))
        else:
            total = DotProducts(self.name)(a, transposed(b))
        return ops.cast(total + ops.widen(bias[0]) if bias else total, a.dtype)

    def lower_in_tiles(self, site: Site) -> Scalar:
        (a, b, *bias), (*rows, n) = site.operands, site.index
        (k,) = site.axes(a.shape[-1:])
        weight = site.read(b, (n, k) if self.is_linear else (*rows[:-1], k, n))
        total = tiled_dot(site.read(a, (*rows, k)), weight, k)
        if bias:
            total += scalar.cast(site.read(bias[0], (n,)), total.dtype)
        return scalar.cast(total, a.dtype)

    def factors(self, node: Node) -> Factors:
        rank, count = node.results[0].rank, len(node.operands)
        return Factors(self.subscripts(rank)[:count], (labels(rank),), "sum", count - 2)

    def gradient(self, node: Node, *grads: Value) -> Gradients:
        a, b, *bias = node.operands
        if not self.is_linear:
            return [matmul(grads[0], transposed(b)), matmul(transposed(a), grads[0])]
        count = product(a.shape[:-1])
        rows, grad = (reshape(t, (count, t.shape[-1])) for t in (a, grads[0]))
        of_bias = (ops.reduce("sum", grad, [0]) for _ in bias)
        return [reshape(matmul(grad, b), a.shape), matmul(transposed(grad), rows), *of_bias]

    def python(self, node: Node, *operands: str) -> str:
        return f"F.linear({', '.join(operands)})" if self.is_linear else " @ ".join(operands)

    def stablehlo(self, node: Node) -> Value:
        (a, b, *bias), (result,) = map(ops.widen, node.operands), node.results
        batch, inner = list(range(b.rank - 2)), self.subscripts(a.rank)[1].index(a.rank)
        numbers = (
            f"#stablehlo.dot<lhs_batching_dimensions = {batch}, rhs_batching_dimensions = {batch}, "
            f"lhs_contracting_dimensions = [{a.rank - 1}], rhs_contracting_dimensions = [{inner}]>"
        )
        total = hlo.apply(
            "dot_general",
            [a, b],
            a.type.with_shape(result.shape),
            dot_dimension_numbers=numbers,
            precision_config=hlo.FULL_PRECISION,
        )
        return ops.cast(total + bias[0] if bias else total, result.dtype)


@dataclass(frozen=True)
class DotProducts(Reduction):
    """Each row of `[..., m, k]` times each row of the weights `[..., n, k]`, not yet rounded.

    The first operand may also be one row, `[k]`. The weights are read once, so they are computed
    where they are used. The rows are read many times, and come from memory.
    """

    is_internal = True
    label: str
    """The name of the op that it is part of."""

    @property
    def name(self) -> str:
        return self.label

    def infer(self, *operands: TensorType) -> TensorType:
        a, b = operands
        self.require_dtype(a, dtypes.FLOATS)
        self.require_alike(a, b)
        if (*a.shape[:-2], a.shape[-1]) != (*b.shape[:-2], b.shape[-1]):
            self.refuse(f"cannot multiply {a} by the rows of {b}")
        return TensorType((*a.shape[:-1], b.shape[-2]), dtypes.computation_dtype(a.dtype), a.device)

    def reference(self, *operands: Tensor) -> Tensor:
        a, b = map(dtypes.widen, operands)
        return a @ b.mT

    def lower(self, site: Site) -> State:
        (a, b), (*rows, n) = site.operands, site.index
        (k,), wide = site.axes(a.shape[-1:]), dtypes.computation_dtype(a.dtype)
        factors = site.read(a, (*rows, k)), site.read(b, (*rows[:-1], n, k))
        term = scalar.cast(factors[0], wide) * scalar.cast(factors[1], wide)
        return scalar.reduced(combiners.DOT, (term,), [k] if isinstance(k, Axis) else [])

    def decompose(self, node: Node) -> Value:
        a, b = map(ops.widen, node.operands)
        rows = a if a.rank > 1 else reshape(a, (1, *a.shape))
        return reshape(matmul(rows, transposed(b)), node.results[0].shape)


@dataclass(frozen=True)
class ReadWhere(Map):
    """The second operand where the first holds, and zero elsewhere, where it is not even read."""

    is_internal = True

    def infer(self, *operands: TensorType) -> TensorType:
        return ops.Where().infer(*operands, operands[1])

    def reference(self, *operands: Tensor) -> Tensor:
        return operands[1].masked_fill(~operands[0], 0)

    def lower(self, site: Site) -> Scalar:
        condition, x = site.operands
        holds = site.read(condition, site.index)
        return scalar.where(holds, site.read(x, site.index, holds), scalar.constant(0, x.dtype))

    def decompose(self, node: Node) -> Value:
        condition, x = node.operands
        return ops.where(condition, x, 0)


def transposed(x: Value) -> Value:
    return permute(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def matmul(a: Value, b: Value) -> Value:
    return Contraction(is_linear=False)(a, b)


def linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    return Contraction(is_linear=True)(x, weight, *([] if bias is None else [bias]))
