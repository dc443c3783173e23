"""Keeps what a graph derives from its weights alone, and makes it again when a weight changes."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from fusewright import ops, torch_private
from fusewright.fusion.placement import place
from fusewright.ir.graph import MAIN_MEMORY, Graph, Node, TensorType, Value
from fusewright.ir.layout import Shape
from fusewright.ir.rewrite import rewrite_with_origin
from fusewright.ir.target import Targets
from fusewright.passes.derived import Derived
from fusewright.passes.packing import pack_convolutions
from fusewright.passes.pipeline import optimize
from fusewright.runtime.backends import backend_for, targets_of
from fusewright.runtime.driver import compile_primitives
from fusewright.runtime.kernels import compiling
from fusewright.runtime.plan import Plan

SMALL_BYTES = 1 << 16
"""A larger value is kept only if it is no larger than its weights, so a quantised one stays so."""

_optimizer_steps = 0


@register_optimizer_step_post_hook
def _count_step(*_: object) -> None:
    """PyTorch's fused optimisers write weights without changing their versions."""
    global _optimizer_steps
    _optimizer_steps += 1


def compile_frozen(graph: Graph, weights: Collection[int]) -> Plan:
    """`weights` are the positions of the inputs that seldom change."""
    # The contents of vectors are compared at each call, which on a GPU would have to wait.
    fixed = {n for n in weights if (x := graph.inputs[n]).rank > 1 or x.device == MAIN_MEMORY}
    targets, fixed = targets_of(backend_for), fixed - set(graph.written)
    with compiling:
        graph = pack_convolutions(optimize(graph, targets), fixed, targets)
        derived = Derived(graph, fixed)
        if not (kept := _worth_keeping(graph, derived, targets)):
            return compile_primitives(graph)
        sources = [x for x in graph.inputs if any(x in derived.sources[y] for y in kept)]
        plan = compile_primitives(Graph(tuple(sources), tuple(kept)))
        strides = tuple(plan.fused.placement.windows[value].strides for value in kept)
        op = FrozenValues(plan, tuple(value.type for value in kept), strides)
        return compile_primitives(_reading(graph, op, sources, kept))


def _worth_keeping(graph: Graph, derived: Derived, targets: Targets) -> list[Value]:
    """The last derived values that are neither views of a weight nor much larger than it."""
    placement = place(graph, targets)

    def is_kept(value: Value) -> bool:
        op, window = value.node.op, placement.windows.get(value)
        owner = window and placement.allocations[window.buffer].value
        is_view = isinstance(op, ops.View) and not isinstance(op, ops.Materialize)
        limit = max(sum(x.type.typical_bytes for x in derived.sources[value]), SMALL_BYTES)
        return not is_view and owner not in graph.inputs and value.type.typical_bytes <= limit

    pending = [x for node in graph.nodes if not derived.makes(node) for x in node.operands]
    seen: dict[Value, bool] = {}
    while pending:
        if (value := pending.pop()) not in seen and derived.sources.get(value):
            seen[value] = is_kept(value)
            pending += () if seen[value] else value.node.operands
    return sorted((x for x in seen if seen[x]), key=lambda x: (x.node.serial, x.position))


def _reading(graph: Graph, op: FrozenValues, sources: list[Value], kept: list[Value]) -> Graph:
    inputs: dict[Value, Value] = {}
    frozen: dict[Value, Value] = {}
    wanted = set(kept)

    def rule(node: Node, origin: Node) -> Sequence[Value] | None:
        if isinstance(node.op, ops.Input):
            inputs[origin.results[0]] = node.results[0]
        if not frozen and wanted.intersection(origin.results):
            frozen.update(zip(kept, op.results(*(inputs[x] for x in sources)), strict=True))
        return [frozen.get(old, new) for old, new in zip(origin.results, node.results, strict=True)]

    return rewrite_with_origin(graph, rule)


def _contents_of_vectors(weights: Sequence[Tensor]) -> list[bytes]:
    """Scalars count too. Each dtype is joined apart, since promotion may round or be refused."""
    groups: dict[torch.dtype, list[Tensor]] = defaultdict(list)
    for x in weights:
        if x.ndim <= 1:
            groups[x.dtype].append(x if x.ndim else x[None])
    return [torch.cat(x).detach().view(torch.uint8).numpy().tobytes() for x in groups.values()]


@dataclass(frozen=True)
class _FrozenEntry:
    stamp: object
    values: list[Any]
    watchers: list[weakref.ref[Any]]


@dataclass(frozen=True, eq=False)
class FrozenValues(ops.LibraryCall):
    """The results of `plan` on some weights. Modules that share a graph each have their own."""

    is_internal = True
    plan: Plan = field(repr=False)
    types: tuple[TensorType, ...]
    strides: tuple[Shape, ...]
    _kept: dict[tuple[int, ...], _FrozenEntry] = field(default_factory=dict, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """A stored plan must not hold the values of this process's weights."""
        return type(self), (self.plan, self.types, self.strides)

    @property
    def may_alias(self) -> bool:
        """The results outlive the call, so no kernel may reuse their memory."""
        return True

    def infer(self, *_: TensorType) -> tuple[TensorType, ...]:
        return self.types

    def result_strides(self, results: Sequence[TensorType]) -> tuple[Shape, ...]:
        return self.strides

    def reference(self, *weights: Tensor) -> Any:
        owners = [*weights, *(x.untyped_storage() for x in weights)]
        key, versions = tuple(map(id, owners)), list(map(torch_private.version_of, weights))
        # A batch norm writes its running statistics without changing their versions.
        contents = _contents_of_vectors(weights)
        stamp = _optimizer_steps, versions, [x.data_ptr() for x in weights], contents
        kept, cache = self._kept.get(key), self._kept
        if kept is None or kept.stamp != stamp or None in versions:
            watchers = [weakref.ref(x, lambda _: cache.pop(key, None)) for x in owners]
            with torch_private.real_tensors():
                kept = cache[key] = _FrozenEntry(stamp, self.plan.run(*weights), watchers)
        return kept.values if len(kept.values) > 1 else kept.values[0]
