"""The rules of ATen's pooling operators: each gathers its windows and reduces them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from types import SimpleNamespace

from fusewright import ops
from fusewright.ir import dtypes
from fusewright.ir.graph import Node, Value
from fusewright.ir.symbolic import Int, ceil_divide, minimum, product
from fusewright.ops import elementwise as ew
from fusewright.ops.calls import CALL_RULES, CallRules, per_dim
from fusewright.ops.function import cast, where, widen

Taps = tuple[list[Value], Value]
"""For each pooled dim the positions read, as `[*outputs, *window]`, and which of them count."""


def _grids(node: Node, window: Sequence[Int]) -> list[tuple[Value, Value]]:
    """For each pooled dim, the position in the output and that in the window."""
    rank, (result, *_) = len(window), node.results
    grid = partial(ops.iota, (*result.shape[-rank:], *window), device=result.device)
    return [(grid(dim), grid(rank + dim)) for dim in range(rank)]


def _inside(places: Sequence[Value], sizes: Sequence[Int], margins: Sequence[Int]) -> Value:
    sides = zip(places, sizes, margins, strict=True)
    return reduce(ew.bitwise_and, (ew.ge(i, -m) & ew.lt(i, n + m) for i, n, m in sides))


def _sliding(rank: int, node: Node, call: SimpleNamespace) -> Taps:
    stride, padding = per_dim(call.stride or call.kernel_size, rank), per_dim(call.padding, rank)
    dilation = per_dim(getattr(call, "dilation", 1), rank)
    sides = zip(
        _grids(node, per_dim(call.kernel_size, rank)), stride, padding, dilation, strict=True
    )
    places = [output * s - p + tap * d for (output, tap), s, p, d in sides]
    return places, _inside(places, call.self.shape[-rank:], [0] * rank)


def _adaptive(rank: int, node: Node, call: SimpleNamespace) -> Taps:
    sizes = list(zip(call.self.shape[-rank:], node.results[0].shape[-rank:], strict=True))
    window = [minimum(ceil_divide(n, count) + 1, n) for n, count in sizes]
    places, conditions = [], []
    for (output, tap), (n, count) in zip(_grids(node, window), sizes, strict=True):
        places.append(output * n / count + tap)
        conditions.append(ew.lt(places[-1] * count, (output + 1) * n))
    return places, reduce(ew.bitwise_and, conditions)


def _windows(x: Value, taps: Taps, fill: dtypes.Number) -> Value:
    """`[*leading, *outputs, *window]`"""
    (places, counts), rank = taps, len(taps[0])
    picked = ops.gather(x, [where(counts, i, 0) for i in places], range(x.rank - rank, x.rank))
    leading_first = ops.permute(picked, [*range(2 * rank, picked.rank), *range(2 * rank)])
    return where(counts, leading_first, fill)


def _average(rank: int, is_adaptive: bool, node: Node, call: SimpleNamespace) -> Value:
    x = widen(call.self)
    taps = places, counted = (_adaptive if is_adaptive else _sliding)(rank, node, call)
    total = ops.reduce("sum", _windows(x, taps, 0), range(x.rank, x.rank + rank))
    if not is_adaptive and call.count_include_pad:
        counted = _inside(places, x.shape[-rank:], per_dim(call.padding, rank))
    count = ops.reduce("sum", cast(counted, x.dtype), range(rank, 2 * rank))
    divisor = getattr(call, "divisor_override", None)
    return cast(total / (count if divisor is None else divisor), call.self.dtype)


def _largest(rank: int, is_adaptive: bool, node: Node, call: SimpleNamespace) -> list[Value]:
    x = call.self
    taps = places, counts = (_adaptive if is_adaptive else _sliding)(rank, node, call)
    windows, dims = _windows(x, taps, dtypes.lowest(x.dtype)), range(x.rank, x.rank + rank)
    largest = ops.reduce("max", windows, dims)
    flat = places[0]
    for place, size in zip(places[1:], x.shape[1 - rank :], strict=True):
        flat = flat * size + place
    # PyTorch names the first of a tie, but the last NaN.
    is_largest = counts & ew.eq(windows, ops.unsqueeze(largest, dims))
    first = ops.reduce("min", where(is_largest, flat, dtypes.highest(flat.dtype)), dims)
    last_nan = ops.reduce("max", where(ew.isnan(windows), flat, 0), dims)
    return [largest, where(ew.isnan(largest), last_nan, first)]


def _largest_gradient(
    rank: int, node: Node, call: SimpleNamespace, grad: Value, _: None
) -> dict[Value, Value]:
    x, wide = call.self, widen(grad)

    def planes(t: Value) -> Value:
        return ops.reshape(t, (*t.shape[:-rank], product(t.shape[-rank:])))

    zeros, dim = planes(ops.full(x.shape, 0, wide.dtype, x.device)), x.rank - rank
    places = ops.along(planes(node.results[1]), dim)
    summed = ops.scatter(zeros, planes(wide), places, range(dim + 1), mode="add")
    return {x: cast(ops.reshape(summed, x.shape), x.dtype)}


for _rank in (2, 3):
    _gradient = partial(_largest_gradient, _rank)
    CALL_RULES |= {
        f"aten.avg_pool{_rank}d.default": CallRules(partial(_average, _rank, False)),
        f"aten._adaptive_avg_pool{_rank}d.default": CallRules(partial(_average, _rank, True)),
        f"aten.max_pool{_rank}d_with_indices.default": CallRules(
            partial(_largest, _rank, False), _gradient
        ),
        f"aten.adaptive_max_pool{_rank}d.default": CallRules(
            partial(_largest, _rank, True), _gradient
        ),
    }
