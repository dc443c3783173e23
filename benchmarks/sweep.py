"""Look for cliffs: softmax, layer norm, its backward, sums and transposes over many row lengths.

Cases are named function/dtype/length. The length is that of the input's rows, except in
transpose_to, where it is the output's. Results are checked on a sample of rows. The usual disk
caches are used, and `python -m benchmarks.plot` draws the JSON.
"""

from __future__ import annotations

import functools
import itertools
import math
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from torch import Tensor

from benchmarks import timing
from benchmarks.compare import Comparison
from benchmarks.families import FAMILIES
from benchmarks.options import (
    DTYPES,
    add_backend_option,
    add_jobs_option,
    check_jobs,
    common_parser,
    compiled_backends,
    positive,
    select,
)
from benchmarks.report import Report, Row, describe_machine
from benchmarks.worker import Worker, measure_all

POWERS_OF_TWO = (8, 32, 128, 1024, 4096, 16384, 65536, 262144)
NEIGHBOURS = (7, 33, 127, 513, 1023, 4097, 32769, 262147)
MODEL_WIDTHS = (80, 320, 768, 2560, 7168, 12288, 50257, 128256)
LENGTHS = sorted(POWERS_OF_TWO + NEIGHBOURS + MODEL_WIDTHS)


@dataclass(frozen=True)
class Point:
    function: str
    dtype: str
    length: int

    @property
    def name(self) -> str:
        return f"{self.function}/{self.dtype}/{self.length}"

    def inputs(self, device: str, mebibytes: int) -> tuple[Tensor, ...]:
        dtype = DTYPES[self.dtype]
        rows = math.ceil((mebibytes << 20) / (self.length * dtype.itemsize))
        return FAMILIES[self.function].build(rows, self.length, device, dtype)


def measure(point: Point, mebibytes: int, comparison: Comparison) -> Row:
    family, inputs = FAMILIES[point.function], point.inputs(comparison.device, mebibytes)
    row = comparison.run(family.fn, inputs, family.check_sample)
    return {"shape": list(inputs[0].shape), **row}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = common_parser(__doc__)
    add_backend_option(parser)
    parser.add_argument("--lengths", type=positive, nargs="+", default=LENGTHS, metavar="N")
    parser.add_argument("--dtype", choices=DTYPES, nargs="+", default=["bfloat16", "float32"])
    parser.add_argument(
        "--mebibytes", type=positive, default=256, help="least size of an input (default: 256)"
    )
    add_jobs_option(parser)
    options = parser.parse_args(arguments)
    check_jobs(parser, options)
    grid = itertools.starmap(Point, itertools.product(FAMILIES, options.dtype, options.lengths))
    by_name = {point.name: point for point in grid}
    names = select(parser, by_name, options.filter)
    backends = tuple(compiled_backends(options))

    with Worker(options.device) as worker:
        conditions = worker.call(describe_machine, options.device)
        rate = worker.call(timing.copy_rate, options.device)
    conditions |= {"input MiB": options.mebibytes, "copy GB/s": rate / 1e9}
    comparison = Comparison(options.device, backends, rate)
    report = Report(options, conditions, comparison.columns(), names)
    cases = {
        name: functools.partial(measure, by_name[name], options.mebibytes, comparison)
        for name in names
    }
    for row in measure_all(options.device, options.jobs, cases):
        report.add(row | asdict(by_name[row["name"]]))
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
