"""A DeepSeek-V3 layer's forward and backward pass, under our tensor parallelism and PyTorch's.

    torchrun --nproc-per-node 2 -m benchmarks.tensor_parallel

Both get the same plan and are checked in float32 first. Their rounds alternate in one run, and
a round takes as long as its slowest rank.
"""

from __future__ import annotations

import argparse
import copy
import json
import statistics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor.parallel import parallelize_module

from benchmarks.options import DEFAULT_DTYPE, DTYPES
from benchmarks.timing import ROUNDS, elapsed_seconds
from examples import deepseek_v3_tensor_parallel as deepseek
from fusewright.distributed import parallelize

SHARDERS = {"fusewright": parallelize, "pytorch": parallelize_module}
CHECKED_TOKENS = 64


def time_round(step: Callable[[], object], steps: int, device: torch.device) -> float:
    """Every rank makes the same number of calls, as their collectives must pair up."""

    def slowest(seconds: float) -> float:
        shared = torch.tensor(seconds, device=device)
        dist.all_reduce(shared, dist.ReduceOp.MAX)
        return shared.item()

    def run() -> None:
        for _ in range(steps):
            step()

    slowest(0.0)  # The ranks start together.
    return slowest(elapsed_seconds(run, device.type)) / steps


def measure(options: argparse.Namespace) -> dict[str, dict[str, float]]:
    mesh, device = deepseek.start(options.device)
    config, dtype = deepseek.small_config(options.scale), DTYPES[options.dtype]
    whole, checked = (
        deepseek.make_layer(config, device),
        deepseek.make_step(config, device, CHECKED_TOKENS),
    )
    expected, step = checked(whole), deepseek.make_step(config, device, options.tokens, dtype)
    rows, steps = {}, {}
    for name, shard in SHARDERS.items():
        layer = shard(copy.deepcopy(whole), mesh, deepseek.plan_for(whole))
        error = max(deepseek.relative_errors(checked(layer), expected).values())
        if error > deepseek.TOLERANCE:
            raise AssertionError(f"{name} is {error:.1e} off the single-process layer")
        layer = shard(copy.deepcopy(whole).to(dtype), mesh, deepseek.plan_for(whole))
        steps[name] = lambda layer=layer: step(layer)
        steps[name]()
        rows[name] = {
            "collectives": deepseek.count_collectives(steps[name]).total(),
            "error": error,
        }
    rounds = [[time_round(x, options.steps, device) for x in steps.values()] for _ in range(ROUNDS)]
    for name, times in zip(steps, zip(*rounds, strict=True), strict=True):
        rows[name]["milliseconds"] = statistics.median(times) * 1e3
    return rows


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=DEFAULT_DTYPE, default=default)
    parser.add_argument("--dtype", choices=DTYPES, help="default: bfloat16 on cuda, else float32")
    parser.add_argument("--scale", type=int, default=4, help="the hidden size over 192")
    parser.add_argument("--tokens", type=int, default=512, help="in each of two sequences")
    parser.add_argument("--steps", type=int, default=5, help="in each round")
    parser.add_argument("--json", type=Path, metavar="PATH", help="also write results here")
    options = parser.parse_args(arguments)
    if min(options.scale, options.tokens, options.steps) < 1:
        parser.error("--scale, --tokens and --steps must be at least 1")
    options.dtype = options.dtype or DEFAULT_DTYPE[options.device]
    rows = measure(options)
    if dist.get_rank() == 0:
        setting = (
            f"{dist.get_world_size()} rank(s) over {dist.get_backend()} on {options.device}, "
            f"{options.dtype}, hidden size {192 * options.scale}, 2 x {options.tokens} tokens"
        )
        print(setting)
        for name, row in rows.items():
            print(f"{name:>10}: {row['milliseconds']:9.3f} ms, {row['collectives']} collectives")
        if options.json:
            options.json.write_text(json.dumps({"setting": setting, **rows}, indent=2))
    dist.destroy_process_group()
    return 0


if __name__ == "__main__":
    sys.exit(main())
