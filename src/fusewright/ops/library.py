"""Matrix products, which run in PyTorch between kernels, fed strided views."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright import ops
from fusewright.ir.graph import Node, TensorType, Value
from fusewright.ir.layout import Shape
from fusewright.ir.symbolic import product
from fusewright.ops import hlo
from fusewright.ops.base import Gradients, LibraryCall
from fusewright.ops.factors import Factors, labels
from fusewright.ops.movement import permute, reshape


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

    def factors(self, node: Node) -> Factors:
        *batch, m, n, k = labels(node.results[0].rank + 1)
        return Factors(((*batch, m, k), (*batch, k, n)), ((*batch, m, n),), "sum")

    def gradient(self, node: Node, *grads: Value) -> Gradients:
        a, b = node.operands
        return [matmul(grads[0], transposed(b)), matmul(transposed(a), grads[0])]

    def python(self, node: Node, *operands: str) -> str:
        return " @ ".join(operands)

    def stablehlo(self, node: Node) -> Value:
        a, b = node.operands
        return ops.cast(_dot(a, b, a.rank - 2, a.rank - 2, node.results[0].shape), a.dtype)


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

    def factors(self, node: Node) -> Factors:
        *rows, n, k = labels(node.results[0].rank + 1)
        biases = [(n,)] * (len(node.operands) - 2)
        return Factors(((*rows, k), (n, k), *biases), ((*rows, n),), "sum", len(biases))

    def gradient(self, node: Node, *grads: Value) -> Gradients:
        x, weight, *bias = node.operands
        count = product(x.shape[:-1])
        rows, grad = (reshape(t, (count, t.shape[-1])) for t in (x, grads[0]))
        of_bias = (ops.reduce("sum", grad, [0]) for _ in bias)
        return [reshape(matmul(grad, weight), x.shape), matmul(transposed(grad), rows), *of_bias]

    def python(self, node: Node, *operands: str) -> str:
        return f"F.linear({', '.join(operands)})"

    def stablehlo(self, node: Node) -> Value:
        x, weight, *bias = node.operands
        y = _dot(x, weight, 0, 1, node.results[0].shape)
        return ops.cast(y + ops.widen(bias[0]) if bias else y, x.dtype)


def _dot(a: Value, b: Value, batch: int, inner: int, shape: Shape) -> Value:
    """The last dim of `a` against dim `inner` of `b`, in the computation dtype."""
    leading, wide = list(range(batch)), [ops.widen(a), ops.widen(b)]
    numbers = (
        f"#stablehlo.dot<lhs_batching_dimensions = {leading}, rhs_batching_dimensions = {leading}, "
        f"lhs_contracting_dimensions = [{a.rank - 1}], rhs_contracting_dimensions = [{inner}]>"
    )
    return hlo.apply(
        "dot_general",
        wide,
        wide[0].type.with_shape(shape),
        dot_dimension_numbers=numbers,
        precision_config=hlo.FULL_PRECISION,
    )


def transposed(x: Value) -> Value:
    return permute(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def matmul(a: Value, b: Value) -> Value:
    return Matmul()(a, b)


def linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    return Linear()(x, weight) if bias is None else Linear()(x, weight, bias)
