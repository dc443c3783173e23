"""Few rows, as in decoding: too little work to fill a GPU unless each row is split.

Cases are named function/rows/length. A GPU is timed under CUDA graph replay, a CPU by the clock.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Sequence

import torch

from benchmarks import workloads
from benchmarks.compare import Comparison
from benchmarks.families import sum_inner
from benchmarks.options import (
    DEFAULT_DTYPE,
    DTYPES,
    add_backend_option,
    common_parser,
    compiled_backends,
    select,
)
from benchmarks.report import Report, Row, describe_machine
from benchmarks.worker import Worker

ROWS = (1, 16, 128)
LENGTHS = (4096, 128256)
FUNCTIONS = {
    "softmax": (workloads.softmax, 0),
    "rmsnorm": (workloads.rmsnorm, 1),
    "layernorm": (workloads.layernorm, 2),
    "sum": (sum_inner, 0),
}
"""Each function, and how many vectors (weight, bias) it takes after the rows."""


def measure(function: str, rows: int, length: int, dtype: str, comparison: Comparison) -> Row:
    fn, vectors = FUNCTIONS[function]
    torch.manual_seed(0)
    shapes = [(rows, length)] + [(length,)] * vectors
    inputs = [torch.randn(s, device=comparison.device, dtype=DTYPES[dtype]) for s in shapes]
    return comparison.run(fn, inputs)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = common_parser(__doc__)
    add_backend_option(parser)
    parser.add_argument("--dtype", choices=DTYPES, help="default: bfloat16 on cuda, else float32")
    options = parser.parse_args(arguments)
    options.dtype = options.dtype or DEFAULT_DTYPE[options.device]
    cases = {"/".join(map(str, case)): case for case in itertools.product(FUNCTIONS, ROWS, LENGTHS)}
    names = select(parser, cases, options.filter)
    on_gpu = options.device == "cuda"
    comparison = Comparison(options.device, tuple(compiled_backends(options)), graph_replay=on_gpu)

    with Worker(options.device) as worker:
        conditions = worker.call(describe_machine, options.device)
        conditions |= {"dtype": options.dtype, "timer": "graph replay" if on_gpu else "wall clock"}
        report = Report(options, conditions, comparison.columns(), names)
        for name in names:
            report.add(worker.measure(name, measure, *cases[name], options.dtype, comparison))
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
