"""A graph as a step in PyTorch's autograd, with both passes compiled from our own rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.errors import GradientError
from fusewright.ir.graph import Graph
from fusewright.passes.gradients import TwoPasses
from fusewright.runtime.executable import Arguments, Executable
from fusewright.runtime.naming import mark_as_backward


class Differentiable:
    """For one choice of the inputs that need a gradient."""

    def __init__(
        self, graph: Graph, inputs: Sequence[int], executable_for: Callable[..., Executable]
    ) -> None:
        self.split = TwoPasses(graph, inputs)
        self._count = len(graph.outputs)
        self._inputs = len(graph.inputs)
        self._executable_for = executable_for
        self._forward = executable_for(self.split.forward)
        self._backward: dict[tuple[int, ...], tuple[Executable, tuple[int, ...]]] = {}
        self.writes_gradient = [
            graph.inputs.index(m.target) for m in graph.mutations if m.value in self.split.varying
        ]
        """Inputs whose new contents depend on something that needs a gradient."""

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        return list(_ProgramFunction.apply(self, *arguments))  # type: ignore[no-untyped-call]

    def forward(self, context: Any, arguments: Sequence[Any]) -> tuple[Any, ...]:
        results = self._forward([*arguments])
        outputs, saved = results[: self._count], results[self._count :]
        # Autograd notices a change to a saved argument, but not to another view of saved memory.
        exposed = {_memory(x) for x in (*outputs, *arguments) if isinstance(x, Tensor)}
        given = set(map(id, arguments))
        context.save_for_backward(
            *(
                x if id(x) in given or _memory(x) not in exposed else x.clone()
                for x in saved
                if isinstance(x, Tensor)
            )
        )
        context.numbers = [None if isinstance(x, Tensor) else x for x in saved]
        context.set_materialize_grads(False)
        varying = set(self.split.outputs)
        outputs = [
            x.detach() if id(x) in given and i not in varying and isinstance(x, Tensor) else x
            for i, x in enumerate(outputs)
        ]
        context.mark_non_differentiable(
            *(x for i, x in enumerate(outputs) if i not in varying and isinstance(x, Tensor))
        )
        return tuple(outputs)

    def backward(self, context: Any, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        if torch.is_grad_enabled():
            raise GradientError(
                "a program's gradient cannot be differentiated through create_graph",
                hint="program.backward() is a program, and can itself be differentiated",
            )
        outputs = tuple(i for i in self.split.outputs if grads[i] is not None)
        if outputs not in self._backward:
            backward = self.split.backward(outputs)
            mark_as_backward(backward.graph)
            self._backward[outputs] = (
                self._executable_for(backward.graph, arguments=Arguments.SAVED),
                backward.inputs,
            )
        executable, positions = self._backward[outputs]
        tensors = iter(context.saved_tensors)
        saved = [next(tensors) if number is None else number for number in context.numbers]
        found = dict(
            zip(positions, executable([*saved, *(grads[i] for i in outputs)]), strict=True)
        )
        return [found.get(position) for position in range(self._inputs)]


def _memory(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


class _ProgramFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Differentiable, *arguments: Any) -> tuple[Any, ...]:
        ctx.program = program
        return program.forward(ctx, arguments)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.program.backward(ctx, grads)
