"""Stores leave their neighbours alone, and avoid masks where whole vectors serve.

LLVM 22.1 gets a store of one narrowed lane wrong on AVX-512.
"""

import llvmlite.binding as llvm
import pytest
import torch
from cpu_harness import PROCESSORS, assert_same, backend, check, plan_of, runnable
from robustness.graphs import graph_of

from fusewright.native import jit
from fusewright.runtime.driver import compile_graph

narrowings = pytest.mark.parametrize(
    ("wide", "narrow"),
    [
        (torch.float32, torch.bfloat16),
        (torch.float32, torch.float16),
        (torch.float32, torch.bool),
        (torch.int64, torch.int32),
        (torch.int64, torch.int8),
        (torch.int32, torch.int16),
        (torch.int32, torch.uint8),
        (torch.int16, torch.int8),
    ],
    ids=str,
)


def assert_writes_as_eager(fn, wide, narrow, length):
    """The target's rows have gaps between them, which must keep their values too."""
    torch.manual_seed(0)
    x = torch.randint(2, 9, (3, length)).to(wide)
    ours, theirs = (torch.ones(3, length + 8, dtype=narrow) for _ in range(2))
    compile_graph(graph_of(fn, ours[:, :length], x))(ours[:, :length], x)
    fn(theirs[:, :length], x)
    assert torch.equal(ours, theirs)


@narrowings
@pytest.mark.parametrize("length", [17, 33, 65])
def test_a_tail_of_one_element(wide, narrow, length):
    def fn(target, x):
        target.copy_(x * x)
        return []

    assert_writes_as_eager(fn, wide, narrow, length)


@narrowings
@pytest.mark.parametrize("length", [8, 16, 32])
def test_one_element_chosen_in_place(wide, narrow, length):
    def fn(target, x):
        target.copy_(torch.where(torch.arange(length) < 1, (x * x).to(narrow), target))
        return []

    assert_writes_as_eager(fn, wide, narrow, length)


def test_a_norm_written_over_its_input():
    def fn(x, square):
        return torch.nn.functional.layer_norm(x @ square, [65])

    torch.manual_seed(0)
    check(fn, torch.randn(6, 65).bfloat16(), torch.eye(65).bfloat16())


def has_masked_moves(plan, inputs, processor):
    (kernel,), chosen = plan.describe(inputs).kernels, PROCESSORS[processor]
    machine = jit.target_machine(chosen.triple, chosen.name, chosen.feature_text)
    return "maskmov" in machine.emit_assembly(llvm.parse_assembly(kernel.source))


@runnable("avx2", "sse2")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32], ids=str)
@pytest.mark.parametrize("length", [2, 256])
def test_a_relu_in_place_writes_whole_vectors(length, dtype, processor):
    def fn(x):
        x.copy_(torch.where(x < 0, 0, x))
        return []

    x = (torch.randn(length) * 9).to(dtype)
    if dtype.is_floating_point:
        x[:2] = torch.tensor([torch.nan, -0.0])
    plan, ours = compile_graph(graph_of(fn, x), lambda _: backend(processor)), x.clone()
    plan(ours)
    assert_same(ours, x.relu())
    assert not has_masked_moves(plan, [x], processor)


@runnable("host", "avx2", "sse2")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("channels", [2, 3, 4])
def test_a_few_planes_are_interleaved_in_whole_vectors(channels, dtype, processor):
    def fn(x):
        return x.mT.contiguous()

    for pixels in (203, 256):
        x = torch.randn(2, channels, pixels).to(dtype)
        plan = plan_of(fn, [x], processor)
        assert_same(plan(x)[0], fn(x))
    assert not has_masked_moves(plan, [x], processor)


def test_windows_read_ahead_in_a_large_image():
    def fn(x):
        return torch.nn.functional.avg_pool2d(x, 3, 2, 1)

    x = torch.randn(1, 40, 171, 165).contiguous(memory_format=torch.channels_last)
    (kernel,) = check(fn, x)
    assert "warm" in kernel.schedule
