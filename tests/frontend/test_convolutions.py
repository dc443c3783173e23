"""The layout pass: results and gradients are eager's, strides too, whatever runs in between."""

import pytest
import torch
import torch.nn.functional as F
from core.targets import GPU, Target
from frontend.checking import check, check_gradients, compiled, normal, with_gradients
from torch import nn

from fusewright.runtime.instructions import CallLibrary, LaunchKernel

# Input shape, weight shape, whether transposed, and options.
CASES = {
    "1d": ((2, 5, 19), (6, 5, 3), False, {"padding": 1, "dilation": 2}),
    "2d": ((2, 3, 9, 11), (10, 3, 3, 2), False, {"stride": (2, 1), "padding": 1}),
    "3d": ((2, 3, 5, 6, 4), (4, 3, 3, 3, 1), False, {"padding": 1}),
    "grouped": ((2, 8, 7, 7), (6, 4, 3, 3), False, {"groups": 2}),
    "one channel": ((2, 1, 6, 6), (1, 1, 3, 3), False, {}),
    "two edge filters": ((2, 1, 7, 9), (2, 1, 3, 3), False, {"padding": 1}),
    "grey from colours": ((2, 3, 6, 7), (1, 3, 3, 3), False, {}),
    "transposed 1d": ((2, 4, 9), (4, 3, 3), True, {"stride": 2, "output_padding": 1}),
    "transposed 2d": ((2, 4, 5, 6), (4, 3, 3, 3), True, {"stride": 2, "groups": 2}),
    "transposed 3d": ((1, 3, 3, 4, 5), (3, 5, 3, 2, 3), True, {"padding": 1}),
    "patches": ((2, 3, 8, 12), (5, 3, 4, 4), False, {"stride": 4}),
    "wide patches": ((2, 6, 4, 6, 2), (5, 6, 2, 3, 2), False, {"stride": (2, 3, 2)}),
    "patches with a margin": ((2, 3, 9, 12), (5, 3, 4, 4), False, {"stride": 4}),
    "transposed patches": ((2, 6, 3, 5), (6, 7, 2, 2), True, {"stride": 2}),
    "planes": ((2, 6, 16, 32), (7, 6, 1, 1), False, {}),
    "padded channels": ((2, 5, 6, 7), (9, 5, 3, 3), False, {"padding": 1}),
    "one colour": ((2, 1, 40), (5, 1, 10), False, {"stride": 5}),
    "subpixels": ((2, 5, 4, 3), (5, 3, 4, 3), True, {"stride": (2, 3), "padding": (1, 0)}),
}


def convolution(name):
    shape, _, transposed, options = CASES[name]
    function = getattr(F, f"conv{'_transpose' * transposed}{len(shape) - 2}d")
    return lambda x, weight, bias: function(x, weight, bias, **options)


def operands(name, **options):
    shape, filters, transposed, given = CASES[name]
    channels = filters[1] * given.get("groups", 1) if transposed else filters[0]
    return [normal(*sizes, **options) for sizes in (shape, filters, (channels,))]


@pytest.fixture(autouse=True)
def _without_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_have_eagers_values_and_strides(name, device):
    convolve, inputs = convolution(name), operands(name, device=device)

    def function(*inputs):
        y = convolve(*inputs)
        return y, y.tanh().mean(1)

    check(function, *inputs)
    check_gradients(lambda *inputs: convolve(*inputs).sin(), *inputs)


@pytest.mark.parametrize("backend", ["host-sm90", GPU])
@pytest.mark.parametrize(
    "name", ["2d", "3d", "grouped", "transposed 2d", "transposed patches", *list(CASES)[-4:]]
)
def test_the_forms_that_suit_tensor_cores(name, backend):
    target = Target(backend)
    inputs = operands(name, device=target.device, dtype=torch.bfloat16)
    inputs = [x.round() for x in inputs]  # Small integers leave nothing to rounding.
    actual = with_gradients(target.compile(convolution(name)))
    expected = with_gradients(convolution(name))(*(x.double() for x in inputs))
    torch.testing.assert_close(actual(*inputs), expected, check_dtype=False, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize(("name", "calls"), [("two edge filters", 0), ("grey from colours", 1)])
def test_very_few_channels_are_not_padded_for_tensor_cores(name, calls):
    target = Target("host-sm90")
    target.check(convolution(name), *operands(name, dtype=torch.bfloat16))
    nodes = target.plans[-1].fused.placement.graph.nodes
    assert sum("aten.convolution" in node.op.name for node in nodes) == calls
    assert all(8 not in x.shape for node in nodes for x in node.results)


def test_symbolic_sizes(device):
    ours, _ = compiled(convolution("2d"), dynamic=True)
    _, weight, bias = operands("2d", device=device)
    for shape in ((2, 3, 9, 11), (3, 3, 14, 6)):
        x = normal(*shape, device=device)
        actual, expected = ours(x, weight, bias), convolution("2d")(x, weight, bias)
        torch.testing.assert_close(actual, expected)
        assert actual.stride() == expected.stride()


def test_another_library_call_gets_the_strides_that_were_traced(device):
    def function(x, weight, bias):
        y = convolution("2d")(x, weight, bias)
        return y.as_strided((4, 5), (7, 2), 3) + 1, y.sort(1).values

    check(function, *operands("2d", device=device))


def test_a_training_step_transposes_only_at_the_ends_of_a_network():
    layers = [(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()) for _ in range(3)]
    network, target = nn.Sequential(*sum(layers, ())), Target("cpu")
    x = normal(4, 16, 6, 6)
    ours = target.compile(lambda x: network(x).mean((2, 3)))
    actual = torch.autograd.grad(ours(x).square().sum(), network[0].weight)
    expected = torch.autograd.grad(network(x).mean((2, 3)).square().sum(), network[0].weight)
    torch.testing.assert_close(actual, expected)
    (forward,) = target.plans
    images = [
        allocation
        for buffer, allocation in forward.fused.placement.allocations.items()
        if allocation.value.shape == x.shape
        and any(buffer in step.buffers for step in forward.steps if isinstance(step, LaunchKernel))
    ]
    assert [x.strides[1] != 1 for x in images] == [True] + [False] * (len(images) - 1)


def test_a_patch_embedding_is_a_product():
    target = Target("cpu")
    target.check(convolution("patches"), *operands("patches"))
    assert [x.op.name for x in target.plans[0].steps if isinstance(x, CallLibrary)] == ["linear"]


@pytest.mark.parametrize("backend", ["cpu", "host-sm90", GPU])
def test_reductions_over_short_runs_are_taken_in_two_stages(backend, monkeypatch):
    monkeypatch.setattr("fusewright.schedule.split_reductions.FEWEST_ELEMENTS", 0)
    target = Target(backend)
    x = target.randn(3, 12, 6, 7) + 5
    grouped = x.contiguous(memory_format=torch.channels_last)
    target.check(lambda x: F.group_norm(x, 4).relu(), grouped)
    assert len(target.runners[0].variants[-1].variant.launches) >= 3
    target.check(lambda x: F.batch_norm(x, None, None, training=True), x.transpose(0, 1)[:, :, :1])
    target.check(lambda x: (x.flatten(2).amax((0, 2)), x.var((0, 2, 3))), target.randn(17, 5, 7, 7))


@pytest.mark.parametrize("backend", ["cpu", "host-sm90", GPU])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("side", "stride"), [(3, 1), (3, 2), (5, 1)])
def test_neighbouring_windows_share_their_reads(backend, layout, side, stride):
    def function(x, weight):
        y = F.conv2d(x, weight, None, stride, side // 2, groups=12)
        return F.max_pool2d(y, 3, 2, 1).contiguous()

    target = Target(backend)
    x = target.randn(5, 12, 29, 22).round().contiguous(memory_format=layout)
    inputs = x, target.randn(12, 1, side, side).round()
    actual = with_gradients(target.compile(function))(*inputs)
    torch.testing.assert_close(actual, with_gradients(function)(*inputs))
    if backend != "cpu" or (layout is torch.channels_last and side == 3):
        assert "jam()" in target.schedule


def test_a_saved_permutation_of_an_image(device):
    def function(x, weight, bias):
        y = convolution("2d")(x, weight, bias).permute(0, 2, 3, 1)
        return F.layer_norm(y, y.shape[-1:]).sin()

    check_gradients(function, *operands("2d", device=device))


def test_a_saved_transpose_of_a_single_number(device):
    def lookup(table, scores):
        return table.index_select(0, scores.ne(1).sum(0).transpose(0, -1).flatten())

    table = torch.ones(3, 2, device=device, requires_grad=True)
    torch.compile(lookup, backend="fusewright")(
        table, torch.zeros(2, device=device)
    ).sum().backward()
    assert table.grad.tolist() == [[0, 0], [0, 0], [1, 1]]


def test_windows_that_read_only_padding_give_the_bias(device):
    x, weight, bias = (
        normal(*sizes, device=device) for sizes in ((8, 1, 3, 1), (3, 1, 1, 1), (3,))
    )
    y = compiled(lambda *inputs: F.conv2d(*inputs, (3, 2), 1, 2))[0](x, weight, bias)
    assert y.equal(bias[:, None, None].expand(8, 3, 2, 2))


@pytest.mark.slow
def test_a_bias_whose_size_tracing_spells_as_a_side(device):
    def function(x, weight, bias):
        return F.conv2d(x, weight, bias, stride=(2, 7), groups=2)

    inputs = [normal(*sizes, device=device) for sizes in ((2, 32, 2, 12), (2, 16, 2, 7), (2,))]
    ours = compiled(function, dynamic=True)[0]
    torch.testing.assert_close(with_gradients(ours)(*inputs), with_gradients(function)(*inputs))
