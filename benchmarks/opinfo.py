"""Times PyTorch's OpInfo ops at a large size beside eager, and lists those over 1.5 times its time.

The forward and the backward pass are compiled apart, without Dynamo. The backward pass starts from
the tensors that autograd saves. A pass is left out if it has no generated kernel, or if a part of
it has no lowering. Ops that take no floats get int32.
"""

from __future__ import annotations

import argparse
import faulthandler
import functools
import itertools
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, fx

from benchmarks import accuracy, timing, turns
from benchmarks.large_samples import Function, aten_graph, large_samples, substituted
from benchmarks.options import (
    DEFAULT_DTYPE,
    DTYPES,
    add_jobs_option,
    check_jobs,
    common_parser,
    positive,
    select,
)
from benchmarks.report import Column, Report, Row, describe_machine
from benchmarks.worker import measure_with, workers_for
from fusewright.aten.decompositions import decompositions
from fusewright.aten.importer import import_graph
from fusewright.runtime.driver import compile_graph

LIMIT = 1.5
ROUNDS = 5
LONG_SECONDS = 0.05
"""A call that takes longer is timed once, since all other workers wait meanwhile."""
ELEMENTS = {"cuda": 1 << 25, "cpu": 1 << 21}
PASSES = ("forward", "backward")
COLUMNS = [
    column
    for name in PASSES
    for column in (
        Column(f"{name}_eager_us", (name, "eager µs"), summarised=False),
        Column(f"{name}_ratio", (name, "vs eager"), ".2f"),
    )
]


@functools.cache
def infos() -> dict[str, Any]:
    # The import changes global settings of PyTorch, so only workers make it.
    from torch.testing._internal.common_methods_invocations import op_db

    # Most ways to enlarge a sample are refused, and each refusal would be logged with its stack.
    logging.getLogger("torch._subclasses.fake_tensor").disabled = True
    return {info.full_name: info for info in op_db if "sparse" not in info.name}


def info_names() -> list[str]:
    return list(infos())


def measure(name: str, options: argparse.Namespace) -> Row:
    info = infos()[name]
    # PyTorch traces some ops into steps for each element of an axis, which can take minutes. This
    # ends the worker, after printing where it was.
    faulthandler.dump_traceback_later(options.seconds, exit=True)
    try:
        return _slowest(info, options)
    finally:
        faulthandler.cancel_dump_traceback_later()


def _slowest(info: Any, options: argparse.Namespace) -> Row:
    """Of the samples, each pass keeps the figures of its slowest."""
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    row: Row = {}
    samples = large_samples(info, options.device, DTYPES[options.dtype], options.elements)
    for function, inputs in itertools.islice(samples, options.samples):
        shapes = " ".join(str(list(x.shape)) for x in inputs[:4])
        for label in PASSES:
            theirs, own = (
                (f, inputs) if label == "forward" else _backward(info, f, inputs)
                for f in (function, substituted(function))
            )
            if not (theirs and own) or not (times := _compare(*own, theirs, options)):
                break
            eager, ours = times
            if ours / eager > row.get(f"{label}_ratio", 0):
                figures = {"eager_us": eager * 1e6, "ratio": ours / eager, "shapes": shapes}
                row |= {f"{label}_{key}": value for key, value in figures.items()}
    return row


def _backward(
    info: Any, function: Function, inputs: Sequence[Tensor]
) -> tuple[Function, list[Tensor]] | None:
    """The backward pass, as a function of the results' gradients and the saved tensors."""
    dtypes = info.supported_backward_dtypes(inputs[0].device.type)
    if not info.supports_autograd or inputs[0].dtype not in dtypes:
        return None
    saved: list[Tensor] = []

    def pack(x: Tensor) -> int:
        saved.append(x.detach())
        return len(saved) - 1

    # Some operands, such as running statistics, have no gradient. The first always has one.
    for count in (len(inputs), 1):
        leaves = [
            x.detach().requires_grad_(x.is_floating_point() and place < count)
            for place, x in enumerate(inputs)
        ]
        saved.clear()
        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, saved.__getitem__):
                results = [x for x in function(*leaves) if x.requires_grad]
            break
        except RuntimeError:
            if count == 1:
                raise
    if not results:
        return None
    wanted = [x for x in leaves if x.requires_grad]

    def backward(*given: Tensor) -> list[Tensor]:
        saved[:] = given[len(results) :]
        found = torch.autograd.grad(
            results, wanted, given[: len(results)], retain_graph=True, allow_unused=True
        )
        return [x for x in found if x is not None]

    return backward, [*map(torch.randn_like, results), *saved]


def _compare(
    function: Function,
    inputs: Sequence[Tensor],
    in_eager: tuple[Function, Sequence[Tensor]],
    options: argparse.Namespace,
) -> tuple[float, float] | None:
    """Eager's seconds and ours."""
    plain = aten_graph(function, inputs)
    table = decompositions(training=False)
    module = aten_graph(torch.func.functionalize(plain), inputs, table)
    module.graph.eliminate_dead_code()
    imported = import_graph(module)
    if any(getattr(node.op, "fallback_reason", None) for node in imported.graph.nodes):
        return None
    plan = compile_graph(imported.graph)
    if not plan.describe(inputs).kernels:
        return None
    calls = functools.partial(in_eager[0], *in_eager[1]), functools.partial(plan.run, *inputs)
    # Eager too may compile or load a kernel, for which the others need not wait.
    for call in calls:
        call()
    with turns.own_turn():
        if options.check and _is_repeatable(plain):
            before = [x.clone() for x in inputs]
            accuracy.check(plain, before, imported.results(list(plan.run(*inputs))))
        if options.device == "cpu":
            eager, ours = map(timing.fastest_seconds, calls)
        elif timing.elapsed_seconds(calls[0], "cuda") > LONG_SECONDS:
            eager, ours = (timing.elapsed_seconds(call, "cuda") for call in calls)
        elif timing.waits_for_device(calls[0]):
            eager, ours = map(timing.busy_seconds, calls)
        else:  # Other workers make their samples meanwhile, which slows some rounds.
            rounds = [[timing.device_seconds(call, 2, 1) for call in calls] for _ in range(ROUNDS)]
            eager, ours = map(min, zip(*rounds, strict=True))
    return eager, ours


def _is_repeatable(module: fx.GraphModule) -> bool:
    return not any(
        torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        for node in module.graph.nodes
    )


def _slow_passes(row: Row) -> list[str]:
    return [label for label in PASSES if row.get(f"{label}_ratio", 0) > LIMIT]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = common_parser(__doc__, inductor=False)
    add_jobs_option(parser)
    parser.add_argument("--dtype", choices=DTYPES, help="default: bfloat16 on cuda, else float32")
    parser.add_argument("--elements", type=positive, help=f"in a tensor (default: {ELEMENTS})")
    parser.add_argument("--samples", type=positive, default=1, help="how many for each op")
    parser.add_argument("--seconds", type=positive, default=60, help="the limit for each op")
    parser.add_argument("--check", action="store_true", help="also apply the accuracy rule")
    options = parser.parse_args(arguments)
    check_jobs(parser, options)
    options.dtype = options.dtype or DEFAULT_DTYPE[options.device]
    options.elements = options.elements or ELEMENTS[options.device]
    if options.jobs > 1:
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    with workers_for(options.device, options.jobs) as workers:
        # Importing the samples takes as long as timing a hundred ops, so all do it at once.
        with ThreadPoolExecutor(options.jobs) as threads:
            known, *_ = threads.map(lambda worker: worker.call(info_names), workers)
        names = select(parser, known, options.filter)
        conditions = describe_machine(options.device) | {"dtype": options.dtype}
        report = Report(options, conditions, COLUMNS, names)
        cases = {name: functools.partial(measure, name, options) for name in names}
        doubted = {}
        for row in measure_with(workers, cases, pause=False, in_order=False):
            if options.jobs > 1 and ("error" in row or _slow_passes(row)):
                doubted[row["name"]] = cases[row["name"]]
            elif len(row) > 1:
                report.add(row)
        # Another worker's samples can hold the device for a millisecond, so now all take turns.
        for row in measure_with(workers, doubted, in_order=False):
            report.add(row)
    status = report.finish()
    slow = [
        (row[f"{label}_ratio"], f"{row['name']}, {label}: {row[f'{label}_shapes']}")
        for row in report.rows
        for label in _slow_passes(row)
    ]
    print(f"{len(report.rows)} ops were tried; {len(slow)} passes take over {LIMIT} times as long")
    for ratio, description in sorted(slow, reverse=True):
        print(f"{ratio:7.2f} {description}")
    return 1 if slow else status


if __name__ == "__main__":
    sys.exit(main())
