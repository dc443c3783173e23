import inspect

import torch
import torch.nn.functional as F
from frontend.checking import normal
from torch.fx.experimental.proxy_tensor import make_fx

import fusewright
from fusewright import ops
from fusewright.aten.importer import import_graph
from fusewright.ir.rewrite import verify


def imported(function, *inputs):
    result = import_graph(make_fx(function, tracing_mode="fake")(*inputs))
    verify(result.graph)
    return result


def test_constant_results_keep_their_places():
    x = normal(3)
    result = imported(lambda x: (None, x + 1, 5, x * 2, None), x)
    outputs = result.results(ops.run_reference(result.graph, [x]))
    torch.testing.assert_close(outputs, [None, x + 1, 5, x * 2, None])
    assert [result.outputs_before(position) for position in (0, 2, 3, 4, None)] == [0, 1, 1, 2, 2]


def test_linear_and_norms_stay_whole():
    def layer(x, weight, bias):
        return F.layer_norm(F.linear(F.linear(x, weight, bias), weight), (4,)).softmax(-1)

    graph = imported(layer, normal(2, 3, 4), normal(4, 4), normal(4)).graph
    names = [node.op.name for node in graph.nodes if node.op.name not in ("input", "reshape")]
    assert names == ["linear", "linear", "layer_norm", "softmax", "materialize"]


def test_nodes_carry_the_innermost_line_outside_pytorch():
    def inner(x):
        return F.silu(x)

    (kernel,) = fusewright.explain(lambda x: inner(x), normal(4)).kernels
    (location,) = kernel.locations
    line = inspect.getsourcelines(inner)[1] + 1
    assert (location.file, location.line, location.origin) == (__file__, line, "aten.silu.default")
