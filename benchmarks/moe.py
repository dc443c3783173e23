"""Token permutation: shares of the copy rate, and the round trip against argsort and indexing."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import NamedTuple

import torch

from benchmarks import timing
from fusewright import moe


class Shape(NamedTuple):
    tokens: int
    experts: int
    hidden: int
    topk: int


SHAPES = (
    Shape(4096, 256, 7168, 8),
    Shape(16384, 128, 4096, 6),
    Shape(16384, 8, 4096, 2),
    Shape(128, 256, 7168, 8),
)
CPU_SHRINK = 8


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


def report(shape: Shape, device: str, rate: float) -> None:
    row_bytes = shape.hidden * (2 if device == "cuda" else 4)
    print(f"\n{shape}")
    seconds = {}
    for name, (call, rows) in cases(shape, device).items():
        seconds[name] = timing.kernel_seconds(call, device)
        share = f"{rows * row_bytes / seconds[name] / rate:5.0%}" if rows else ""
        print(f"  {name:24}{seconds[name] * 1e6:10.1f} µs {share}", flush=True)
    print(f"  the round trip is {seconds['plain round trip'] / seconds['round trip']:.1f}x as fast")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default)
    device = parser.parse_args().device
    torch.manual_seed(0)
    rate = timing.copy_rate(device)
    name = (
        torch.cuda.get_device_name() if device == "cuda" else f"{torch.get_num_threads()} threads"
    )
    print(f"{name}: copy rate {rate / 1e9:.0f} GB/s")
    for shape in SHAPES:
        shrink = CPU_SHRINK if device == "cpu" and shape.tokens > 1024 else 1
        report(shape._replace(tokens=shape.tokens // shrink), device, rate)


if __name__ == "__main__":
    main()
