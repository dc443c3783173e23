"""What the legacy `nvfuser` package adds to a definition: subclassing and inspection."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence
from typing import Any, Self

from torch import Tensor

from fusewright.errors import FusewrightError
from fusewright.nvfuser.arguments import Device
from fusewright.nvfuser.cache import FusionCache
from fusewright.nvfuser.executor import FusionExecutorCache, require_outputs
from fusewright.nvfuser.manual import ManualExecutor
from fusewright.nvfuser.multidevice.executor import ShardedExecutor
from fusewright.nvfuser.profiler import FusionProfile, PythonProfiler
from fusewright.nvfuser.record.fusion import Fusion
from fusewright.nvfuser.record.guard import FusionGuard
from fusewright.nvfuser.repro import repro_script


class LegacyMethods:
    """A subclass may have `definition()` and `schedule()`, which the first `execute` calls."""

    _fusion: Fusion | None = None
    _executor: FusionExecutorCache | None = None
    _automatic: FusionExecutorCache | None = None
    """Serves `override_user_schedule`, where `_executor` follows a `schedule()` method."""
    _profile: FusionProfile | None = None
    _debug_output: str | None = None

    @property
    def fusion(self) -> Fusion:
        raise NotImplementedError

    def __enter__(self) -> Self:
        raise NotImplementedError

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        raise NotImplementedError

    def _define_from_method(self) -> None:
        define = getattr(self, "definition", None)
        if self._fusion is None and self._executor is None and define is not None:
            try:
                with self:
                    define()
            except BaseException:
                self._fusion = None  # Half a definition must not be run by the next call.
                raise

    def _new_executor(self, inputs: Sequence[Any]) -> FusionExecutorCache:
        schedule, fusion = getattr(self, "schedule", None), self.fusion
        if hasattr(self, "multidevice_schedule"):
            if schedule is not None:
                raise FusewrightError("Define schedule() or multidevice_schedule(), not both")
            with FusionGuard(fusion):
                self.multidevice_schedule()
            sharded = ShardedExecutor(fusion)
            sharded.is_legacy = True
            return sharded
        if schedule is None:
            return FusionExecutorCache(fusion)
        fusion.example_inputs = inputs
        try:
            with FusionGuard(fusion):
                schedule()
        finally:
            fusion.example_inputs = None
        return ManualExecutor(fusion)

    def _executor_for(self, inputs: Sequence[Any], override: bool = False) -> FusionExecutorCache:
        if self._executor is None:
            require_outputs(self.fusion)
            self._executor = self._new_executor(inputs)
        if not override or not isinstance(self._executor, ManualExecutor):
            return self._executor
        if self._automatic is None:
            self._automatic = FusionExecutorCache(self.fusion)
        return self._automatic

    def _execute_with_options(
        self,
        inputs: Sequence[Any],
        device: Device,
        enable: Collection[str],
        disable: Collection[str],
        *,
        override_user_schedule: bool = False,
        capture_debug_output: bool = False,
        print_repro: bool = False,
        profile: bool = False,
    ) -> list[Tensor]:
        executor = self._executor_for(inputs, override_user_schedule)
        if print_repro:
            print(repro_script(self.fusion, inputs))
        profiler = PythonProfiler()
        with profiler if profile else contextlib.nullcontext():
            outputs = executor.execute(
                inputs, device=device, _enable_options=enable, _disable_options=disable
            )
        self._profile = profiler.profile if profile else self._profile
        self._debug_output = (
            executor.get_most_recent_scheduled_ir() if capture_debug_output else None
        )
        return outputs

    def id(self) -> int | None:
        """The number that equal definitions share, or None before there is a definition."""
        if self._fusion is None and self._executor is None:
            return None
        return FusionCache.get().cache_compile(self.fusion).fusion_id

    def profile(self) -> FusionProfile:
        if self._profile is None:
            raise ValueError("A fusion must first be executed with fd.execute(..., profile=True)")
        return self._profile

    def debug_output(self) -> str | None:
        """The scheduled kernels, if the last `execute` had `capture_debug_output=True`."""
        return self._debug_output

    def fusion_ir(self) -> str:
        self._define_from_method()
        return self.fusion.print_math()

    def last_cuda_code(
        self, intrinsic_code: bool = False, override_user_schedule: bool = False
    ) -> str:
        return self._executed(override_user_schedule).get_most_recent_cuda_kernel()

    def cuda_code_for(
        self,
        inputs: Sequence[Any],
        intrinsic_code: bool = False,
        override_user_schedule: bool = False,
    ) -> str:
        self._define_from_method()
        return self._executor_for(inputs, override_user_schedule).get_cuda_kernel(inputs)

    def last_scheduled_fusion_ir(
        self, tensor_transforms: bool = False, override_user_schedule: bool = False
    ) -> str:
        return self._executed(override_user_schedule).get_most_recent_scheduled_ir()

    def scheduled_fusion_ir_for(
        self,
        inputs: Sequence[Any],
        tensor_transforms: bool = False,
        override_user_schedule: bool = False,
    ) -> str:
        self._define_from_method()
        return self._executor_for(inputs, override_user_schedule).get_scheduled_ir(inputs)

    def segment(self, inputs: Sequence[Any]) -> int:
        """The number of kernels and library calls that these inputs need."""
        self._define_from_method()
        return self._executor_for(inputs).count_segments(inputs)

    def getReproString(self, inputs: Sequence[Any] | None = None) -> str:
        self._define_from_method()
        return repro_script(self.fusion, inputs)

    def _executed(self, override: bool) -> FusionExecutorCache:
        if self._executor is None:
            raise FusewrightError("The fusion has not been executed yet")
        return self._executor_for((), override)
