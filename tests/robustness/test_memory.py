"""Writes in place, where an element may be replaced only once everything has read it."""

import pytest
import torch
from robustness.graphs import graph_of, plan_of

from fusewright.errors import InputError
from fusewright.runtime.driver import compile_graph
from fuzz.routes import backends_of
from fuzz.verdicts import TARGETS


def swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)
    return []


def write_what_a_later_sweep_reads(a, b):
    total = a + b
    scaled = (total - total.amax(-1, keepdim=True)) * a
    a.copy_(total)
    return [scaled - scaled.sum(-1, keepdim=True) + b]


def write_what_column_sums_read(a, b):
    columns, rows = (a * b).sum(0), (a * b).sum(1, keepdim=True)
    a.mul_(2)
    b.sub_(rows)
    return [columns]


def write_what_a_scan_reads(a, b):
    running = (a + b).cumsum(-1)
    result = running + a
    a.copy_(running)
    return [result]


def write_what_a_transpose_reads(a, b):
    transposed = (a * 2).t().contiguous()
    a.add_(b)
    return [transposed]


def shift(a, b):
    a[1:] = a[:-1].clone()
    b[:, :-1] = b[:, 1:] * 2
    return [a + b]


def exchange_rows(a, b):
    a[0] = b[1]
    b[0] = a[1]
    a[1] = b[0] + a[0]
    return []


@pytest.mark.parametrize(
    ("target", "shape"),
    [
        ("cpu", (2, 70_001)),
        ("cpu", (170, 203)),
        pytest.param("host-sm90", (3, 200_001), marks=pytest.mark.slow),
        pytest.param("host-sm90", (170, 203), marks=pytest.mark.slow),
        pytest.param("cuda", (3, 200_001), marks=pytest.mark.gpu),
        pytest.param("cuda", (1700, 2003), marks=pytest.mark.gpu),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "fn",
    [
        swap,
        write_what_a_later_sweep_reads,
        write_what_column_sums_read,
        write_what_a_scan_reads,
        write_what_a_transpose_reads,
        shift,
        exchange_rows,
    ],
)
def test_a_write_in_place_follows_every_read(fn, target, shape):
    torch.manual_seed(0)
    ours = [torch.randint(-4, 5, shape, device=TARGETS[target]).float() for _ in range(2)]
    theirs = [x.clone() for x in ours]
    actual = compile_graph(graph_of(fn, *ours), backends_of(target))(*ours)
    torch.testing.assert_close([actual, ours], [fn(*theirs), theirs], rtol=0, atol=0)


@pytest.mark.parametrize("start", range(13))
def test_an_argument_that_overlaps_a_written_one_is_read_as_it_was(start):
    def fn(first, second, source):
        first.copy_(source.flip(0))
        second.copy_(source.roll(1))
        return []

    plan, memory = plan_of(fn, *(torch.ones(4) for _ in range(3))), torch.arange(16.0)
    expected = memory.clone()
    fn(expected[8:12], expected[3:7], memory[start : start + 4])
    plan(memory[8:12], memory[3:7], memory[start : start + 4])
    assert torch.equal(memory, expected)


def test_written_arguments_may_touch_but_not_overlap():
    def fn(*tensors):
        for x in tensors:
            x.add_(1)
        return []

    plan, memory = plan_of(fn, *(torch.ones(4) for _ in range(3))), torch.zeros(12)
    plan(memory[8:], memory[:4], memory[4:8])
    with pytest.raises(InputError, match="both written share memory"):
        plan(memory[8:], memory[:4], memory[5:9])
    assert torch.equal(memory, torch.ones(12))
