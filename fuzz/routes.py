"""The ways from a Python function to compiled code, on each target."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias
from unittest import mock

import torch
import torch._dynamo
from torch import Tensor, fx
from torch._dynamo.source import LocalSource
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import fx_placeholder_vals
from torch.nn.attention import flex_attention

from fusewright.aten.cumprod import cumprod
from fusewright.aten.importer import import_graph
from fusewright.frontend import compiled
from fusewright.frontend.backend import backend
from fusewright.frontend.linear_loss import loop as loss_loop
from fusewright.frontend.linear_loss import matching as loss_matching
from fusewright.ir.graph import Graph
from fusewright.native.backend import Backend
from fusewright.runtime.backends import backend_for
from fusewright.runtime.driver import compile_graph
from fusewright.runtime.flex import loop as flex_loop
from fusewright.runtime.plan import Plan
from fuzz.described import DESCRIBED, Described

Function: TypeAlias = Callable[..., list[Tensor]]
Runner: TypeAlias = Callable[[Sequence[Tensor]], list[Tensor] | None]
"""Gives None for arguments that tracing has ruled out."""
Backends: TypeAlias = Callable[[torch.device], Backend]


@dataclass(frozen=True)
class Compiler:
    backends: Backends = backend_for
    described: Sequence[Described] = ()
    """The GPUs for which each graph is scheduled too, so that one trace serves them all."""

    def compile(self, graph: Graph) -> Plan:
        self.schedule(graph, None)
        return compile_graph(graph, self.backends)

    def schedule(self, graph: Graph, arguments: Sequence[Tensor] | None) -> None:
        for gpu in self.described:
            gpu.check(graph, arguments)


def compiler_of(target: str) -> Compiler:
    return Compiler(backends_of(target), DESCRIBED if target == "cpu+described" else ())


@functools.cache
def backends_of(target: str) -> Backends:
    if not target.startswith("host"):
        return backend_for
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    host_cuda = __import__("host_cuda")
    on_host = host_cuda.HostCuda(host_cuda.DEVICES[target])
    return lambda device: on_host


def through_dynamo(
    results: Function, program: Function, dynamic: bool, compiler: Compiler | None
) -> Runner:
    """Without a `compiler`, PyTorch runs the traced graphs itself."""
    torch._dynamo.reset()
    chosen = backend if compiler else "aot_eager"
    optimized = torch.compile(program, backend=chosen, dynamic=dynamic, fullgraph=True)

    def run(arguments: Sequence[Tensor]) -> list[Tensor]:
        with (
            mock.patch.object(compiled, "compile_graph", (compiler or Compiler()).compile),
            mock.patch.dict(os.environ, FUSEWRIGHT_GRAPH_CACHE="0"),
            _short_loops(),
            # PyTorch refuses FlexAttention's gradients on a CPU, and we can compute them there.
            mock.patch.object(flex_attention, "_validate_device", lambda *_: None),
        ):
            return results(optimized, arguments)

    return run


@contextlib.contextmanager
def _short_loops() -> Iterator[None]:
    """Small programs get several chunks of a loss and several tiles of scores, as large ones do."""
    with (
        mock.patch.object(loss_matching, "FEWEST_SAVED_BYTES", -math.inf),
        mock.patch.object(loss_loop, "most_rows", lambda *_: loss_loop.TILE_ROWS),
        mock.patch.multiple(flex_loop, CPU_TILE=(6000, 20), GPU_TILE=(6000, 20)),
    ):
        yield


# With symbolic sizes, the cache of fake tensors costs more time than it saves.
@torch._dynamo.config.patch(fake_tensor_cache_enabled=False)
def through_make_fx(
    function: Function, examples: Sequence[Tensor], dynamic: bool, compiler: Compiler | None
) -> Runner:
    """Several times quicker than Dynamo, and puts forward and backward in one graph."""
    mode: Literal["symbolic", "fake"] = "symbolic" if dynamic else "fake"
    # As in both front ends. PyTorch 2.11 takes minutes to trace its own gradient of a long axis.
    scan = cumprod if compiler else Tensor.cumprod
    with (
        torch.autograd.set_multithreading_enabled(False),
        mock.patch.object(Tensor, "cumprod", scan),
    ):
        modules = [make_fx(function, tracing_mode=mode)(*examples)]
    examples = [x.detach() for x in examples]
    if any(map(_mutates, modules[0].graph.nodes)):
        modules.append(make_fx(torch.func.functionalize(modules[0]), tracing_mode=mode)(*examples))
    if compiler:
        imported = import_graph(modules[-1])
        plan = compile_graph(imported.graph, compiler.backends)

    def run(arguments: Sequence[Tensor]) -> list[Tensor] | None:
        if dynamic and not all(_guards_hold(module, arguments) for module in modules):
            return None
        # Sizes that were equal share a symbol, and those guards leave that out.
        resized = any(x.shape != y.shape for x, y in zip(arguments, examples, strict=True))
        if compiler and resized and not plan.fits(arguments):
            return None
        if compiler:
            compiler.schedule(imported.graph, arguments)
        results: list[Any] = (
            imported.results(plan(*arguments)) if compiler else modules[-1](*arguments)
        )
        return results

    return run


def _guards_hold(module: fx.GraphModule, arguments: Sequence[Tensor]) -> bool:
    """One at a time: `eval_guards` joins them without brackets, so one `or` voids all before it."""
    sizes: Any = module.shape_env
    sources = [LocalSource(f"t{number}") for number in range(len(arguments))]
    guards = sizes.produce_guards(fx_placeholder_vals(module), sources, ignore_static=False)
    return all(sizes.evaluate_guards_expression(guard, arguments) for guard in guards)


def _mutates(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
