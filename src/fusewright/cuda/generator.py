"""CUDA code generation for a described device. It needs neither a GPU nor a driver."""

from __future__ import annotations

from dataclasses import replace

from fusewright.cuda import emitter
from fusewright.cuda.device import VECTOR_BYTES, Device
from fusewright.cuda.reducer import WarpReducer
from fusewright.cuda.schedulers import choose_steps
from fusewright.cuda.schedulers.products import count_splits
from fusewright.cuda.schedulers.scans import chunk_length
from fusewright.cuda.selection import select_instructions
from fusewright.ir.scalar import TRUE, Scan
from fusewright.ir.target import Target
from fusewright.kernel.form import Part
from fusewright.kernel.products import Product
from fusewright.kernel.sizes import SizeClass
from fusewright.kernel.stencils import Taps
from fusewright.kernel.tiled_products import TiledProduct
from fusewright.loops.form import LoopFunction
from fusewright.loops.generator import ThreadGroup
from fusewright.loops.values import Values
from fusewright.schedule.builder import Schedule, ScheduleBuilder
from fusewright.schedule.chunked_scans import chunk_scan
from fusewright.schedule.operands import align_operands
from fusewright.schedule.partials import Allocate
from fusewright.schedule.split_reductions import split_statistics
from fusewright.schedule.stencils import transpose_apart

MOST_TRANSPOSED_TAPS = 8
"""A tile that is being transposed shares no reads, so more taps get a launch of their own."""


class CudaGenerator:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.target = Target(
            vector_bytes=VECTOR_BYTES,
            alignment=VECTOR_BYTES,
            scratch_bytes=device.shared_bytes,
            has_threads=True,
            needs_early_reads=True,
            has_async_copies=True,
            has_atomics=True,
            product_alignment=8,
            product_rows=4096,
            widens_products=True,
            convolves_channels_last=True,
            generates_products=True,
            tile_blocks=device.multiprocessors if device.has_warpgroups else 0,
            overlaps_launches=True,
            adds_bias_apart=True,
            convolves_in_tf32=True,
            labels_kernels=True,
        )

    def reducer(self, values: Values, group: ThreadGroup) -> WarpReducer:
        return WarpReducer(values, group)

    def divide(self, part: Part, sizes: SizeClass, allocate: Allocate) -> list[Part] | None:
        if tiled := TiledProduct.of(part):
            return align_operands(tiled, sizes, allocate)
        if len(part.find(Scan)) == 1 and (length := chunk_length(part, sizes, self.device)):
            return chunk_scan(part, length, allocate)
        taps = None if part.reductions else Taps.of(part)
        is_plain = all(x.operands[1:] == (TRUE,) and not x.combiner for x in part.stores)
        if (
            taps
            and is_plain
            and len(taps.loads) > MOST_TRANSPOSED_TAPS
            and taps.is_transposed(part)
        ):
            return transpose_apart(part, taps, allocate)
        product = Product.of(part)
        if product and product.statistics and count_splits(product, sizes, self.device) > 1:
            return split_statistics(part, product, allocate)
        return None

    def schedule(self, part: Part, sizes: SizeClass, scratch_bytes: float) -> Schedule:
        schedule = ScheduleBuilder(part, sizes)
        choose_steps(schedule, replace(self.device, shared_bytes=int(scratch_bytes)))
        return schedule.finish()

    def emit(self, function: LoopFunction) -> str:
        return emitter.emit(select_instructions(function))
