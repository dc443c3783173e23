"""Check and time the 24 memory-bound workloads, or with --others a wider set.

"Of copy" is the bytes of inputs and outputs per second, as a share of a large copy's. First calls
start from empty disk caches, after each backend has compiled one unrelated tiny function, so that
imports are not counted.
"""

from __future__ import annotations

import argparse
import functools
import sys
from collections.abc import Sequence

import torch

from benchmarks import timing
from benchmarks.caches import empty_caches
from benchmarks.compare import Comparison
from benchmarks.in_cache import fit_in_cache
from benchmarks.options import (
    DEFAULT_DTYPE,
    DTYPES,
    add_backend_option,
    add_jobs_option,
    check_jobs,
    common_parser,
    compiled_backends,
    positive,
    select,
)
from benchmarks.others import OTHERS
from benchmarks.report import Report, Row, describe_machine
from benchmarks.worker import Worker, measure_all
from benchmarks.workloads import WORKLOADS

BY_NAME = {workload.name: workload for workload in (*WORKLOADS, *OTHERS)}
DEFAULT_SHRINK = {"cuda": 1, "cpu": 8}


def measure(name: str, options: argparse.Namespace, comparison: Comparison) -> Row:
    workload, dtype = BY_NAME[name], DTYPES[options.dtype]
    if options.in_cache:
        workload = fit_in_cache(workload, dtype)
    torch.manual_seed(0)
    inputs = workload.build(options.device, dtype, options.shrink)
    if not inputs[0].numel():
        return {"error": f"--shrink {options.shrink} leaves it empty"}
    return {"shape": list(inputs[0].shape), **comparison.run(workload.fn, inputs)}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = common_parser(__doc__)
    add_backend_option(parser)
    add_jobs_option(parser)
    parser.add_argument("--others", action="store_true", help="those of benchmarks/others.py")
    parser.add_argument("--dtype", choices=DTYPES, help="default: bfloat16 on cuda, else float32")
    parser.add_argument("--dynamic", action="store_true", help="compile with symbolic sizes")
    parser.add_argument("--no-eager", action="store_true", help="do not time eager")
    sizes = parser.add_mutually_exclusive_group()
    sizes.add_argument("--shrink", type=positive, help="divide the rows (default: 8 on the CPU)")
    sizes.add_argument("--in-cache", action="store_true", help="inputs and outputs within 1 MiB")
    options = parser.parse_args(arguments)
    check_jobs(parser, options)
    options.dtype = options.dtype or DEFAULT_DTYPE[options.device]
    options.shrink = options.shrink or (1 if options.in_cache else DEFAULT_SHRINK[options.device])
    workloads = OTHERS if options.others else WORKLOADS
    names = select(parser, (workload.name for workload in workloads), options.filter)
    backends = compiled_backends(options) + ([] if options.no_eager else ["eager"])

    with Worker(options.device) as worker:
        conditions = worker.call(describe_machine, options.device)
        rows = "within 1 MiB" if options.in_cache else f"rows / {options.shrink}"
        conditions["sizes"] = f"{rows}, {'symbolic' if options.dynamic else 'static'}"
        conditions["dtype"] = options.dtype
        conditions["first call"] = "empty caches; imports paid beforehand on an unrelated function"
        rate = None if options.in_cache else worker.call(timing.copy_rate, options.device)
        if rate:
            conditions["copy GB/s"] = rate / 1e9
    distinct, alone = tuple(dict.fromkeys(backends)), options.jobs == 1
    comparison = Comparison(options.device, distinct, rate, options.dynamic, first_call=alone)
    report = Report(options, conditions, comparison.columns(), names)
    cases = {name: functools.partial(measure, name, options, comparison) for name in names}
    with empty_caches():
        for row in measure_all(options.device, options.jobs, cases):
            report.add(row)
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
