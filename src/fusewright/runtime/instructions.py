"""The instructions of a plan. They are plain data, and all that a run needs is in them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from fusewright import ops
from fusewright.fusion.segmenter import Segment
from fusewright.ir.graph import Node, Op, Source, TensorType
from fusewright.ir.layout import Shape
from fusewright.ir.scalar import Buffer
from fusewright.ir.symbolic import Int, Symbol
from fusewright.runtime.faults import DataCheck
from fusewright.runtime.kernels import KernelRunner


@dataclass(frozen=True)
class TensorRef:
    """A buffer's own tensor, or a view of it with this shape, strides and offset."""

    buffer: Buffer
    view: tuple[Shape, Shape, Int] | None = None
    dtype: torch.dtype | None = None
    """The dtype to view the memory as, if that differs from the dtype of the buffer's tensor."""


@dataclass(frozen=True)
class Guard:
    """A tensor from outside must be as expected: an argument, or what a library call returned."""

    buffer: Buffer
    source: Op
    type: TensorType
    strides: Shape
    in_kernels: bool
    """Whether generated kernels use its memory. They need stricter checks than PyTorch's ops do."""
    is_written: bool = False

    @property
    def is_argument(self) -> bool:
        return isinstance(self.source, ops.Input)


@dataclass(frozen=True)
class BindSize:
    """`symbol` is `(measure - offset) // scale`, for a number or one size or stride of a tensor."""

    symbol: Symbol
    buffer: Buffer
    measure: Literal["size", "stride", "number"]
    dim: int
    offset: Int
    scale: int


@dataclass(frozen=True)
class HoldWeight:
    buffer: Buffer
    tensor: Tensor


@dataclass(frozen=True)
class AllocateBuffer:
    buffer: Buffer
    type: TensorType
    strides: Shape


@dataclass(frozen=True)
class LaunchKernel:
    runner: KernelRunner
    buffers: tuple[Buffer, ...]
    segment: Segment = field(compare=False)
    """For reports only. A plan that was read back has neither this nor a call's node."""
    symbols: Mapping[Symbol, Symbol] = field(compare=False)
    """The plan's size symbol for each of the kernel's own."""
    device: torch.device
    name: str
    """After what the user wrote. Profilers show it with a prefix."""
    checks: tuple[DataCheck, ...] = field(compare=False)
    probed: tuple[tuple[TensorRef, ...], ...] = field(compare=False)
    """For each check, what its probe takes."""

    @property
    def sizes(self) -> tuple[Symbol, ...]:
        """What the runner is indexed by."""
        return tuple(self.symbols[size] for size in self.runner.kernel.symbols)

    def kernel_sizes(self, known: Mapping[Symbol, int]) -> dict[Symbol, int]:
        """Values for the kernel's own symbols. Those that are not `known` take their hints."""
        return {own: known.get(size, size.hint) for own, size in self.symbols.items()}


@dataclass(frozen=True)
class CallLibrary:
    op: Op
    operands: tuple[TensorRef, ...]
    results: tuple[Buffer, ...]
    type: TensorType | None
    """The type of the first result."""
    node: Node = field(compare=False)
    source: Source | None = field(default=None, compare=False)
    """The line to give in an error, if the call takes integers or flags that it may refuse."""


@dataclass(frozen=True)
class CopyBack:
    """Writes the new contents of an argument that could not be updated in place."""

    target: TensorRef
    source: TensorRef


@dataclass(frozen=True)
class FreeBuffers:
    buffers: tuple[Buffer, ...]


@dataclass(frozen=True)
class ReturnResults:
    results: tuple[TensorRef, ...]


Work: TypeAlias = LaunchKernel | CallLibrary
PlanInstruction: TypeAlias = (
    Guard | BindSize | HoldWeight | AllocateBuffer | Work | CopyBack | FreeBuffers | ReturnResults
)
