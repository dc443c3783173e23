"""Writes a graph or a plan as bytes, and reads it back with no lowering or scheduling.

The bytes are a pickle for this release alone, so they must come from a place as trusted as the
code. Programs that users save have a format of their own, which holds no code.
"""

from __future__ import annotations

import dataclasses
import io
import operator
import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fusewright import ops, torch_private
from fusewright.ir.graph import Graph, Mutation, Node, Value
from fusewright.ir.interning import Interned
from fusewright.ir.scalar import Combiner
from fusewright.ir.symbolic import Sym
from fusewright.ops import combiners
from fusewright.runtime.backends import Backends, backend_for
from fusewright.runtime.instructions import CallLibrary, LaunchKernel
from fusewright.runtime.kernels import KernelRunner, compiling, load_variants, runner_for
from fusewright.runtime.plan import Plan
from fusewright.schedule.builder import Schedule

_FOR_REPORTS = ("segment", "node")


def dump_graph(graph: Graph) -> bytes:
    _Pickler(file := io.BytesIO()).dump(graph)
    return file.getvalue()


def load_graph(data: bytes) -> Graph:
    graph: Graph = pickle.loads(data)
    return graph


def dump_plan(plan: Plan) -> bytes:
    """The plan as bytes, with the source of each kernel variant that has been built so far."""
    launches = (x for x in plan.steps if isinstance(x, LaunchKernel))
    runners = {id(x.runner): (x.runner, x.device) for x in launches}
    # Nodes go operands first, so that a long chain of them does not recurse.
    kernels = [
        (
            [part.nodes for part in runner.kernel.parts],
            runner.kernel,
            device,
            runner.label,
            [x.variant for x in runner.variants],
        )
        for runner, device in runners.values()
    ]
    pickler = _Pickler(file := io.BytesIO())
    pickler.numbers = {key: number for number, key in enumerate(runners)}
    pickler.dump(kernels)
    pickler.dump(plan.instructions)
    return file.getvalue()


def load_plan(data: bytes, backends: Backends = backend_for) -> Plan:
    unpickler, missing = _Unpickler(io.BytesIO(data)), []
    with compiling:
        unpickler.runners = []
        for _, kernel, device, label, variants in unpickler.load():
            unpickler.runners.append(runner := runner_for(kernel, backends(device), label))
            missing += [] if runner.variants else [(runner, variant) for variant in variants]
        load_variants(missing, any(runner.backend.compiles_in_parallel for runner, _ in missing))
        return Plan(unpickler.load(), backends)


class _Pickler(pickle.Pickler):
    numbers: dict[int, int]

    def persistent_id(self, obj: object) -> int | None:
        return self.numbers[id(obj)] if isinstance(obj, KernelRunner) else None

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(type(obj), Interned):
            return type(obj), obj.interned_by
        if type(obj) is Sym:
            return Sym, (obj.terms,)  # Its cached hash holds only in this process.
        if isinstance(obj, Graph):
            return _graph, _flattened(obj)
        if isinstance(obj, LaunchKernel | CallLibrary):
            fields = (field.name for field in dataclasses.fields(obj))
            return type(obj), tuple(None if x in _FOR_REPORTS else getattr(obj, x) for x in fields)
        if isinstance(obj, Plan):
            return load_plan, (dump_plan(obj),)
        # A pickled module is traced again when it is read, which may give another graph.
        if isinstance(obj, Node | Value | fx.GraphModule):
            raise pickle.PicklingError(f"a call holds a {type(obj).__name__}")
        if isinstance(obj, Schedule):
            return str, (str(obj),)
        if isinstance(obj, ops.Function | Combiner):
            return _declared, (isinstance(obj, Combiner), obj.name)
        if torch_private.is_operator(obj):
            return _operator, (str(obj),)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    runners: list[KernelRunner]

    def persistent_load(self, pid: int) -> KernelRunner:
        return self.runners[pid]


def _flattened(graph: Graph) -> tuple[Any, ...]:
    """Values go by number, so that a long chain of nodes does not recurse."""
    values = (value for node in graph.nodes for value in node.results)
    number = {value: i for i, value in enumerate(values)}.__getitem__
    nodes = [
        (x.op, [*map(number, x.operands)], [value.type for value in x.results], x.source)
        for x in graph.nodes
    ]
    return (
        nodes,
        [*map(number, graph.inputs)],
        [*map(number, graph.outputs)],
        [(number(write.target), number(write.value)) for write in graph.mutations],
        [number(node.results[0]) for node in graph.effects],
    )


def _graph(
    nodes: Sequence[Any],
    inputs: Sequence[int],
    outputs: Sequence[int],
    mutations: Sequence[tuple[int, int]],
    effects: Sequence[int],
) -> Graph:
    values: list[Value] = []
    for op, operands, types, source in nodes:
        node = Node(op, [values[i] for i in operands], types)
        node.source = source
        values += node.results
    return Graph(
        tuple(values[i] for i in inputs),
        tuple(values[i] for i in outputs),
        tuple(Mutation(values[target], values[value]) for target, value in mutations),
        tuple(values[i].node for i in effects),
    )


def _declared(is_combiner: bool, name: str) -> object:
    return {x.name: x for x in combiners.ALL}[name] if is_combiner else ops.FUNCTIONS[name]


def _operator(name: str) -> object:
    return operator.attrgetter(name)(torch.ops)
