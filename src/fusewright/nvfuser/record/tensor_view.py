"""A tensor of a definition."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fusewright.nvfuser.datatypes import CPP_NAMES
from fusewright.nvfuser.enums import DataType
from fusewright.nvfuser.record.domains import Axis, IterDomain, Kind, TensorDomain
from fusewright.nvfuser.record.statements import Operand, Scalar, Vector, wrap_dim
from fusewright.nvfuser.signatures import checked

if TYPE_CHECKING:
    from fusewright.nvfuser.record.fusion import Fusion


@dataclass(frozen=True)
class Declaration:
    """What `define_tensor` was told."""

    shape: tuple[int, ...]
    contiguity: tuple[bool | None, ...]
    """In memory order, outermost first."""
    data_type: DataType
    is_cpu: bool
    stride_order: tuple[int, ...]
    """Each axis's rank in memory, 0 being the fastest."""

    @property
    def order(self) -> tuple[int, ...]:
        return outermost_first(self.stride_order)

    def contiguity_of(self, dim: int) -> bool | None:
        return self.contiguity[len(self.shape) - 1 - self.stride_order[dim]]


def outermost_first(stride_order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(stride_order)), key=lambda dim: -stride_order[dim]))


class TensorView(Operand):
    def __init__(self, fusion: Fusion, axes: Sequence[Axis], data_type: DataType) -> None:
        super().__init__(fusion, "tensor", data_type)
        self.declaration: Declaration | None = None
        self.axes: list[Axis] = []
        """The axes that ops see: all but the reduced ones."""
        logical = []
        for kind, size in axes:
            if size is None:
                size = Scalar(fusion, DataType.Index)
                size.size_of = (self, len(self.axes))
            logical.append(IterDomain(fusion, kind, size))
            if kind is not Kind.REDUCTION:
                self.axes.append(Axis(kind, size))
        self.domains = TensorDomain(fusion, logical)

    @property
    def name(self) -> str:
        return f"tv{self.number}"

    @property
    def ndim(self) -> int:
        return len(self.axes)

    def is_tensor(self) -> bool:
        return True

    def shape(self) -> Vector:
        return Vector(axis.size for axis in self.axes if axis.size is not None)

    @checked
    def size(self, dim: int) -> Scalar:
        return self.shape()[wrap_dim(dim, self.ndim)]

    @checked
    def axis(self, index: int) -> IterDomain:
        return self.domains.loops[wrap_dim(index, len(self.domains.loops))]

    def domain(self) -> TensorDomain:
        return self.domains

    def has_root(self) -> bool:
        return self.domains.root is not None

    def get_root_domain(self) -> list[IterDomain]:
        return list(self.domains.root or ())

    def get_logical_domain(self) -> list[IterDomain]:
        return list(self.domains.logical)

    def get_loop_domain(self) -> list[IterDomain]:
        return list(self.domains.loops)

    def __str__(self) -> str:
        memory = "g" if self.fusion.is_boundary(self) else "l"
        return f"T{self.number}_{memory}_{CPP_NAMES[self.data_type]}{self.domains}"
