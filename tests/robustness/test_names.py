"""No text of a saved program reaches the code that runs. `tests/export` covers printed forms."""

import linecache

import pytest
import torch
from consumers import reloaded

import fusewright
from fusewright import ops
from fusewright.frontend.program import bundle_of
from fusewright.ir.graph import Graph, Source, located
from fusewright.ir.symbolic import symbol
from fusewright.runtime.driver import compile_graph
from fuzz.routes import backends_of

HOSTILE = '*/ "); evil(); }\n#evil\n; evil'


@pytest.mark.parametrize("target", ["cpu", "host-sm90"])
def test_names_and_source_lines_stay_out_of_kernels_and_host_code(target, tmp_path):
    with located(Source(HOSTILE, 1, HOSTILE)):
        x = ops.tensor_input(HOSTILE, [symbol("evil", 1)], torch.float32, torch.device("cpu"))
        check = ops.Require(x.shape[0], 100, False, HOSTILE)().node
        same = ops.gather(x, [ops.iota(x.shape, 0, x.device)], [0])
        graph = Graph((x,), (same * ops.reduce("sum", x, [0]),), effects=(check,))
    loaded = bundle_of(reloaded(fusewright.Program(graph), tmp_path)).graph
    assert "evil" in str(loaded) and "evil" in str(loaded.outputs[0].node.source)
    plan, data = compile_graph(loaded, backends_of(target)), torch.arange(3.0)
    assert torch.equal(plan(data)[0], data * 3)
    host = "".join(linecache.getlines(plan.try_run.__code__.co_filename))
    kernels = "".join(kernel.source for kernel in plan.describe([data]).kernels)
    assert host and kernels and "evil" not in host + kernels
