"""What a plan runs at given sizes, for reports."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fusewright.ir.graph import Node
from fusewright.ir.scalar import Memory
from fusewright.ir.symbolic import Symbol, evaluate, extent_of
from fusewright.kernel.form import Access, Kernel, Store
from fusewright.runtime.flex.loop import FlexLoop
from fusewright.runtime.instructions import CallLibrary, LaunchKernel, Work


@dataclass(frozen=True)
class KernelDescription:
    name: str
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
    in_loops: list[KernelDescription]
    """Kernels that one of the calls launches for each tile, at a tile's typical size."""


def describe(steps: Sequence[Work], sizes: dict[Symbol, int]) -> Description:
    loops = [x.op for x in steps if isinstance(x, CallLibrary) and isinstance(x.op, FlexLoop)]
    return Description(
        [_describe(step, sizes) for step in steps if isinstance(step, LaunchKernel)],
        [step.node for step in steps if not isinstance(step, LaunchKernel)],
        sizes,
        [kernel for loop in loops for kernel in describe(loop.plan.steps, {}).kernels],
    )


def _describe(step: LaunchKernel, known: dict[Symbol, int]) -> KernelDescription:
    kernel, known = step.runner.kernel, step.kernel_sizes(known)
    compiled = step.runner.variant(tuple(known[s] for s in kernel.symbols), {})
    launches = compiled.variant.launches
    return KernelDescription(
        step.name,
        step.segment.nodes,
        "\n\n".join(str(schedule) for launch in launches for schedule in launch.schedules),
        "\n".join(launch.source for launch in launches),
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
            counts[key] = counts.get(key, 0) + value(extent_of(access.axes))
    return sum(min(n, value(b.size)) * int(b.dtype.itemsize) for (b, _), n in counts.items())
