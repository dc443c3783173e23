"""Compares a compiled function with eager: values, strides, aliasing and updates of inputs."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.accuracy import assert_accurate, float64_reference
from fusewright.debug.explain import Report
from fusewright.frontend.explain import reporting

slow_on_the_cpu = pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
    indirect=True,
)


def copies(inputs, device=None):
    """The inputs in new memory, with their strides, offsets and sharing."""
    storages = {}

    def copy(x):
        storage = x.untyped_storage()
        if storage.data_ptr() not in storages or not storage.nbytes():
            flat = torch.empty(0, dtype=torch.uint8, device=x.device).set_(storage)
            storages[storage.data_ptr()] = flat.to(device or x.device, copy=True)
        flat = storages[storage.data_ptr()]
        y = flat.new_empty(0, dtype=x.dtype)
        y.set_(flat.untyped_storage(), x.storage_offset(), x.shape, x.stride())
        return y.requires_grad_(x.requires_grad)

    return tree_map_only(torch.Tensor, copy, inputs)


def compiled(function, *, dynamic=False, fullgraph=True):
    """The compiled function, and the report that its calls add to."""
    report = Report()
    return reporting(function, report, dynamic=dynamic, fullgraph=fullgraph), report


def layouts(nested):
    """Each tensor's strides, and where it lies in the first tensor that shares its memory."""
    tensors = [x for x in tree_leaves(nested) if isinstance(x, torch.Tensor) and x.numel()]
    storages = [x.untyped_storage().data_ptr() for x in tensors]
    firsts = [storages.index(storage) for storage in storages]
    return [
        (
            [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1],
            first,
            x.data_ptr() - tensors[first].data_ptr(),
        )
        for x, first in zip(tensors, firsts, strict=True)
    ]


def assert_same_as_eager(ours, function, inputs):
    def with_inputs(*arguments):
        return function(*arguments), arguments

    given = copies(tuple(inputs))
    actual = ours(*given), given
    eager = with_inputs(*copies(tuple(inputs)))
    assert_accurate(actual, eager, float64_reference(with_inputs, copies(tuple(inputs))))
    assert layouts(actual[::-1]) == layouts(eager[::-1])


def check(function, *inputs, dynamic=False, fullgraph=True, fallbacks=()):
    """One call is as in eager, with only these fallbacks. Returns what ran."""
    ours, report = compiled(function, dynamic=dynamic, fullgraph=fullgraph)
    assert_same_as_eager(ours, function, inputs)
    assert {call.op for call in report.fallbacks} == set(fallbacks), report.fallbacks
    return report


def with_gradients(function):
    """A function that also returns the gradient of each float input, for a fixed cotangent."""

    def differentiated(*inputs):
        inputs = [x.detach().requires_grad_() if x.is_floating_point() else x for x in inputs]
        outputs = [x for x in tree_leaves(function(*inputs)) if x.requires_grad]
        cotangents = [
            (torch.arange(y.numel(), device=y.device) % 7 - 2).view(y.shape).to(y.dtype) / 4
            for y in outputs
        ]
        leaves = [x for x in inputs if x.requires_grad]
        gradients = torch.autograd.grad(outputs, leaves, cotangents, allow_unused=True)
        return [y.detach() for y in outputs], gradients

    return differentiated


def check_gradients(function, *inputs, dynamic=False, fallbacks=()):
    ours, report = compiled(function, dynamic=dynamic)
    eager = with_gradients(function)
    actual = with_gradients(ours)(*copies(inputs))
    assert_accurate(actual, eager(*copies(inputs)), float64_reference(eager, inputs))
    assert {call.op for call in report.fallbacks} == set(fallbacks)
    assert report.kernels
    return report


def normal(*shape, device="cpu", dtype=torch.float32, seed=None):
    generator = torch.Generator().manual_seed(sum(shape) if seed is None else seed)
    return torch.randn(shape, generator=generator).to(device, dtype)
