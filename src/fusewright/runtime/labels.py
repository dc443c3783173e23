"""Puts the user's names and lines into the kernels of a plan, and keeps those lines current."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from fusewright.ir.graph import Source
from fusewright.ir.scalar import Fault
from fusewright.kernel.form import Kernel
from fusewright.loops.form import Label
from fusewright.runtime.instructions import CallLibrary, LaunchKernel, PlanInstruction, Work
from fusewright.runtime.kernels import runner_for

Place: TypeAlias = tuple[str, int, str]
"""A file, a line and the path of a module."""
MOST_LOOKUPS = 4


def labelled(instructions: Iterable[PlanInstruction]) -> list[PlanInstruction]:
    """Equal kernels share one label, so they still compile once. The first gives the name."""
    listed = list(instructions)
    equal: dict[Kernel, list[LaunchKernel]] = {}
    for x in listed:
        if isinstance(x, LaunchKernel):
            equal.setdefault(x.runner.kernel, []).append(x)
    labels = {kernel: _label(launches) for kernel, launches in equal.items()}

    def with_label(launch: LaunchKernel) -> LaunchKernel:
        runner, label = launch.runner, labels[launch.runner.kernel]
        if runner.backend.target.labels_kernels:
            runner = runner_for(runner.kernel, runner.backend, label)
        return replace(launch, runner=runner, name=label.name)

    return [with_label(x) if isinstance(x, LaunchKernel) else x for x in listed]


def relocated(
    instructions: Sequence[PlanInstruction], moves: Mapping[Place, Place]
) -> list[PlanInstruction]:
    """For a cached plan, whose program has since moved to other lines."""

    def with_lines(step: Work) -> Work:
        if isinstance(step, CallLibrary):
            return replace(step, source=moved(step.source, moves))
        checks = (replace(x, source=moved(x.source, moves)) for x in step.checks)
        return replace(step, checks=tuple(checks))

    return labelled(with_lines(x) if isinstance(x, Work) else x for x in instructions)


def place_of(source: Source) -> Place:
    return source.file, source.line, source.module


def moved(source: Source | None, moves: Mapping[Place, Place]) -> Source | None:
    if source is None or place_of(source) not in moves:
        return source
    file, line, module = moves[place_of(source)]
    return replace(source, file=file, line=line, module=module)


def _line_of(source: Source | None) -> str:
    """A source with no call comes from a saved program, whose text must not reach a kernel."""
    if source is None:
        return ""
    return f" at {os.path.basename(source.file) + ':' if source.call else 'line '}{source.line}"


def _label(launches: Sequence[LaunchKernel]) -> Label:
    places = dict.fromkeys(
        x.call + _line_of(x.source)
        for launch in launches
        for x in launch.checks
        if x.fault is Fault.INDEX_OUT_OF_RANGE
    )
    text = " or ".join([*places][:MOST_LOOKUPS] + ["elsewhere"] * (len(places) > MOST_LOOKUPS))
    # The text goes into a string literal of the kernel, and a file can have any name.
    return Label(launches[0].name, re.sub(r"[^\w .:-]", "_", text, flags=re.ASCII))
