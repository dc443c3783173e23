"""Small graphs and plans for the tests in this folder."""

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fusewright import ops
from fusewright.aten.importer import import_graph
from fusewright.ir.graph import Graph
from fusewright.runtime.driver import compile_graph

CPU = torch.device("cpu")


def plan_of(fn, *inputs):
    return compile_graph(graph_of(fn, *inputs))


def graph_of(fn, *inputs):
    # Some composite ops work in place, which shows only once they have been traced.
    traced = torch.func.functionalize(make_fx(fn, tracing_mode="fake")(*inputs))
    return import_graph(make_fx(traced, tracing_mode="fake")(*inputs)).graph


def centring(shift, shape, device=CPU):
    """Each shift gives a kernel of its own, which nothing else in the process has compiled."""
    x = ops.tensor_input("x", shape, torch.float32, device)
    largest = ops.restore(ops.reduce("max", x, [1]), [1], shape)
    return Graph((x,), (x - largest + shift,))


def centred(x, shift):
    return x - x.amax(1, keepdim=True) + shift
