"""Watches a function while `make_fx` records it: its lines, grad mode and captured tensors."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from fusewright.aten import unit_sizes
from fusewright.aten.sources import CALLS, MODULES, PACKAGE, PYTORCH
from fusewright.aten.substitutes import SUBSTITUTES
from fusewright.errors import TraceError
from fusewright.ir.graph import GENERATED_CODE, Source
from fusewright.torch_private import tracing
from fusewright.torch_private.tracing import Fakes

BARRIER = "fusewright_barrier"
"""In a node's `meta`: None if autograd records it, `DETACHED` if not, or else why we cannot."""
DETACHED = "detached"

_COMMANDS = f"{PACKAGE}cli{os.sep}"
_READS_LAYOUT = frozenset(
    {"stride", "is_contiguous", "storage_offset", "as_strided", "as_strided_", "as_strided_scatter"}
)
_READS_MEMORY = frozenset({"numpy", "__array__", "__dlpack__"})
_HOOKS = frozenset({"register_hook", "register_post_accumulate_grad_hook", "retain_grad"})
_NEEDS_AUTOGRAD = _HOOKS | {"backward", "grad"}

# `make_fx` would take `aten.linear` apart, so the call goes by another name until it is recorded.
_library = torch.library.Library("fusewright", "FRAGMENT")
_library.define("linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
_library.impl("linear", lambda x, weight, _: x.new_empty(*x.shape[:-1], weight.shape[0]), "Meta")
WHOLE_LINEAR = torch.ops.fusewright.linear.default


def user_line(frame: FrameType | None) -> Source:
    """The innermost frame outside PyTorch and this package, or else the innermost of PyTorch."""
    in_pytorch = None
    # What calls one of our commands is the parser of the command line, and not the user.
    while frame is not None and not (file := frame.f_code.co_filename).startswith(_COMMANDS):
        if file.startswith(PYTORCH):
            in_pytorch = in_pytorch or Source(file, frame.f_lineno)
        elif not file.startswith((PACKAGE, *GENERATED_CODE)):
            return Source(file, frame.f_lineno)
        frame = frame.f_back
    return in_pytorch or Source("<unknown>", 0)


def annotate_new_nodes(graph: fx.Graph, meta: Mapping[str, Any]) -> None:
    for node in reversed(graph.nodes):
        if BARRIER in node.meta or node.op == "placeholder":
            break
        node.meta.update(meta)


class TraceMode(TorchFunctionMode):
    def __init__(self, fakes: Fakes) -> None:
        super().__init__()
        self.node_of = tracing.node_finder()
        self.captured: list[Tensor] = []
        """The tensors from outside the recording that were used. Each has become an input."""
        self.stand_ins: dict[int, Tensor] = {}
        self.reads_layout = False
        self.possible_copies: list[tuple[fx.Node, fx.Node]] = []
        """The operand and result of each call that copies only if the strides demand it."""
        self.running: list[tuple[str, type[nn.Module]]] = []
        """The path and class of each module whose call has not returned yet."""
        self._fakes = fakes
        self._graph = tracing.graph_being_recorded()

    def stand_in(self, x: Tensor) -> Tensor:
        """PyTorch would let a real tensor's present value into the trace, so it never sees one."""
        is_fake = tracing.is_fake(x)
        if is_fake and self.node_of(x) is not None:
            return x
        if x.layout is not torch.strided:
            raise TraceError(f"a trace cannot read a tensor with the layout {x.layout}")
        if id(x) not in self.stand_ins:
            fake = self.stand_ins[id(x)] = x if is_fake else self._fakes.like(x)
            tracing.add_input(fake, f"captured{len(self.captured)}")
            self.captured.append(x)
        return self.stand_ins[id(x)]

    def refuse_gradient(self, x: object, reason: str) -> None:
        """A gradient that flows back to `x` from its later uses raises `GradientError`."""
        if isinstance(x, Tensor) and torch.is_grad_enabled() and x.dtype.is_floating_point:
            tracing.detach_later_uses(self.stand_in(x))
            self._annotate(user_line(sys._getframe()), reason)

    def _annotate(self, at: Source, barrier: str | None, call: str = "") -> None:
        meta = {
            "stack_trace": f'File "{at.file}", line {at.line}',
            BARRIER: barrier,
            CALLS: [(call, call)],
            MODULES: {entry[0]: entry for entry in self.running[-1:]},
        }
        annotate_new_nodes(self._graph, meta)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        # `from_numpy` and `Tensor([...])` bypass this mode, so PyTorch's own calls arrive here.
        if not tracing.is_recording():
            return func(*args, **(kwargs or {}))
        profiler = sys.getprofile()
        sys.setprofile(None)  # A trace watches the user's code, and PyTorch's would only slow it.
        try:
            return self._call(func, args, kwargs or {}, sys._getframe(1))
        finally:
            sys.setprofile(profiler)

    def _call(
        self,
        func: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        caller: FrameType,
    ) -> Any:
        name = getattr(func, "__name__", "")
        is_property = name in ("__get__", "__set__")
        subject = getattr(getattr(func, "__self__", None), "__name__", "") if is_property else name
        at = user_line(caller)
        if subject in _READS_MEMORY:
            raise TraceError(
                f"{subject} reads a tensor's values, which a trace does not have", at=at
            )
        if subject in _NEEDS_AUTOGRAD or (subject, name) == ("data", "__set__"):
            raise TraceError(
                f"a trace cannot follow `{subject}`",
                at=at,
                hint="use it outside the traced function",
            )
        if subject in ("requires_grad", "dtype", "device") and name == "__get__":
            # No fake tensor needs a gradient, so a hook under `if x.requires_grad` is skipped.
            if subject == "requires_grad" and _HOOKS.intersection(caller.f_code.co_names):
                self.refuse_gradient(args[0], "a tensor that gets a hook if it needs a gradient")
            return func(*args)
        if subject == "data":
            func, subject = Tensor.detach, "detach"
        self.reads_layout |= subject in _READS_LAYOUT
        args, kwargs = tracing.map_tensors(self.stand_in, (tuple(args), dict(kwargs)))
        barrier = DETACHED if subject in ("detach", "detach_") else _barrier()
        if subject in unit_sizes.SQUEEZES:
            unit_sizes.guard_squeeze(args, kwargs)
        elif subject in _READS_LAYOUT and args:
            unit_sizes.exclude_one(args[0].shape)
        try:
            with self._fakes.skipping_shortcuts(subject in unit_sizes.HAVE_SHORTCUTS):
                result = _STAND_IN_CALLS.get(func, func)(*args, **kwargs)
        except tracing.DEPENDS_ON_DATA as error:
            raise depends_on_data(at) from error
        self._annotate(at, barrier, subject)
        if subject in unit_sizes.MAY_COPY:
            operand = args[0] if args else kwargs["input"]
            if (old := self.node_of(operand)) and (new := self.node_of(result)):
                self.possible_copies.append((old, new))
        return result


def depends_on_data(at: Source) -> TraceError:
    return TraceError(
        "control flow depends on the values in a tensor, which a trace does not have",
        at=at,
        hint="use torch.where, or torch.compile, which can split the function there",
    )


def _barrier() -> str | None:
    if torch.is_grad_enabled():
        return None
    if not tracing.may_be_in_autograd_function():
        return DETACHED
    # From PyTorch 2.14 on, `apply` has no Python frame, so `forward` is what can be seen.
    names = dict(_forwards(torch.autograd.Function))
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not Fakes.record.__code__:
        if frame.f_code in names:
            return f"{names[frame.f_code]}, an autograd.Function with its own backward"
        frame = frame.f_back
    return DETACHED if torch.is_inference_mode_enabled() else "an autograd.Function"


def _forwards(base: type[torch.autograd.Function]) -> Iterator[tuple[CodeType, str]]:
    for function in base.__subclasses__():
        code = getattr(inspect.unwrap(function.forward), "__code__", None)
        if code is not None and "forward" in vars(function):
            yield code, function.__name__
        yield from _forwards(function)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    operands = [input, weight] if bias is None else [input, weight, bias]
    is_usual = (
        input.ndim > 0
        and weight.ndim == 2
        and input.shape[-1] == weight.shape[1]
        and (bias is None or bias.shape == weight.shape[:1])
        and len({(x.dtype, x.device) for x in operands}) == 1
        and not torch.is_autocast_enabled(input.device.type)
    )
    result: Tensor = (WHOLE_LINEAR if is_usual else F.linear)(input, weight, bias)
    return result


def _lstm(*args: Any, **kwargs: Any) -> Any:
    """oneDNN's fused layer has no gradient rule or export, and its results vary with grad mode."""
    with tracing.without_onednn():
        output, *states = torch.lstm(*args, **kwargs)
    # PyTorch 2.11 traces the final states with an extra dim.
    return output, *(state.flatten(0, -3) for state in states)


_STAND_IN_CALLS: dict[Any, Callable[..., Any]] = {
    F.linear: _linear,
    **SUBSTITUTES,
    torch.lstm: _lstm,
}
