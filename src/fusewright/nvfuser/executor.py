"""Runs a fusion, compiling a variant for each class of inputs when it is first met."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from fusewright.errors import InputError, ScheduleError
from fusewright.nvfuser import profiler
from fusewright.nvfuser.arguments import Device, choose_device, flattened, plain_arguments
from fusewright.nvfuser.options import check_options
from fusewright.nvfuser.record.fusion import Fusion
from fusewright.nvfuser.record.meshes import is_distributed
from fusewright.nvfuser.schedule.classify import is_segment
from fusewright.nvfuser.translation import specialize
from fusewright.nvfuser.variants import Attempt, CompiledFusion
from fusewright.runtime.descriptions import KernelDescription
from fusewright.runtime.driver import compile_graph
from fusewright.runtime.instructions import LaunchKernel
from fusewright.runtime.overrides import HANDLERS

MAX_VARIANTS = 256
"""The most variants kept for a fusion. Only specialising on scalar values can reach it."""


def require_outputs(fusion: Fusion) -> None:
    if not fusion.results:
        raise NotImplementedError("Fusion is empty! Call fd.add_output in its definition.")


def _nothing_yet(*_: Any) -> None:
    return None


class FusionExecutorCache:
    scheduler_name: str | None = None
    """What profiles call the scheduler, if it is not the one that fits each kernel."""

    sharded: ClassVar[type[FusionExecutorCache]]
    """The subclass that follows meshes and streams. `multidevice` defines it and sets this."""

    def __new__(cls, fusion: Fusion, *_: Any, **__: Any) -> FusionExecutorCache:
        """As in nvFuser, this one constructor serves fusions for one device and for several."""
        if issubclass(cls, cls.sharded) or not any(map(is_distributed, fusion.tensors())):
            return object.__new__(cls)
        if cls is not FusionExecutorCache:
            raise ScheduleError(
                "A fusion with device meshes or streams is scheduled automatically on each device",
                hint="use execute, or multidevice_schedule() in place of schedule()",
            )
        return object.__new__(cls.sharded)

    def __init__(self, fusion: Fusion, fusion_id: int = 0, auto_schedule: bool = True) -> None:
        self._fusion = fusion
        self.fusion_id = fusion_id
        self._variants: list[CompiledFusion] = []
        """The most recently used first."""
        self.latest: Attempt = _nothing_yet
        """The variant that ran last. It serves calls with the same `device` argument."""
        self.latest_device: Device = None

    def fusion(self) -> Fusion:
        return self._fusion

    def execute(
        self,
        inputs: Sequence[Any],
        *,
        device: Device = None,
        _enable_options: Collection[str] = (),
        _disable_options: Collection[str] = (),
    ) -> list[Tensor]:
        require_outputs(self._fusion)
        check_options(self._fusion, _enable_options or (), _disable_options or ())
        try:
            return self._run(inputs, device)
        except IndexError as error:  # nvFuser raises only RuntimeErrors.
            raise InputError(str(error)) from error

    def _run(self, inputs: Sequence[Any], device: Device) -> list[Tensor]:
        if device == self.latest_device and not (profiler.active or HANDLERS):
            results = self.latest(*flattened(inputs))
            if results is not None:
                return results
        variant, arguments = self.prepare(inputs, device)
        if variant.executable.inspected_plan(arguments) is variant.plan:
            self.latest, self.latest_device = variant.attempt, device
            if profiler.active:
                return profiler.profiled_run(
                    variant, arguments, self.fusion_id, self.scheduler_name
                )
        with torch.no_grad():
            return variant.executable(arguments)

    def prepare(self, inputs: Sequence[Any], device: Device) -> tuple[CompiledFusion, list[Any]]:
        """The variant for these inputs, and the arguments to give it. Nothing is launched."""
        arguments = plain_arguments(self._fusion, inputs)
        chosen = choose_device(self._fusion, arguments, device)
        variant = self._find(arguments, chosen) or self._compile(arguments, chosen)
        others = [other for other in self._variants if other is not variant]
        self._variants = [variant, *others[: MAX_VARIANTS - 1]]
        return variant, arguments

    def _find(self, arguments: Sequence[Any], device: torch.device) -> CompiledFusion | None:
        return next((v for v in self._variants if v.device == device and v.fits(arguments)), None)

    def _compile(self, arguments: Sequence[Any], device: torch.device) -> CompiledFusion:
        translation = specialize(self._fusion, arguments, device)
        return CompiledFusion(translation, device, compile_graph, arguments)

    def is_compiled(self, inputs: Sequence[Any], device: Device = None) -> bool:
        arguments = plain_arguments(self._fusion, inputs)
        chosen = choose_device(self._fusion, arguments, device)
        return self._find(arguments, chosen) is not None

    def get_cuda_kernel(
        self, inputs: Sequence[Any], intrinsic_code: bool = False, device: Device = None
    ) -> str:
        """The source of the kernels: CUDA C++ on a GPU, LLVM IR on the CPU."""
        return "\n".join(kernel.source for kernel in self._kernels(*self.prepare(inputs, device)))

    def get_scheduled_ir(
        self, inputs: Sequence[Any], tensor_transforms: bool = False, device: Device = None
    ) -> str:
        return self._scheduled_ir(self._kernels(*self.prepare(inputs, device)))

    def get_most_recent_scheduled_ir(self, tensor_transforms: bool = False) -> str:
        return self._scheduled_ir(self._latest_kernels())

    def get_most_recent_cuda_kernel(self, intrinsic_code: bool = False) -> str:
        return "\n".join(kernel.source for kernel in self._latest_kernels())

    def count_segments(self, inputs: Sequence[Any], device: Device = None) -> int:
        steps = self.prepare(inputs, device)[0].plan.steps
        return max(sum(isinstance(x, LaunchKernel) or is_segment(x.node) for x in steps), 1)

    def get_output_shardings(self) -> list[Any]:
        """Empty, as no tensor has a device mesh."""
        return []

    def _latest_kernels(self) -> list[KernelDescription]:
        for variant in self._variants:
            if variant.attempt is self.latest:
                return variant.plan.describe_sizes({}).kernels
        raise InputError("The fusion has not been executed yet")

    def _kernels(
        self, variant: CompiledFusion, arguments: Sequence[Any]
    ) -> list[KernelDescription]:
        return variant.plan.describe(arguments).kernels

    def _scheduled_ir(self, kernels: Sequence[KernelDescription]) -> str:
        sections = (f"%kernel {{\n{kernel.schedule}\n}} // %kernel\n" for kernel in kernels)
        return self._fusion.print_math() + "\n".join(sections)
