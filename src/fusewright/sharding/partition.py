"""The SPMD partitioner: builds one rank's graph, of ops on shards and collectives."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from fusewright import ops
from fusewright.errors import CompilerError
from fusewright.ir.graph import HOST, Graph, Mutation, Node, Value, located
from fusewright.ir.layout import strides_like
from fusewright.ir.rewrite import rewrite
from fusewright.ops.collectives import Transport
from fusewright.passes.composites import expand_composites
from fusewright.passes.simplify import simplify
from fusewright.sharding.annotations import Annotation, Chunk, Overlapped, Sharded, require_fit
from fusewright.sharding.lookups import index_locally
from fusewright.sharding.merging import merged_moments
from fusewright.sharding.mesh import Mesh, ShardingSpec
from fusewright.sharding.propagation import Propagation, Strategy
from fusewright.sharding.resharding import LocalShard, Resharder, shard_type
from fusewright.sharding.shards import zeros
from fusewright.sharding.streams import chunk_products


@dataclass(frozen=True)
class Partition:
    graph: Graph
    """Takes and returns this rank's shards. Outside a tensor's mesh, its shard is zeros."""
    outputs: tuple[ShardingSpec, ...]
    groups: tuple[tuple[int, ...], ...]
    """The sets of ranks that communicate, in the same order on every rank."""
    ranks: tuple[int, ...]
    """The ranks of all the meshes in the graph."""


def partition(graph: Graph, inputs: Sequence[ShardingSpec], transport: Transport) -> Partition:
    """The part of `graph` for the rank of `transport`, given how each input is sharded."""
    for value, sharding in zip(graph.inputs, inputs, strict=True):
        require_fit(sharding, value.shape)
    # Equal nodes are merged first: collectives have effects, so no later pass would merge theirs.
    graph = chunk_products(simplify(rewrite(expand_composites(graph), _without_positions)))
    annotated = (node.op.sharding for node in graph.nodes if isinstance(node.op, Sharded))
    meshes = list(dict.fromkeys(x.mesh for x in (*inputs, *annotated) if x.mesh is not None))
    ranks = tuple(sorted({rank for mesh in meshes for rank in mesh.ranks}))
    if meshes:
        # An input that every process has, and that is written, is written on all meshes.
        widest = next((x for x in meshes if len(x.ranks) == len(ranks)), Mesh(ranks, (len(ranks),)))
        written = {mutation.target for mutation in graph.mutations}
        inputs = [
            ShardingSpec.replicated(widest) if x in written and held.mesh is None else held
            for x, held in zip(graph.inputs, inputs, strict=True)
        ]
    return _Partitioner(graph, Propagation(graph, inputs), transport, ranks).result()


def _without_positions(node: Node) -> Sequence[Value] | None:
    """No collective reduces (value, position) pairs, so an argmax becomes two reductions."""
    return node.op.decompose(node) if isinstance(node.op, ops.ArgReduce) else None


class _Partitioner:
    def __init__(
        self, graph: Graph, propagation: Propagation, transport: Transport, ranks: tuple[int, ...]
    ) -> None:
        self._graph, self._propagation, self._ranks = graph, propagation, ranks
        self._rank = transport.rank
        self._resharder = Resharder(transport)
        self._shards: dict[Value, list[LocalShard]] = {}
        """Each sharding in which this rank has a value, kept so that none is sent twice."""
        self._arriving: dict[Value, Callable[[], Value]] = {}

    def result(self) -> Partition:
        graph, sharding = self._graph, self._propagation.sharding
        for node in graph.nodes:
            with located(node.source):
                self._add(node, self._propagation.strategies[node])

        def own(value: Value) -> Value:
            return self._fetch(value, sharding(value))

        targets = {mutation.value: mutation.target for mutation in graph.mutations}
        written = {x: self._fetch(x, sharding(target)) for x, target in targets.items()}
        written = {
            x: new for x, new in written.items() if sharding(targets[x]).includes(self._rank)
        }
        outputs = tuple(
            written[x] if x in written else own(targets.get(x, x)) for x in graph.outputs
        )
        effects = [own(x).node for node in graph.effects for x in node.results[:1]]
        local = Graph(
            tuple(map(own, graph.inputs)),
            outputs,
            tuple(Mutation(own(targets[x]), new) for x, new in written.items()),
            (*effects, *self._resharder.issued),
        )
        shardings = tuple(sharding(targets.get(x, x)) for x in graph.outputs)
        return Partition(local, shardings, tuple(self._resharder.groups), self._ranks)

    def _forms(self, value: Value) -> list[LocalShard]:
        if value in self._arriving:
            arrived = self._arriving.pop(value)()
            self._shards[value] = [
                LocalShard(arrived, value.type, self._propagation.sharding(value))
            ]
        return self._shards[value]

    def _fetch(self, value: Value, target: ShardingSpec) -> Value:
        forms = self._forms(value)
        if forms[0].partial:
            complete = self._propagation.wanted(value) or forms[0].sharding
            forms[0] = LocalShard(self._resharder.reshard(forms[0], complete), value.type, complete)
        for form in forms:
            if form.sharding == target:
                return form.value
        source = next((form for form in forms if form.sharding.covers(target)), forms[0])
        forms.append(LocalShard(self._resharder.reshard(source, target), value.type, target))
        return forms[-1].value

    def _add(self, node: Node, strategy: Strategy) -> None:
        if isinstance(node.op, Overlapped):
            self._arriving[node.results[0]] = self._resharder.deferred(
                self._overlapped(node, strategy)
            )
            return
        operands = [
            self._forms(x)[0].value if strategy.carried else self._fetch(x, sharding)
            for x, sharding in zip(node.operands, strategy.operands, strict=True)
        ]
        if isinstance(node.op, ops.Welford) and strategy.reduced:
            results = self._merged_moments(node.op, strategy, operands[0])
        else:
            results = self._compute(node, strategy, operands)
        if isinstance(node.op, ops.HostScalar) and _is_drawn(node.operands[0]):
            results = [self._shared(results[0], strategy.results[0].mesh)]
        kind = "sum" if strategy.merge in (None, "moments") else strategy.merge
        for value, local, sharding in zip(node.results, results, strategy.results, strict=True):
            if local.shape != shard_type(value.type, sharding).shape:
                raise CompilerError(f"{local} is no part of {value} as {sharding}", at=node.source)
            self._shards[value] = [LocalShard(local, value.type, sharding, strategy.partial, kind)]

    def _compute(self, node: Node, strategy: Strategy, operands: list[Value]) -> Sequence[Value]:
        op, types = node.op, list(map(shard_type, (x.type for x in node.results), strategy.results))
        is_split = any(x.shape != local.shape for x, local in zip(node.results, types, strict=True))
        if isinstance(op, ops.Input):
            strides = strides_like(types[0].shape, op.strides) if is_split else op.strides
            return dataclasses.replace(op, type=types[0], strides=strides).results()
        if isinstance(op, Annotation):
            return operands
        if not strategy.labels.includes(self._rank) and all(x.device != HOST for x in types):
            # Outside the mesh a result is zeros, in the dtype of the members' partial results.
            widens = isinstance(op, ops.ReduceDims) and strategy.reduced
            return [ops.widen(zeros(x)) if widens else zeros(x) for x in types]
        if isinstance(op, ops.Gather | ops.Scatter):
            return [index_locally(node, op, strategy, operands, self._rank)]
        if isinstance(op, ops.ReduceDims) and strategy.reduced:
            operands = [ops.widen(operands[0])]
        if strategy.factors.addends and not self._is_first(strategy):
            operands = operands[: -strategy.factors.addends]
        return (op.resized(types) if is_split and isinstance(op, ops.Rules) else op).results(
            *operands
        )

    def _is_first(self, strategy: Strategy) -> bool:
        """Whether this rank is the first of those whose partial results will be merged."""
        mesh = strategy.labels.mesh
        return mesh is None or not any(
            mesh.coordinates[self._rank][axis] for axis in strategy.reduced
        )

    def _merged_moments(self, op: ops.Welford, strategy: Strategy, x: Value) -> Sequence[Value]:
        def gathered(rows: Value) -> Value:
            for axis in sorted(strategy.reduced):
                assert strategy.labels.mesh is not None
                rows = self._resharder.along("all_gather", strategy.labels.mesh, axis, rows)
            return rows

        return merged_moments(op, x, gathered)

    def _shared(self, drawn: Value, mesh: Mesh | None) -> Value:
        """Broadcasts the first rank's random key, so that replicas draw the same numbers."""
        ranks = mesh.ranks if mesh else self._ranks
        return self._resharder.among("broadcast", [ranks], drawn) if len(ranks) > 1 else drawn

    def _overlapped(self, node: Node, strategy: Strategy) -> Callable[[], Value]:
        """A function that issues the node's collective. Its operand is awaited first."""
        op, (operand,), (result,), (target,) = (
            node.op,
            node.operands,
            node.results,
            strategy.results,
        )
        source = self._forms(operand)[0]
        if not isinstance(op, Chunk):
            return partial(self._resharder.reshard, source, target)
        # Each chunk is taken from the local shard, and is resharded on its own.
        held, mesh = source.sharding, source.sharding.mesh
        owners = [
            n
            for n, split in enumerate(held.splits)
            if split and split.dim == op.dim and split.count > 1
        ]
        sharding = self._propagation.carried_over(node, held)
        is_row_each = len(owners) == 1 and source.value.shape[op.dim] == 1
        if sharding is None or (owners and not is_row_each):
            held, sharding, owners = strategy.operands[0], target, []
        x = self._fetch(operand, held)

        def build() -> Value:
            chunk = ops.narrow(x, op.dim, 0 if owners else op.number, 1)
            chunk = ops.reshape(chunk, shard_type(result.type, sharding).shape)
            if owners:
                assert mesh is not None
                lines = [
                    line[op.number :] + line[: op.number] for line in mesh.groups_along(owners[0])
                ]
                chunk = self._resharder.among("broadcast", lines, chunk)
            return self._resharder.reshard(LocalShard(chunk, result.type, sharding), target)

        return build


def _is_drawn(number: Value) -> bool:
    return isinstance(number.node.op, ops.TorchCall) and not number.node.op.is_pure
