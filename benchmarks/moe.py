"""Token permutation: shares of the copy rate, and the round trip against argsort and indexing.

Sizes are named tokens x experts x hidden x top-k. The CPU gets an eighth of the larger counts of
tokens.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from benchmarks import timing
from benchmarks.options import common_parser, select
from benchmarks.report import Column, Report, Row, describe_machine
from fusewright import moe


class Shape(NamedTuple):
    tokens: int
    experts: int
    hidden: int
    topk: int

    @property
    def name(self) -> str:
        return "x".join(map(str, self))


SHAPES = (
    Shape(4096, 256, 7168, 8),
    Shape(16384, 128, 4096, 6),
    Shape(16384, 8, 4096, 2),
    Shape(128, 256, 7168, 8),
)
CPU_SHRINK = 8
COLUMNS = (
    Column("us", ("", "µs"), summarised=False),
    Column("share", ("share", "of copy"), ".0%", summarised=False),
)


def cases(shape: Shape, device: str) -> dict[str, tuple[Callable[[], object], int]]:
    """Each call, and the fewest rows that it can read and write; 0 where rows are not the cost."""
    tokens, experts, hidden, topk = shape
    rows, dtype = tokens * topk, torch.bfloat16 if device == "cuda" else torch.float32
    logits = torch.randn(tokens, experts, device=device)
    ids = logits.topk(topk).indices
    mask = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, ids, True)
    x = torch.randn(tokens, hidden, device=device, dtype=dtype)
    probs = logits.softmax(1)
    out, row_id_map = moe.moe_permute(x, mask, rows)
    leaves = out.detach().requires_grad_(), probs.detach().requires_grad_()
    weighted = moe.moe_unpermute(leaves[0], row_id_map, leaves[1])
    unweighted = moe.moe_unpermute(leaves[0], row_id_map)
    groups = (8, 4) if experts >= 64 else (None, None)

    def round_trip() -> torch.Tensor:
        return moe.moe_unpermute(*moe.moe_permute(x, mask, rows), probs)

    def plain_round_trip() -> torch.Tensor:
        order = ids.flatten().argsort(stable=True)
        token = order // topk
        weights = probs.gather(1, ids).flatten()[order].to(dtype)
        return torch.zeros_like(x).index_add_(0, token, x[token] * weights[:, None])

    both = tokens + rows
    return {
        "dispatch with its map": (lambda: moe.moe_permute(x, mask, rows), both),
        # The gradient of a combine without weights is a dispatch by a map that exists.
        "dispatch without it": (
            lambda: torch.autograd.grad(unweighted, leaves[0], x, retain_graph=True),
            both,
        ),
        "map alone": (lambda: moe.make_row_id_map(mask), 0),
        "combine": (lambda: moe.moe_unpermute(out, row_id_map, probs), both),
        "combine backward": (
            lambda: torch.autograd.grad(weighted, leaves, x, retain_graph=True),
            both + rows,
        ),
        "router": (
            lambda: moe.fused_topk_with_score_function(
                logits, topk, False, *groups, 2.5, "sigmoid"
            ),
            0,
        ),
        "round trip": (round_trip, 2 * both),
        "plain round trip": (plain_round_trip, 2 * both),
    }


def measure(shape: Shape, device: str, rate: float) -> Iterator[Row]:
    shrink = CPU_SHRINK if device == "cpu" and shape.tokens > 1024 else 1
    row_bytes = shape.hidden * (2 if device == "cuda" else 4)
    calls = cases(shape._replace(tokens=shape.tokens // shrink), device)
    for name, (call, rows) in calls.items():
        seconds = timing.kernel_seconds(call, device)
        share = {"share": rows * row_bytes / seconds / rate} if rows else {}
        yield {"name": f"{shape.name}/{name}", "us": seconds * 1e6} | share


def main(arguments: Sequence[str] | None = None) -> int:
    parser = common_parser(__doc__, inductor=False)
    options = parser.parse_args(arguments)
    shapes = {shape.name: shape for shape in SHAPES}
    names = select(parser, shapes, options.filter)
    torch.manual_seed(0)
    rate = timing.copy_rate(options.device)
    conditions = describe_machine(options.device) | {"copy GB/s": rate / 1e9}
    report = Report(options, conditions, COLUMNS, [f"{x}/dispatch with its map" for x in names])
    for name in names:
        for row in measure(shapes[name], options.device, rate):
            report.add(row)
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
