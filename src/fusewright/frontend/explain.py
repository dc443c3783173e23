"""`fusewright.explain`: run a function through the backend, and report what ran."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fusewright import torch_private
from fusewright.aten.input_labels import label_arguments
from fusewright.aten.sources import innermost_frame
from fusewright.debug.explain import GraphBreak, Report
from fusewright.errors import InputError
from fusewright.frontend.backend import compile_module
from fusewright.frontend.compiled import Observer
from fusewright.frontend.program import Program, subject_of
from fusewright.frontend.restoring import restoring
from fusewright.frontend.settings import Settings
from fusewright.frontend.trace import parameter_names
from fusewright.frontend.watch import values_in
from fusewright.ir.graph import Source
from fusewright.runtime.plan import Plan
from fusewright.torch_private import dynamo


def explain(function: Callable[..., Any], /, *inputs: Any, **keywords: Any) -> Report:
    """What `torch.compile(function, backend="fusewright")(*inputs, **keywords)` would run.

    The function is called once. Tensor arguments, the buffers of modules, gradients and the random
    generators are put back afterwards. A backward pass is included if the function runs one.
    """
    if not callable(function):
        raise InputError(f"explain: expected a function or a module, got {type(function).__name__}")
    report = Report()
    if isinstance(function, Program):
        subject = subject_of(function, inputs, keywords)
        report.observe(subject.plan(), subject.arguments)
        return report
    tensors = [x for x in torch_private.leaves((inputs, keywords)) if isinstance(x, Tensor)]
    reached = list(values_in([function, inputs, keywords, *_globals_named_by(function)]))
    modules = {id(x): x for x in reached if isinstance(x, nn.Module)}.values()
    tensors += {buffer for module in modules for buffer in module.buffers()}
    with (
        dynamo.without_recompile_limit(),
        dynamo.recording_breaks() as breaks,
        restoring(tensors) as gradients,
    ):
        gradients.keep(reached)

        def observe(plan: Plan, arguments: Sequence[Any]) -> None:
            gradients.keep(arguments)
            report.observe(plan, arguments)

        _observed(function, observe, dynamic=False)(*inputs, **keywords)
    report.graph_breaks += dict.fromkeys(_graph_break(*found) for found in breaks)
    return report


def reporting(function: Callable[..., Any], report: Report, **options: Any) -> Callable[..., Any]:
    """`function` compiled so that each run is added to `report`. Options are `torch.compile`'s."""
    return _observed(function, report.observe, **options)


def _observed(
    function: Callable[..., Any], observer: Observer, **options: Any
) -> Callable[..., Any]:
    def backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        name = getattr(function, "__qualname__", type(function).__name__)
        label_arguments(module, parameter_names(function))
        return compile_module(module, inputs, Settings(), observer, name)

    def entry(*inputs: Any, **keywords: Any) -> Any:
        return function(*inputs, **keywords)

    # Dynamo limits recompilations for each code object, so compiling a copy does not count against
    # the user's function.
    code = entry.__code__.replace()
    fresh = types.FunctionType(code, entry.__globals__, closure=entry.__closure__)
    return torch.compile(fresh, backend=backend, **options)


def _globals_named_by(function: Callable[..., Any]) -> Iterator[object]:
    function = getattr(function, "__func__", function)
    if isinstance(function, types.FunctionType):
        yield from map(function.__globals__.get, function.__code__.co_names)


def _graph_break(reason: str, stack_trace: str) -> GraphBreak:
    file, line = innermost_frame(stack_trace)
    summary = reason.strip().splitlines()[0]
    summary = "Data-dependent branching" if summary.startswith("generic_jump") else summary
    return GraphBreak(summary, Source(file, line) if line and file != __file__ else None)
