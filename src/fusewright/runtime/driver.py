"""The way from a graph to a plan."""

from __future__ import annotations

from functools import partial

from fusewright.fusion.pipeline import fuse_graph
from fusewright.ir.graph import Graph, located
from fusewright.ops.binding import argument_symbols
from fusewright.passes.pipeline import optimize
from fusewright.runtime.backends import Backends, backend_for, targets_of
from fusewright.runtime.flex.loop import with_loop
from fusewright.runtime.instructions import CallLibrary, LaunchKernel
from fusewright.runtime.kernels import compiling, precompile
from fusewright.runtime.labels import labelled
from fusewright.runtime.plan import Plan
from fusewright.runtime.planning import PlanBuilder


def compile_graph(graph: Graph, backends: Backends = backend_for) -> Plan:
    """`backends` may give another back end for a device: one with a hand schedule, say."""
    with compiling:
        return compile_primitives(optimize(graph, targets_of(backends)), backends)


def compile_primitives(graph: Graph, backends: Backends = backend_for) -> Plan:
    """As `compile_graph`, for a graph that has already been through the passes."""
    fused = fuse_graph(graph, targets_of(backends))
    inner = partial(compile_graph, backends=backends)
    instructions = []
    for x in labelled(PlanBuilder(fused, backends).instructions()):
        # The kernels of a loop are named after the call that it stands for.
        with located(x.node.source if isinstance(x, CallLibrary) else None):
            instructions.append(with_loop(x, inner))
    # The first call is likely to have the hinted sizes. Sizes that data decide are left out.
    known = set(argument_symbols(graph))
    precompile(
        (x.runner, tuple(size.hint for size in x.sizes))
        for x in instructions
        if isinstance(x, LaunchKernel) and known.issuperset(x.sizes)
    )
    return Plan(instructions, backends, fused)
