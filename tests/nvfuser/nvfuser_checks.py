"""Builds a definition from example inputs, and checks it and its printed form against PyTorch."""

import pytest
import torch

from fusewright.nvfuser import DataType, FusionDefinition
from fusewright.nvfuser.pytorch_utils import python_scalar_to_nvfuser_dtype


def define(build, inputs, static_sizes=False):
    """`build(fd.ops, *values)` returns the outputs."""
    with FusionDefinition() as fd:
        values = [
            fd.from_pytorch(x, static_sizes)
            if isinstance(x, torch.Tensor)
            else fd.define_scalar(python_scalar_to_nvfuser_dtype(x))
            for x in inputs
        ]
        for output in listed(build(fd.ops, *values)):
            fd.add_output(output)
    return fd


def listed(results):
    return list(results) if isinstance(results, list | tuple) else [results]


def rebuilt(fd):
    namespace = {"FusionDefinition": FusionDefinition, "DataType": DataType}
    exec(repr(fd), namespace)
    with FusionDefinition() as again:
        namespace["nvfuser_fusion"](again)
    return again


def as_comparable(x):
    if x.dtype is torch.float4_e2m1fn_x2:
        return x.view(torch.uint8)
    return x.float() if x.is_floating_point() and x.element_size() == 1 else x


def assert_same(found, expected, **tolerances):
    assert len(found) == len(expected)
    for position, (a, b) in enumerate(zip(found, expected, strict=True)):
        assert a.dtype == b.dtype, f"output {position}"
        torch.testing.assert_close(
            as_comparable(a),
            as_comparable(b),
            equal_nan=True,
            msg=lambda text, position=position: f"output {position}: {text}",
            **tolerances,
        )


def run_both(fd, inputs, device, printed=None):
    """The outputs, which the printed form must repeat bit for bit and stride for stride."""
    outputs = fd.execute(inputs, device=device)
    again = (printed or rebuilt(fd)).execute(inputs, device=device)
    assert_same(again, outputs, rtol=0, atol=0)
    assert [x.stride() for x in again] == [x.stride() for x in outputs]
    return outputs


def check(build, reference, inputs, device, static_sizes=False, **tolerances):
    inputs = [x.to(device) if isinstance(x, torch.Tensor) else x for x in inputs]
    fd = define(build, inputs, static_sizes)
    outputs = run_both(fd, inputs, device)
    assert_same(outputs, [x.to(device) for x in listed(reference(*inputs))], **tolerances)
    return fd


def sample(shape, dtype=torch.float32, low=-3, high=3, seed=0):
    generator = torch.Generator().manual_seed(seed)
    if dtype is torch.bool:
        return torch.rand(shape, generator=generator) < 0.5
    if dtype.is_complex:
        parts = (sample(shape, torch.float64, low, high, seed + n) for n in (0, 100))
        return torch.complex(*parts).to(dtype)
    if dtype.is_floating_point:
        unit = torch.rand(shape, generator=generator, dtype=torch.float64)
        return (low + (high - low) * unit).to(dtype)
    return torch.randint(int(low), int(high) + 1, shape, generator=generator, dtype=dtype)


def quick(cases, *kept):
    """Parameters of which only `kept` are in the default run. The others are marked slow."""
    return [x if x in kept else pytest.param(x, marks=pytest.mark.slow) for x in cases]
