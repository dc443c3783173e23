"""`fusewright.trace`: records plain PyTorch code as a program."""

from __future__ import annotations

import dataclasses
import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from fusewright import ops
from fusewright.aten import functional, storage, unit_sizes
from fusewright.aten.assumptions import with_checks
from fusewright.aten.importer import import_graph
from fusewright.debug.subject import AtenGraph
from fusewright.errors import InputError, TraceError
from fusewright.export import kv_caches
from fusewright.export.structure import (
    CallParameter,
    Fixed,
    Leaf,
    Signature,
    Tree,
    describe,
    leaf_paths,
)
from fusewright.frontend.program import Program, bundle_of
from fusewright.frontend.recorded_call import RecordedCall, repeatable_call
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ir.rewrite import rewrite
from fusewright.runtime.guards import is_plain
from fusewright.runtime.progress import progress
from fusewright.torch_private import tracing

_tracing = threading.RLock()
"""`make_fx` patches global functions while it runs."""


def trace(
    function: Callable[..., Any] | ExportedProgram,
    /,
    *inputs: Any,
    dynamic: bool = False,
    **keywords: Any,
) -> Program:
    """Record `function(*inputs, **keywords)` on fake tensors. No tensor is read or changed.

    With `dynamic`, every size of an argument other than 0 and 1 may differ in later calls.
    An `ExportedProgram` that is given no arguments is traced on its own examples.
    """
    if isinstance(function, ExportedProgram):
        if not (inputs or keywords) and function.example_inputs is not None:
            inputs, keywords = function.example_inputs
        function = function.module()
    if not callable(function):
        raise InputError(f"trace: expected a function or a module, got {type(function).__name__}")
    leaves: list[Any] = []
    parameters = _parameters(function, inputs, keywords, leaves)
    labels = _labels(parameters)
    for label, leaf in zip(labels, leaves, strict=True):
        if (
            not isinstance(leaf, Tensor)
            or not is_plain(leaf)
            or leaf.device.type not in ("cpu", "cuda")
        ):
            raise TraceError(f"{label} must be a plain strided tensor on a CPU or a CUDA device")
    caches = [x for x in (*inputs, *keywords.values()) if kv_caches.is_cache(x)]
    varying = _varying(caches, leaves) if dynamic else set()
    record = partial(_program, function, parameters, len(inputs), leaves, varying)
    name = getattr(function, "__name__", type(function).__name__)
    # Hugging Face branches on the length of its cache unless it is told that this is a compiler.
    with _tracing, progress(f"tracing {name}"), tracing.as_compiler(bool(caches)):
        return _admitting_one(record) if varying else record(tracing.Fakes())


def _admitting_one(record: Callable[[tracing.Fakes], Program]) -> Program:
    """Some ops cannot be traced, or cannot be lowered, unless their sizes are known to exceed 1."""
    fakes = tracing.Fakes(admits_one=True)
    try:
        general = record(fakes)
    except Exception:
        general = None
    if general is None:
        return record(tracing.Fakes())
    calls = _library_calls(general)
    if not (fakes.has_unknown_sizes() or any(call.fallback_reason for call in calls)):
        return general
    plain = record(tracing.Fakes())
    return plain if len(_library_calls(plain)) < len(calls) else general


def _library_calls(program: Program) -> list[ops.TorchCall]:
    return [x.op for x in bundle_of(program).graph.nodes if isinstance(x.op, ops.TorchCall)]


def _varying(caches: list[Any], leaves: Sequence[Tensor]) -> set[int]:
    """The positions of the leaves whose sizes may change. A static cache's may not."""
    cached: list[Any] = []
    describe(caches, cached, "the cache")
    fixed = set(map(id, cached))
    return {position for position, x in enumerate(leaves) if id(x) not in fixed}


def _program(
    function: Callable[..., Any],
    parameters: tuple[CallParameter, ...],
    positional: int,
    leaves: Sequence[Tensor],
    varying: set[int],
    fakes: tracing.Fakes,
) -> Program:
    labels = _labels(parameters)
    with torch.inference_mode(False), torch.enable_grad():
        examples = [fakes.like(x, dynamic=i in varying) for i, x in enumerate(leaves)]
        record = partial(RecordedCall, function, parameters, positional, fakes, examples)
        call, state = repeatable_call(record)
        unit_sizes.guard_copies(call.module.graph, call.mode.possible_copies)
        # Whether `contiguous` or `reshape` copied decides where a later write goes.
        writes_strided = any(map(storage.writes, call.module.graph.nodes)) and not all(
            x.is_contiguous() for x in leaves
        )
        # Every choice has been made by now, so this only records the same ATen calls again.
        with fakes.skipping_shortcuts(True):
            module = functional.functional(call.module, fakes)
    imported = import_graph(module)
    graph = _finished(imported.graph, [*labels, *state.names], imported.values)
    graph = with_checks(graph, fakes.assumptions(), imported.sizes)
    result = _without_constants(call.result, imported.constants)
    signature = Signature(parameters, result, call.mode.reads_layout or writes_strided)
    return Program(graph, signature, state, AtenGraph(module, imported))


def parameter_names(function: Callable[..., Any]) -> list[str]:
    """Of the parameters that can be given by position."""
    try:
        declared = inspect.signature(
            function.forward if isinstance(function, nn.Module) else function
        )
        return [
            name
            for name, parameter in declared.parameters.items()
            if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        ]
    except (TypeError, ValueError):
        return []


def _parameters(
    function: Callable[..., Any],
    inputs: Sequence[Any],
    keywords: Mapping[str, Any],
    leaves: list[Any],
) -> tuple[CallParameter, ...]:
    """Names and positions come from the function, so later calls may use either."""
    names = parameter_names(function)
    given: list[tuple[str, int | None, Any]] = [
        (names[i] if i < len(names) else f"arg{i}", i, x) for i, x in enumerate(inputs)
    ]
    given += [(k, names.index(k) if k in names else None, x) for k, x in keywords.items()]
    return tuple(CallParameter(name, place, describe(x, leaves, name)) for name, place, x in given)


def _labels(parameters: Sequence[CallParameter]) -> list[str]:
    return [
        parameter.name + "".join(f"[{key!r}]" for key in keys)
        for parameter in parameters
        for _, keys in leaf_paths(parameter.tree)
    ]


def _without_constants(tree: Tree, constants: Mapping[int, Any]) -> Tree:
    """A size that turned out not to vary is no output of the graph."""
    if isinstance(tree, Leaf):
        if tree.position in constants:
            return Fixed(constants[tree.position])
        return Leaf(tree.position - sum(position < tree.position for position in constants))
    if isinstance(tree, Fixed):
        return tree
    children = tuple(_without_constants(child, constants) for child in tree.children)
    return dataclasses.replace(tree, children=children)


def _finished(graph: Graph, labels: Sequence[str], values: Mapping[fx.Node, Any]) -> Graph:
    """Inputs get the user's names, and what cannot be differentiated stays in sight."""
    refusals = tuple(
        value.node
        for value in values.values()
        if isinstance(value, Value) and getattr(value.node.op, "refusal", None)
    )
    graph = dataclasses.replace(graph, effects=(*graph.effects, *refusals))
    names = {value.node.op: label for value, label in zip(graph.inputs, labels, strict=True)}

    def rule(node: Node) -> Value | None:
        op = node.op
        return dataclasses.replace(op, label=names[op])() if isinstance(op, ops.Input) else None

    return rewrite(graph, rule)
