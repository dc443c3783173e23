"""Host time of relu(a*b+1) on 1,024 floats, by each way of calling it. Eager is always timed."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from benchmarks import accuracy, timing
from benchmarks.compare import compile_afresh
from benchmarks.options import add_backend_option, common_parser, compiled_backends, select
from benchmarks.report import Column, Report, Row, describe_machine
from benchmarks.worker import Worker

ELEMENTS = 1024
COLUMNS = (
    Column("host_us", ("host", "µs"), ".2f", summarised=False),
    Column("eager_us", ("eager", "µs"), ".2f", summarised=False),
    Column("of_eager", ("share of", "eager"), ".2f", summarised=False),
)


def three_ops(a: Tensor, b: Tensor) -> Tensor:
    return torch.relu(a * b + 1)


def fusion_call(a: Tensor, b: Tensor) -> timing.Call:
    from fusewright import DataType, FusionDefinition

    with FusionDefinition() as fd:
        x, y = (fd.define_tensor([-1], contiguity=True, dtype=DataType.Float) for _ in range(2))
        fd.add_output(fd.ops.relu(fd.ops.add(fd.ops.mul(x, y), fd.define_scalar(1.0))))
    return lambda: fd.execute([a, b])


def traced_call(a: Tensor, b: Tensor) -> timing.Call:
    from fusewright import trace

    program = trace(three_ops, a, b)
    return lambda: program(a, b)


DIRECT_CALLS = {"fd.execute": fusion_call, "trace": traced_call}


def compiled_call(a: Tensor, b: Tensor, backend: str) -> timing.Call:
    compiled = compile_afresh(three_ops, backend)
    return lambda: compiled(a, b)


def measure(route: str, device: str) -> Row:
    """Time one of the direct calls, or else `torch.compile` with the backend called `route`."""
    torch.manual_seed(0)
    a, b = (torch.randn(ELEMENTS, device=device) for _ in range(2))
    call = DIRECT_CALLS[route](a, b) if route in DIRECT_CALLS else compiled_call(a, b, route)
    accuracy.check(three_ops, (a, b), call())
    seconds = timing.wall_seconds(call)
    timing.synchronize(device)
    eager = timing.wall_seconds(lambda: three_ops(a, b))
    return {"host_us": seconds * 1e6, "eager_us": eager * 1e6, "of_eager": seconds / eager}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = common_parser(__doc__)
    add_backend_option(parser)
    options = parser.parse_args(arguments)
    routes = {name: name for name in DIRECT_CALLS}
    routes |= {f"compile/{name}": name for name in compiled_backends(options)}
    names = select(parser, routes, options.filter)

    with Worker(options.device) as worker:
        report = Report(options, worker.call(describe_machine, options.device), COLUMNS, names)
        for name in names:
            report.add(worker.measure(name, measure, routes[name], options.device))
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
