"""A recorded computation: run it optimised, replay it, differentiate it, print it or save it."""

from __future__ import annotations

import copy
import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_dynamo_compiling

from fusewright import ops
from fusewright.debug.check import check_if_asked
from fusewright.errors import GradientError, InputError
from fusewright.export import dot, python, stablehlo
from fusewright.export.bundle import (
    Bundle,
    label_of,
    unique_name,
    without_held_tensors,
)
from fusewright.export.saved import files
from fusewright.export.structure import Branch, Leaf, Signature, build
from fusewright.frontend.autograd import Differentiable
from fusewright.frontend.dynamo_calls import entry_point, inlined_program, new_key, prepare_dynamo
from fusewright.frontend.inlining import PlainGraph
from fusewright.frontend.state import State
from fusewright.ir.graph import Graph
from fusewright.ops.binding import bindings
from fusewright.passes.gradients import backward_graph, is_differentiable, varying_with
from fusewright.runtime import plan_cache
from fusewright.runtime.cuda_graphs import replayer_for
from fusewright.runtime.driver import compile_graph
from fusewright.runtime.executable import Arguments, CallPolicy, Executable
from fusewright.runtime.overrides import HANDLERS
from fusewright.torch_private import is_faking, is_forward_ad_on, without_autocast
from fusewright.torch_private.inlining import break_graph, may_be_transformed

if TYPE_CHECKING:
    from fusewright.debug.subject import AtenGraph, Subject


class Program:
    """Made by `trace`, `load` and `FusionDefinition.program`. It compiles at its first call."""

    def __init__(
        self,
        graph: Graph,
        signature: Signature | None = None,
        state: State | None = None,
        recording: AtenGraph | None = None,
        *,
        identity: str | None = None,
        replays: bool = False,
    ) -> None:
        """`graph` takes the leaves of the arguments, then the tensors of `state`.

        A graph that was read from a document has an identity, by which its plan is cached.
        """
        names = list(map(label_of, graph.inputs))
        self._graph = graph
        self._signature = signature or Signature.flat(names, len(graph.outputs))
        self._state = state or State.of({})
        self._recording = recording
        self._identity, self._replays = identity, replays
        self._executable = self._main_executable()
        self._differentiable: dict[tuple[int, ...], Differentiable] = {}
        result = self._signature.result
        self._result: Callable[[list[Any]], Any] = (
            itemgetter(result.position) if isinstance(result, Leaf) else partial(build, result)
        )
        self._quick: Callable[..., list[Any] | None] | None = None
        """The built-in plan, if the positional arguments are all that it needs."""
        self._key = new_key(self)
        self._held = [node.op.tensor for node in graph.nodes if isinstance(node.op, ops.Weight)]
        self._plain: PlainGraph | None = None

    @entry_point
    def __call__(self, /, *inputs: Any, **keywords: Any) -> Any:
        if is_dynamo_compiling() and prepare_dynamo():
            try:
                arguments = *self._arguments(inputs, keywords), *self._held
            except InputError as error:  # Dynamo 2.11 would report it without its message.
                break_graph(error.args[0])
                raise
            return build(self._signature.result, inlined_program(self._key, *arguments))
        quick = self._quick
        if quick is not None and not (keywords or HANDLERS or is_forward_ad_on()):
            if is_grad_enabled():
                for x in inputs:  # A loop costs less host time than `any`.
                    if getattr(x, "requires_grad", False):
                        return self._call(inputs, keywords)
            outputs = quick(*inputs)
            if outputs is not None:
                return self._result(outputs)
        return self._call(inputs, keywords)

    def replay(self, /, *inputs: Any, **keywords: Any) -> Any:
        """Run the recorded ops one by one in PyTorch: no pass, kernel or override is involved."""
        arguments = self._executable.fitted(self._arguments(inputs, keywords))
        with without_autocast():
            if self._recording is None:
                return self._result(ops.run_reference(self._graph, arguments))
            return self._result(self._recording.replay(arguments))

    @property
    def weights(self) -> dict[str, Tensor]:
        """The parameters, buffers and other tensors that it reads. These are not copies."""
        return dict(self._bundle().weights)

    def backward(self) -> Program:
        """The gradient as a program that stands alone, computing the forward pass again.

        It takes the tensors among the arguments, in order, then a gradient for each output that
        has one. It returns the gradient of each float argument and parameter, by name.
        """
        graph, count, weights = self._graph, self._signature.leaf_count, self._state.read()
        if any(
            isinstance(ops.as_run(n.op), ops.TorchCall) and not n.op.is_pure for n in graph.nodes
        ):
            raise GradientError(
                "this program has effects, such as random draws, that cannot be repeated",
                hint="differentiate a call of it with autograd",
            )
        wanted = [
            i
            for i, value in enumerate(graph.inputs)
            if is_differentiable(value) and (i < count or weights[i - count].requires_grad)
        ]
        varying = varying_with(graph.nodes, (graph.inputs[i] for i in wanted))
        outputs = [i for i, value in enumerate(graph.outputs) if value in varying]
        joint = backward_graph(graph, wanted, outputs)
        taken = (*joint.inputs[:count], *joint.inputs[len(graph.inputs) :])
        used: set[str] = set()
        keys = tuple(unique_name(label_of(graph.inputs[i]), used) for i in wanted)
        signature = Signature(
            Signature.flat(list(map(label_of, taken)), 0).parameters,
            Branch("dict", tuple(map(Leaf, range(len(wanted)))), keys),
            self._signature.fixed_layout,
        )
        reordered = Graph((*taken, *graph.inputs[count:]), joint.outputs, (), joint.effects)
        return Program(reordered, signature, self._state)

    def with_cuda_graphs(self) -> Program:
        """A program with the same weights, whose calls without gradients replay CUDA graphs."""
        return self._with(self._state, replays=True)

    def save(
        self, path: str | os.PathLike[str], shared: Mapping[str, Tensor] | None = None
    ) -> None:
        """Write the graph and the present weights as one safetensors file, atomically.

        A weight that is the very tensor of its name in `shared` is left out: `load` needs it.
        """
        files.save(self._bundle(), path, shared or {})

    def to_python(self) -> str:
        """Source that defines `program` in plain PyTorch. Give it `weights=` if there are any."""
        return python.to_python(self._bundle())

    def to_dot(self) -> str:
        return dot.to_dot(self._graph)

    def to_stablehlo(self, /, *inputs: Any, embed_weights: bool = True, **keywords: Any) -> str:
        """A module for the sizes of these arguments, or else for the sizes that were traced.

        `main` takes the tensors among the arguments in order, then any weights not embedded.
        """
        if inputs or keywords:
            sizes = self._executable.sizes(
                self._executable.fitted(self._arguments(inputs, keywords))
            )
        else:
            found = bindings([value.node for value in self._graph.inputs])
            sizes = {binding.symbol: binding.symbol.hint for binding in found}
        return stablehlo.to_stablehlo(self._bundle(), sizes, embed_weights=embed_weights)

    def __copy__(self) -> Program:
        return self._with(self._state, self._replays)

    def __deepcopy__(self, memo: dict[int, Any]) -> Program:
        """The copy has weights of its own, and no longer follows the module that was traced."""
        weights = dict(zip(self._state.names, self._state.read(), strict=True))
        return self._with(State.of(copy.deepcopy(weights, memo)), self._replays)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the document of the saved format, so later releases can read it."""
        bundle = self._bundle()
        weights = {name: _dense(weight) for name, weight in bundle.weights.items()}
        return unpickle, (files.checked_text(bundle), weights, self._replays)

    def __str__(self) -> str:
        return str(self._graph)

    def __repr__(self) -> str:
        names = ", ".join(parameter.name for parameter in self._signature.parameters)
        return f"<Program({names}): {len(self._graph.nodes) - len(self._graph.inputs)} ops>"

    def _with(self, state: State, replays: bool) -> Program:
        parts = self._graph, self._signature, state, self._recording
        return Program(*parts, identity=self._identity, replays=replays)

    def _arguments(self, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
        return [*self._signature.flatten(inputs, keywords), *self._state.read()]

    def _call(self, inputs: Sequence[Any], keywords: dict[str, Any]) -> Any:
        arguments = self._arguments(inputs, keywords)
        if may_be_transformed():
            if is_faking():
                return self._result(self._inlined([*arguments, *self._held]))
            if is_forward_ad_on() and any(map(_has_tangent, arguments)):
                raise GradientError(
                    "a program has no forward-mode derivative, and would drop the tangent",
                    hint="program.replay runs the ops in PyTorch, which keeps it",
                )
        if is_grad_enabled():
            needed = tuple(i for i, x in enumerate(arguments) if getattr(x, "requires_grad", False))
            if needed:
                return self._result(self._run_differentiably(arguments, needed))
        outputs = self._executable(arguments)
        if self._quick is None and not HANDLERS:
            self._quick = self._shortcut()
        return self._result(outputs)

    def _inlined(self, arguments: Sequence[Any]) -> list[Any]:
        if self._plain is None:
            self._plain = PlainGraph(
                self._graph,
                weights=len(self._state.names),
                fixed_layout=self._signature.fixed_layout,
            )
        return self._plain(arguments)

    def _alone(self, arguments: Sequence[Any]) -> list[Any]:
        given = list(arguments[: len(self._graph.inputs)])
        needed = tuple(i for i, x in enumerate(given) if getattr(x, "requires_grad", False))
        if needed and is_grad_enabled():
            return self._run_differentiably(given, needed)
        return self._executable(given)

    def _run_differentiably(self, arguments: list[Any], needed: tuple[int, ...]) -> list[Any]:
        if needed not in self._differentiable:
            self._executable.fitted(arguments)
            self._differentiable[needed] = Differentiable(self._graph, needed, self._executable_for)
        step = self._differentiable[needed]
        count = self._signature.leaf_count
        for position in self._graph.written:
            if position < count and (position in needed or position in step.writes_gradient):
                raise GradientError(
                    f"the program writes into {label_of(self._graph.inputs[position])}, "
                    "and autograd cannot follow that write",
                    hint="call it under torch.no_grad(), or return the new value instead",
                )
        if step.split.outputs:
            return step(arguments)
        with torch.no_grad():
            return self._executable(arguments)

    def _shortcut(self) -> Callable[..., list[Any] | None] | None:
        if not self._signature.is_flat or not self._state.is_empty or self._graph.mutations:
            return None
        is_one_plan = not (self._replays or self._executable.has_size_classes)
        return self._executable.plan().try_run if is_one_plan else None

    def _main_executable(self) -> Executable:
        graph, identity = self._graph, self._identity
        policy = self._policy(graph, self._recording)
        if self._replays:
            weights = frozenset(range(self._signature.leaf_count, len(graph.inputs)))
            replay = partial(
                replayer_for, name="a program", static_inputs=weights, returned=len(graph.outputs)
            )
            policy = dataclasses.replace(policy, replay=replay)
        if identity is None:
            return Executable(graph, policy)
        return Executable(
            graph, policy, lambda x: plan_cache.cached_plan(x, identity, compile_graph)
        )

    def _executable_for(
        self, graph: Graph, recording: AtenGraph | None = None, arguments: Arguments | None = None
    ) -> Executable:
        return Executable(graph, self._policy(graph, recording, arguments))

    def _policy(
        self, graph: Graph, recording: AtenGraph | None, arguments: Arguments | None = None
    ) -> CallPolicy:
        own = Arguments.FIXED_LAYOUT if self._signature.fixed_layout else Arguments.ANY_LAYOUT
        inspect = partial(check_if_asked, graph, recording)
        return CallPolicy(arguments or own, frozenset(graph.written), inspect)

    def _bundle(self) -> Bundle:
        weights = dict(zip(self._state.names, self._state.read(), strict=True))
        for value, (name, weight) in zip(
            self._graph.inputs[self._signature.leaf_count :], weights.items(), strict=True
        ):
            if not isinstance(weight, Tensor) or (
                tuple(weight.shape),
                weight.dtype,
                weight.device,
            ) != (value.shape, value.dtype, value.device):
                raise InputError(f"{name} is no longer {value.type}", hint="trace the module again")
        graph, held = without_held_tensors(self._graph, self._state.names)
        return Bundle(graph, self._signature, weights | held)


def _has_tangent(x: object) -> bool:
    return isinstance(x, Tensor) and unpack_dual(x).tangent is not None


def _dense(weight: Tensor) -> Tensor:
    """A weight that is dense already stays itself, so that a pickle keeps it shared."""
    if weight.is_leaf and weight.is_contiguous():
        return weight
    return weight.detach().contiguous().requires_grad_(weight.requires_grad)


def load(
    path: str | os.PathLike[str],
    device: torch.device | str | None = None,
    shared: Mapping[str, Tensor] | None = None,
) -> Program:
    """Read what `Program.save` wrote. No code in the file is run, since it holds none.

    `shared` has the weights that were left out of the file. They are not copied.
    """
    return _program_of(files.load(path, device, shared or {}))


def unpickle(text: str, weights: Mapping[str, Tensor], replays: bool) -> Program:
    """Pickles name this function, so it may not be moved or renamed."""
    return _program_of(files.from_text(text, weights), replays)


def _program_of(bundle: Bundle, replays: bool = False) -> Program:
    parts = bundle.graph, bundle.signature, State.of(bundle.weights)
    return Program(*parts, identity=bundle.identity, replays=replays)


def subject_of(program: Program, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> Subject:
    """One call of a program, as the debugging tools take it."""
    from fusewright.debug.subject import Subject  # It loads SymPy, which serving does not need.

    arguments = program._executable.fitted(program._arguments(inputs, keywords))
    # A plan from the cache does not hold the stages that these tools look at.
    is_cached = program._identity is not None and plan_cache.is_enabled()
    executable = program._executable_for(program._graph) if is_cached else program._executable
    return Subject(
        program._graph, arguments, executable.for_sizes(arguments).plan, program._recording
    )


def bundle_of(program: Program) -> Bundle:
    return program._bundle()
