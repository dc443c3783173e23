"""Running a fusion under the user's own schedule."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, cast
from weakref import WeakSet

import torch
from torch import Tensor

from fusewright.errors import FusewrightError
from fusewright.kernel.canonical import simplify_axes
from fusewright.kernel.form import Part
from fusewright.kernel.sizes import SizeClass
from fusewright.native.backend import Backend
from fusewright.nvfuser.arguments import Device, example_arguments
from fusewright.nvfuser.enums import MemoryType, SchedulerType
from fusewright.nvfuser.executor import FusionExecutorCache
from fusewright.nvfuser.record.fusion import Fusion
from fusewright.nvfuser.schedule import heuristics
from fusewright.nvfuser.schedule.anchors import Anchor, Anchoring
from fusewright.nvfuser.schedule.following import ConflictError, follow, without_anchors
from fusewright.nvfuser.schedule.parameters import CompileParams, HeuristicParams, LaunchParams
from fusewright.nvfuser.translation import specialize
from fusewright.nvfuser.variants import CompiledFusion
from fusewright.runtime.backends import backend_for
from fusewright.runtime.driver import compile_graph
from fusewright.schedule.builder import Schedule

_OPEN_SIZE = 32
"""Stands for a size of -1 where source is wanted and there are no inputs."""


class HandScheduled:
    """A back end whose scheduler follows the user. What the user left open, it schedules itself."""

    def __init__(self, backend: Backend, parameters: HeuristicParams | None) -> None:
        self._backend = backend
        self._parameters = parameters
        self._with_partials: WeakSet[SizeClass] = WeakSet()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def schedule(self, part: Part, sizes: SizeClass, scratch_bytes: float) -> Schedule:
        has_threads = self._backend.target.has_threads
        # The parts that merge partial results come after, with the same size class.
        if self._parameters is not None and sizes not in self._with_partials:
            chosen = heuristics.schedule_of(self._parameters, part, sizes, has_threads)
            (nest,) = chosen.nests
            if any(nest.partials or x.over != nest.swept for x in part.reductions):
                self._with_partials.add(sizes)
            return chosen
        if (schedule := follow(part, sizes, has_threads)) is not None:
            return schedule
        plain = simplify_axes(without_anchors(part)[0]) if part.find(Anchor) else part
        return self._backend.schedule(plain, sizes, scratch_bytes)


class ManualExecutor(FusionExecutorCache):
    scheduler_name = "user"

    def __init__(self, fusion: Fusion, parameters: HeuristicParams | None = None) -> None:
        super().__init__(fusion)
        if parameters is None and fusion.is_scheduled_by_heuristics:
            parameters = fusion.heuristics
        self.parameters = copy.deepcopy(parameters)

    def _backends(self) -> Callable[[torch.device], Backend]:
        """For each device, its back end under this schedule."""
        given = self.parameters
        edited = given if given is not None and heuristics.is_edited(given) else None
        return cache(lambda device: cast(Backend, HandScheduled(backend_for(device), edited)))

    def _compile(self, arguments: Sequence[Any], device: torch.device) -> CompiledFusion:
        compile_with = partial(compile_graph, backends=self._backends())

        def attempt(*boundaries: MemoryType) -> CompiledFusion:
            is_by_hand = not self._fusion.is_scheduled_by_heuristics
            anchoring = Anchoring(boundaries) if is_by_hand else None
            translation = specialize(self._fusion, arguments, device, anchoring)
            return CompiledFusion(translation, device, compile_with, arguments)

        try:
            return attempt(MemoryType["global"])
        except ConflictError:
            # Shared memory lets threads read what others wrote. Here a kernel boundary does that.
            if not any(x.memory_type is MemoryType.shared for x in self._fusion.tensors()):
                raise
        return attempt(MemoryType["global"], MemoryType.shared)


class KernelExecutor:
    """Compiles a scheduled fusion and runs it."""

    def __init__(self) -> None:
        self.executor: ManualExecutor | None = None

    def compile(
        self,
        fusion: Fusion,
        args: Sequence[Any] = (),
        launch_constraints: LaunchParams | None = None,
        compile_params: CompileParams | None = None,
        scheduler_type: SchedulerType = SchedulerType.none,
    ) -> None:
        """Without `args`, kernels are compiled by the first `run`."""
        executor = ManualExecutor(fusion)
        if args:
            executor.prepare(args, None)
        self.executor = executor

    def run(
        self,
        args: Sequence[Any],
        launch_constraints: LaunchParams | None = None,
        compile_params: CompileParams | None = None,
        *,
        device: Device = None,
    ) -> list[Tensor]:
        if self.executor is None:
            raise FusewrightError("The KernelExecutor has no fusion", hint="call compile first")
        return self.executor.execute(args, device=device)

    def is_compiled(self) -> bool:
        return self.executor is not None

    def is_programmatic_dependent_launch_enabled(self) -> bool:
        return False


class CompilableFusion(Fusion):
    """The public `Fusion`: the record, and the one method of it that needs the compiler."""

    def print_kernel(self, compile_params: object = None) -> str:
        """The source of the hand-scheduled kernels, for contiguous inputs of the declared sizes."""
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        inputs = example_arguments(self, _OPEN_SIZE, device)
        return ManualExecutor(self).get_cuda_kernel(inputs, device=device)
