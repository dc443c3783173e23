"""A compiled graph, ready to call."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

from fusewright import torch_private
from fusewright.errors import InputError
from fusewright.fusion.pipeline import FusedGraph
from fusewright.ir.graph import Graph, Mutation
from fusewright.ir.symbolic import Symbol
from fusewright.runtime.backends import Backends
from fusewright.runtime.descriptions import Description, describe
from fusewright.runtime.guards import check_arguments
from fusewright.runtime.host import HostCode
from fusewright.runtime.instructions import BindSize, Guard, LaunchKernel, PlanInstruction, Work
from fusewright.runtime.overlap import ready_for_writes
from fusewright.torch_private.host_code import is_profiling_source, may_be_recording_source

Boxed = Callable[[list[Any]], list[Any]]
"""A function that empties its list of arguments, so that each is freed as soon as it is dead."""


class _ProfiledRun:
    """A plan's host code with an event for each kernel. It is made when a profiler first asks."""

    def __init__(
        self,
        instructions: Sequence[PlanInstruction],
        backends: Backends,
        parameters: str,
        after_step: Callable[[], None] | None,
    ) -> None:
        self._instructions, self._backends = instructions, backends
        self._parameters, self._after_step = parameters, after_step

    @cached_property
    def run_boxed(self) -> Boxed:
        code = HostCode(self._backends, profiled=True)
        body = code.body(self._instructions, self._after_step)
        return code.function("arguments", [*_unpacking(self._parameters), *body])


def _unpacking(parameters: str) -> list[str]:
    return [f"[{parameters}] = arguments", "arguments.clear()"]


class Plan:
    """A list of instructions, and the host functions that run it.

    Each function applies the graph's mutations and returns its outputs as a list.
    """

    def __init__(
        self,
        instructions: Sequence[PlanInstruction],
        backends: Backends,
        fused: FusedGraph | None = None,
        after_step: Callable[[], None] | None = None,
    ) -> None:
        """`fused` serves only reports. `after_step` is called once each step has been issued."""
        self.instructions, self.backends, self._fused = tuple(instructions), backends, fused
        self.steps = [x for x in self.instructions if isinstance(x, Work)]
        self.guards = [x for x in self.instructions if isinstance(x, Guard) and x.is_argument]
        start = self.instructions.index(self.guards[-1]) + 1 if self.guards else 0
        self._bindings = [x for x in self.instructions[:start] if isinstance(x, BindSize)]
        self._code = code = HostCode(backends)
        self._parameters = "".join(f"{guard.buffer}, " for guard in self.guards)
        self._opening = code.body(self._bindings)
        self._body = code.body(self.instructions[start:], after_step)
        work = [*self._bindings, *self.instructions[start:]]
        self._profiled = _ProfiledRun(work, backends, self._parameters, after_step)

    @property
    def fused(self) -> FusedGraph:
        if self._fused is None:
            raise InputError("this plan was read back, and does not hold the graph that it runs")
        return self._fused

    @property
    def graph(self) -> Graph:
        return self.fused.placement.graph

    @cached_property
    def signature(self) -> Graph:
        """A graph with the same inputs, of which the same are written, and with no other node."""
        inputs = tuple(guard.source() for guard in self.guards)
        written = itertools.compress(inputs, (guard.is_written for guard in self.guards))
        return Graph(inputs, (), tuple(Mutation(x, x) for x in written))

    def with_instructions(self, instructions: Sequence[PlanInstruction]) -> Plan:
        return Plan(instructions, self.backends, self._fused)

    def timed(self, after_step: Callable[[], None]) -> Plan:
        return Plan(self.instructions, self.backends, self._fused, after_step)

    @cached_property
    def run(self) -> Callable[..., list[Any]]:
        """Trusts its arguments, for a caller that has guards of its own."""
        lines = [*self._if_profiling(f"[{self._parameters}]"), *self._opening, *self._body]
        return self._code.function(self._parameters, lines)

    @cached_property
    def run_boxed(self) -> Boxed:
        start = [*self._if_profiling("arguments"), *_unpacking(self._parameters)]
        return self._code.function("arguments", [*start, *self._opening, *self._body])

    @cached_property
    def try_run(self) -> Callable[..., list[Any] | None]:
        """The fast path, for arguments that need no repair.

        For any others it returns None, and has launched nothing.
        """
        lines = self._quick_checks()
        if self.signature.mutations:
            separate = self._code.name(partial(ready_for_writes, self.signature))
            lines.append(f"[{self._parameters}] = {separate}(arguments)")
        lines += self._if_profiling(f"[{self._parameters}]")
        return self._code.function("*arguments", [*lines, *self._body])

    @cached_property
    def accepts(self) -> Callable[..., bool | None]:
        """Whether `try_run` would serve the call."""
        return self._code.function("*arguments", [*self._quick_checks(), "return True"])

    def _if_profiling(self, arguments: str) -> list[str]:
        """A profiler sees the kernels of a GPU by itself, so their plans have no such test."""
        launches = (x for x in self.steps if isinstance(x, LaunchKernel))
        if all(x.runner.backend.target.labels_kernels for x in launches):
            return []
        test, profiled = is_profiling_source(self._code.name), self._code.name(self._profiled)
        return [f"if {test}: return {profiled}.run_boxed({arguments})"]

    def _quick_checks(self) -> list[str]:
        code = self._code
        tests = [f"not ({may_be_recording_source(code.name)})", *map(code.accepts, self.guards)]
        for size in (binding.symbol for binding in self._bindings):
            limits = zip(size.bounds, (">=", "<="), strict=True)
            tests += [f"{code.size(size)} {sign} {int(x)}" for x, sign in limits if abs(x) < 2**63]
        checks = [f"[{self._parameters}] = arguments", *self._opening]
        checks.append(f"if not ({' and '.join(tests)}): return None")
        return [
            "try:",
            *(f"    {line}" for line in checks),
            "except Exception:",
            "    return None",
        ]

    def run_repaired(self, arguments: list[Any], run: Boxed) -> list[Any]:
        """Calls `run`, with a conforming copy in place of each argument that kernels cannot use."""
        if torch_private.is_recording():
            raise InputError(
                "generated kernels cannot run while PyTorch records or fakes ops, as under make_fx "
                "or jit.trace: the record would miss them",
                hint="program.replay runs the same ops in PyTorch",
            )
        given = {i: arguments[i] for i in self.signature.written}
        try:
            arguments[:] = self._repair(*arguments)
        except InputError:
            raise
        except RuntimeError:  # A tensor without storage raises when it is asked for its address.
            check_arguments(self.signature, arguments)
            raise
        copies = [(arguments[i], x) for i, x in given.items() if arguments[i] is not x]
        results = run(arguments)
        for copy, original in copies:
            original.detach().copy_(copy)
            results = [original if x is copy else x for x in results]
        return results

    @cached_property
    def _repair(self) -> Callable[..., list[Any]]:
        lines = [*self._opening, *self._code.body(self.guards), f"return [{self._parameters}]"]
        return self._code.function(self._parameters, lines)

    def __call__(self, *arguments: Any) -> list[Any]:
        """Raises `InputError` if the arguments do not fit."""
        if (results := self.try_run(*arguments)) is not None:
            return results
        check_arguments(self.signature, arguments)
        writes = self.signature.mutations
        given = ready_for_writes(self.signature, arguments) if writes else list(arguments)
        return self.run_repaired(given, self.run_boxed)

    def fits(self, arguments: Sequence[Any]) -> bool:
        try:
            check_arguments(self.signature, arguments)
        except InputError:
            return False
        return True

    def describe(self, arguments: Sequence[Any]) -> Description:
        """What a call with these arguments would run. Sizes that data decide are guessed."""
        return self.describe_sizes(check_arguments(self.signature, arguments))

    def describe_sizes(self, sizes: dict[Symbol, int]) -> Description:
        """As `describe`. Symbols that are not given take their hints."""
        return describe(self.steps, sizes)
