"""The back end as the runtime sees it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import llvmlite
import llvmlite.binding as llvm

from fusewright import torch_private
from fusewright.cpu import allocation, emitter, pool, products, schedulers
from fusewright.cpu.offsets import Definitions
from fusewright.cpu.processor import Processor, host_processor
from fusewright.cpu.selection import select_instructions
from fusewright.errors import ScheduleError
from fusewright.ir.graph import Op, TensorType
from fusewright.ir.scalar import Fault
from fusewright.ir.target import Target
from fusewright.kernel.form import Part
from fusewright.kernel.sizes import SizeClass
from fusewright.loops.form import LaunchConfig, LoopFunction
from fusewright.loops.generator import ThreadGroup
from fusewright.loops.values import Values
from fusewright.native import jit
from fusewright.native.backend import Allocator
from fusewright.native.launcher import Entry
from fusewright.schedule.builder import Schedule, ScheduleBuilder
from fusewright.schedule.partials import Allocate

EFFORT_OF_THREAD = 8000
"""The least work, in instructions, that pays for waking a thread."""


class CpuBackend:
    compiles_in_parallel = False  # llvmlite holds one lock around all of LLVM.
    current_stream: Callable[[], int] | None = None

    def __init__(self, processor: Processor | None = None) -> None:
        """Code for another `processor` can always be compiled, and run if this one is its equal."""
        self.processor = chosen = processor or host_processor()
        self.target = Target(
            vector_bytes=chosen.vector_bytes,
            has_simd_lanes=True,
            permuted_lanes=8 if "avx2" in chosen.features else 0,
            traps_division_by_zero=True,
            scans_in_float64=True,
            generates_products=True,
            convolves_channels_last=True,
            slow_products=chosen.emulated_dtypes,
            packs_filters=torch_private.has_onednn(),
        )
        self.hardware = f"{chosen.cache_bytes} bytes of cache"
        self.fingerprint = (
            f"cpu {llvmlite.__version__} {chosen.triple} {chosen.name} {chosen.feature_text}"
        )

    def reducer(self, values: Values, group: ThreadGroup) -> NoReturn:
        raise ScheduleError("a block is one thread on the CPU")

    def divide(self, part: Part, sizes: SizeClass, allocate: Allocate) -> list[Part] | None:
        return None

    def schedule(self, part: Part, sizes: SizeClass, scratch_bytes: float) -> Schedule:
        schedule = ScheduleBuilder(part, sizes)
        schedulers.choose_steps(schedule, self.processor)
        return schedule.finish()

    def emit(self, function: LoopFunction) -> str:
        definitions = Definitions(function.body)
        return emitter.emit(select_instructions(function, definitions), definitions, self.processor)

    def compile(self, source: str) -> bytes:
        """Straight to code generation: the loop form is already vectorised and hoisted."""
        target = self.processor
        machine = jit.target_machine(target.triple, target.name, target.feature_text)
        # A shared context would keep every constant and type that it has ever seen.
        with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
            module.triple, module.data_layout = target.triple, str(machine.target_data)
            module.verify()
            return bytes(machine.emit_object(module))

    def load(self, binary: bytes, config: LaunchConfig) -> Callable[[int], Entry]:
        library = jit.Library(binary, [emitter.KERNEL], {})
        kernel = library[emitter.KERNEL]

        def entry(blocks: int) -> Entry:
            threads = blocks * config.effort // EFFORT_OF_THREAD
            return pool.entry(
                kernel,
                blocks,
                threads=threads,
                scratch_bytes=config.scratch_bytes,
                is_long=threads > 1,
                owner=library,
            )

        return entry

    def fail(self, status: int) -> NoReturn:
        if status == pool.OUT_OF_MEMORY:
            raise MemoryError("not enough memory for a kernel's scratch space")
        if status == Fault.DIVISION_BY_ZERO:
            raise RuntimeError("ZeroDivisionError: an integer was divided by zero")
        raise IndexError("index out of range: a tensor of indices points outside its dimension")

    def allocator(self, static_bytes: int | None) -> Allocator:
        return allocation.allocator(static_bytes)

    def library_function(self, op: Op, result: TensorType) -> Callable[..., Any] | None:
        return products.faster_product(op, result, self.processor)
