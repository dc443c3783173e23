"""One ATen graph, from its first call on."""

from __future__ import annotations

import hashlib
import itertools
import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import fx

from fusewright import torch_private
from fusewright.aten.importer import Imported, import_graph
from fusewright.aten.sizes import Sizes
from fusewright.debug.check import check_if_asked
from fusewright.debug.subject import AtenGraph
from fusewright.errors import CompilerError, InputError
from fusewright.frontend.repro import write_repro
from fusewright.frontend.settings import Settings
from fusewright.frontend.unused_results import with_zeros
from fusewright.ir.graph import HOST, Graph
from fusewright.ops import LibraryCall
from fusewright.runtime import plan_cache
from fusewright.runtime.cuda_graphs import replayer_for
from fusewright.runtime.driver import compile_graph
from fusewright.runtime.executable import Arguments, CallPolicy, Executable
from fusewright.runtime.labels import Place, moved, relocated
from fusewright.runtime.naming import mark_as_backward
from fusewright.runtime.plan import Boxed, Plan
from fusewright.runtime.progress import progress
from fusewright.runtime.serialization import dump_graph, dump_plan, load_graph, load_plan

logger = logging.getLogger("fusewright")

Observer = Callable[[Plan, Sequence[Any]], None]


@dataclass(frozen=True)
class Role:
    """How AOTAutograd calls a graph. `ForwardFacts` describes the first four."""

    static_inputs: frozenset[int]
    updated_inputs: frozenset[int] = frozenset()
    input_views: Mapping[int, int] = field(default_factory=dict)
    saved_from: int | None = None
    arguments: Arguments = Arguments.GUARDED


@dataclass(frozen=True)
class StoredGraph:
    """An imported graph, as another process can read it."""

    role: Role
    data: bytes
    constants: dict[int, Any]

    def identity(self, settings: Settings) -> str:
        """Stands for all that its plan is made from."""
        role = self.role
        inputs = sorted(role.static_inputs), sorted(role.updated_inputs)
        digest = hashlib.sha256(self.data).hexdigest()
        return repr((digest, settings, inputs, role.saved_from, role.arguments))


@dataclass(frozen=True)
class StoredPlan:
    key: str
    data: bytes


class CompiledGraph:
    """Compiles at its first call.

    By then Dynamo has returned, so it can neither disguise a failure as its own error nor
    answer it by running the function eagerly.
    """

    def __init__(
        self,
        module: fx.GraphModule | None,
        role: Role,
        name: str,
        settings: Settings,
        observer: Observer | None = None,
    ) -> None:
        if role.arguments is Arguments.SAVED:
            name = f"the backward pass of {name}"
        elif role.saved_from is not None:
            name = f"the forward pass of {name}"
        self.role, self.name = role, name
        self._module = module
        self._settings = settings
        self._observer = observer
        self._is_as_traced = True
        # The static inputs of a backward pass are its saved values, which come first.
        self._first_gradient = next(x for x in itertools.count() if x not in role.static_inputs)
        self._imported: Imported | None = None
        self._stored: StoredGraph | None = None
        self._given_plan: StoredPlan | None = None
        self._moves: Mapping[Place, Place] = {}
        self._executable: Executable | None = None
        self._lock = threading.Lock()
        self._run: Boxed = self._first_call

    @classmethod
    def restored(
        cls,
        stored: StoredGraph,
        plan: StoredPlan | None,
        name: str,
        settings: Settings,
        moves: Mapping[Place, Place],
    ) -> CompiledGraph:
        """`plan` is used if it was made for this kind of machine and these modes.

        `moves` says where the lines that the stored graph names are now.
        """
        compiled = cls(None, stored.role, name, settings)
        with torch_private.real_tensors():
            compiled._imported = Imported(load_graph(stored.data), stored.constants, {}, Sizes())
        compiled._stored, compiled._given_plan, compiled._moves = stored, plan, moves
        return compiled

    def stored(self) -> StoredGraph:
        """From now on its plan goes to the cache too."""
        with torch_private.real_tensors(), torch_private.without_autocast(), torch.no_grad():
            imported = self._import()
            self._stored = StoredGraph(self.role, dump_graph(imported.graph), imported.constants)
        return self._stored

    def stored_plan(self) -> StoredPlan | None:
        """Compiles it if no call has yet."""
        executable = self._prepared().for_sizes()
        if self._stored is None:
            return None
        with torch_private.real_tensors():
            plan = self._found_plan(executable.graph)  # Modes may have changed since the call.
            key = plan_cache.plan_key(executable.graph, self._stored.identity(self._settings))
            return StoredPlan(key, dump_plan(plan))

    def absent_gradients(self, arguments: Sequence[Any]) -> tuple[int, ...]:
        """The tensors that autograd has left out of a backward pass's arguments."""
        later = range(self._first_gradient, len(arguments))
        if absent := [position for position in later if arguments[position] is None]:
            with torch_private.real_tensors():
                inputs = self._import().graph.inputs
            # An argument that is no tensor, such as the token of an effect, is always None.
            return tuple(position for position in absent if inputs[position].device != HOST)
        return ()

    def without_inputs(self, absent: Sequence[int]) -> CompiledGraph:
        """The same pass, for calls in which these arguments are zero and are not given."""
        imported = self._import()
        kept = (x for x in range(len(imported.graph.inputs)) if x not in absent)
        static = frozenset(new for new, old in enumerate(kept) if old in self.role.static_inputs)
        role = replace(self.role, static_inputs=static)
        other = CompiledGraph(self._module, role, self.name, self._settings, self._observer)
        other.name, other._moves, other._is_as_traced = self.name, self._moves, False
        other._imported = replace(imported, graph=with_zeros(imported.graph, absent))
        if self._stored is not None:
            other.stored()
        return other

    def as_function(self) -> Callable[..., list[Any]]:
        def call(*arguments: Any) -> list[Any]:
            try:
                return self._run([*arguments])
            except CompilerError as fault:  # A kernel is compiled when a size first needs it.
                self._fail(fault)

        return call

    def as_boxed(self) -> Boxed:
        """Empties its list, so that a backward pass frees each activation once it has been read."""

        def call(arguments: list[Any]) -> list[Any]:
            try:
                return self._run(arguments)
            except CompilerError as fault:
                self._fail(fault)

        return call

    def _first_call(self, arguments: list[Any]) -> list[Any]:
        self._prepared()
        return self._run(arguments)

    def _prepared(self) -> Executable:
        with self._lock, torch_private.real_tensors():
            if self._executable is None:
                start = time.perf_counter()
                try:
                    with progress(f"compiling {self.name}"):
                        self._executable, self._run = self._compile()
                except (InputError, CompilerError):
                    raise
                except Exception as fault:
                    raise CompilerError(f"{type(fault).__name__}: {fault}") from fault
                logger.info("compiled %s in %.2f s", self.name, time.perf_counter() - start)
            return self._executable

    def _import(self) -> Imported:
        if self._imported is None:
            assert self._module is not None
            saved_from = self.role.saved_from
            self._imported = import_graph(self._module, saved_from=saved_from, exact_views=True)
            if self.role.arguments is Arguments.SAVED:
                mark_as_backward(self._imported.graph)
        return self._imported

    def _compile(self) -> tuple[Executable, Boxed]:
        imported, role = self._import(), self.role
        _log_fallbacks(imported.graph, self._moves)
        graph, observer = imported.graph, self._observer
        replay = partial(
            replayer_for,
            name=self.name,
            static_inputs=role.static_inputs,
            returned=imported.outputs_before(role.saved_from),
        )
        module = self._module if self._is_as_traced else None
        recording = None if module is None else AtenGraph(module, imported)
        policy = CallPolicy(
            role.arguments,
            # No guard keeps the arguments of a later call apart, as those of the traced one were.
            role.updated_inputs.union(graph.written),
            partial(check_if_asked, graph, recording),
            replay if self._settings.cuda_graphs else None,
        )
        executable = Executable(graph, policy, self._found_plan)
        executable.for_sizes().plan(frozenset())

        def call(arguments: list[Any]) -> list[Any]:
            if observer is not None:
                observer(executable.inspected_plan(arguments), arguments)
            return imported.results(executable(arguments))

        return executable, call if observer or imported.constants else executable.__call__

    def _found_plan(self, graph: Graph) -> Plan:
        if self._stored is None:
            return self._plan(graph)
        given, identity = self._given_plan, self._stored.identity(self._settings)
        if given is not None and given.key == plan_cache.plan_key(graph, identity):
            return load_plan(given.data)
        plan = plan_cache.cached_plan(graph, identity, self._plan)
        if self._moves:
            return plan.with_instructions(relocated(plan.instructions, self._moves))
        return plan

    def _plan(self, graph: Graph) -> Plan:
        role = self.role
        is_inference = role.saved_from is None and role.arguments is Arguments.GUARDED
        # A replay repeats launches and runs no check, so it could not see a weight change.
        replays = self._settings.cuda_graphs and any(x.device.type == "cuda" for x in graph.inputs)
        if not (self._settings.freezing and is_inference) or replays:
            return compile_graph(graph)
        from fusewright.runtime.freezing import compile_frozen  # It installs an optimiser hook.

        return compile_frozen(graph, role.static_inputs - role.updated_inputs)

    def _fail(self, fault: CompilerError) -> NoReturn:
        repro = "With FUSEWRIGHT_GRAPH_CACHE=0, torch.compile writes a script that reproduces it"
        raise CompilerError(
            f"fusewright failed to compile {self.name}: {fault}",
            hint="this is a fault in fusewright. "
            + (repro if self._module is None else write_repro(self._module)),
        ) from fault


def _log_fallbacks(graph: Graph, moves: Mapping[Place, Place]) -> None:
    for node in graph.nodes:
        if isinstance(node.op, LibraryCall) and node.op.fallback_reason:
            logger.info(
                "%s runs in PyTorch: %s", moved(node.source, moves), node.op.fallback_reason
            )
