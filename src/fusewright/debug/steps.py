"""The steps of the plans that ran, in the user's terms, with their times and their limits."""

from __future__ import annotations

import re
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias

from torch import Tensor

from fusewright import ops
from fusewright.debug import timing
from fusewright.debug.communication import collective_report, is_wait
from fusewright.debug.stepping import spared
from fusewright.debug.work import Effort, effort_of
from fusewright.export.bundle import main_device
from fusewright.ir.graph import HOST, Node, Source
from fusewright.ir.symbolic import Symbol
from fusewright.ops.binding import solve
from fusewright.ops.tiled_attention import TiledAttention
from fusewright.runtime.flex.loop import FlexLoop
from fusewright.runtime.instructions import LaunchKernel, Work
from fusewright.runtime.naming import call_of, working_nodes
from fusewright.runtime.overrides import Handled
from fusewright.runtime.plan import Plan

Kind: TypeAlias = Literal["kernel", "library call", "fallback", "collective"]


@dataclass(frozen=True)
class StepReport:
    """One step, or the same step of equal layers. The figures are sums over its runs."""

    name: str
    kind: Kind
    runs: int
    bytes_moved: int
    flops: int
    modules: list[str]
    locations: list[Source] = field(repr=False)
    seconds: float | None = None
    time_share: float | None = None
    """Its part of the time of all steps."""
    limit: Literal["memory", "arithmetic"] | None = None
    """Which of the two takes longer at the device's best rates."""
    limit_share: float | None = None
    """The time that this limit allows, as a part of the time that it took."""


@dataclass(eq=False)
class Run:
    """A plan, and arguments on which it can be timed later."""

    plan: Plan
    arguments: Sequence[Any]
    count: int = 0

    @classmethod
    def of(cls, plan: Plan, arguments: Sequence[Any]) -> Run:
        kept = spared(plan.graph, arguments)
        return cls(plan, [x.detach() if isinstance(x, Tensor) else x for x in kept])

    @cached_property
    def sizes(self) -> dict[Symbol, int]:
        given = dict(zip(self.plan.graph.inputs, self.arguments, strict=True))
        return solve([value.node for value in given], given)

    @cached_property
    def seconds(self) -> list[float]:
        return timing.step_seconds(self.plan, self.arguments)

    @property
    def is_repeatable(self) -> bool:
        """Whether it can run again unnoticed, by other processes and by the user's own code."""
        calls = (step.node for step in self.plan.steps if not isinstance(step, LaunchKernel))
        return not any(map(_is_noticed, calls))

    def steps(self, *, timed: bool) -> list[tuple[Work, StepReport]]:
        """One run of each, in order. Waits and arithmetic on Python numbers are left out."""
        found = []
        for number, step in enumerate(self.plan.steps):
            if isinstance(step, LaunchKernel):
                name, kind, nodes = step.name, "kernel", step.segment.nodes
            elif call_kind := kind_of(step.node):
                name, kind, nodes = call_name(step.node), call_kind, [step.node]
            else:
                continue
            effort = effort_of(step, self.plan.fused.placement, self.sizes)
            places = modules_of(nodes), sources_of(working_nodes(nodes))
            report = StepReport(name, kind, 1, effort.bytes, effort.flops, *places)  # type: ignore[arg-type]
            found.append((step, self._timed(report, effort, number) if timed else report))
        return found

    def _timed(self, report: StepReport, effort: Effort, number: int) -> StepReport:
        seconds, device = self.seconds[number], main_device(self.plan.graph)
        # The rate of the network is not measured, and tiled attention's work depends on its mask.
        step = self.plan.steps[number]
        op = step.segment.nodes[0].op if isinstance(step, LaunchKernel) else step.op
        if report.kind == "collective" or isinstance(op, FlexLoop | TiledAttention):
            return replace(report, seconds=seconds)
        memory = effort.bytes / timing.copy_rate(device)
        is_counted = effort.flops and effort.dtype in timing.PRODUCT_DTYPES
        arithmetic = effort.flops / timing.product_rate(device, effort.dtype) if is_counted else 0
        return replace(
            report,
            seconds=seconds,
            limit="arithmetic" if arithmetic > memory else "memory",
            limit_share=max(memory, arithmetic) / max(seconds, 1e-9),
        )


def slowest_first(runs: Collection[Run], *, timed: bool) -> list[tuple[Work, StepReport]]:
    """Each with its first instruction. Steps that are not timed go by the bytes that they move."""
    alike: dict[Hashable, list[tuple[Work, StepReport]]] = {}
    sources = [node.source for run in runs for node in run.plan.graph.nodes if node.source]
    blocks = {x.module if x.layer else x.module.rpartition(".")[0] for x in sources}
    for run in runs:
        for step, x in run.steps(timed=timed):
            modules = tuple(_in_any_layer(module, module in blocks) for module in x.modules)
            key = x.name, x.kind, x.bytes_moved, x.flops, modules, *x.locations
            alike.setdefault(key, []).extend([(step, x)] * run.count)
    merged = [(group[0][0], _merged([x for _, x in group])) for group in alike.values()]
    if not timed:
        return sorted(merged, key=lambda pair: -pair[1].bytes_moved)
    total = sum(x.seconds or 0 for _, x in merged) or 1
    shared = [(step, replace(x, time_share=(x.seconds or 0) / total)) for step, x in merged]
    return sorted(shared, key=lambda pair: -(pair[1].seconds or 0))


def _merged(group: Sequence[StepReport]) -> StepReport:
    first, count = group[0], len(group)
    columns = zip(*(x.modules for x in group), strict=True)
    modules = map(_common_path, columns)
    sums = replace(
        first,
        runs=count,
        bytes_moved=first.bytes_moved * count,
        flops=first.flops * count,
        modules=list(dict.fromkeys(modules)),
    )
    if first.seconds is None:
        return sums
    seconds = sum(x.seconds or 0 for x in group)
    share = first.limit_share and first.limit_share * first.seconds * count / max(seconds, 1e-9)
    return replace(sums, seconds=seconds, limit_share=share)


def _in_any_layer(module: str, is_block: bool) -> str:
    """The last number of one of PyTorch's layers is a place in a `Sequential`, and so counts."""
    return re.sub(r"\b\d+\b" if is_block else r"\b\d+(?=\.)", "*", module)


def _common_path(modules: Sequence[str]) -> str:
    parts = zip(*(module.split(".") for module in modules), strict=True)
    return ".".join(x[0] if len(set(x)) == 1 else "*" for x in parts)


def kind_of(node: Node) -> Kind | None:
    if is_wait(node) or all(x.device == HOST for x in (*node.operands, *node.results)):
        return None
    if collective_report(node, {}):
        return "collective"
    return "library call" if fallback_reason(node) is None else "fallback"


def fallback_reason(node: Node) -> str | None:
    if isinstance(node.op, ops.LibraryCall):
        return node.op.fallback_reason
    if isinstance(node.op, ops.Materialize):
        return None
    return f"kernels do not handle {node.results[0].type}"


def call_name(node: Node) -> str:
    name = call_of(node)
    is_backward = node.source and node.source.is_backward and not name.endswith("backward")
    return f"{name}_backward" if is_backward else name


def modules_of(nodes: Sequence[Node]) -> list[str]:
    """One that holds another of them is left out."""
    paths = dict.fromkeys(node.source.module for node in working_nodes(nodes) if node.source)
    return [x for x in paths if x and not any(other.startswith(f"{x}.") for other in paths)]


def sources_of(nodes: Sequence[Node]) -> list[Source]:
    """A constant is shared by all who use its value, so its line counts only on its own."""
    working = [node for node in nodes if not isinstance(node.op, ops.Full)] or nodes
    return list(dict.fromkeys(node.source for node in working if node.source is not None))


def _is_noticed(node: Node) -> bool:
    op = ops.as_run(node.op)
    is_foreign = isinstance(op, ops.TorchCall) and not op.name.startswith("aten.")
    kind = kind_of(node)
    return kind == "collective" or isinstance(op, Handled) or (is_foreign and not op.is_pure)
