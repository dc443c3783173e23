"""One nvFuser definition with -1 sizes, against the same program under torch.compile(dynamic=True).

Each is made once and then meets every size. Cases are named program/rows/length. On a GPU, kernels
are timed between CUDA events, and the host's time for a call is shown beside them.
"""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks import accuracy, timing, workloads
from benchmarks.compare import Function
from benchmarks.options import DEFAULT_DTYPE, DTYPES, add_backend_option, common_parser, select
from benchmarks.report import Column, Report, Row, describe_machine
from benchmarks.worker import Worker
from fusewright import DataType, FusionDefinition
from fusewright.nvfuser import TensorView, ops

SIZES = {
    "cuda": ((16384, 4096), (12001, 4096), (65536, 768), (64, 4096)),
    "cpu": ((2048, 4096), (1501, 4096), (8192, 768), (64, 4096)),
}
HOST_CALLS = 100
COLUMNS = (
    Column("compiled_us", ("compiled", "µs"), ".2f", summarised=False),
    Column("definition_us", ("definition", "µs"), ".2f", summarised=False),
    Column("speedup", ("speed vs", "compiled"), ".2f"),
    Column("compiled_host_us", ("compiled", "host, µs"), ".1f"),
    Column("definition_host_us", ("definition", "host, µs"), ".1f"),
)


def swiglu(gate_up: TensorView) -> Any:
    rows, length = gate_up.shape()
    half = ops.div(length, 2)
    gate, up = (
        ops.slice(gate_up, [0, 0], [rows, half]),
        ops.slice(gate_up, [0, half], [rows, length]),
    )
    return ops.mul(ops.silu(gate), up)


def rmsnorm(x: TensorView, weight: TensorView) -> Any:
    wide = ops.cast(x, DataType.Float)
    mean_square = ops.div(ops.sum(ops.mul(wide, wide), [1], keepdim=True), x.size(1))
    unit = ops.mul(wide, ops.rsqrt(ops.add(mean_square, 1e-6)))
    return ops.mul(weight, ops.cast(unit, x.dtype()))


def softmax(x: TensorView) -> Any:
    wide = ops.cast(x, DataType.Float)
    powers = ops.exp(ops.sub(wide, ops.max(wide, [1], keepdim=True)))
    return ops.div(powers, ops.sum(powers, [1], keepdim=True))


PROGRAMS: dict[str, tuple[Callable[..., Any], Function, int]] = {
    "swiglu": (swiglu, workloads.swiglu, 0),
    "rmsnorm": (rmsnorm, workloads.rmsnorm, 1),
    "softmax": (softmax, workloads.softmax, 0),
}
"""Each program in nvFuser's ops and in PyTorch's, and how many vectors it takes after the rows."""


def make_inputs(program: str, rows: int, length: int, dtype: str, device: str) -> list[Tensor]:
    torch.manual_seed(0)
    shapes = [(rows, length)] + [(length,)] * PROGRAMS[program][2]
    return [torch.randn(shape, device=device, dtype=DTYPES[dtype]) for shape in shapes]


@functools.cache
def made_once(program: str, dtype: str, backend: str) -> tuple[FusionDefinition, Function]:
    define, function, _ = PROGRAMS[program]
    with FusionDefinition() as fd:
        operands = [fd.from_pytorch(x) for x in make_inputs(program, 2, 2, dtype, "cpu")]
        fd.add_output(ops.cast(define(*operands), operands[0].dtype()))
    return fd, torch.compile(function, backend=backend, dynamic=True, fullgraph=True)


def host_seconds(call: timing.Call) -> float:
    """Over too few calls to fill the GPU's queue, so that none of them waits for it."""
    rounds = []
    for _ in range(timing.ROUNDS):
        timing.synchronize("cuda")
        rounds.append(timing.elapsed_seconds(lambda: repeat(call), "cpu") / HOST_CALLS)
    return min(rounds)


def repeat(call: timing.Call) -> None:
    for _ in range(HOST_CALLS):
        call()


def measure(program: str, rows: int, length: int, dtype: str, device: str, backend: str) -> Row:
    fd, compiled = made_once(program, dtype, backend)
    inputs = make_inputs(program, rows, length, dtype, device)
    calls = {"compiled": lambda: compiled(*inputs), "definition": lambda: fd.execute(inputs)}
    row: Row = {}
    for name, call in calls.items():
        accuracy.check(PROGRAMS[program][1], inputs, call())
        row[f"{name}_us"] = timing.kernel_seconds(call, device) * 1e6
        if device == "cuda":
            row[f"{name}_host_us"] = host_seconds(call) * 1e6
    return row | {"speedup": row["compiled_us"] / row["definition_us"]}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = common_parser(__doc__)
    add_backend_option(parser)
    parser.add_argument("--dtype", choices=DTYPES, help="default: bfloat16 on cuda, else float32")
    options = parser.parse_args(arguments)
    device = options.device
    options.dtype = options.dtype or DEFAULT_DTYPE[device]
    pairs = itertools.product(PROGRAMS, SIZES[device])
    cases = {f"{name}/{rows}/{length}": (name, rows, length) for name, (rows, length) in pairs}
    names = select(parser, cases, options.filter)

    with Worker(device) as worker:
        conditions = worker.call(describe_machine, device) | {"dtype": options.dtype}
        report = Report(options, conditions, COLUMNS if device == "cuda" else COLUMNS[:3], names)
        for name in names:
            settings = (options.dtype, device, options.backend)
            report.add(worker.measure(name, measure, *cases[name], *settings))
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
