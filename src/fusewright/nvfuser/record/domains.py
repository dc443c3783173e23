"""Axes, and the splits and merges that make loops of them."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from typing import TYPE_CHECKING, NamedTuple

from fusewright.nvfuser.enums import ParallelType
from fusewright.nvfuser.record.statements import Scalar, Val

if TYPE_CHECKING:
    from fusewright.nvfuser.record.fusion import Fusion


class Kind(Enum):
    ITERATION = "iteration"
    """Never stretches, even where its size happens to be 1."""
    BROADCAST = "broadcast"
    EXPANDED = "expanded"
    """A broadcast axis that has been given a size. Its stride is 0."""
    SYMBOLIC = "symbolic"
    """Sized by an op at run time, and a broadcast axis if that size is 1."""
    REDUCTION = "reduction"


class Axis(NamedTuple):
    """What an op says of an axis of its result. A size of None is found at run time."""

    kind: Kind
    size: Scalar | None

    @property
    def static_size(self) -> int | None:
        return None if self.size is None else self.size.integer

    @property
    def is_broadcast(self) -> bool:
        return self.kind in (Kind.BROADCAST, Kind.EXPANDED)


_BINDING_NAMES = {
    ParallelType.serial: "S",
    ParallelType.vectorize: "V",
    ParallelType.unroll: "UR",
    ParallelType.unswitch: "US",
    **{ParallelType[f"grid_{d}"]: f"blockIdx.{d}" for d in "xyz"},
    **{ParallelType[f"block_{d}"]: f"threadIdx.{d}" for d in "xyz"},
    **{ParallelType[f"mesh_{d}"]: f"deviceIdx.{d}" for d in "xyz"},
}
_KIND_LETTERS = {Kind.ITERATION: "i", Kind.SYMBOLIC: "?", Kind.REDUCTION: "r"}


class IterDomain(Val):
    def __init__(self, fusion: Fusion, kind: Kind, size: Scalar) -> None:
        super().__init__(fusion, "axis")
        fusion.shared_constant(0)  # nvFuser numbers the start of an axis among the scalars.
        self.kind = kind
        self.size = size
        self.binding = ParallelType.serial

    def extent(self) -> Scalar:
        return self.size

    def is_reduction(self) -> bool:
        return self.kind is Kind.REDUCTION

    def is_broadcast(self) -> bool:
        return self.kind in (Kind.BROADCAST, Kind.EXPANDED)

    def __str__(self) -> str:
        binding = _BINDING_NAMES.get(self.binding, self.binding.name)
        size = f"1 ex {self.size}" if self.kind is Kind.EXPANDED else self.size
        return f"{_KIND_LETTERS.get(self.kind, 'b')}{binding}{self.number}{{{size}}}"


class TensorDomain(Val):
    """A tensor's axes as ops see them, as loops, and as they lie in memory."""

    def __init__(self, fusion: Fusion, logical: Sequence[IterDomain]) -> None:
        super().__init__(fusion, "domain")
        self.logical = list(logical)
        self.loops = list(logical)
        self.root: list[IterDomain] | None = None
        self.allocation: list[IterDomain] | None = None

    def __str__(self) -> str:
        return f"[{', '.join(map(str, self.loops))}]"
