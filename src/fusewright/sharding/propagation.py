"""Sharding propagation: each node's mesh, and the label that each mesh axis divides."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from fusewright import ops
from fusewright.ir import dtypes
from fusewright.ir.graph import HOST, Graph, Node, Value
from fusewright.ops import elementwise as ew
from fusewright.ops.factors import Factors, Labels, Merge
from fusewright.sharding.annotations import Overlapped, Sharded
from fusewright.sharding.factors import factors_of, on_dim, on_label
from fusewright.sharding.mesh import UNSHARDED, Mesh, ShardingSpec, can_split, present


@dataclass(frozen=True)
class Strategy:
    factors: Factors
    operands: tuple[ShardingSpec, ...]
    results: tuple[ShardingSpec, ...]
    labels: ShardingSpec
    """A sharding of the op's einsum labels, not of one tensor's dims."""
    carried: frozenset[int] = frozenset()
    """Mesh axes along which the operands are partial results that are left unmerged."""
    carried_merge: Merge | None = None

    @property
    def reduced(self) -> frozenset[int]:
        """Mesh axes that split a label which the op reduces."""
        kept = {label for labels in self.factors.results for label in labels}
        splits = enumerate(self.labels.splits)
        return frozenset(
            n for n, split in splits if split and split.count > 1 and split.dim not in kept
        )

    @property
    def partial(self) -> frozenset[int]:
        """Mesh axes along which the ranks' results have yet to be merged."""
        return frozenset() if self.merge == "moments" else self.reduced | self.carried

    @property
    def merge(self) -> Merge | None:
        return self.carried_merge or self.factors.merge


class Propagation:
    """Chooses a strategy for each node in three passes over the graph.

    A backward pass collects what later annotations ask for. A forward pass then decides from the
    operands, and uses those requests to break ties. A last backward pass shards work that every
    rank would otherwise repeat only to slice its result.
    """

    def __init__(self, graph: Graph, inputs: Sequence[ShardingSpec]) -> None:
        self._graph = graph
        self._given = dict(zip(graph.inputs, inputs, strict=True))
        self._factors = {node: factors_of(node) for node in graph.nodes}
        self._leaving: dict[Value, ShardingSpec | None] = dict.fromkeys(graph.outputs)
        """The results, each with the sharding of the input that it is written into."""
        self._leaving |= {m.value: self._given[m.target] for m in graph.mutations}
        self._hints: dict[Node, Strategy] = {}
        self.strategies: dict[Node, Strategy] = {}
        for node in reversed(graph.nodes):
            if (hint := self._fixed(node) or self._like_readers(node, self._hints)) is not None:
                self._hints[node] = hint
        for node in graph.nodes:
            self.strategies[node] = self._fixed(node) or self._from_operands(node)
        for node in reversed(graph.nodes):
            if self._fixed(node) is None:
                self.strategies[node] = self._refined(node)

    def sharding(self, value: Value) -> ShardingSpec:
        return self.strategies[value.node].results[value.position]

    def wanted(self, value: Value) -> ShardingSpec | None:
        """The sharding that all readers of `value` take it in, if they agree."""
        return self._agreed(value, self.strategies)

    def carried_over(self, node: Node, sharding: ShardingSpec) -> ShardingSpec | None:
        """The result's sharding if the one operand keeps the splits of its labelled dims."""
        factors = self._factors[node]
        labels = _on_labels(sharding, factors.operands[0], node.operands[0])
        strategy = _strategy(node, factors, labels)
        return strategy.results[0] if strategy else None

    def _agreed(self, value: Value, strategies: Mapping[Node, Strategy]) -> ShardingSpec | None:
        wishes = {self._leaving[value]} if value in self._leaving else set()
        for user in self._graph.users[value]:
            if user not in strategies:
                return None
            pairs = zip(user.operands, strategies[user].operands, strict=True)
            wishes.update(sharding for operand, sharding in pairs if operand is value)
        return wishes.pop() if len(wishes) == 1 else None

    def _fixed(self, node: Node) -> Strategy | None:
        factors = self._factors[node]
        if isinstance(node.op, Sharded):
            sharding = node.op.sharding
            return Strategy(factors, (sharding,), (sharding,), sharding)
        if isinstance(node.op, ops.Input):
            return Strategy(factors, (), (self._given[node.results[0]],), UNSHARDED)
        return None

    def _choose(self, node: Node, mesh: Mesh | None, offers: Iterable[ShardingSpec]) -> Strategy:
        """Each mesh axis takes the first split of a label that is offered for it and that fits."""
        best = _strategy(node, self._factors[node], ShardingSpec.replicated(mesh))
        assert best is not None
        for offer in offers:
            for axis, split in enumerate(offer.splits if offer.mesh == mesh else ()):
                splits = best.labels.splits
                if split is not None and splits[axis] is None:
                    labels = ShardingSpec(mesh, (*splits[:axis], split, *splits[axis + 1 :]))
                    best = _strategy(node, best.factors, labels) or best
        return best

    def _asked(self, node: Node, strategies: Mapping[Node, Strategy]) -> ShardingSpec | None:
        """What the readers of all results agree on, as splits of labels."""
        wishes = set()
        for result, labels in zip(node.results, self._factors[node].results, strict=True):
            if self._graph.users[result] or result in self._leaving:
                wish = self._agreed(result, strategies)
                wishes.add(wish and _on_labels(wish, labels, result))
        return wishes.pop() if len(wishes) == 1 else None

    def _like_readers(self, node: Node, strategies: Mapping[Node, Strategy]) -> Strategy | None:
        asked = self._asked(node, strategies)
        return self._choose(node, asked.mesh, [asked]) if asked else None

    def _from_operands(self, node: Node) -> Strategy:
        operands = list(zip(node.operands, self._factors[node].operands, strict=True))
        if isinstance(node.op, ops.Contraction):
            # A weight is the costliest to move.
            operands = [*operands[1:], operands[0]]
        operands.sort(key=lambda pair: self._precedence(pair[0]))
        offers = [_on_labels(self.sharding(x), labels, x) for x, labels in operands]
        meshes = [offer.mesh for offer in offers if offer.mesh is not None]
        mesh, hint = meshes[0] if meshes else None, self._hints.get(node)
        if hint is not None and hint.labels.mesh in meshes:
            mesh = hint.labels.mesh
            offered = {pair for x in offers if x.mesh == mesh for pair in enumerate(x.splits)}
            splits = (c if (n, c) in offered else None for n, c in enumerate(hint.labels.splits))
            offers.insert(0, ShardingSpec(mesh, tuple(splits)))
        return self._carrying(node, self._choose(node, mesh, offers))

    def _precedence(self, operand: Value) -> tuple[bool, int]:
        """The most sharded operand decides. A broadcast is last, as it can be moved while small."""
        return isinstance(operand.node.op, ops.Expand), -len(self.sharding(operand).held)

    def _carrying(self, node: Node, strategy: Strategy) -> Strategy:
        """Leaves partial operands unreduced where one later reduction can serve them all."""
        made = {(c.partial, c.merge) for c in (self.strategies[x.node] for x in node.operands)}
        if len(made) != 1:
            return strategy
        ((axes, merge),) = made
        is_sole_reader = all(
            self._graph.users[x] == [node] and x not in self._leaving and self.sharding(x) == needed
            for x, needed in zip(node.operands, strategy.operands, strict=True)
        )
        if not (axes and is_sole_reader and _commutes_with(node, merge)):
            return strategy
        return Strategy(
            strategy.factors, strategy.operands, strategy.results, strategy.labels, axes, merge
        )

    def _refined(self, node: Node) -> Strategy:
        strategy, asked = self.strategies[node], self._asked(node, self.strategies)
        if asked is None or strategy.carried or not node.op.is_pure:
            return strategy
        if isinstance(node.op, ops.Expand | Overlapped):
            return self._choose(node, asked.mesh, [asked])
        if strategy.labels.mesh in (None, asked.mesh):
            return self._choose(node, asked.mesh, [strategy.labels, asked])
        return strategy


def _commutes_with(node: Node, merge: Merge | None) -> bool:
    op = node.op
    if isinstance(op, ops.Reshape | ops.Permute):
        return True
    if node.results[0].dtype in dtypes.HALVES:
        return False  # The graph rounds each merged operand, and no pass removes a rounding.
    if isinstance(op, ops.ReduceDims):
        return op.kind == merge
    return merge == "sum" and isinstance(op, ops.Elementwise) and op.function in (ew.add, ew.sub)


def _on_labels(sharding: ShardingSpec, labels: Labels, value: Value) -> ShardingSpec:
    splits = (split and on_label(split, labels, value.shape) for split in sharding.splits)
    return ShardingSpec(sharding.mesh, tuple(splits))


def _strategy(node: Node, factors: Factors, chosen: ShardingSpec) -> Strategy | None:
    """None unless every tensor of the node can be split so."""
    kept = {label for labels in factors.results for label in labels}
    if factors.merge is None and any(split.dim not in kept for split in chosen.held):
        return None
    shardings = []
    tensors = (*node.operands, *node.results)
    for value, labels in zip(tensors, (*factors.operands, *factors.results), strict=True):
        splits = tuple(split and on_dim(split, labels, value.shape) for split in chosen.splits)
        expected = sum(split.dim in labels for split in chosen.held)
        if len(present(splits)) != expected or not can_split(value.shape, present(splits)):
            return None
        shardings.append(UNSHARDED if value.device == HOST else ShardingSpec(chosen.mesh, splits))
    count = len(node.operands)
    return Strategy(factors, tuple(shardings[:count]), tuple(shardings[count:]), chosen)
