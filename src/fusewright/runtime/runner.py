"""Runs a graph on arguments that no one else has checked."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright import ops
from fusewright.errors import InputError
from fusewright.ir.graph import HOST, Graph
from fusewright.ir.layout import is_dense
from fusewright.ir.symbolic import Symbol, evaluate
from fusewright.ops.binding import solve
from fusewright.ops.boundary import with_strides
from fusewright.runtime.guards import check_arguments, is_plain
from fusewright.runtime.overlap import overlap
from fusewright.runtime.plan import Plan
from fusewright.runtime.routes import Routes

_ASSUMED = "a program keeps the dtypes and devices it was made for, and any size that was 0 or 1"


class Runner:
    """`inspect` is shown each new plan, with its first arguments, before it runs."""

    def __init__(
        self,
        graph: Graph,
        *,
        fixed_layout: bool = False,
        inspect: Callable[[Plan, Sequence[Any]], None] | None = None,
    ) -> None:
        self.graph = graph
        self.routes = Routes(graph)
        self._fixed_layout = fixed_layout
        self._inspect = inspect
        self._used: set[Plan] = set()
        self.written = graph.written

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        if not self._used:
            arguments = self.fitted(arguments)  # Nothing is compiled for arguments that do not fit.
        elif self.written:
            self._refuse_overlap(arguments)
        plan = self.routes.current()
        if plan not in self._used:
            if self._inspect is not None:
                self._inspect(plan, self.fitted(arguments))
            self._used.add(plan)
        results = plan.try_run(*arguments)
        return plan(*self.fitted(arguments)) if results is None else results

    def fitted(self, arguments: Sequence[Any]) -> list[Any]:
        """The arguments in the layouts that the graph takes. Raises if they do not fit it."""
        fitted = list(arguments) if self._fixed_layout else self._laid_out(arguments)
        self.sizes(fitted)
        if self.written:
            self._refuse_overlap(fitted)
        return fitted

    def sizes(self, arguments: Sequence[Any]) -> dict[Symbol, int]:
        try:
            sizes = check_arguments(self.graph, arguments)
        except InputError as error:
            hint = f"{_ASSUMED}. Other sizes may vary if it is traced with dynamic=True"
            raise InputError(str(error), hint=hint) from None
        for node in self.graph.effects:
            if isinstance(node.op, ops.Require) and node.symbols <= sizes.keys():
                node.op.substituted(sizes).reference()
        return sizes

    def _laid_out(self, arguments: Sequence[Any]) -> list[Any]:
        given = dict(zip(self.graph.inputs, arguments, strict=False))
        tensors = {value: x for value, x in given.items() if value.device != HOST}
        if len(arguments) != len(self.graph.inputs) or not all(
            isinstance(x, Tensor) and x.layout is torch.strided and x.ndim == value.rank
            for value, x in tensors.items()
        ):
            return list(arguments)
        with contextlib.suppress(TypeError, ValueError):  # `sizes` says what is wrong.
            sizes = solve([value.node for value in self.graph.inputs], given)
            for position, value in enumerate(self.graph.inputs):
                op = value.node.op
                if value in tensors and position not in self.written and isinstance(op, ops.Input):
                    x, strides = (
                        given[value].resolve_neg(),
                        tuple(evaluate(n, sizes) for n in op.strides),
                    )
                    if is_plain(x) and is_dense(tuple(x.shape), strides):
                        given[value] = with_strides(x, strides)
        return list(given.values())

    def _refuse_overlap(self, arguments: Sequence[Any]) -> None:
        """The graph is for separate tensors: a write would not be seen through the other one."""
        tensors = [(i, x) for i, x in enumerate(arguments) if isinstance(x, Tensor) and is_plain(x)]
        sharing: dict[int, list[tuple[int, Tensor]]] = {}
        for position, x in tensors:
            sharing.setdefault(x.untyped_storage().data_ptr(), []).append((position, x))
        for group in sharing.values():
            for (i, a), (j, b) in itertools.permutations(group, 2):
                if i in self.written and overlap(a, b):
                    first, second = (
                        getattr(self.graph.inputs[k].node.op, "label", k) for k in (i, j)
                    )
                    raise InputError(f"{first} is written, and shares memory with {second}")
