"""A report of what runs: generated kernels, library calls, fallbacks and graph breaks."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from fusewright.debug import text
from fusewright.debug.communication import CollectiveReport, collective_report
from fusewright.debug.page import render
from fusewright.debug.steps import (
    Run,
    StepReport,
    fallback_reason,
    kind_of,
    modules_of,
    slowest_first,
    sources_of,
)
from fusewright.export.atomic import write_text
from fusewright.ir.graph import Source
from fusewright.ops.binding import solve
from fusewright.runtime.descriptions import KernelDescription
from fusewright.runtime.naming import Namer
from fusewright.runtime.plan import Plan


@dataclass(frozen=True)
class KernelReport:
    ops: list[str]
    """The primitives that the kernel computes, in program order."""
    schedule: str = field(repr=False)
    source: str = field(repr=False)
    """The CUDA C++ or LLVM IR."""
    bytes_moved: int
    launches: int
    locations: list[Source] = field(repr=False)
    """The user's lines, each with the op that the front end saw there."""
    refusals: list[str] = field(repr=False)
    """Why its neighbours were not fused into it."""
    name: str
    """Profilers show it after `fusewright_`."""
    calls: list[str]
    """The functions and small modules that the user wrote, in program order."""
    modules: list[str]


@dataclass(frozen=True)
class CallReport:
    op: str
    reason: str
    """Why PyTorch runs it."""
    location: Source | None


@dataclass(frozen=True)
class GraphBreak:
    """A place where Dynamo ended a graph and went back to Python. Nothing fuses across it."""

    reason: str
    location: Source | None


@dataclass
class Report:
    """Each list is in the order of execution, with an entry each time that something runs."""

    kernels: list[KernelReport] = field(default_factory=list)
    library_calls: list[CallReport] = field(default_factory=list)
    """Work that belongs in a library, such as matrix products."""
    fallbacks: list[CallReport] = field(default_factory=list)
    """Work that a kernel could do, but that PyTorch runs."""
    collectives: list[CollectiveReport] = field(default_factory=list)
    graph_breaks: list[GraphBreak] = field(default_factory=list)
    """Each once, however often it was passed."""
    runs: dict[Plan, Run] = field(default_factory=dict, repr=False, compare=False)
    """The first run of each plan, whose arguments are kept so that it can be timed."""

    def observe(self, plan: Plan, arguments: Sequence[Any]) -> None:
        """Append a run that is about to start. Its arguments need not pass the plan's guards."""
        given = dict(zip(plan.graph.inputs, arguments, strict=True))
        described = plan.describe_sizes(solve([value.node for value in given], given))
        namer = Namer(plan.graph)
        self.kernels += (
            _kernel_report(kernel, namer) for kernel in described.kernels + described.in_loops
        )
        for node in described.calls:
            kind = kind_of(node)
            if kind and (collective := collective_report(node, described.sizes)):
                self.collectives.append(collective)
            elif kind:
                calls = self.fallbacks if kind == "fallback" else self.library_calls
                reason = fallback_reason(node) or "it belongs in a library"
                calls.append(CallReport(node.op.name, reason, node.source))
        if plan not in self.runs:
            self.runs[plan] = Run.of(plan, arguments)
        self.runs[plan].count += 1

    @property
    def steps(self) -> list[StepReport]:
        """Kernels and calls, the slowest first. They are timed when this is first read.

        If a graph communicates, or runs the user's own code for its effects, nothing is run again.
        The steps then have no times, and those that move the most bytes come first.
        """
        timed = all(run.is_repeatable for run in self.runs.values())
        return [step for _, step in slowest_first(self.runs.values(), timed=timed)]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Time each step, and write one self-contained HTML page."""
        breaks = [(x.reason, x.location) for x in self.graph_breaks]
        write_text(path, render(list(self.runs.values()), breaks))

    def __str__(self) -> str:
        steps = list(map(text.step_cells, self.steps))
        fallbacks = Counter((c.op, c.reason, text.places([c.location])) for c in self.fallbacks)
        collectives = Counter((c.op, f"{c.bytes:,}") for c in self.collectives)
        summary = (
            f"kernels: {len(self.kernels)}, moving {sum(k.bytes_moved for k in self.kernels):,} "
            f"bytes; library calls: {len(self.library_calls)}; fallbacks: {len(self.fallbacks)}; "
            f"graphs: {len(self.runs)}; graph breaks: {len(self.graph_breaks)}"
        )
        tables: dict[tuple[str, ...], Sequence[Sequence[str]]] = {
            tuple(steps[0] if steps else ()): [list(cells.values()) for cells in steps],
            ("Fallback", "Reason", "From", "Runs"): [(*x, f"{n}") for x, n in fallbacks.items()],
            ("Collective", "Bytes", "Runs"): [(*x, f"{n}") for x, n in collectives.items()],
            ("Graph break", "From"): [
                (x.reason, text.places([x.location])) for x in self.graph_breaks
            ],
        }
        return text.as_text(summary, tables)

    __repr__ = __str__


def _kernel_report(kernel: KernelDescription, namer: Namer) -> KernelReport:
    nodes = sorted(kernel.nodes, key=lambda node: node.serial)
    return KernelReport(
        [node.op.name for node in nodes],
        kernel.schedule,
        kernel.source,
        kernel.bytes_moved,
        kernel.launches,
        sources_of(nodes),
        list(kernel.refusals),
        kernel.name,
        namer.calls(nodes),
        modules_of(nodes),
    )
