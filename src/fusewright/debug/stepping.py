"""Runs the steps of a plan one at a time, on memory that can be looked at between them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusewright import ops, torch_private
from fusewright.debug.oracle import same_draws
from fusewright.ir.graph import HOST, Graph, Node, Value
from fusewright.ir.layout import Shape, distinct
from fusewright.ir.scalar import Buffer, Memory
from fusewright.ir.symbolic import Symbol, evaluate
from fusewright.ops.boundary import with_strides
from fusewright.runtime.plan import Plan
from fusewright.runtime.steps import KernelStep

_UNWRITTEN = 0x7F
"""Fills new integer memory, as NaN fills new floats, so that a missing store shows."""


class Stepper:
    """Buffers share memory exactly as they do in the plan. The arguments are left as they are."""

    def __init__(self, plan: Plan, arguments: Sequence[Any], sizes: Mapping[Symbol, int]) -> None:
        self._plan, self._sizes = plan, sizes
        self._recipe, self._placement = plan.recipe, plan.recipe.placement
        self._memory: dict[Buffer, Any] = {}
        for value, argument in zip(plan.graph.inputs, spared(plan.graph, arguments), strict=True):
            self._memory[self._recipe.home(value)] = argument
        for node in plan.graph.nodes:
            if isinstance(node.op, ops.Weight):
                self._memory[self._recipe.home(node.results[0])] = node.op.tensor

    def read(self, value: Value) -> Any:
        window, owner = self._placement.windows[value], self._allocated(self._recipe.home(value))
        if value.device == HOST:
            return owner
        shape, strides = self._known(value.shape), self._known(window.strides)
        return torch_private.reinterpret(
            owner, shape, strides, evaluate(window.offset, self._sizes)
        )

    def write(self, value: Value, contents: Tensor) -> None:
        target = self.read(value)
        places = distinct(target.stride())
        target[places] = contents[places]

    def adopt(self, node: Node, results: Sequence[Any]) -> None:
        """Take copies of a library call's results, which a later kernel may write over."""
        for value, result in zip(node.results, results, strict=True):
            if isinstance(result, Tensor):
                strides = self._known(self._placement.windows[value].strides)
                result = with_strides(result.detach(), strides, copy=True)
            self._memory[self._recipe.home(value)] = result

    def library_function(self, node: Node) -> Callable[..., Any] | None:
        """What the plan calls in place of the op's reference, if anything."""
        device = node.results[0].device
        if isinstance(node.op, ops.TorchCall) or node.op.symbols or device == HOST:
            return None
        return self._plan.backends(device).library_function(node)

    def call(self, node: Node) -> tuple[Any, ...]:
        function = self.library_function(node) or node.op.substituted(self._sizes).reference
        results = function(*map(self.read, node.operands))
        return results if isinstance(results, tuple) else (results,)

    def launcher(self, step: KernelStep) -> Callable[[], object]:
        stream = step.runner.backend.current_stream
        words: list[int | float] = [] if stream is None else [stream()]
        for buffer in step.buffers:
            held = self._allocated(buffer)
            if buffer.memory is Memory.ARGUMENT:
                words.append(float(held) if buffer.dtype.is_floating_point else int(held))
            else:
                words.append(held.data_ptr())
        return partial(step.runner[self._known(step.runner.kernel.symbols)], *words)

    def results(self) -> list[Any]:
        """The outputs, then the new contents of the inputs that are written."""
        return list(map(self.read, (*self._placement.outputs, *self._placement.mutations.values())))

    def _known(self, sizes: Shape) -> tuple[int, ...]:
        return tuple(evaluate(size, self._sizes) for size in sizes)

    def _allocated(self, buffer: Buffer) -> Any:
        if buffer not in self._memory:
            allocation = self._placement.allocations[buffer]
            value, dtype = allocation.value, buffer.dtype
            shape, strides = self._known(value.shape), self._known(allocation.strides)
            fresh = torch.empty_strided(shape, strides, dtype=dtype, device=value.device)
            marker = torch.nan if dtype.is_floating_point else _UNWRITTEN
            # A deposit leaves gaps by design, which its reference shows as zeros.
            self._memory[buffer] = fresh.fill_(
                0 if isinstance(value.node.op, ops.Deposit) else marker
            )
        return self._memory[buffer]


def spared(graph: Graph, arguments: Sequence[Any]) -> list[Any]:
    """The arguments, with a copy of each that the graph writes."""
    written = {mutation.target for mutation in graph.mutations}
    return [
        with_strides(x.detach(), x.stride(), copy=True) if value in written else x
        for value, x in zip(graph.inputs, arguments, strict=True)
    ]


def run_plan(plan: Plan, arguments: Sequence[Any]) -> list[Any]:
    """The outputs, then the new contents of the inputs that are written, which are spared."""
    copies = spared(plan.graph, arguments)
    given = dict(zip(plan.graph.inputs, copies, strict=True))
    with same_draws():
        return [*plan.run(*copies), *(given[mutation.target] for mutation in plan.graph.mutations)]
