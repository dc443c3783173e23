"""Running modules under fusewright, Inductor and eager, each side as a job for a pool of workers.

Workers go on compiling while one has the GPU to itself, which it takes to check, to time, and to
let Inductor tune its kernels. The others then only make inputs and run a case once. Such a burst is
rare and short, so the least of three medians leaves it out.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks import timing, turns
from benchmarks.options import check_jobs, common_parser, positive, select
from benchmarks.report import Column, Report, Row, describe_machine
from benchmarks.worker import measure_all

SIDES = ("inductor", "fusewright", "eager")
CALLS_PER_ROUND = 3
TIMINGS = 3
SECONDS_APART = 0.05
"""Timings that follow each other at once can all fall into one burst of another worker."""
COLUMNS = (
    *(Column(f"{side}_us", (side, "µs")) for side in ("eager", "inductor", "fusewright")),
    Column("speedup_over_eager", ("speed vs", "eager"), ".2f"),
    Column("speedup_over_inductor", ("speed vs", "inductor"), ".2f"),
)


@dataclass(frozen=True)
class Case:
    """`step` runs the module or a compiled form of it. `check` is given a step's result."""

    module: nn.Module
    step: Callable[[Any], Any]
    check: Callable[[Any], None]
    freezing: bool = False
    many_launches: bool = False


Builder = Callable[[str, argparse.Namespace], Case]


def main(
    description: str | None,
    names: Callable[[str], Sequence[str]],
    build: Builder,
    arguments: Sequence[str] | None,
) -> int:
    """A benchmark's command line. `names` gives the cases for a device."""
    parser = common_parser(description)
    parser.add_argument("--jobs", type=positive, help="processes (default: the cores, on a GPU)")
    parser.add_argument("--only", choices=SIDES, nargs="+", help="measure just these sides")
    parser.add_argument(
        "--earlier", type=Path, help="take the other sides from this file (default: --json's)"
    )
    parser.add_argument("--kernels", action="store_true", help="put each side's profile in --json")
    parser.add_argument("--shrink", type=positive, default=1, help="divide the batch")
    options = parser.parse_args(arguments)
    chosen = select(parser, names(options.device), options.filter)
    sides = [side for side in SIDES if side in (options.only or SIDES)]
    if options.no_inductor and "inductor" in sides:
        sides.remove("inductor")
    cores = os.cpu_count() if not hasattr(os, "sched_getaffinity") else len(os.sched_getaffinity(0))
    if options.device == "cuda":
        options.jobs = options.jobs or min(cores, 16, len(chosen) * len(sides))
        # Inductor would otherwise start a process for each core in each of the workers.
        threads = "1" if len(chosen) > options.jobs else "4"
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", threads)
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    options.jobs = options.jobs or 1
    check_jobs(parser, options)

    conditions = describe_machine(options.device) | {"batch divided by": options.shrink}
    earlier = _earlier_rows(parser, options, conditions)
    report = Report(options, conditions, COLUMNS, chosen)
    jobs = {
        f"{name}/{side}": functools.partial(measure, build, name, side, options)
        for name in chosen
        for side in sides
    }
    kept = tuple(f"{side}_" for side in SIDES if side not in sides)
    results = measure_all(options.device, options.jobs, jobs, pause=False)
    with contextlib.closing(results):
        for name in chosen:
            row = {key: old for key, old in earlier.get(name, {}).items() if key.startswith(kept)}
            for side in sides:
                result = next(results)
                if "error" in result:
                    result["error"] = f"{side}: {result['error']}"
                row = result | row
            for peer in ("eager", "inductor"):
                if f"{peer}_us" in row and "fusewright_us" in row:
                    row[f"speedup_over_{peer}"] = row[f"{peer}_us"] / row["fusewright_us"]
            report.add(row | {"name": name})
    return report.finish()


def measure(build: Builder, name: str, side: str, options: argparse.Namespace) -> Row:
    torch._dynamo.reset()
    torch.manual_seed(0)
    with contextlib.ExitStack() as turn:
        be_alone = functools.cache(lambda: turn.enter_context(own_device()))
        case = build(name, options)
        with _compiled(case, side, be_alone) as runner:
            call = functools.partial(case.step, runner)
            result = call()
            if side != "inductor":
                # Memory that is held while waiting for a turn would add up over the workers.
                torch.cuda.empty_cache()
            be_alone()
            row: Row = {}
            if side == "fusewright":
                try:
                    case.check(result)
                except AssertionError as error:
                    row["error"] = f"wrong result: {error}"
            del result
            row[f"{side}_us"] = _seconds(call, case, options.device) * 1e6
            if options.kernels:
                row[f"{side}_kernels"] = timing.profile_kernels(call, options.device)
            return row


@contextlib.contextmanager
def _compiled(case: Case, side: str, be_alone: Callable[[], object]) -> Iterator[Any]:
    compile_whole = functools.partial(torch.compile, case.module, dynamic=False, fullgraph=True)
    if side == "eager":
        yield case.module
    elif side == "fusewright":
        yield compile_whole(backend=side, options={"freezing": True} if case.freezing else None)
    else:
        from torch._inductor import config

        with inductor_alone(be_alone) as inductor, config.patch(freezing=case.freezing):
            yield compile_whole(backend=inductor)


@contextlib.contextmanager
def inductor_alone(be_alone: Callable[[], object]) -> Iterator[Callable[..., Any]]:
    """Inductor as a backend that calls `be_alone` before it runs a graph.

    Its first run times kernels to choose their block sizes, so other work would mislead it.
    """
    from torch._functorch import config

    def inductor(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        compiled = torch._dynamo.lookup_backend("inductor")(graph, inputs)

        def run_alone(*arguments: Any) -> Any:
            be_alone()
            return compiled(*arguments)

        return run_alone

    # Inductor's turn starts with its first run, so the backward pass is compiled before that.
    with config.patch(force_non_lazy_backward_lowering=True):
        yield inductor


@contextlib.contextmanager
def own_device() -> Iterator[None]:
    with turns.own_turn():
        try:
            yield
        finally:
            torch.cuda.empty_cache()


def _seconds(call: timing.Call, case: Case, device: str) -> float:
    if device == "cpu":
        return timing.wall_seconds(call)
    if case.many_launches:
        call()
        return timing.busy_seconds(call)
    medians = [timing.device_seconds(call, CALLS_PER_ROUND)]
    for _ in range(TIMINGS - 1):
        time.sleep(SECONDS_APART)
        medians.append(timing.device_seconds(call, CALLS_PER_ROUND))
    return min(medians)


def _earlier_rows(
    parser: argparse.ArgumentParser, options: argparse.Namespace, conditions: dict[str, Any]
) -> dict[str, Row]:
    path = options.earlier or options.json
    if not options.only or not path or not (options.earlier or path.exists()):
        return {}
    try:
        document = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        parser.error(f"cannot read earlier results from {path}: {error}")
    if document["conditions"] != conditions:
        parser.error(f"{path} was measured with {document['conditions']}, not {conditions}")
    if path == options.json and options.filter:
        parser.error(f"this would drop rows from {path}: name it with --earlier, and a new --json")
    return {row["name"]: row for row in document["rows"]}
