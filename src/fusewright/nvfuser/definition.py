"""`FusionDefinition`: define a program in a `with` block, then execute it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fusewright import torch_private
from fusewright.errors import FusewrightError, InputError, TraceError
from fusewright.frontend.dynamo_calls import entry_point, inlined_program, new_key, prepare_dynamo
from fusewright.nvfuser import declarations, ops, profiler, schedule, validation
from fusewright.nvfuser.arguments import Device, flattened
from fusewright.nvfuser.cache import FusionCache
from fusewright.nvfuser.datatypes import FROM_TORCH, Number
from fusewright.nvfuser.enums import CommunicatorBackend, DataType
from fusewright.nvfuser.executor import FusionExecutorCache, require_outputs
from fusewright.nvfuser.manual import CompilableFusion, KernelExecutor, ManualExecutor
from fusewright.nvfuser.multidevice.executor import ShardedExecutor
from fusewright.nvfuser.ops.building import Shape, as_shape
from fusewright.nvfuser.printer import translate_fusion
from fusewright.nvfuser.record.fusion import Fusion
from fusewright.nvfuser.record.guard import FusionGuard
from fusewright.nvfuser.record.signatures import checked, incompatible
from fusewright.nvfuser.record.statements import Operand, Scalar, Vector, refuse
from fusewright.nvfuser.record.tensor_view import TensorView
from fusewright.nvfuser.repro import repro_script
from fusewright.nvfuser.schedule.parameters import HeuristicParams
from fusewright.runtime.overrides import HANDLERS

if TYPE_CHECKING:
    from fusewright.frontend.program import Program

_profilers = profiler.active


class FusionDefinition:
    """A subclass may have `definition()` and `schedule()`, which the first `execute` calls."""

    ops = ops
    sched = schedule
    _fusion: Fusion | None = None
    _executor: FusionExecutorCache | None = None
    _automatic: FusionExecutorCache | None = None
    """The automatic executor for `override_user_schedule`, when there is a `schedule()` method."""
    _profile: profiler.FusionProfile | None = None
    _debug_output: str | None = None
    _key = ""
    """Stands for this definition in Dynamo's graphs. Another definition gets another key."""
    _is_inlined = False

    def __init__(
        self,
        id: int | None = None,
        max_length: int = 1024,
        use_multidevice_executor: bool = False,
        backend_type: CommunicatorBackend = CommunicatorBackend.nccl,
    ) -> None:
        """The arguments are the legacy package's. An `id` brings back that definition."""
        self._key = new_key(self)
        if id is not None:
            self._fusion = FusionCache.get().fusion_with(id)

    def __enter__(self) -> Self:
        if self._fusion is not None or self._executor is not None or not self._key:
            self._key, self._is_inlined = new_key(self, self._key), False
        self._fusion, self._executor, self._automatic = CompilableFusion(), None, None
        vars(self).pop("ke", None)
        self._guard = FusionGuard(self._fusion)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        self._guard.release()
        if kind is not None:
            print(f"An exception occurred while defining a fusion: {kind.__name__}: {error}")
        elif FusionCache.is_in_use() and self.validate_definition()[0]:
            FusionCache.get().cache_compile(self.fusion)

    @property
    def fusion(self) -> Fusion:
        if self._executor is not None:
            return self._executor.fusion()
        if self._fusion is None:
            raise NotImplementedError(
                "Fusion does not exist! "
                "Use `with FusionDefinition() as fd: ...` to define a fusion."
            )
        return self._fusion

    @property
    def fec(self) -> FusionExecutorCache:
        """Absent until the first `execute`. Assign one to share it between definitions."""
        if self._executor is None:
            raise AttributeError("fec: the definition has not been executed yet")
        return self._executor

    @fec.setter
    def fec(self, executor: FusionExecutorCache) -> None:
        self._executor, self._key = executor, new_key(self, self._key)

    def define_tensor(self, *arguments: Any, **keywords: Any) -> TensorView:
        """A tensor input, in one of two forms.

        `define_tensor(shape, contiguity=False, dtype=Float, is_cpu=False, stride_order=[])`
        `define_tensor(sizes, strides, dtype=Float, static_sizes=False, is_cpu=False)`
        """
        tensor = declarations.define_tensor(*arguments, **keywords)
        self.fusion.add_input(tensor)
        return tensor

    @checked
    def from_pytorch(self, tensor: Tensor, static_sizes: bool = False) -> TensorView:
        """An input with the rank, dtype and layout of `tensor`."""
        if not (tensor.is_cuda or tensor.is_cpu):
            raise ValueError(
                f"Found unsupported device {tensor.device}, only CPU or CUDA tensors are supported"
            )
        if tensor.dtype not in FROM_TORCH:
            refuse(f"There is no DataType for {tensor.dtype}")
        return self.define_tensor(
            sizes=tensor.shape,
            strides=tensor.stride(),
            dtype=FROM_TORCH[tensor.dtype],
            static_sizes=static_sizes,
            is_cpu=tensor.is_cpu and tensor.ndim == 0,
        )

    def define_scalar(
        self, value: Number | DataType | None = None, dtype: DataType | None = None
    ) -> Scalar:
        """A constant if a value is given, and else an input."""
        scalar = declarations.define_scalar(value, dtype)
        if scalar.value is None:
            self.fusion.add_input(scalar)
        return scalar

    def define_constant(self, value: Number, dtype: DataType | None = None) -> Scalar:
        return declarations.define_scalar(value, dtype)

    @checked
    def define_vector(
        self,
        size: int | Shape | None = None,
        dtype: DataType = DataType.Int,
        values: Shape | None = None,
    ) -> Vector:
        """`size` new Int inputs. Given values instead, it holds those and is no input."""
        if isinstance(size, int):
            if size < 0:
                refuse(f"define_vector: the size cannot be negative, got {size}")
            return Vector(self.define_scalar(dtype) for _ in range(size))
        return Vector(as_shape(size or values or ()))

    @checked
    def add_output(
        self,
        output: Operand,
        alias_input: Operand | Sequence[int] | None = None,
        stride_order: Sequence[int] | None = None,
    ) -> None:
        """Return `output`; or, given `alias_input`, write it into that input and return nothing."""
        if self._executor is not None or self._is_inlined or hasattr(self, "ke"):
            refuse("The definition has been executed, so no output can be added to it")
        if isinstance(alias_input, Sequence):
            alias_input, stride_order = None, alias_input
        if stride_order and isinstance(output, TensorView):
            output = ops.stride_order(output, stride_order)
        self.fusion.add_output(output, alias_input)

    def _alone(self, arguments: Sequence[Any]) -> list[Any]:
        return self.execute(arguments[1:], device=arguments[0])

    def _inlined(self, arguments: Sequence[Any]) -> list[Any]:
        """The arguments are the device and then the inputs."""
        from fusewright.nvfuser.inlining import run_inlined

        if any(hasattr(self, name) for name in ("schedule", "multidevice_schedule", "ke")):
            raise TraceError(
                "a definition with a schedule of its own cannot become part of another program",
                hint="execute it outside the traced or compiled function",
            )
        require_outputs(self._defined())
        self._is_inlined = True
        return run_inlined(self.fusion, arguments[1:], arguments[0])

    @entry_point
    def execute(
        self,
        inputs: Sequence[Any],
        *,
        device: Device = None,
        save_repro_inputs: bool = False,
        _enable_options: Collection[str] = (),
        _disable_options: Collection[str] = (),
        **legacy: bool,
    ) -> list[Tensor]:
        """The outputs, for inputs in the order of their definition. Sizes may change."""
        if is_dynamo_compiling() and prepare_dynamo():
            has_options = save_repro_inputs or _enable_options or _disable_options or legacy
            if self._key and not has_options:
                return list(inlined_program(self._key, device, *flattened(inputs)))
        executor = self._executor
        if (
            executor is not None
            and device == executor.latest_device
            and not (
                save_repro_inputs or _enable_options or _disable_options or legacy or _profilers
            )
            and not HANDLERS
        ):
            try:
                results = executor.latest(*inputs)
            except IndexError as error:  # nvFuser raises only RuntimeErrors.
                raise InputError(str(error)) from None
            if results is not None:
                return results
        if torch_private.is_faking():
            return self._inlined([device, *flattened(inputs)])
        if hasattr(self, "ke"):
            raise AssertionError(
                "KernelExecutor already exists! Use manual_execute() to execute the fusion."
            )
        if save_repro_inputs:
            self.fake_inputs = [_without_data(x) for x in inputs]
        return self._execute_with_options(
            inputs, device, _enable_options, _disable_options, **legacy
        )

    def manual_execute(
        self,
        inputs: Sequence[Any],
        heuristic_params: HeuristicParams | None = None,
        *,
        device: Device = None,
    ) -> list[Tensor]:
        """Run under the schedule that was written in the definition."""
        if self._executor is not None:
            raise AssertionError(
                "FusionExecutorCache already exists! Use execute() to execute the fusion."
            )
        if not hasattr(self, "ke"):
            self.ke = KernelExecutor()
        compiled = self.ke.executor
        if compiled is None or heuristic_params not in (None, compiled.parameters):
            self.ke.executor = ManualExecutor(self.fusion, heuristic_params)
        return self.ke.run(inputs, device=device)

    def validate(
        self,
        inputs: Sequence[Any],
        reference_outputs: Sequence[Tensor] | None = None,
        device: Device = None,
        **execute_kwargs: Any,
    ) -> list[Tensor]:
        """Execute, and compare with the references or else with the ops run one by one."""
        run = partial(self.execute, inputs, device=device, **execute_kwargs)
        return self._validated(run, inputs, reference_outputs, device)

    def manual_validate(
        self, inputs: Sequence[Any], reference_outputs: Sequence[Tensor] | None = None
    ) -> list[Tensor]:
        """As `validate`, under the schedule that was written in the definition."""
        return self._validated(
            partial(self.manual_execute, inputs), inputs, reference_outputs, None
        )

    def _validated(
        self,
        run: Callable[[], list[Tensor]],
        inputs: Sequence[Any],
        expected: Sequence[Tensor] | None,
        device: Device,
    ) -> list[Tensor]:
        if not isinstance(expected, Sequence | None):
            raise incompatible("validate", f"Expected a list of references, got {type(expected)}")
        reference = expected or validation.Replay(self._defined(), inputs, device)
        outputs = run()
        tolerances = validation.get_val_tolerances(self.fusion, inputs, device)
        validation.compare_outputs(outputs, reference, tolerances)
        return outputs

    def program(self, inputs: Sequence[Any] | None = None, *, device: Device = None) -> Program:
        """The definition as a `Program`, which takes the inputs one by one and returns a list.

        It is made for inputs like these, or else for dense ones of any size.
        """
        # This loads the tracer and the exporters, which a plain `execute` should not wait for.
        from fusewright.nvfuser.program import program_of

        return program_of(self._defined(), inputs, device)

    def validate_definition(self) -> tuple[bool, str | None]:
        try:
            if not self.fusion.results:
                return False, "Fusion is empty! It has no outputs."
            self.fusion.steps()
        except (NotImplementedError, FusewrightError) as error:
            return False, str(error)
        return True, None

    def repro_script_for(self, inputs: Sequence[Any] | None = None) -> str:
        return repro_script(self._defined(), inputs)

    getReproString = repro_script_for

    def last_repro_script(self) -> str:
        if not hasattr(self, "fake_inputs"):
            raise AssertionError(
                "fd.last_repro_script() cannot provide a repro because "
                "fd.execute(inputs, save_repro_inputs=True) was not executed!"
            )
        return self.repro_script_for(self.fake_inputs)

    def __repr__(self) -> str:
        is_defined = self._executor is not None or self._fusion is not None
        return translate_fusion(self.fusion if is_defined else Fusion())

    # The rest serves the legacy `nvfuser` package: subclassing, and looking at the kernels.

    def _defined(self) -> Fusion:
        define = getattr(self, "definition", None)
        if self._fusion is None and self._executor is None and define is not None:
            try:
                with self:
                    define()
            except BaseException:
                self._fusion = None  # Half a definition must not be run by the next call.
                raise
        return self.fusion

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
            require_outputs(self._defined())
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
        watching = profiler.PythonProfiler()
        with watching if profile else contextlib.nullcontext():
            outputs = executor.execute(
                inputs, device=device, _enable_options=enable, _disable_options=disable
            )
        self._profile = watching.profile if profile else self._profile
        self._debug_output = (
            executor.get_most_recent_scheduled_ir() if capture_debug_output else None
        )
        return outputs

    def id(self) -> int | None:
        """The number that equal definitions share, or None before there is a definition."""
        if self._fusion is None and self._executor is None:
            return None
        return FusionCache.get().cache_compile(self.fusion).fusion_id

    def profile(self) -> profiler.FusionProfile:
        if self._profile is None:
            raise ValueError("A fusion must first be executed with fd.execute(..., profile=True)")
        return self._profile

    def debug_output(self) -> str | None:
        """The scheduled kernels, if the last `execute` had `capture_debug_output=True`."""
        return self._debug_output

    def fusion_ir(self) -> str:
        return self._defined().print_math()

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
        return self._executor_for(inputs, override_user_schedule).get_scheduled_ir(inputs)

    def segment(self, inputs: Sequence[Any]) -> int:
        """The number of kernels and library calls that these inputs need."""
        return self._executor_for(inputs).count_segments(inputs)

    def _executed(self, override: bool) -> FusionExecutorCache:
        if self._executor is None:
            raise FusewrightError("The fusion has not been executed yet")
        return self._executor_for((), override)


def _without_data(item: Any) -> Any:
    return torch_private.fake_tensor(item) if isinstance(item, Tensor) else item
