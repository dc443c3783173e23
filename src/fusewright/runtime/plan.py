"""A compiled graph, ready to call."""

from __future__ import annotations

import itertools
import linecache
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from fusewright.errors import InputError
from fusewright.ir.graph import HOST
from fusewright.ir.symbolic import Symbol
from fusewright.native.backend import Backend
from fusewright.ops import Input
from fusewright.ops.binding import argument_symbols
from fusewright.runtime.descriptions import Description, describe
from fusewright.runtime.guards import check_arguments, number_types
from fusewright.runtime.host import HostCode
from fusewright.runtime.overlap import ready_for_writes
from fusewright.runtime.steps import Recipe

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_numbers = itertools.count()


class Plan:
    """Its functions return the outputs as a list, after applying the graph's mutations."""

    def __init__(
        self,
        recipe: Recipe,
        backends: Callable[[torch.device], Backend],
        after_step: Callable[[], None] | None = None,
    ) -> None:
        """`after_step` is called once each step has been issued, so that steps can be timed."""
        self.recipe = recipe
        self.backends = backends
        self.graph = recipe.placement.graph
        self._code = HostCode(recipe, backends, after_step)
        self._parameters = "".join(f"{name}, " for name in self._code.parameters)

    @cached_property
    def run(self) -> Callable[..., list[Any]]:
        """Trusts its arguments, for a caller that has guards of its own."""
        return self._function(self._parameters, self._code.binding)

    @cached_property
    def run_boxed(self) -> Callable[[list[Any]], list[Any]]:
        """As `run`, on a list that it empties, so that arguments are freed when they are dead."""
        unpack = [f"[{self._parameters}] = arguments", "arguments.clear()"]
        return self._function("arguments", [*unpack, *self._code.binding])

    @cached_property
    def try_run(self) -> Callable[..., list[Any] | None]:
        """Returns None, having launched nothing, if the arguments do not fit."""
        code = self._code
        checks = ["try:", f"    [{self._parameters}] = arguments"]
        checks += [f"    {line}" for line in (*code.binding, f"fits = {self._guard()}")]
        checks += ["except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):"]
        checks += ["    return None", f"if not fits and not {code.name(self.fits)}(arguments):"]
        checks += ["    return None"]
        if self.graph.mutations:
            separate = code.name(partial(ready_for_writes, self.graph))
            checks.append(f"[{self._parameters}] = {separate}(arguments)")
        return self._function("*arguments", checks)

    def __call__(self, *arguments: Any) -> list[Any]:
        """Raises `InputError` if the arguments do not fit."""
        results = self.try_run(*arguments)
        if results is None:
            check_arguments(self.graph, arguments)
            raise InputError("the arguments do not fit the program")
        return results

    def describe(self, arguments: Sequence[Any]) -> Description:
        """What a call with these arguments would run. Sizes that data decide are guessed."""
        return self.describe_sizes(check_arguments(self.graph, arguments))

    def describe_sizes(self, sizes: dict[Symbol, int]) -> Description:
        """As `describe`. Symbols that are not given take their hints."""
        return describe(self.recipe, sizes)

    def _function(self, parameters: str, opening: Sequence[str]) -> Callable[..., Any]:
        lines = [f"def run({parameters}):\n", *(f"    {x}\n" for x in (*opening, *self._code.body))]
        name, defined = f"<fusewright plan {next(_numbers)}>", dict[str, Any]()
        exec(compile("".join(lines), name, "exec"), self._code.namespace, defined)
        linecache.cache[name] = (0, None, lines, name)  # So that tracebacks show the line.
        weakref.finalize(self, linecache.cache.pop, name, None)
        function: Callable[..., Any] = defined["run"]
        return function

    def _guard(self) -> str:
        """A quick test that accepts the usual call. `fits` decides about the others."""
        code, tests = self._code, []
        for value, name in zip(self.graph.inputs, code.parameters, strict=True):
            op = value.node.op
            assert isinstance(op, Input)
            if value.device == HOST:
                tests.append(f"type({name}) in {code.name(number_types(value.dtype))}")
                tests += [] if op.size is None else [f"{name} == {code.size(op.size)}"]
                continue
            on_cpu = value.device.type == "cpu"
            tests += [
                f"type({name}) in {code.name(_PLAIN_TYPES)}",
                f"{name}.dtype is {code.name(value.dtype)}",
                f"{name}.is_cpu" if on_cpu else f"{name}.device == {code.name(value.device)}",
                f"{name}.shape == {code.sizes(value.shape)}",
                f"{name}.stride() == {code.sizes(op.strides)}",
                f"not {name}.is_neg()",
            ]
        for size in argument_symbols(self.graph):
            limits = zip(size.bounds, (">=", "<="), strict=True)
            tests += [f"{code.size(size)} {sign} {int(x)}" for x, sign in limits if abs(x) < 2**63]
        return " and ".join(tests) or "True"

    def fits(self, arguments: Sequence[Any]) -> bool:
        try:
            check_arguments(self.graph, arguments)
        except InputError:
            return False
        return True
