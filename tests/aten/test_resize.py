"""`interpolate` gives eager's pixels and gradients, from kernels or else from eager itself."""

import pytest
import torch
import torch.nn.functional as F
from frontend.checking import check_gradients, compiled, normal, with_gradients
from torch.testing import assert_close

import fusewright

MODES = [
    *((mode, rank) for mode in ("nearest", "nearest-exact") for rank in (1, 2, 3)),
    ("linear", 1),
    ("bilinear", 2),
    ("bicubic", 2),
    ("trilinear", 3),
]


def resizing(**options):
    return lambda x: F.interpolate(x, **options)


@pytest.mark.parametrize(("mode", "rank"), MODES)
@pytest.mark.parametrize("first", [1.15, pytest.param(2.15, marks=pytest.mark.slow)])
@pytest.mark.parametrize("front_end", ["trace", pytest.param("compile", marks=pytest.mark.slow)])
def test_a_fraction_that_adds_no_pixel(mode, rank, first, front_end, device):
    function = resizing(scale_factor=(first, 2.5, 1.0)[:rank], mode=mode)
    # Eager's CPU kernel changes with the size and the layout.
    small, wide = (normal(2, 5, *(6, width, 3)[:rank], device=device) for width in (4, 60))
    for x in (small, wide, wide.movedim(1, -1).contiguous().movedim(-1, 1)):
        ours = fusewright.trace(function, x) if front_end == "trace" else compiled(function)[0]
        assert_close(with_gradients(ours)(x), with_gradients(function)(x))


@pytest.mark.slow
def test_a_symbolic_size_may_shrink_until_the_fraction_adds_no_pixel(device):
    function = resizing(scale_factor=1.15, mode="linear")
    ours, report = compiled(function, dynamic=True)
    for size in (20, 6, 5):
        x = normal(2, 3, size, device=device)
        assert_close(with_gradients(ours)(x), with_gradients(function)(x))
        assert bool(report.library_calls) == (size < 7)


def test_a_dynamic_trace_is_right_at_a_size_that_needs_the_other_form():
    function, x = resizing(scale_factor=1.15), normal(2, 3, 6)
    assert torch.equal(fusewright.trace(function, normal(2, 3, 20), dynamic=True)(x), function(x))


def test_float64_positions_and_blended_bytes(device):
    cases = [(resizing(scale_factor=2.3), normal(1, 2, 70, device=device).double())]
    if device.type == "cpu":
        image = (normal(1, 3, 9, 9) * 50).abs().byte()
        cases.append((resizing(size=(14, 5), mode="bilinear", align_corners=True), image))
    for function, x in cases:
        assert torch.equal(compiled(function)[0](x), function(x))


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "rank"), MODES)
@pytest.mark.parametrize("factor", [0.7, 2, 3.3])
def test_other_factors_stay_in_kernels(mode, rank, factor, device):
    x = normal(1, 2, *(5, 9, 4)[:rank], device=device)
    assert not check_gradients(resizing(scale_factor=factor, mode=mode), x).library_calls


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("corners", [False, True])
def test_blends_in_both_directions(mode, antialias, corners, device):
    function = resizing(size=(7, 23), mode=mode, antialias=antialias, align_corners=corners)
    calls = check_gradients(function, normal(2, 2, 31, 10, device=device)).library_calls
    assert ["backward" in call.op for call in calls] == [True] * (
        antialias and device.type == "cpu"
    )


@pytest.mark.parametrize("options", [{"size": (4, 9)}, {"scale_factor": (1.1, 0.45)}])
def test_the_gradient_of_antialiased_cubics_with_symbolic_sizes(options, device):
    function = resizing(mode="bicubic", antialias=True, **options)
    ours, _ = compiled(function, dynamic=True)
    for x in (normal(2, 3, 16, 20, device=device), normal(3, 3, 7, 31, device=device)):
        assert_close(with_gradients(ours)(x), with_gradients(function)(x))


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_the_gradient_of_a_strong_shrink_takes_a_pass_for_each_dim(mode, device):
    x = torch.randn(2, 3, 33, 21, device=device)
    report = check_gradients(lambda x: F.interpolate(x, (4, 5), mode=mode), x)
    assert len(report.kernels) == 3


def test_a_nearest_pixel_that_float32_rounds_down(device):
    function, x = resizing(size=82), torch.arange(2.0, device=device).view(1, 1, 2)
    assert function(x)[0, 0, 41] == 0, "the exact ratio gives pixel 1"
    program = fusewright.trace(function, x)
    assert torch.equal(program(x), function(x))
    assert with_gradients(program)(x)[1][0].sum() == with_gradients(function)(x)[1][0].sum()
    if device.type == "cpu":  # Eager's CUDA gradient rounds the other way.
        assert_close(with_gradients(program)(x), with_gradients(function)(x))


@pytest.mark.slow
def test_transforms_of_torch_func_reach_through(device):
    resize = resizing(scale_factor=2, mode="bilinear")
    function = torch.vmap(torch.func.grad(lambda x: resize(x).square().sum()))
    x = normal(3, 1, 2, 4, 5, device=device)
    assert_close(compiled(function)[0](x), function(x))


def test_no_weight_is_negative_where_a_position_is_rounded_down(device):
    x = (torch.arange(3000, device=device) % 2).float().view(1, 1, -1)
    program = fusewright.trace(
        lambda x: F.interpolate(x, scale_factor=3.0, mode="linear"), x.double()
    )
    assert 0 <= program(x.double()).min() <= program(x.double()).max() <= 1


def test_the_cubic_gradient_keeps_the_sum_of_what_it_spreads():
    resize = compiled(lambda x: F.interpolate(x, scale_factor=1.5, mode="bicubic"))[0]
    x, grad = torch.zeros(1, 1, 14, 14, requires_grad=True), torch.arange(441.0) ** 2 % 7 - 2
    (spread,) = torch.autograd.grad(resize(x), x, grad.view(1, 1, 21, 21))
    assert spread.double().sum().item() == pytest.approx(grad.sum().item(), abs=1e-5)
