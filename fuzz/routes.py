"""The ways from a Python function to compiled code, on each target."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias
from unittest import mock

import torch
import torch._dynamo
from torch import Tensor, fx
from torch._dynamo.source import LocalSource
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import fx_placeholder_vals

from fusewright.aten.importer import import_graph
from fusewright.frontend import compiled
from fusewright.frontend.backend import backend
from fusewright.native.backend import Backend
from fusewright.runtime.backends import backend_for
from fusewright.runtime.driver import compile_graph

Function: TypeAlias = Callable[..., list[Tensor]]
Runner: TypeAlias = Callable[[Sequence[Tensor]], list[Tensor] | None]
"""Gives None for arguments that tracing has ruled out."""
Backends: TypeAlias = Callable[[torch.device], Backend]


@functools.cache
def backends_of(target: str) -> Backends:
    if not target.startswith("host"):
        return backend_for
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    host_cuda = __import__("host_cuda")
    on_host = host_cuda.HostCuda(host_cuda.DEVICES[target])
    return lambda device: on_host


def through_dynamo(
    results: Function, program: Function, dynamic: bool, backends: Backends | None
) -> Runner:
    """Without `backends`, PyTorch runs the traced graphs itself."""
    torch._dynamo.reset()
    chosen = backend if backends else "aot_eager"
    optimized = torch.compile(program, backend=chosen, dynamic=dynamic, fullgraph=True)

    def run(arguments: Sequence[Tensor]) -> list[Tensor]:
        on_target = functools.partial(compile_graph, backends=backends or backend_for)
        with mock.patch.object(compiled, "compile_graph", on_target):
            return results(optimized, arguments)

    return run


# With symbolic sizes, the cache of fake tensors costs more time than it saves.
@torch._dynamo.config.patch(fake_tensor_cache_enabled=False)
def through_make_fx(
    function: Function, examples: Sequence[Tensor], dynamic: bool, backends: Backends | None
) -> Runner:
    """Several times quicker than Dynamo, and puts forward and backward in one graph."""
    mode: Literal["symbolic", "fake"] = "symbolic" if dynamic else "fake"
    with torch.autograd.set_multithreading_enabled(False):
        modules = [make_fx(function, tracing_mode=mode)(*examples)]
    examples = [x.detach() for x in examples]
    if any(map(_mutates, modules[0].graph.nodes)):
        modules.append(make_fx(torch.func.functionalize(modules[0]), tracing_mode=mode)(*examples))
    if backends:
        imported = import_graph(modules[-1])
        plan = compile_graph(imported.graph, backends)

    def run(arguments: Sequence[Tensor]) -> list[Tensor] | None:
        if dynamic and not all(_guards_hold(module, arguments) for module in modules):
            return None
        # Sizes that were equal share a symbol, and those guards leave that out.
        resized = any(x.shape != y.shape for x, y in zip(arguments, examples, strict=True))
        if backends and resized and not plan.fits(arguments):
            return None
        results: list[Any] = (
            imported.results(plan(*arguments)) if backends else modules[-1](*arguments)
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
