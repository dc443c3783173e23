"""Whole models: step time, first call and peak memory.

Each backend runs in a process of its own with empty caches, so its first call includes its imports.
Steps are timed by the wall clock, without CUDA graphs. Inference compiles with fullgraph=True.
"Added vs inductor" compares the parts of the first call that go beyond aot_eager's.
With --together, Inductor still tunes its kernels alone, and its wait for that is not counted.

Fusewright is checked after it is timed. In bfloat16 its error against the float32 model is at most
1.5 times eager's (the largest error of the output, or the norm of the gradients' error). In float32
it is within 1e-4 of eager.
"""

from __future__ import annotations

import contextlib
import functools
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from benchmarks import sides, timing
from benchmarks.caches import cache_variables
from benchmarks.model_zoo import MODELS, Model
from benchmarks.options import DEFAULT_DTYPE, DTYPES, common_parser, positive, select
from benchmarks.report import Column, Report, Row, describe_machine
from benchmarks.worker import Worker

BACKENDS = ("eager", "aot_eager", "inductor", "fusewright")
DEFAULT_MODELS = {"cuda": ["bert", "vit", "gpt2", "llama", "moe"], "cpu": ["minilm"]}
WARM_UP_STEPS = 2
TIMED_STEPS = 15
LARGEST_ERROR_RATIO = 1.5
FLOAT32_TOLERANCE = 1e-4
COLUMNS = (
    Column("step_ms", ("step", "ms"), ".2f", summarised=False),
    Column("first_s", ("first", "call, s"), summarised=False),
    Column("peak_gib", ("peak", "GiB"), ".3f", summarised=False),
    Column("speedup_over_eager", ("speed vs", "eager"), ".2f"),
    Column("speedup_over_inductor", ("speed vs", "inductor"), ".2f"),
    Column("first_call_ratio", ("first vs", "inductor"), ".2f"),
    Column("added_ratio", ("added vs", "inductor"), ".2f", summarised=False),
    Column("peak_ratio", ("peak vs", "inductor"), ".2f"),
    Column("error_ratio", ("error vs", "eager's"), ".2f", summarised=False),
    Column("difference", ("off from", "eager"), ".1e", summarised=False),
)


@dataclass(frozen=True)
class Case:
    name: str
    backend: str
    device: str
    dtype: torch.dtype
    profiled: bool
    model: Model = field(compare=False)


@functools.cache
def prepare(case: Case) -> tuple[nn.Module, Tensor, Callable[[], list[Tensor]], float]:
    """The module, its batch, a step, and the seconds of the first step. Once in each process."""
    model, device = case.model, case.device
    module, batch = model.build(device, case.dtype)
    waited = 0.0
    with contextlib.ExitStack() as stack:

        @functools.cache
        def be_alone() -> None:
            nonlocal waited
            start = time.perf_counter()
            stack.enter_context(sides.own_device())
            waited = time.perf_counter() - start

        runner, backend = module, case.backend
        if backend == "inductor":
            backend = stack.enter_context(sides.inductor_alone(be_alone))
        if backend != "eager":
            whole = not model.training
            runner = torch.compile(module, backend=backend, dynamic=False, fullgraph=whole)
        step = functools.partial(model.step, runner, batch)
        first = timing.elapsed_seconds(step, device) - waited
    module.zero_grad()
    torch.cuda.empty_cache()
    return module, batch, step, first


def first_call(case: Case) -> Row:
    return {"first_s": prepare(case)[-1]}


def measure(case: Case) -> Row:
    (module, batch, step, first), device = prepare(case), case.device
    for _ in range(WARM_UP_STEPS):
        step()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    seconds = statistics.median(timing.elapsed_seconds(step, device) for _ in range(TIMED_STEPS))
    row = {"step_ms": seconds * 1e3, "first_s": first, "peak_gib": _peak_bytes(device) / 2**30}
    if case.profiled:
        row["kernels"] = timing.profile_kernels(step, device)
    if case.backend == "fusewright":
        row |= check(case.model, module, batch, step())
    module.zero_grad()
    torch.cuda.empty_cache()
    return row


def measure_group(cases: Sequence[Case]) -> Iterator[Row]:
    """The first calls run side by side. Steps are then timed with nothing else running."""
    with contextlib.ExitStack() as stack:
        workers = []
        for case in cases:
            caches = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            workers.append(stack.enter_context(Worker(case.device, cache_variables(caches))))
        with ThreadPoolExecutor(len(cases)) as threads:
            for worker, case in zip(workers, cases, strict=True):
                if case.backend != "eager":
                    threads.submit(worker.measure, case.name, first_call, case)
        for worker, case in zip(workers, cases, strict=True):
            with worker:  # It ends here, since its model would take memory from the later ones.
                yield worker.measure(case.name, measure, case)


def check(model: Model, module: nn.Module, batch: Tensor, actual: list[Tensor]) -> Row:
    """Compare `actual` with what the uncompiled module gives. Leaves the module in float32."""
    eager = model.step(module, batch)
    row: Row = {"difference": _distance(actual, eager, torch.inf)}
    if eager[0].dtype is torch.float32:
        if not row["difference"] <= FLOAT32_TOLERANCE:
            row["error"] = f"differs from eager by more than {FLOAT32_TOLERANCE}"
        return row
    module.zero_grad()  # Converting the module would convert the gradients in `eager` too.
    reference = model.step(module.float(), batch)
    order = 2 if model.training else torch.inf
    row["error_ratio"] = _distance(actual, reference, order) / _distance(eager, reference, order)
    if not row["error_ratio"] <= LARGEST_ERROR_RATIO:
        row["error"] = f"error against float32 is over {LARGEST_ERROR_RATIO} times eager's"
    return row


def beside_peers(row: Row, peers: dict[str, Row]) -> Row:
    ratios = {
        f"speedup_over_{name}": peers[name]["step_ms"] / row["step_ms"]
        for name in ("eager", "inductor")
        if name in peers
    }
    if "inductor" not in peers:
        return ratios
    inductor = peers["inductor"]
    ratios["peak_ratio"] = row["peak_gib"] / inductor["peak_gib"]
    ratios["first_call_ratio"] = row["first_s"] / inductor["first_s"]
    if "aot_eager" in peers:
        tracing = peers["aot_eager"]["first_s"]
        ratios["added_ratio"] = (row["first_s"] - tracing) / (inductor["first_s"] - tracing)
    return ratios


def _distance(left: list[Tensor], right: list[Tensor], order: float) -> float:
    norm = functools.partial(torch.linalg.vector_norm, ord=order)
    parts = [norm(a.float() - b.float()) for a, b in zip(left, right, strict=True)]
    return norm(torch.stack(parts)).item()


def _peak_bytes(device: str) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def main(arguments: Sequence[str] | None = None) -> int:
    parser = common_parser(__doc__)
    parser.add_argument("--model", choices=MODELS, nargs="+", help=f"default: {DEFAULT_MODELS}")
    parser.add_argument("--backend", choices=BACKENDS, nargs="+", default=BACKENDS)
    for size in ("layers", "batch", "length"):
        parser.add_argument(f"--{size}", type=positive, help="in place of the model's own")
    parser.add_argument(
        "--together", action="store_true", help="make all first calls at once, given many cores"
    )
    parser.add_argument("--dtype", choices=DTYPES, help="default: bfloat16 on cuda, else float32")
    parser.add_argument("--kernels", action="store_true", help="put each profile in --json")
    options = parser.parse_args(arguments)
    dtype = options.dtype or DEFAULT_DTYPE[options.device]
    left_out = ["inductor"] if options.no_inductor else []
    backends = [name for name in BACKENDS if name in options.backend and name not in left_out]
    if not backends:
        parser.error("--no-inductor leaves no backend to run")
    models = options.model or DEFAULT_MODELS[options.device]
    names = select(
        parser, (f"{m}/{backend}" for m in models for backend in backends), options.filter
    )

    conditions = describe_machine(options.device) | {
        "dtype": dtype,
        "peak": "allocated in a step" if options.device == "cuda" else "resident, compiling too",
    }
    report = Report(options, conditions, COLUMNS, names)
    measured: dict[str, dict[str, Row]] = {name: {} for name in models}
    cases = []
    for name in names:
        model_name, backend = name.split("/")
        model = MODELS[model_name]
        model = replace(
            model,
            config=model.config | ({"num_hidden_layers": options.layers} if options.layers else {}),
            batch=options.batch or model.batch,
            length=options.length or model.length,
        )
        cases.append(Case(name, backend, options.device, DTYPES[dtype], options.kernels, model))
    for group in [cases] if options.together else [[case] for case in cases]:
        for row in measure_group(group):
            model_name, backend = row["name"].split("/")
            if "error" not in row:
                if backend == "fusewright":
                    row |= beside_peers(row, measured[model_name])
                measured[model_name][backend] = row
            report.add(row)
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
