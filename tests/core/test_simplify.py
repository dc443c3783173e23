"""Rewrites that only matter with a GPU, checked on the graph so that they need none."""

import pytest
import torch

from fusewright import ops
from fusewright.ir.graph import Graph
from fusewright.passes.simplify import simplify

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.mark.parametrize(("value", "dtype"), [(-100, torch.int64), (-0.0, torch.bfloat16)])
def test_a_constant_of_the_cpu_becomes_one_of_the_gpu(value, dtype):
    moved = ops.host_scalar(ops.full((), value, dtype, CPU), GPU)
    (node,) = simplify(Graph((), (moved,))).nodes
    assert node.op == ops.full((), value, dtype, GPU).node.op
