"""Ops in which many elements meet in few places: scatters that reduce, counts and bags."""

import math

import pytest
import torch
import torch.nn.functional as F
from consumers import reloaded, run_python, run_stablehlo
from core.targets import Target
from frontend.checking import with_gradients

import fusewright
from fusewright.ir.graph import HOST
from fusewright.runtime.instructions import CallLibrary

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")


def library_calls(target):
    steps = (x for plan in target.plans for x in plan.steps if isinstance(x, CallLibrary))
    return {x.node.op.name for x in steps if x.type is None or x.type.device != HOST}


def reduced(kind, include_self):
    def function(x, at):
        options = {"include_self": include_self}
        by_element = x[:4].scatter_reduce(0, (at[:, None] + at) % 4, x[1:], kind, **options)
        by_row = x.scatter_reduce(0, at[:, None].expand(6, 6), x[1:], kind, **options)
        return by_element, by_row

    return function


def bags(mode):
    def function(x, at):
        weights = x[0] if mode == "sum" else None
        uneven = F.embedding_bag(
            at, x, at[[0, 4, 4, 1]], mode=mode, per_sample_weights=weights, padding_idx=1
        )
        return uneven, F.embedding_bag(at.view(2, 3), x, mode=mode)

    return function


FUNCTIONS = {
    "amax": reduced("amax", False),
    "amin": reduced("amin", True),
    "mean": reduced("mean", False),
    "prod": reduced("prod", True),
    "index_reduce": lambda x, at: x.index_reduce(1, at, x * 2, "mean"),
    "histc": lambda x, at: x.detach().histc(7, -1, 2) * x[:, 0],
    "logcumsumexp": lambda x, at: x.logcumsumexp(1),
    "repeat_interleave": lambda x, at: x.repeat_interleave(at, 1, output_size=12),
    "masked_scatter": lambda x, at: (
        x.masked_scatter(x > 0, x * 2),
        x.masked_scatter(x[:, :1] > 0, x * 3),
    ),
    **{f"bag-{mode}": bags(mode) for mode in ("sum", "mean", "max")},
}


def arguments(device):
    """Whole numbers, so that there are ties and zeros."""
    x = (torch.randn(7, 6, device=device) * 1.5).round()
    return x, torch.tensor([0, 3, 3, 1, 2, 3], device=device)


def check_both_passes(target, name):
    function, inputs = FUNCTIONS[name], arguments(target.device)
    ours = target.compile(function)
    expected = with_gradients(function)(*inputs)
    torch.testing.assert_close(with_gradients(ours)(*inputs), expected)
    if name != "prod" or not target.is_cuda:
        assert not library_calls(target)


@pytest.mark.parametrize("name", ["amax", "masked_scatter", "bag-mean"])
def test_values_and_gradients(name):
    check_both_passes(Target("cpu"), name)


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_on_each_target(target, name):
    check_both_passes(target, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_with_symbolic_sizes(name):
    function, inputs = FUNCTIONS[name], arguments("cpu")
    ours = with_gradients(Target("cpu").compile(function, dynamic=True))
    torch.testing.assert_close(ours(*inputs), with_gradients(function)(*inputs))


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_trace_is_differentiated_saved_exported_and_bisected(name, tmp_path):
    function, inputs = FUNCTIONS[name], arguments("cpu")
    program, expected = fusewright.trace(function, *inputs), function(*inputs)
    loaded = reloaded(program, tmp_path)
    torch.testing.assert_close(with_gradients(loaded)(*inputs), with_gradients(function)(*inputs))
    torch.testing.assert_close(run_python(program, *inputs), expected)
    assert fusewright.bisect(program, *inputs, gradients=True) is None
    pytest.importorskip("jax")
    listed = list(expected) if isinstance(expected, tuple) else [expected]
    torch.testing.assert_close(list(run_stablehlo(program.to_stablehlo(), *inputs)), listed)


@pytest.mark.slow
def test_extremes_of_every_width_keep_nan(target):
    dtypes = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
    dtypes += [torch.int64, torch.int32, torch.int8]

    def function(at, *tensors):
        kinds = ("amax", "amin")
        return [x[:9].scatter_reduce(0, at, x, kind) for x in tensors for kind in kinds]

    at, x = torch.randint(9, (3000,), device=target.device), target.randn(3000) * 20
    special = x.clone()
    special[at == 2], special[3], special[2000] = -math.inf, -math.nan, math.nan
    tensors = [(special if dtype.is_floating_point else x).to(dtype) for dtype in dtypes]
    actual, expected = target.compile(function)(at, *tensors), function(at, *tensors)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert not library_calls(target)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_sizes_that_data_decide(target, dynamic):
    def function(x, at):
        # PyTorch 2.11 traces a weighted count as integers, and we refuse what it then returns.
        weights = x[0] if torch.__version__ >= "2.12" else None
        return at.bincount(), at.bincount(weights, minlength=5), x.repeat_interleave(at, 1) * 2

    ours, (x, at) = target.compile(function, dynamic), arguments(target.device)
    for counts in (at, at * 3, at * 0):
        torch.testing.assert_close(ours(x, counts), function(x, counts))
    assert dynamic or not library_calls(target)


@pytest.mark.slow
def test_a_long_histogram_is_counted_in_shares():
    def function(x):
        return x.histc(37, -1.3, 2.1)

    target, x = Target("cpu"), torch.randn(300_007)
    x[:3] = torch.tensor([math.nan, 2.1, -1.3])
    assert target.compile(function)(x).equal(function(x))


@pytest.mark.slow
def test_a_log_scan_of_infinities_and_long_rows(target):
    x = target.randn(3, 20_001) * 30
    x[0, :5], x[1, 7:9] = -math.inf, math.inf
    target.check(lambda x: (x.logcumsumexp(1), x.logcumsumexp(0)), x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, at: x.index_reduce(1, at + 3, x, "amax"),
        lambda x, at: x.repeat_interleave(at, 1, output_size=13),
        lambda x, at: x.repeat_interleave(at - 1, 1, output_size=6),
        lambda x, at: (-1 - at).bincount(),
        lambda x, at: x.masked_scatter(x == x, x[0]),
        lambda x, at: F.embedding_bag(at + 4, x, at[:2]),
        lambda x, at: F.embedding_bag(at, x, at[3:]),
    ],
)
@pytest.mark.slow
def test_what_eager_refuses_is_refused(function):
    inputs = arguments("cpu")
    with pytest.raises((IndexError, RuntimeError)):
        function(*inputs)
    with pytest.raises(IndexError):
        Target("cpu").compile(function)(*inputs)


@pytest.mark.parametrize("rows", [139, 3000])
def test_an_update_beside_a_column_reduction_happens_once(target, rows):
    def function(x, at, row):
        first, second = torch.zeros_like(x), torch.zeros_like(x)
        return first.scatter_add(0, x.argmax(0, True), row + 1) + second.index_add(0, at, row + 1)

    at = torch.tensor([4], device=target.device)
    target.check(function, target.randn(rows, 2), at, target.randn(1, 2))


def test_a_column_sum_of_what_all_rows_share(target):
    def function(x, at):
        picked = x.gather(1, at).relu()
        return (picked - picked.sum(1, keepdim=True)).sum(0, keepdim=True)

    at = torch.randint(7, (299, 216), device=target.device)
    target.check(function, target.randn(299, 7), at)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_from_a_table_of_no_width(mode):
    table, at = torch.ones(2, 0, dtype=torch.bfloat16), torch.zeros(3, 4, dtype=torch.int64)
    program = fusewright.trace(lambda table, at: F.embedding_bag(at, table, mode=mode), table, at)
    assert program(table, at).shape == (3, 0)


@pytest.mark.gpu
def test_crowded_sums_are_as_accurate_as_eagers_sorted_ones():
    def function(grad, at):
        rows = torch.ops.aten.embedding_dense_backward(grad, at, 2, -1, False)
        return rows, grad.new_zeros(2).index_put([at], grad[:, 0], accumulate=True)

    at = torch.zeros(3000, dtype=torch.int64, device="cuda")
    Target("gpu").check(function, torch.full((3000, 40), 0.1, device="cuda"), at)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("is_centred", [False, True])
def test_a_scatter_for_each_row_adds_once_when_blocks_share_the_row(is_centred, rows, target):
    def summed_and_counted(x, scales, places, counts):
        total = (x * scales[:, None]).sum(1, keepdim=True)
        return x - total if is_centred else total, counts.index_add(0, places, scales)

    x, scales = target.randn(rows, 300_000).round(), target.randn(rows).round() + 5
    places, counts = torch.arange(rows, device=target.device) % 2, target.randn(4).round()
    target.check(summed_and_counted, x, scales, places, counts)


@pytest.mark.parametrize("other", [lambda x: x * 2, lambda x: x.sum(0), lambda x: x.sum(1)])
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("shape", [(1, 16), (5, 300), (600, 40)])
def test_a_scatter_for_each_row_adds_once_when_its_reduction_folds_away(shape, dim, other, target):
    def counted(x, terms, counts):
        places = x.sum(dim, keepdim=True).argmax(dim)
        return other(x), counts.index_add(0, places, terms)

    terms = target.randn(shape[1 - dim]).round() + 5
    target.check(counted, target.randn(*shape).round(), terms, target.randn(2).round())
