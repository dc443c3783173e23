"""Seconds from `torch.compile` to the end of a model's first call, in a first and a second process.

The first process has empty caches. "dynamo" is `backend="eager"`, which no backend can beat by
much. The models have random weights. On a busy machine, read the processor times.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

import torch

from benchmarks.caches import cache_variables
from benchmarks.options import output_path, positive
from benchmarks.report import Column, Report, Row, describe_machine

BACKENDS = {"dynamo": "eager", "inductor": "inductor", "fusewright": "fusewright"}
COLUMNS = (
    *(
        Column(f"{process}_{clock}_s", (process, f"{clock} s"), ".2f", summarised=False)
        for process in ("first", "second")
        for clock in ("wall", "processor")
    ),
    Column("hits", ("cache", "hits"), "d", summarised=False),
)
SMOLLM2 = {
    "num_hidden_layers": 30,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}


def bert(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        return model.eval()(input_ids=tokens).last_hidden_state


def gpt2(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    loss = model.train()(input_ids=tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    return model.transformer.wpe.weight.grad


def smollm2(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    """Twenty tokens on a growing cache: a prompt, a first step, and a step of symbolic length."""
    options = {"max_new_tokens": 20, "min_new_tokens": 20, "do_sample": False, "pad_token_id": 0}
    return model.eval().generate(tokens[:, :20], **options)


JOBS: dict[str, tuple[str, dict[str, Any], Callable[..., torch.Tensor]]] = {
    "bert": ("BertModel", {}, bert),
    "gpt2": ("GPT2LMHeadModel", {}, gpt2),
    "smollm2": ("LlamaForCausalLM", SMOLLM2, smollm2),
}


def first_call(job: str, side: str, device: str, layers: int | None) -> dict[str, float]:
    import transformers
    from torch._dynamo.utils import counters

    class_name, sizes, run = JOBS[job]
    model_class = getattr(transformers, class_name)
    config = model_class.config_class(**sizes)
    config.num_hidden_layers = layers or config.num_hidden_layers
    torch.manual_seed(0)
    with torch.device(device):
        model, tokens = model_class(config), torch.randint(3, config.vocab_size, (1, 128))
    run(model, tokens).cpu()  # Loading PyTorch's own libraries is no compiler's cost.
    model.zero_grad()
    wall, processor = time.perf_counter(), _processor_time()
    model.forward = torch.compile(model.forward, backend=BACKENDS[side])
    result = run(model, tokens).cpu()
    return {
        "wall": time.perf_counter() - wall,
        "processor": _processor_time() - processor,
        "hits": counters["aot_autograd"]["autograd_cache_hit"],
        "checksum": result.double().abs().sum().item(),
    }


def _processor_time() -> float:
    return sum(os.times()[:4])


def processes(job: str, side: str, options: argparse.Namespace) -> Row:
    command = [sys.executable, "-m", "benchmarks.startup", "--device", options.device]
    command += ["--child", job, side, *(["--layers", str(options.layers)] * bool(options.layers))]
    found = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root:
        # An installed package has its bytecode, so a checkout must be allowed to write it.
        variables = os.environ | cache_variables(root) | {"PYTHONDONTWRITEBYTECODE": ""}
        for _ in range(1 if side == "dynamo" else 2):
            done = subprocess.run(command, env=variables, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"{job} with {side} failed:\n{done.stderr[-2000:]}")
            found.append(json.loads(done.stdout.splitlines()[-1]))
    row: Row = {"name": f"{job}/{side}", "hits": found[-1]["hits"]}
    for process, run in zip(("first", "second"), found, strict=False):
        row |= {f"{process}_{clock}_s": run[clock] for clock in ("wall", "processor")}
    return row | {"same_result": found[0]["checksum"] == found[-1]["checksum"]}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--sides", nargs="+", choices=BACKENDS, default=list(BACKENDS))
    parser.add_argument("--layers", type=positive, help="fewer layers than the models have")
    parser.add_argument("--workers", type=positive, default=1, help="processes at a time")
    parser.add_argument("--json", type=output_path, metavar="PATH", help="also write results here")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.child:
        print(json.dumps(first_call(*options.child, options.device, options.layers)))
        return 0
    pairs = [(job, side) for job in options.jobs for side in options.sides]
    report = Report(options, describe_machine(options.device), COLUMNS, list(map("/".join, pairs)))
    with ThreadPoolExecutor(options.workers) as pool:
        for future in as_completed([pool.submit(processes, *pair, options) for pair in pairs]):
            report.add(future.result())
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
