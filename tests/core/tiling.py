"""Helpers for the tests of tiled products."""

from unittest import mock

import torch

from fusewright.kernel.tile_costs import TileProblem
from fusewright.kernel.tiled_products import has_tiles

BF16 = torch.bfloat16


def library_taking(cycles):
    """A slow library makes every product that can be tiled a tiled one, and a fast one none."""
    return mock.patch.object(TileProblem, "library_cycles", lambda *_: cycles)


def tiled(target, plan=-1):
    """For each step, whether it is a tiled product."""
    steps = target.plans[plan].steps
    return [hasattr(x, "runner") and has_tiles(x.runner.kernel.parts[0]) for x in steps]


def matrix(target, *shape, transposed=False, dtype=BF16):
    x = target.randn(*shape, dtype=dtype) * shape[-1] ** -0.25
    return x.mT.contiguous().mT if transposed else x


def with_gradients(function, count):
    def step(*inputs):
        *inputs, weights = inputs
        leaves = [x.detach().requires_grad_() for x in inputs[:count]]
        result = function(*leaves, *inputs[count:])
        return result, *torch.autograd.grad(result, leaves, weights)

    return step


def check_training(target, function, count, *inputs, dynamic=False):
    """The first `count` inputs get gradients, and the last is the gradient of the result."""
    torch._dynamo.reset()
    with target.recording():
        compiled = torch.compile(function, backend="fusewright", dynamic=dynamic, fullgraph=True)
        actual = with_gradients(compiled, count)(*inputs)
    target.check_result(with_gradients(function, count), inputs, actual)
