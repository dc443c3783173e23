"""Compiles PyTorch functions and single ops for a chosen processor."""

from functools import cache

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from benchmarks import accuracy
from fusewright import ops
from fusewright.aten.decompositions import decompositions
from fusewright.aten.importer import import_graph
from fusewright.cpu.backend import CpuBackend
from fusewright.cpu.processor import Processor, host_processor
from fusewright.ir.graph import Graph
from fusewright.ir.symbolic import symbol
from fusewright.runtime.driver import compile_graph

CPU = torch.device("cpu")
HOST = host_processor()
_X86 = HOST.triple if HOST.is_x86 else "x86_64-unknown-linux-gnu"
PROCESSORS = {
    "host": HOST,
    "avx2": Processor(_X86, "x86-64-v3", frozenset({"avx2", "fma", "f16c"})),
    "sse2": Processor(_X86, "x86-64", frozenset({"sse2"})),
    "neon": Processor("aarch64-unknown-linux-gnu", "generic", frozenset({"neon"})),
}


@cache
def backend(name):
    return CpuBackend(PROCESSORS[name])


def runnable(*names):
    """Parametrises `processor`, skipping those whose instructions this machine lacks."""

    def case(name):
        wanted = PROCESSORS[name]
        fits = wanted.triple == HOST.triple and wanted.features <= HOST.features
        return pytest.param(name, marks=pytest.mark.skipif(not fits, reason=f"needs {name}"))

    return pytest.mark.parametrize("processor", [case(name) for name in names])


def graph_of(fn, inputs, dynamic=False):
    table = decompositions(training=False, fuse_random=False)
    trace = make_fx(torch.func.functionalize(fn), table, "symbolic" if dynamic else "fake")
    return import_graph(trace(*inputs)).graph


def plan_of(fn, inputs, processor="host", dynamic=False):
    plan = compile_graph(graph_of(fn, inputs, dynamic), lambda _: backend(processor))
    fallbacks = [n for n in plan.describe(inputs).calls if getattr(n.op, "fallback_reason", None)]
    assert not fallbacks, "the test would check PyTorch against itself"
    return plan


def check(fn, *inputs, processor="host", dynamic=False):
    """Holds `fn` to the accuracy rule, and gives the descriptions of its kernels."""
    plan = plan_of(fn, inputs, processor, dynamic)
    accuracy.check(fn, inputs, plan(*inputs))
    return plan.describe(inputs).kernels


def vector_graph(build, types):
    length = symbol("length", hint=999)
    inputs = [ops.tensor_input(f"x{i}", [length], dtype, CPU) for i, dtype in enumerate(types)]
    results = build(*inputs)
    return Graph(tuple(inputs), tuple(results) if isinstance(results, list) else (results,))


def vector_plan(build, types, processor="host"):
    """`build` applies ops to vectors of any one length."""
    return compile_graph(vector_graph(build, types), lambda _: backend(processor))


def assert_same(actual, expected, operands=()):
    """Equal values and signs of zero. Any NaN is as good as another."""
    assert actual.dtype is expected.dtype
    same = actual == expected
    if actual.is_floating_point():
        same = (same & (actual.signbit() == expected.signbit())) | (
            actual.isnan() & expected.isnan()
        )
    wrong = (~same).nonzero()[:4].flatten()
    assert same.all(), [x[wrong] for x in (*operands, actual, expected)]
