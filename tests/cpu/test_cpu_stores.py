"""A store of one narrowed lane leaves its neighbours alone. LLVM 22.1 gets it wrong on AVX-512."""

import pytest
import torch
from cpu_harness import check
from robustness.graphs import graph_of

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
