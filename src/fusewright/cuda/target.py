"""CUDA code generation for a described device. It needs neither a GPU nor a driver."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.cuda import emitter
from fusewright.cuda.device import VECTOR_BYTES, Device
from fusewright.cuda.schedulers import choose_schedule
from fusewright.cuda.schedulers.scans import chunk_length
from fusewright.cuda.teamwork import WarpCrew
from fusewright.ir import dtypes, scalar
from fusewright.ir.scalar import Apply, Constant, Scalar
from fusewright.kernel.form import Part
from fusewright.kernel.loops import LoopFunction
from fusewright.kernel.schedule import Schedule
from fusewright.kernel.sizes import SizeClass
from fusewright.kernel.target import Teamwork


class CudaTarget:
    alignment = VECTOR_BYTES
    vector_bytes = VECTOR_BYTES

    def __init__(self, device: Device) -> None:
        self.device = device
        self.teamwork: Teamwork | None = WarpCrew

    def scan_chunk(self, part: Part, sizes: SizeClass) -> int | None:
        return chunk_length(part, sizes, self.device)

    def schedule(self, part: Part, sizes: SizeClass) -> Sequence[Schedule]:
        return choose_schedule(part.rewritten(_in_pairs), sizes, self.device)

    def emit(self, function: LoopFunction) -> str:
        return emitter.emit(function)


def _in_pairs(node: Scalar) -> Scalar | None:
    """Widen, add or multiply, and round again is one packed instruction, with the same result."""
    match node:
        case Apply("cast", [Apply("add" | "sub" | "mul" as name, wide)]) if (
            node.dtype in dtypes.HALVES
        ):
            narrow = [x for x in (_narrowed(operand, node) for operand in wide) if x is not None]
            return Apply(name, tuple(narrow), node.dtype) if len(narrow) == len(wide) else None
    return None


def _narrowed(wide: Scalar, like: Scalar) -> Scalar | None:
    match wide:
        case Apply("cast", [narrow]) if narrow.dtype is like.dtype:
            return narrow
        case Constant() if dtypes.convert(wide.value, like.dtype) == wide.value:
            return scalar.cast(wide, like.dtype)
    return None
