"""Products of many rows from real models, beside the library followed by a separate kernel.

A layer gives three products: its own, and the gradients of its input (dx) and its weight (dw). Each
is timed alone, where "tiles" shows the speed of the main loop, and with an epilogue, where "chosen"
is what the compiler runs. All are in bfloat16, and need a GPU of sm_90.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import functools
import os
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import accuracy, timing, turns
from benchmarks.options import add_jobs_option, check_jobs, common_parser, select
from benchmarks.report import Column, Report, Row, describe_machine
from benchmarks.worker import measure_all
from fusewright.frontend import compiled
from fusewright.ir.graph import Graph
from fusewright.kernel.tile_costs import TileProblem, TileShape
from fusewright.runtime.backends import backend_for
from fusewright.runtime.driver import compile_graph

LAYERS = {
    "gpt2_qkv": (16384, 2304, 768),
    "gpt2_up": (16384, 3072, 768),
    "gpt2_down": (16384, 768, 3072),
    "vit_out": (25216, 768, 768),
    "vit_up": (25216, 3072, 768),
    "bert_large_up": (4096, 4096, 1024),
    "whisper_down": (12000, 1280, 5120),
    "llama_1b_out": (8192, 2048, 2048),
    "llama_1b_up": (8192, 8192, 2048),
    "llama_1b_down": (8192, 2048, 8192),
    "llama_8b_up": (4096, 14336, 4096),
    "qwen_7b_out": (4096, 3584, 3584),
    "smollm_up": (8192, 1536, 576),
    "bert_up": (1024, 3072, 768),
}
"""Rows, outputs and inputs."""
EXPERTS, TOKENS, COPIES, HIDDEN, INNER = 128, 8192, 8, 2048, 768
ROUNDS = 3
COLUMNS = (
    *(Column(f"{x}_us", (x, "µs"), summarised=False) for x in ("library", "tiles", "chosen")),
    Column("main_loop", ("main loop", "vs library"), ".2f"),
    Column("speedup", ("chosen vs", "library"), ".2f"),
)

Case = tuple[Callable[..., Any], list[Tensor]]


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16) * shape[-1] ** -0.25


def _gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def _layer(sizes: tuple[int, int, int], product: str, is_plain: bool) -> Case:
    """A widening layer gets an activation, and a narrowing one its gradient. The rest add."""
    m, n, k = sizes
    x, weight, grad = _random(m, k), _random(n, k), _random(m, n)
    a, b = {"y": (x, weight.T), "dx": (grad, weight), "dw": (grad.T, x)}[product]
    if is_plain:
        return torch.mm, [a, b]
    if product == "y" and n > k:
        return lambda x, weight, bias: _gelu(F.linear(x, weight, bias)), [x, weight, _random(n)]
    other = _random(len(a), b.shape[1])
    if product == "dx" and n < k:
        return _gelu_gradients, [a, b, other]
    return lambda a, b, other: other + a @ b, [a, b, other]


def _gelu_gradients(grad: Tensor, weight: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    result = torch.ops.aten.gelu_backward(grad @ weight, x, approximate="tanh")
    return result, result.sum(0)


def _swiglu(m: int, n: int, k: int) -> Case:
    def gated(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(F.linear(x, gate)) * F.linear(x, up)

    return gated, [_random(m, k), _random(n, k), _random(n, k)]


def _experts(name: str) -> Case:
    chosen, order = torch.rand(TOKENS, EXPERTS).topk(COPIES).indices.flatten().sort()
    ends = torch.bincount(chosen, minlength=EXPERTS).cumsum(0).int()
    rows, tokens, x = len(order), order // COPIES, _random(TOKENS, HIDDEN)
    up, down = _random(EXPERTS, 2 * INNER, HIDDEN), _random(EXPERTS, HIDDEN, INNER)
    wide, inner, both = (_random(rows, n) for n in (HIDDEN, INNER, 2 * INNER))

    def product(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
        return F.grouped_mm(a, b, offs=ends)

    def activate(x: Tensor, tokens: Tensor, up: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
        both = product(x[tokens], up, ends)
        return both, F.silu(both[:, :INNER]) * both[:, INNER:]

    def gate_gradients(grad: Tensor, down: Tensor, both: Tensor, ends: Tensor) -> Tensor:
        (gate, other), inner = both.chunk(2, -1), product(grad, down, ends)
        return torch.cat(
            [torch.ops.aten.silu_backward(inner * other, gate), inner * F.silu(gate)], 1
        )

    cases: dict[str, Case] = {
        "up/y": (activate, [x, tokens, up.mT, ends]),
        "up/dx": (product, [both, up, ends]),
        "up/dw": (lambda a, x, rows, ends: product(a, x[rows], ends), [both.T, x, tokens, ends]),
        "down/y": (product, [inner, down.mT, ends]),
        "down/dx": (gate_gradients, [wide, down, both, ends]),
        "down/dw": (product, [wide.T, inner, ends]),
    }
    return cases[name]


def cases() -> dict[str, Callable[[], Case]]:
    found: dict[str, Callable[[], Case]] = {}
    for name, sizes in LAYERS.items():
        for product in ("y", "dx", "dw"):
            found[f"{name}/{product}/plain"] = functools.partial(_layer, sizes, product, True)
            found[f"{name}/{product}/fused"] = functools.partial(_layer, sizes, product, False)
    for sizes in ((8192, 8192, 2048), (65536, 768, 2048)):
        found[f"swiglu/{'x'.join(map(str, sizes))}"] = functools.partial(_swiglu, *sizes)
    names = (f"{layer}/{product}" for layer in ("up", "down") for product in ("y", "dx", "dw"))
    return found | {f"experts_{name}": functools.partial(_experts, name) for name in names}


def _graph_of(function: Callable[..., Any], inputs: Sequence[Tensor]) -> tuple[Graph, list[Any]]:
    """The function's graph, and its arguments in the graph's order."""
    torch._dynamo.reset()
    arguments: list[Any] = []

    def backend(module: torch.fx.GraphModule, given: list[Any]) -> Any:
        arguments.extend(given)
        return torch._dynamo.lookup_backend("fusewright")(module, given)

    with mock.patch.object(compiled, "compile_graph", side_effect=compile_graph) as spy:
        torch.compile(lambda *x: function(*x), backend=backend, dynamic=False)(*inputs)
    return spy.call_args.args[0], arguments


def _plan(graph: Graph, **methods: Any) -> Callable[..., Any]:
    """With methods of the cost model replaced. A back end of its own shares no kernel."""
    backend = copy.copy(backend_for(graph.inputs[0].device))
    with mock.patch.multiple(TileProblem, **methods) if methods else contextlib.nullcontext():
        return compile_graph(graph, lambda device: backend).run


def _in_every_shape(graph: Graph) -> Iterator[tuple[str, Callable[..., Any]]]:
    """For fitting the cost model. Each name holds the problem and the shape."""
    with mock.patch.object(TileProblem, "best", autospec=True, side_effect=TileProblem.best) as spy:
        _plan(graph, library_cycles=lambda *_: 1e12)
    problem, blocks = spy.call_args.args
    shapes: list[TileShape] = sorted(problem.shapes(), key=lambda x: problem.cycles(x, blocks))
    for shape in shapes[:14]:
        plan = _plan(graph, library_cycles=lambda *_: 1e12, best=lambda *_, shape=shape: shape)
        yield f"{problem};{shape}", plan


@torch.no_grad()
def measure(name: str, options: argparse.Namespace) -> Row:
    torch.manual_seed(0)
    with torch.device("cuda"):
        function, inputs = cases()[name]()
    graph, arguments = _graph_of(function, inputs)
    plans = {
        "library": _plan(graph, library_cycles=lambda *_: -1e12),
        "tiles": _plan(graph, library_cycles=lambda *_: 1e12),
        "chosen": _plan(graph),
    }
    plans.update(_in_every_shape(graph) if options.shapes else ())
    calls = {side: functools.partial(plan, *arguments) for side, plan in plans.items()}
    with turns.own_turn():
        _check(calls)
        # The sides take turns, because the clock falls as the card heats.
        rounds = [list(map(_microseconds, calls.values())) for _ in range(ROUNDS)]
    times = dict(zip(calls, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    row: Row = {f"{side}_us": times.pop(side) for side in ("library", "tiles", "chosen")}
    own, ratio = ("tiles_us", "main_loop") if name.endswith("plain") else ("chosen_us", "speedup")
    return row | {ratio: row["library_us"] / row[own]} | ({"shapes": times} if times else {})


def _check(calls: dict[str, Callable[[], Any]]) -> None:
    """A float64 product of these sizes would take longer than all the timing."""
    expected = calls["library"]()
    for side, call in calls.items():
        for ours, theirs in zip(call(), expected, strict=True):
            error, largest = (x.abs().max().item() for x in (ours - theirs, theirs))
            if not error <= 2 * accuracy.ulp(largest, theirs.dtype):
                raise AssertionError(f"{side} differs from the library by {error} in {largest}")


def _microseconds(call: Callable[[], Any]) -> float:
    return timing.device_seconds(call, calls=4, rounds=1) * 1e6


def main(arguments: Sequence[str] | None = None) -> int:
    parser = common_parser(__doc__, inductor=False)
    add_jobs_option(parser)
    parser.add_argument("--shapes", action="store_true", help="put other tiles' times in --json")
    options = parser.parse_args(arguments)
    check_jobs(parser, options)
    if options.device != "cuda" or not backend_for(torch.device("cuda", 0)).target.tile_blocks:
        parser.error("tiles need --device cuda, and a GPU of sm_90")
    os.environ["FUSEWRIGHT_GRAPH_CACHE"] = "0"  # A cached graph would never reach the compiler.
    names = select(parser, cases(), options.filter)
    report = Report(options, describe_machine("cuda"), COLUMNS, names)
    jobs = {name: functools.partial(measure, name, options) for name in names}
    with contextlib.closing(measure_all("cuda", options.jobs, jobs)) as rows:
        for row in rows:
            report.add(row)
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
