"""FlexAttention under windows, ALiBi, documents and prefixes, and a padding mask, beside Inductor.

On a GPU a call is the forward and backward pass of [2, 16, 4096, 128] in bfloat16, and the window
is 1,024. On a CPU, where PyTorch has no backward pass, it is the forward pass of [1, 8, 2048, 64]
in float32, and the window is 128. Times are by the wall clock, with the host's part, or processor
time if there is one thread. Device times leave the host out. The peak is what one call allocates,
its results included.
The job `padded` is `scaled_dot_product_attention` of [4, 32, 2048, 64] under a bool mask that is
causal and hides padding on the right. Its sequences fill from 70% to all of the length. Its speed
is also given against eager PyTorch with the same mask.
The last batch and head of each result are checked against attention with all of its scores.
"""

from __future__ import annotations

import argparse
import itertools
import math
import statistics
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, create_mask, flex_attention
from torch.profiler import ProfilerActivity, profile

from benchmarks import accuracy, timing
from benchmarks.options import DEFAULT_DTYPE, DTYPES, common_parser, positive, select
from benchmarks.report import Column, Report, Row, describe_machine

SHAPES = {"cuda": (2, 16, 4096, 128), "cpu": (1, 8, 2048, 64)}
PADDED_SHAPES = {"cuda": (4, 32, 2048, 64), "cpu": (2, 8, 1024, 64)}
WINDOWS = {"cuda": 1024, "cpu": 128}
CAP = 50
ROUNDS = 100
SPEEDUPS = (
    ("speedup", "inductor", "ms"),
    ("device_speedup", "inductor", "device_ms"),
    ("eager_speedup", "eager", "ms"),
    ("eager_device_speedup", "eager", "device_ms"),
)
COLUMNS = (
    Column("inductor_ms", ("inductor", "ms"), ".2f", summarised=False),
    Column("fusewright_ms", ("fusewright", "ms"), ".2f", summarised=False),
    Column("speedup", ("speed vs", "inductor"), ".2f"),
    Column("inductor_device_ms", ("inductor", "device ms"), ".2f", summarised=False),
    Column("fusewright_device_ms", ("fusewright", "device ms"), ".2f", summarised=False),
    Column("device_speedup", ("device vs", "inductor"), ".2f"),
    Column("eager_speedup", ("speed vs", "eager"), ".2f", summarised=False),
    Column("eager_device_speedup", ("device vs", "eager"), ".2f", summarised=False),
    Column("inductor_mib", ("inductor", "peak MiB"), summarised=False),
    Column("fusewright_mib", ("fusewright", "peak MiB"), summarised=False),
)

Function = Callable[..., Tensor]


def jobs(shape: Sequence[int], device: str) -> dict[str, tuple[Function | None, Function]]:
    """The score function and the mask of each."""
    batch, heads, length, _ = shape
    window = WINDOWS[device]
    slopes = torch.exp2(-8 * torch.arange(1, heads + 1, device=device) / heads)
    starts = torch.zeros(batch, length, dtype=torch.int32)
    starts.scatter_(1, torch.randint(length, (batch, 7), generator=torch.manual_seed(0)), 1)
    documents = starts.cumsum(1).to(device)
    prefixes = (torch.arange(1, batch + 1, device=device) * length) // (2 * batch + 1)
    ends = (torch.linspace(1, 0.7, batch, device=device) * length).long()

    def in_window(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (j <= i) & (i - j <= window)

    return {
        "window": (None, in_window),
        "capped_window": (lambda s, b, h, i, j: torch.tanh(s / CAP) * CAP, in_window),
        "alibi": (lambda s, b, h, i, j: s + slopes[h] * (j - i), lambda b, h, i, j: j <= i),
        "document": (None, lambda b, h, i, j: (documents[b, i] == documents[b, j]) & (j <= i)),
        "prefix": (None, lambda b, h, i, j: (j < prefixes[b]) | (j <= i)),
        "padded": (None, lambda b, h, i, j: (j < ends[b]) & (j <= i)),
    }


def step(attend: Function, q: Tensor, k: Tensor, v: Tensor, grad: Tensor) -> list[Tensor]:
    if not q.is_cuda:
        return [attend(q, k, v)]
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    output = attend(*inputs)
    return [output.detach(), *torch.autograd.grad(output, inputs, grad)]


def dense(
    score: Function | None, mask: Function, place: Sequence[int], q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    """Attention for the batch and head at `place`."""
    wide = torch.promote_types(q.dtype, torch.float32)
    tokens = torch.arange(len(q), device=q.device)
    where = *(torch.tensor([x], device=q.device) for x in place), tokens[:, None], tokens
    scores = q.to(wide) @ k.to(wide).mT * q.shape[1] ** -0.5
    scores = score(scores, *where) if score else scores
    return torch.where(mask(*where), scores, -math.inf).softmax(1).to(q.dtype) @ v


def milliseconds(calls: dict[str, timing.Call], device: str) -> Row:
    if device == "cpu":
        return {f"{name}_ms": timing.fastest_seconds(call) * 1e3 for name, call in calls.items()}
    # The sides take turns, because the host's speed drifts.
    rounds = [[timing.elapsed_seconds(x, device) for x in calls.values()] for _ in range(ROUNDS)]
    row: Row = {}
    for (name, call), times in zip(calls.items(), zip(*rounds, strict=True), strict=True):
        row[f"{name}_ms"] = statistics.median(times) * 1e3
        timer = timing.busy_seconds if timing.waits_for_device(call) else timing.device_seconds
        row[f"{name}_device_ms"] = timer(call) * 1e3
    return row


def peak_bytes(call: timing.Call, device: str) -> int:
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        call()
    events = [x for x in run.profiler.kineto_results.events() if x.name() == "[memory]"]
    return max(itertools.accumulate(x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())))


def with_mask_tensor(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, mask)


def attention_of(name: str, shape: Sequence[int], device: str) -> tuple[Function, dict[str, Any]]:
    """The function to compile, and its keyword arguments."""
    score, mask = jobs(shape, device)[name]
    sizes = shape[0], None, shape[2], shape[2]
    if name == "padded":
        return with_mask_tensor, {"mask": create_mask(mask, *sizes, device)}
    blocks = create_block_mask(mask, *sizes, device)
    return flex_attention, {"score_mod": score, "block_mask": blocks}


def measure(name: str, options: argparse.Namespace) -> Row:
    device = options.device
    shape = options.shape or (PADDED_SHAPES if name == "padded" else SHAPES)[device]
    score, mask = jobs(shape, device)[name]
    attend, keywords = attention_of(name, shape, device)
    dtype = DTYPES[options.dtype or DEFAULT_DTYPE[device]]
    inputs = [torch.randn(shape, dtype=dtype, device=device) for _ in range(4)]
    torch.compiler.reset()
    sides: dict[str, Function] = {"eager": attend} if name == "padded" else {}
    for backend in ["fusewright"] if options.no_inductor else ["inductor", "fusewright"]:
        sides[backend] = torch.compile(attend, backend=backend, dynamic=False)
    calls: dict[str, timing.Call] = {
        side: partial(step, partial(function, **keywords), *inputs)
        for side, function in sides.items()
    }
    for call in calls.values():
        results = [x[-1, -1].clone() for x in call()]  # Ours come last.
    row: Row = {"name": name, **milliseconds(calls, device)}
    row |= {f"{side}_mib": peak_bytes(call, device) / 2**20 for side, call in calls.items()}
    for key, side, clock in SPEEDUPS:
        if f"{side}_{clock}" in row:
            row[key] = row[f"{side}_{clock}"] / row[f"fusewright_{clock}"]
    last = partial(step, partial(dense, score, mask, (shape[0] - 1, shape[1] - 1)))
    try:
        accuracy.check(last, [x[-1, -1] for x in inputs], results)
    except AssertionError as fault:
        row["error"] = f"wrong result: {fault}"
    return row


def main(arguments: Sequence[str] | None = None) -> int:
    parser = common_parser(__doc__)
    parser.add_argument("--dtype", choices=DTYPES)
    parser.add_argument("--shape", type=positive, nargs=4, help="batch, heads, tokens and width")
    options = parser.parse_args(arguments)
    shape = options.shape or SHAPES[options.device]
    names = select(parser, jobs(shape, options.device), options.filter)
    report = Report(options, describe_machine(options.device) | {"shape": shape}, COLUMNS, names)
    for name in names:
        report.add(measure(name, options))
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
