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


def view_of_a_copy(a, b):
    a.copy_(b)
    return [a[1:]]


def view_beside_an_equal_result(a, b):
    total = a + b
    a.add_(b)
    return [a.view(-1), total]


def view_of_a_slice_update(a, b):
    a[2] = b[0]
    return [a[:3]]


@pytest.mark.parametrize(
    "fn", [view_of_a_copy, view_beside_an_equal_result, view_of_a_slice_update]
)
def test_a_returned_view_of_a_written_input_looks_at_that_input_alone(fn, device):
    theirs = [torch.randint(9, (6, 10), device=device).float() for _ in range(2)]
    ours = [x.clone() for x in theirs]
    actual, expected = plan_of(fn, *ours)(*ours), fn(*theirs)
    for view, *_ in (actual, expected):
        view.add_(100)
    torch.testing.assert_close([actual, ours], [expected, theirs], rtol=0, atol=0)


@pytest.mark.parametrize(
    "disguise", [lambda y: y.t().t(), lambda y: y.double().float(), lambda y: y.view(-1).view_as(y)]
)
@pytest.mark.parametrize("returned", [lambda y: y, lambda y: y[1:]], ids=["whole", "view"])
def test_a_result_stays_apart_from_an_input_that_is_given_equal_contents(returned, disguise):
    def fn(a):
        y = a + 1
        a.copy_(disguise(y))
        return [returned(y)]

    a = torch.zeros(6, 10)
    (y,) = plan_of(fn, a)(a)
    y.add_(100)
    assert a.eq(1).all() and y.eq(101).all()
