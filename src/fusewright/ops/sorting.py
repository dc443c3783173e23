"""The rules of ATen's `sort` and `topk`."""

from __future__ import annotations

from types import SimpleNamespace

from fusewright import ops
from fusewright.ir.graph import Node, Value
from fusewright.ops import elementwise as ew
from fusewright.ops import hlo
from fusewright.ops.calls import CALL_RULES, CallRules
from fusewright.ops.factors import Factors, labels, without


def _gradient(node: Node, call: SimpleNamespace, grad: Value, _: None) -> dict[Value, Value]:
    x = call.self
    if not x.rank:
        return {x: grad}
    places = ops.along(node.results[1], call.dim % x.rank)
    return {x: ops.scatter(ops.full_like(x, 0), grad, places, range(x.rank))}


def _stablehlo(node: Node, call: SimpleNamespace) -> list[Value]:
    x = call.self
    if not x.rank:
        return [x, ops.full_like(node.results[1], 0)]
    dim, descending = (
        call.dim % x.rank,
        getattr(call, "largest", None) or getattr(call, "descending", False),
    )
    positions = ops.iota(x.shape, dim, x.device)

    def comes_first(a: Value, b: Value, *_: Value) -> Value:
        low, high = (b, a) if descending else (a, b)
        return ew.lt(low, high) | (ew.isnan(high) & ~ew.isnan(low))  # NaN is the largest.

    results = hlo.Operation(
        "stablehlo.sort",
        (x.type, positions.type),
        (("dimension", hlo.integer(dim)), ("is_stable", "true")),
        hlo.region(comes_first, x, x, positions, positions),
    ).results(x, positions)
    return [ops.narrow(result, dim, 0, node.results[0].shape[dim]) for result in results]


def _factors(node: Node, call: SimpleNamespace) -> Factors:
    rank = call.self.rank
    others = without(labels(rank), call.dim % rank) if rank else ()
    return Factors((others,), (others,) * len(node.results))


for _name in ("aten.sort.default", "aten.sort.stable", "aten.topk.default"):
    CALL_RULES[_name] = CallRules(gradient=_gradient, stablehlo=_stablehlo, factors=_factors)
