"""A compiled graph, ready to call."""

from __future__ import annotations

import bisect
import itertools
import linecache
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fusewright.errors import InputError
from fusewright.ir.graph import HOST, Node
from fusewright.ir.scalar import Memory
from fusewright.ir.symbolic import Symbol, evaluate, product
from fusewright.kernel.form import Access, Kernel, Store
from fusewright.native.backend import Backend
from fusewright.ops import Input
from fusewright.ops.binding import bindings
from fusewright.ops.boundary import with_strides
from fusewright.runtime.guards import check_arguments, number_types
from fusewright.runtime.host import HostCode
from fusewright.runtime.steps import KernelStep, Recipe

_numbers = itertools.count()


@dataclass(frozen=True)
class KernelDescription:
    nodes: list[Node]
    schedule: str
    source: str
    bytes_moved: int
    launches: int
    refusals: tuple[str, ...]
    """Why its neighbours were not fused into it."""


@dataclass(frozen=True)
class Description:
    kernels: list[KernelDescription]
    calls: list[Node]
    """What runs in PyTorch. A `LibraryCall` says whether it is a fallback, and why."""
    sizes: dict[Symbol, int]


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
            checks.append(f"[{self._parameters}] = {code.name(self._apart)}(arguments)")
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
        steps = self.recipe.steps
        return Description(
            [_describe(step, sizes) for step in steps if isinstance(step, KernelStep)],
            [step.node for step in steps if not isinstance(step, KernelStep)],
            sizes,
        )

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
        for size in (b.symbol for b in bindings([value.node for value in self.graph.inputs])):
            limits = zip(size.bounds, (">=", "<="), strict=True)
            tests += [f"{code.size(size)} {sign} {int(x)}" for x, sign in limits if abs(x) < 2**63]
        return " and ".join(tests) or "True"

    def fits(self, arguments: Sequence[Any]) -> bool:
        try:
            check_arguments(self.graph, arguments)
        except InputError:
            return False
        return True

    def _apart(self, arguments: Sequence[Any]) -> list[Any]:
        """The arguments, with a copy for each that shares memory with one that is written."""
        targets = {mutation.target for mutation in self.graph.mutations}
        given = list(zip(self.graph.inputs, arguments, strict=True))
        written = [argument for value, argument in given if value in targets]
        # Sorted, since an optimiser step writes too many tensors to try every pair.
        spans = sorted(_span(x) for x in written if x.numel())
        if any(later[0] < earlier[1] for earlier, later in itertools.pairwise(spans)):
            raise InputError("two arguments that are both written share memory")

        def is_written(x: Tensor) -> bool:
            start, end = _span(x)
            before = bisect.bisect_left(spans, (end,))
            return bool(x.numel() and before) and spans[before - 1][1] > start

        if any(
            n > 1 and step == 0
            for x in written
            for n, step in zip(x.shape, x.stride(), strict=True)
        ):
            raise InputError("an argument that is written is expanded: its elements share memory")
        torch.autograd.graph.increment_version([x for x in written if not x.is_inference()])
        return [
            with_strides(x, x.stride(), copy=True)
            if value not in targets and value.device != HOST and is_written(x)
            else x
            for value, x in given
        ]


_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def overlap(a: Tensor, b: Tensor) -> bool:
    (a_start, a_end), (b_start, b_end) = _span(a), _span(b)
    return bool(a.numel() and b.numel()) and a_start < b_end and b_start < a_end


def _span(x: Tensor) -> tuple[int, int]:
    last = sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size()


def _describe(step: KernelStep, known: dict[Symbol, int]) -> KernelDescription:
    kernel = step.runner.kernel
    compiled = step.runner.variant(tuple(known.get(s, s.hint) for s in kernel.symbols), {})
    launches = compiled.variant.launches
    return KernelDescription(
        step.segment.nodes,
        "\n\n".join(launch.schedule for launch in launches),
        "\n".join(compiled.sources),
        bytes_moved(kernel, known),
        len(launches),
        step.segment.refusals,
    )


def bytes_moved(
    kernel: Kernel, known: dict[Symbol, int], counted: Callable[[Access], bool] = lambda _: True
) -> int:
    """Each buffer read once and written once, as far as the kernel's accesses reach."""

    def value(size: Any) -> int:
        return evaluate(size, {s: known.get(s, s.hint) for s in getattr(size, "symbols", ())})

    counts: dict[tuple[Any, bool], int] = {}
    for access in (access for part in kernel.parts for access in part.accesses):
        if access.buffer.memory is Memory.GLOBAL and counted(access):
            key = (access.buffer, isinstance(access, Store))
            counts[key] = counts.get(key, 0) + value(product(axis.extent for axis in access.axes))
    return sum(min(n, value(b.size)) * int(b.dtype.itemsize) for (b, _), n in counts.items())
