"""Applies a graph that is written for one element to a whole tensor of them, as `vmap` does."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.ir.graph import Graph, Node, Value, located
from fusewright.ir.layout import Shape
from fusewright.ops import elementwise as ew
from fusewright.ops.boundary import unpinned
from fusewright.ops.constants import constant_of

_POINTWISE = ops.Elementwise | ops.ElementwiseComposite | ops.Cast | ops.Bitcast | ops.Where


class NotMappable(GraphError):
    """The graph uses an op that has no rule here."""


class Vmap:
    """A copy of `graph`, whose first inputs are the 0-d elements of `mapped`.

    A value that depends on them has their dims before its own, with a size of 1 in each that it
    does not vary along. All other values are copied as they are.
    """

    def __init__(self, graph: Graph, mapped: Sequence[Value], shared: Sequence[Value]) -> None:
        self._rank = mapped[0].rank
        self._shape = ops.broadcast_shape("vmap", [x.shape for x in mapped])
        self._copies = dict(zip(graph.inputs, (*mapped, *shared), strict=True))
        self._varying = set(graph.inputs[: len(mapped)])
        self._obstacles: dict[Value, str] = {}
        """For each value that has no copy, the op that is to blame. `add_to` may not need one."""
        for node in graph.nodes:
            if not isinstance(node.op, ops.Input):
                with located(node.source):
                    self._copy(node)
        self.effects = tuple(self._copy_of(node.results[0]).node for node in graph.effects)

    def __getitem__(self, value: Value) -> Value:
        """`value` for every element."""
        return ops.expand(self._copy_of(value), (*self._shape, *value.shape))

    def add_to(self, total: Value, value: Value, where: Value) -> Value:
        """`total` plus the sum of `value` over the elements for which `where` holds.

        The gradient of a lookup is a table of zeros with one term in it. Only that term is added.
        """
        for term, indices in terms_of(value):
            terms = ops.cast(self[term], total.dtype)
            terms = ops.where(ops.reshape(where, (*where.shape, *[1] * term.rank)), terms, 0)
            total = self.add_terms(total, terms, indices)
        return total

    def add_terms(self, total: Value, terms: Value, indices: Sequence[Value]) -> Value:
        """`total` with each element's term added at `indices`, which are values of the graph."""
        places, leading = self._aligned(indices)
        # Terms that go to one place are summed first, which is faster and more accurate.
        same = [dim for dim in range(self._rank) if leading[dim] == 1]
        sums = ops.reduce("sum", terms, same)
        if not indices:
            return total + sums
        sums = ops.reshape(sums, (*leading, *terms.shape[self._rank :]))
        return ops.scatter(total, sums, places, range(len(places)), wrap=True, mode="add")

    def _copy_of(self, value: Value) -> Value:
        if value in self._obstacles:
            raise NotMappable(f"{self._obstacles[value]} cannot be applied to each element")
        return self._copies[value]

    def _copy(self, node: Node) -> None:
        obstacle = next((self._obstacles[x] for x in node.operands if x in self._obstacles), None)
        results: Sequence[Value] | None = None
        if self._varying.isdisjoint(node.operands) and obstacle is None:
            # A call with effects, such as a random draw, would have to run for each element.
            if not (isinstance(node.op, ops.TorchCall) and node.op.has_effects):
                results = node.op.results(*(self._copies[x] for x in node.operands))
        elif obstacle is None and (mapped := self._mapped(node)) is not None:
            self._varying.add(node.results[0])
            results = [mapped]
        if results is None:
            self._obstacles.update(dict.fromkeys(node.results, obstacle or node.op.name))
        else:
            self._copies.update(zip(node.results, results, strict=True))

    def _mapped(self, node: Node) -> Value | None:
        op, rank = node.op, self._rank
        if isinstance(op, _POINTWISE):
            return op(*self._aligned(node.operands)[0])
        if isinstance(op, ops.Gather):
            return self._gather(op, node.operands[0], node.operands[1:])
        x = self._copies[node.operands[0]]
        leading = x.shape[:rank]
        match op:
            case ops.Materialize() | ops.StopGradient():
                return x
            case ops.Reshape(shape):
                return ops.reshape(x, (*leading, *shape))
            case ops.Expand(shape):
                return ops.expand(x, (*leading, *shape))
            case ops.Permute(dims):
                return ops.permute(x, [*range(rank), *(rank + dim for dim in dims)])
            case ops.Slice(starts, sizes, steps):
                return ops.Slice((0,) * rank + starts, leading + sizes, (1,) * rank + steps)(x)
            case ops.ReduceDims(dims, kind):
                return ops.reduce(kind, x, [rank + dim for dim in dims])
        return None

    def _gather(self, op: ops.Gather, table: Value, indices: Sequence[Value]) -> Value:
        x, rank = self._copies[table], self._rank
        if table not in self._varying:
            return op(x, *self._aligned(indices)[0])
        places = self._aligned([table, *indices])[0][1:]
        own = [
            ops.iota(places[0].shape, dim, x.device, step=int(x.shape[dim] != 1))
            for dim in range(rank)
        ]
        dims = [*range(rank), *(rank + dim for dim in op.dims)]
        return ops.gather(x, [*own, *places], dims, wrap=op.wrap)

    def _aligned(self, values: Sequence[Value]) -> tuple[list[Value], Shape]:
        """The copies with the same leading dims, and the sizes of those."""
        copies = {x: self._copy_of(x) for x in values}
        shapes = [copies[x].shape[: self._rank] for x in values if x in self._varying]
        leading = ops.broadcast_shape("vmap", [(1,) * self._rank, *shapes])
        return [ops.expand(copies[x], (*leading, *x.shape)) for x in values], leading


def terms_of(value: Value) -> list[tuple[Value, list[Value]]]:
    """The terms whose sum is `value`, each with its indices in the leading dims."""
    match value.node:
        case Node(ops.Materialize() | ops.Cast(), [x]) if value.rank:
            return terms_of(x)
        case Node(ops.Elementwise(ew.add), [left, right]) if value.rank:
            return terms_of(left) + terms_of(right)
    return [_looked_up(value)]


def _looked_up(value: Value) -> tuple[Value, list[Value]]:
    """A term and its indices in the leading dims of `value`, which is zero everywhere else."""
    match unpinned(value).node:
        case Node(ops.Cast(), [x]) if x.rank:
            return _looked_up(x)
        case Node(
            ops.Scatter(dims, True, "add") | ops.ScatterReduce(dims, True, "sum", True),
            [base, values, *indices],
        ) if dims == tuple(range(len(dims))) and not indices[0].rank and _is_zero(base):
            term, inner = _looked_up(values)
            return term, [*indices, *inner]
    return value, []


def _is_zero(x: Value) -> bool:
    return _is_zero(x.node.operands[0]) if isinstance(x.node.op, ops.Cast) else constant_of(x) == 0
