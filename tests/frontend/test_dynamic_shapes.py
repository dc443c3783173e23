import math

import pytest
import torch
import torch.nn.functional as F
from frontend.checking import assert_same_as_eager, check, check_gradients, compiled, normal
from torch._dynamo.utils import counters

from fusewright import InputError


def graphs_compiled():
    return counters["stats"]["unique_graphs"]


def normalises(x):
    return F.layer_norm(x.softmax(0), x.shape[1:]) / x.shape[0]


def halves(x):
    low, high = x.chunk(2, -1)
    return torch.cat([-high, low], -1) * x + x.view(x.shape[0], 2, -1).sum(1).repeat(1, 2)


def slices_from_the_end(x):
    return x[-2:, 1:-1:3] * 2, x[x.shape[0] // 2] + x[-1], x[:, -(x.shape[0] // 2) :] + 1


def uses_sizes_as_numbers(x):
    rows, columns = x.shape
    return x * math.sqrt(columns) + rows / columns, torch.arange(rows, device=x.device), rows * 2


def takes_a_fraction_of_a_size(x):
    return x[:, : int(x.shape[1] * 0.4)].sum(1)


def flattens_and_rolls(x):
    return x.t().flatten().roll(x.shape[0]).cumsum(0), torch.tril(x, x.shape[0] - 4)


@pytest.mark.parametrize(
    "program",
    [
        normalises,
        halves,
        slices_from_the_end,
        uses_sizes_as_numbers,
        takes_a_fraction_of_a_size,
        flattens_and_rolls,
    ],
)
def test_one_graph_serves_many_sizes(program, device):
    ours, report = compiled(program, dynamic=True)
    before = graphs_compiled()
    for shape in [(6, 20), (7, 38), (13, 256)]:
        assert_same_as_eager(ours, program, [normal(*shape, device=device)])
    assert graphs_compiled() == before + 1
    assert report.kernels
    assert not report.fallbacks


def test_sizes_that_only_a_guard_makes_equal(device):
    def mix(x, y, one):
        return x[::2] + y[1:] * one[: one.shape[0] // 3]

    check(mix, *(normal(n, device=device) for n in (13, 8, 4)), dynamic=True)


def test_gradients(device):
    def block(x, weight):
        hidden = F.layer_norm(x @ weight, weight.shape[1:])
        return hidden[:, 1:].softmax(-1).mean(1), hidden.flatten()[::2]

    check_gradients(
        block, normal(3, 7, 10, device=device), normal(10, 12, device=device), dynamic=True
    )


def test_python_numbers_are_arguments(device):
    def scale(x, factor, shift):
        return x * factor + shift

    ours, _ = compiled(scale, dynamic=True)
    before = graphs_compiled()
    for factor, shift in [(0.3, 4), (-1.7, -9), (1e-3, 2**40)]:
        x = normal(9, device=device, dtype=torch.bfloat16)
        assert_same_as_eager(ours, scale, [x, factor, shift])
    assert graphs_compiled() == before + 1


def test_a_0d_cpu_tensor_goes_with_any_device(device):
    def mix(x, rate, count):
        return x * rate + count, torch.where(x > rate, x, rate), x.masked_fill(x < 0, rate)

    check(mix, normal(4, 5, device=device), torch.tensor(0.25), torch.tensor(3))


@pytest.fixture
def capturing_data_dependence():
    with torch._dynamo.config.patch(
        capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True
    ):
        yield


def selects_by_mask(x):
    return x[x > 0].exp() * 2, (x[x[:, 0] > 0] + 1).sum(0)


def finds_nonzeros(x):
    places = (x > 0).nonzero()
    return places * 2, x[places[:, 0], places[:, 1]].sum()


def sizes_by_item(x):
    count = (x > 0).sum().item()
    return torch.ones(count, device=x.device) * x.max().item(), x.flatten()[:count] + count


@pytest.mark.usefixtures("capturing_data_dependence")
@pytest.mark.parametrize("program", [selects_by_mask, finds_nonzeros, sizes_by_item])
def test_sizes_that_depend_on_data(program, device):
    ours, report = compiled(program)
    x = normal(6, 9, device=device)
    single = -x.abs()
    single[2, 0] = 1
    for data in (x, x + 1, single, -x.abs()):
        assert_same_as_eager(ours, program, [data])
    assert report.kernels
    assert not report.fallbacks


@pytest.mark.usefixtures("capturing_data_dependence")
def test_gradients_through_a_mask(device):
    check_gradients(lambda x: x[x > 0].sin().sum(), normal(6, 9, device=device))


@pytest.mark.usefixtures("capturing_data_dependence")
def test_what_the_program_assumes_of_its_data_is_checked(device):
    def bounded(x, count):
        n = count.sum().item()
        torch._check(n >= 0)
        torch._check(n <= 5)
        return x[:n] * 2

    def matched(x, mask):
        return x + torch.ones_like(mask, dtype=x.dtype)[mask]

    def picks(x, index):
        return x[index.sum().item()] + 1

    x = normal(8, device=device)
    mask = torch.arange(12, device=device)
    for program, good, bad in [
        (bounded, torch.tensor([2, 2]), torch.tensor([2, 5])),
        (matched, mask < 8, mask < 5),
        (picks, torch.tensor([-3, 1]), torch.tensor([7, 1])),
    ]:
        ours, _ = compiled(program)
        assert_same_as_eager(ours, program, [x, good])
        with pytest.raises((InputError, RuntimeError, IndexError), match=r"assert|assumes|index"):
            ours(x, bad)


def test_graph_breaks(device):
    def branches(x):
        y = x.sin()
        if y.sum() > 0:
            y.mul_(2)
        return y[y > 0].sum() + y.tolist()[0]

    for sign in (1, -1):
        assert check(branches, normal(9, device=device).abs() * sign, fullgraph=False).kernels
