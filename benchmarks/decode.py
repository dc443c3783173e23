"""One step of decoding with a Hugging Face model, beside Inductor and the floor that memory sets.

Weights are random. A step is `model.forward` for one token on a static cache, by the wall clock
over 32 calls in a row. On a GPU both compilers use mode="reduce-overhead", and on the CPU freezing.
The floor is the weights and the filled cache at the copy rate on a GPU, and at the rate of a plain
sum on the CPU. Fusewright's logits are checked by the accuracy rule, against the next wider dtype.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import functools
import gc
import os
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import accuracy, timing
from benchmarks.options import add_jobs_option, check_jobs, common_parser, positive, select
from benchmarks.report import Column, Report, Row, describe_machine
from benchmarks.sides import own_device
from benchmarks.worker import measure_all

STEPS = 32
SIDES = ("inductor", "fusewright")
COLUMNS = (
    Column("floor_ms", ("floor", "ms"), ".3f", False),
    *(Column(f"{side}_ms", (side, "ms"), ".3f", False) for side in SIDES),
    Column("speedup", ("speed vs", "inductor"), ".2f"),
    Column("share", ("% of the", "memory rate"), ".0f"),
    *(Column(f"{side}_first_s", (side, "first call s"), ".1f", False) for side in SIDES),
)


@dataclass(frozen=True)
class Job:
    family: str
    layers: int
    width: int
    mlp: int
    heads: tuple[int, int, int]
    """Of the queries, of the keys, and the width of one."""
    words: int
    batch: int = 1
    filled: int = 512
    dtype: torch.dtype = torch.bfloat16
    group: int | None = None
    """If set, layers hold 4-bit codes with one scale for this many."""
    tied: bool = True


_LLAMA = Job("llama", 16, 2048, 8192, (32, 8, 64), 128256)
_SMOL = Job("llama", 30, 576, 1536, (9, 3, 64), 49152, filled=128)
JOBS = {
    "cuda": {
        "llama_8b": Job("llama", 32, 4096, 14336, (32, 8, 128), 128256, tied=False),
        "qwen3_batch5": Job("qwen3", 28, 2048, 6144, (16, 8, 128), 151936, batch=5),
        "llama_1b_4bit": replace(_LLAMA, group=128),
        "llama_1b": _LLAMA,
        "llama_1b_batch16": replace(_LLAMA, batch=16),
    },
    "cpu": {
        "smollm2_float32": replace(_SMOL, dtype=torch.float32),
        "smollm2_bfloat16": _SMOL,
        "smollm2_4bit": replace(_SMOL, group=32),
    },
}


class FourBitLinear(nn.Module):
    """Two codes a byte, in plain PyTorch."""

    def __init__(self, layer: nn.Linear, group: int) -> None:
        super().__init__()
        weight = layer.weight.detach().view(layer.out_features, -1, group)
        self.scale = nn.Buffer(weight.abs().amax(-1, keepdim=True) / 7)
        codes = ((weight / self.scale).round() + 8).to(torch.uint8).flatten(1)
        self.packed = nn.Buffer(codes[:, ::2] | codes[:, 1::2] << 4)

    def forward(self, x: Tensor) -> Tensor:
        codes = torch.stack([self.packed & 15, self.packed >> 4], -1)
        weight = (codes.view(*self.scale.shape[:2], -1).to(x.dtype) - 8) * self.scale
        return F.linear(x, weight.flatten(1))


def build_model(job: Job, device: str) -> Any:
    import transformers

    config = transformers.AutoConfig.for_model(
        job.family,
        num_hidden_layers=job.layers,
        hidden_size=job.width,
        intermediate_size=job.mlp,
        num_attention_heads=job.heads[0],
        num_key_value_heads=job.heads[1],
        head_dim=job.heads[2],
        vocab_size=job.words,
        tie_word_embeddings=job.tied,
    )
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=job.dtype).eval()
    for name, layer in list(model.model.named_modules()):
        if job.group and isinstance(layer, nn.Linear):
            model.model.set_submodule(name, FourBitLinear(layer, job.group))
    return model


def filled_cache(model: Any, job: Job) -> Any:
    import transformers

    cache = transformers.StaticCache(model.config, max_cache_len=1024)
    prompt = torch.randint(job.words, (job.batch, job.filled), device=model.device)
    model(prompt, past_key_values=cache, logits_to_keep=1)
    return cache


def bytes_of_step(model: Any, cache: Any, job: Job) -> int:
    weights = {*model.parameters(), *model.buffers()}
    weights -= set() if job.tied else {model.get_input_embeddings().weight}
    cached = sum(2 * layer.keys[:, :, : job.filled].nbytes for layer in cache.layers)
    return sum(x.nbytes for x in weights) + cached


@torch.no_grad()
def measure(job: Job, side: str, options: argparse.Namespace) -> Row:
    torch._dynamo.reset()
    gc.collect()  # This worker's last model would take device memory from the other workers.
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    device = options.device
    model = build_model(job, device)
    cache, token = filled_cache(model, job), torch.randint(job.words, (job.batch, 1), device=device)

    def step(forward: Callable[..., Any], cache: Any = cache) -> Tensor:
        return forward(token, past_key_values=cache).logits

    def rewind() -> None:
        for layer in cache.layers:
            layer.cumulative_length.fill_(job.filled)

    def steps() -> None:
        for _ in range(STEPS):
            step(compiled)

    def checked(compiled: Callable[..., Any]) -> Row:
        results = []
        for forward in (compiled, model.forward):
            rewind()
            results.append(step(forward))
        rewind()
        wide = torch.float64 if job.dtype is torch.float32 else torch.float32
        fault = accuracy.find_fault(*results, step(model.to(wide), _widened(cache, wide)))
        return {"error": f"wrong logits: {fault}"} if fault else {}

    with _compiled(model.forward, side, device) as compiled:
        row: Row = {f"{side}_first_s": timing.elapsed_seconds(lambda: step(compiled), device)}
        with own_device():
            rounds = []
            for _ in range(1 + timing.ROUNDS):
                rewind()
                rounds.append(timing.elapsed_seconds(steps, device))
            row[f"{side}_ms"] = statistics.median(rounds[1:]) / STEPS * 1e3
            if options.kernels:
                row[f"{side}_kernels"] = timing.profile_kernels(lambda: step(compiled), device)
            if side == "fusewright":
                row |= {"bytes": bytes_of_step(model, cache, job)} | checked(compiled)
    return row


def _widened(cache: Any, dtype: torch.dtype) -> Any:
    wide = copy.deepcopy(cache)
    for layer in wide.layers:
        layer.keys, layer.values = layer.keys.to(dtype), layer.values.to(dtype)
    return wide


@contextlib.contextmanager
def _compiled(forward: Callable[..., Any], side: str, device: str) -> Iterator[Callable[..., Any]]:
    from torch._inductor import config

    how: dict[str, Any] = {"mode": "reduce-overhead"} if device == "cuda" else {}
    if device == "cpu" and side == "fusewright":
        how = {"options": {"freezing": True}}
    with config.patch(freezing=device == "cpu"):
        yield torch.compile(forward, backend=side, dynamic=False, fullgraph=True, **how)


def memory_rate(device: str) -> float:
    if device == "cuda":
        return timing.copy_rate(device)
    data = torch.ones(1 << 27)
    return data.nbytes / timing.wall_seconds(data.sum)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = common_parser(__doc__)
    add_jobs_option(parser)
    parser.add_argument("--layers", type=positive, help="use this many layers, for a quick look")
    parser.add_argument("--kernels", action="store_true", help="put each side's profile in --json")
    options = parser.parse_args(arguments)
    check_jobs(parser, options)
    jobs = JOBS[options.device]
    names, sides = select(parser, jobs, options.filter), SIDES[options.no_inductor :]
    if options.jobs > 1:
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    rate = memory_rate(options.device)
    conditions = describe_machine(options.device) | {"memory rate, GB/s": rate / 1e9}
    report = Report(options, conditions, COLUMNS, names)
    cases = {
        f"{name}/{side}": functools.partial(
            measure, replace(jobs[name], layers=options.layers or jobs[name].layers), side, options
        )
        for name in names
        for side in sides
    }
    with contextlib.closing(measure_all(options.device, options.jobs, cases)) as rows:
        for name in names:
            row = {key: value for _ in sides for key, value in next(rows).items()} | {"name": name}
            if "bytes" in row:
                row["floor_ms"] = row["bytes"] / rate * 1e3
                row["share"] = 100 * row["floor_ms"] / row["fusewright_ms"]
            if "inductor_ms" in row and "fusewright_ms" in row:
                row["speedup"] = row["inductor_ms"] / row["fusewright_ms"]
            report.add(row)
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
