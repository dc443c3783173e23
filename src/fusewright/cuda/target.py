"""CUDA code generation for a described device. It needs neither a GPU nor a driver."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.cuda import emitter
from fusewright.cuda.device import VECTOR_BYTES, Device
from fusewright.cuda.rewrites import cheapen
from fusewright.cuda.schedulers import choose_schedule
from fusewright.cuda.schedulers.scans import chunk_length
from fusewright.cuda.teamwork import WarpCrew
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
        return choose_schedule(cheapen(part, sizes), sizes, self.device)

    def emit(self, function: LoopFunction) -> str:
        return emitter.emit(function)
