"""Single products of few rows beside the library's, and attention for one query on a long cache.

Cases are named rows x columns x depth, with the dtype, and T where the columns lie innermost. Calls
take turns among copies of the weight, so that it does not stay in a cache. A GPU is timed under
CUDA graph replay, and a CPU by the clock. Results are checked by the accuracy rule.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import accuracy, timing, turns
from benchmarks.options import DTYPES, add_jobs_option, check_jobs, common_parser, select
from benchmarks.report import Column, Report, Row, describe_machine
from benchmarks.worker import measure_all

CYCLED_BYTES = 160 << 20
ROWS = (1, 3, 8, 16, 32)
REAL = ((2048, 2048), (512, 2048), (8192, 2048), (2048, 8192), (14336, 4096), (4096, 14336))
ODD = ((50257, 768), (1536, 576), (3001, 1999), (1000, 4100), (256, 16384))
SMALL = ((576, 576), (1536, 576), (576, 1536), (1536, 384), (2048, 2048), (3001, 1999))
COLUMNS = (
    Column("library_us", ("library", "µs"), summarised=False),
    Column("fusewright_us", ("fusewright", "µs"), summarised=False),
    Column("speedup", ("speed vs", "library"), ".2f"),
    Column("rate", ("read", "GB/s"), ".0f"),
)

Case = tuple[Callable[..., Tensor], list[Tensor], list[Tensor]]
"""A function, its small arguments, and its large ones."""


def _product(rows: int, columns: int, depth: int, dtype: str, transposed: bool) -> Case:
    x = torch.randn(rows, depth, dtype=DTYPES[dtype])
    weight = torch.randn(columns, depth, dtype=x.dtype) / depth**0.5
    return F.linear, [x], [weight.t().contiguous().t() if transposed else weight]


def _attention(batch: int, keys: int, width: int) -> Case:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    q = torch.randn(batch, 32, 1, width, dtype=torch.bfloat16)
    return attend, [q], [torch.randn(batch, 8, keys, width, dtype=q.dtype) for _ in range(2)]


def cases(device: str) -> dict[str, Callable[[], Case]]:
    shapes = REAL + ODD if device == "cuda" else SMALL
    chosen = [(rows, *shape, "bfloat16", False) for shape in shapes for rows in ROWS]
    some = shapes[:1] + shapes[2:4] + shapes[-3:-2] if device == "cuda" else shapes
    kinds = ("bfloat16", True), ("float32", False), ("float32", True)
    chosen += [(rows, *shape, *kind) for kind in kinds for shape in some for rows in ROWS[::2]]
    found = {
        f"{'x'.join(map(str, case[:3]))}/{case[3]}{'/T' * case[4]}": functools.partial(
            _product, *case
        )
        for case in chosen
    }
    caches = (1, 32768, 128), (1, 4096, 128), (16, 4096, 64)
    return found | {
        f"attention/{b}x{n}x{d}": functools.partial(_attention, b, n, d) for b, n, d in caches
    }


@torch.no_grad()
def measure(name: str, device: str) -> Row:
    torch._dynamo.reset()
    torch.manual_seed(0)
    with torch.device(device):
        function, small, large = cases(device)[name]()
    size = sum(x.nbytes for x in large)
    count = min(-(-CYCLED_BYTES // size), 128) + 1
    copies = [[x.clone() for x in large] for _ in range(count)]
    ours = torch.compile(
        lambda *x: function(*x), backend="fusewright", dynamic=False, fullgraph=True
    )
    actual = ours(*small, *large)

    def seconds(call: Callable[..., Tensor]) -> float:
        calls = -(-timing.CALLS_PER_GRAPH // count) * count

        def cycle() -> None:
            for weights in itertools.islice(itertools.cycle(copies), calls):
                call(*small, *weights)

        timer = functools.partial(timing.replay_seconds, calls=1)
        return (timer if device == "cuda" else timing.fastest_seconds)(cycle) / calls

    with turns.own_turn():
        accuracy.check(function, [*small, *large], actual)
        theirs, own = seconds(function), seconds(ours)
    times = {"library_us": theirs * 1e6, "fusewright_us": own * 1e6}
    return times | {"speedup": theirs / own, "rate": size / own / 1e9}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = common_parser(__doc__, inductor=False)
    add_jobs_option(parser)
    options = parser.parse_args(arguments)
    check_jobs(parser, options)
    device, names = options.device, select(parser, cases(options.device), options.filter)
    conditions = describe_machine(device) | {"copy rate, GB/s": timing.copy_rate(device) / 1e9}
    report = Report(options, conditions, COLUMNS, names)
    jobs = {name: functools.partial(measure, name, device) for name in names}
    with contextlib.closing(measure_all(device, options.jobs, jobs)) as rows:
        for row in rows:
            report.add(row)
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
