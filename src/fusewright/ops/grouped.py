"""Matrix products in groups, as the experts of a mixture compute them."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from fusewright.ir import scalar
from fusewright.ir.graph import Node, TensorType, Value
from fusewright.ir.scalar import Scalar
from fusewright.ir.symbolic import Int, at_most, axes_of
from fusewright.library.grouped import grouped_product
from fusewright.ops import elementwise as ew
from fusewright.ops.base import Gradients, Site
from fusewright.ops.combiners import GROUP
from fusewright.ops.contraction import Tileable, matmul, tiled_dot, transposed
from fusewright.ops.declared import DeclaredCall
from fusewright.ops.factories import iota
from fusewright.ops.factors import Factors, labels
from fusewright.ops.function import cast, where
from fusewright.ops.movement import expand, reshape
from fusewright.ops.piecing import pad
from fusewright.ops.reductions import reduce


@dataclass(frozen=True)
class GroupedMatmul(DeclaredCall, Tileable):
    """Two matrices, then the rising ends of `g` groups. The ranks say which dim is grouped.

    | Operands                 | Grouped | Result      |
    | `[m, k]` and `[g, k, n]` | `m`     | `[m, n]`    |
    | `[g, m, k]` and `[k, n]` | `n`     | `[m, n]`    |
    | `[m, k]` and `[k, n]`    | `k`     | `[g, m, n]` |

    Rows or columns past the last end are zero. In bfloat16 they are undefined, as in PyTorch.
    """

    @staticmethod
    def fits(a: TensorType, b: TensorType, ends: TensorType) -> bool:
        return (
            (a.rank, b.rank, ends.rank) in ((2, 3, 1), (3, 2, 1), (2, 2, 1))
            and (a.dtype, a.device, a.shape[-1]) == (b.dtype, b.device, b.shape[-2])
            and all(x.shape[:-2] in ((), ends.shape) for x in (a, b))
        )

    def portable_type(self, *operands: TensorType) -> TensorType:
        a, b, ends = operands
        if not self.fits(a, b, ends):
            self.refuse(f"the operands do not fit: {', '.join(map(str, operands))}")
        return a.with_shape((*(ends.shape if a.rank == b.rank else ()), a.shape[-2], b.shape[-1]))

    def portable_reference(self, *operands: Tensor) -> Tensor:
        return grouped_product(*operands)

    def lower_in_tiles(self, site: Site) -> Scalar | None:
        a, b, ends = site.operands
        # Tiles find the ends in the reduction over the groups, and a single group has none.
        if a.rank == 3 or ends.dtype is not torch.int32 or not at_most(2, ends.shape[0]):
            return None
        (k,), (*leading, m, n) = site.axes(a.shape[-1:]), site.index
        if leading:
            is_own = scalar.compare("eq", _group_of(site, k), site.position(leading[0]))
            total = tiled_dot(site.read(a, (m, k)), site.read(b, (k, n)), k, is_own)
        else:
            # The rows past the last end have no weight, so they take the last group's.
            group = scalar.apply("minimum", _group_of(site, m), site.position(b.shape[0] - 1))
            weight = site.read(b, (site.lookup(group, b.shape[0]), k, n))
            total = tiled_dot(site.read(a, (m, k)), weight, k)
        result = scalar.cast(total, a.dtype)
        if leading or a.dtype is torch.bfloat16:
            return result
        last = scalar.cast(site.read(ends, (ends.shape[0] - 1,)), torch.int64)
        is_used = scalar.compare("lt", site.position(m), last)
        return scalar.where(is_used, result, scalar.constant(0, a.dtype))

    def factors(self, node: Node) -> Factors:
        """The dim that is divided into groups stays whole."""
        m, n, k = labels(3)
        match tuple(x.rank for x in node.operands[:2]):
            case (2, 3):
                return Factors(((None, k), (None, k, n), (None,)), ((None, n),), "sum")
            case (3, 2):
                return Factors(((None, m, k), (k, None), (None,)), ((m, None),), "sum")
        return Factors(((m, None), (None, n), (None,)), ((None, m, n),))

    def gradient(self, node: Node, *grads: Value) -> Gradients:
        (a, b, ends), product = node.operands, GroupedMatmul()
        return [product(grads[0], transposed(b), ends), product(transposed(a), grads[0], ends)]

    def decompose(self, node: Node) -> Value:
        """Every group's product over the whole matrices, masked. It is meant for export only."""
        a, b, ends = node.operands
        (groups,), ends = ends.shape, cast(ends, torch.int64)
        bounds = [reshape(x, (groups, 1, 1)) for x in (pad(ends, [1], [-1]), ends)]

        def within_group(x: Value, dim: int) -> Value:
            position = iota(x.shape, dim, x.device)
            return where(ew.ge(position, bounds[0]) & ew.lt(position, bounds[1]), x, 0)

        left, right = (expand(x, (groups, *x.shape[-2:])) for x in (a, b))
        if a.rank == b.rank:
            return matmul(within_group(left, 2), within_group(right, 1))
        return reduce("sum", within_group(matmul(left, right), 1 if b.rank == 3 else 2), [0])


def _group_of(site: Site, position: Int) -> Scalar:
    ends = site.operands[2]
    (group,) = site.axes(ends.shape)
    end = scalar.cast(site.read(ends, (group,)), torch.int64)
    has_ended = scalar.cast(scalar.compare("le", end, site.position(position)), torch.int64)
    return scalar.reduced(GROUP, (has_ended,), axes_of(group))[0]
