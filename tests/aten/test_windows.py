"""Ops on windows of an image run in kernels, and agree with eager in both directions."""

import itertools
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from consumers import reloaded, run_python
from frontend.checking import check, check_gradients, compiled, normal, with_gradients
from torch.testing import assert_close

import fusewright
from fusewright import ops
from fusewright.aten.lowerings import depthwise
from fusewright.frontend.program import bundle_of
from fusewright.ops.interpolation import Scaled
from fusewright.ops.separable import Border
from fusewright.ops.windows import Adaptive, Sliding
from fusewright.passes.composites import expand_composites
from fusewright.sharding.factors import factors_of

slow = partial(pytest.param, marks=pytest.mark.slow)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def every_sliding():
    for size, kernel, stride, padding, dilation, ceil in itertools.product(
        (1, 4, 7), (1, 2, 3, 5), (1, 2, 3), (0, 1, 3), (1, 2), (False, True)
    ):
        room = size + 2 * padding - dilation * (kernel - 1) - 1
        if room >= 0:
            count = (room + ceil * (stride - 1)) // stride + 1
            yield Sliding(size, count, kernel, stride, padding, dilation, ceil)


def every_other_kind():
    for size, count in itertools.product(range(1, 9), repeat=2):
        yield Adaptive(size, count)
        for mode, *options in itertools.product(("linear", "cubic"), *[(False, True)] * 2):
            yield Scaled(size, count, mode, *options)
        yield from (Scaled(size, count, mode) for mode in ("nearest", "nearest-exact"))
        for before, reflects in itertools.product((-1, 0, 2), (False, True)):
            if not reflects or max(before, count - size - before) < size:
                yield Border(size, count, before, reflects)


def test_readers_visit_each_tap_once():
    for w in (*every_sliding(), *every_other_kind()):
        taps = (w.tap(i, n) for i in range(w.count) for n in range(w.length))
        readers = (w.reader(j, turn) for j in range(w.size) for turn in range(w.overlap))
        forward, backward = (
            sorted(tap[:3] for tap in side if all(x < 0 for x in tap.excesses))
            for side in (taps, readers)
        )
        assert forward == backward, w
        assert all(0 <= source < w.size for _, source, _ in forward), w


IMAGE, VOLUME = (2, 3, 9, 11), (2, 3, 5, 6, 7)
POOLINGS = {
    "max": (lambda x: F.max_pool2d(x.relu(), 3, 2, 1), IMAGE),
    "max-ceil": (lambda x: F.max_pool2d(x, (2, 3), 2, 1, (2, 1), True, True), IMAGE),
    "max-1d": (lambda x: F.max_pool1d(x, 3, 1), IMAGE[:3]),
    "max-3d": (lambda x: F.max_pool3d(x, 2), VOLUME),
    "max-adaptive": (lambda x: F.adaptive_max_pool2d(x, (4, 13)), IMAGE),
    "max-global": (lambda x: F.adaptive_max_pool2d(x, 1), IMAGE),
    "average": (lambda x: F.avg_pool2d(x, 3, 2, 1, True, False), IMAGE),
    "average-divisor": (lambda x: F.avg_pool2d(x, 2, 1, divisor_override=3), IMAGE),
    "average-3d": (lambda x: F.avg_pool3d(x, 3, 2, 1, True), VOLUME),
    "average-adaptive": (lambda x: F.adaptive_avg_pool3d(x, (2, 3, 4)), VOLUME),
    "reflected": (lambda x: F.pad(x, (3, 1, -1, 8), "reflect"), IMAGE),
    "replicated": (lambda x: F.pad(x, (2, 0, 1, 3, -1, 2), "replicate"), VOLUME),
    "average-looped": (lambda x: F.avg_pool2d(x, 9, 4, 2), IMAGE),
}


@pytest.mark.parametrize("name", ["max", *map(slow, list(POOLINGS)[1:])])
@pytest.mark.parametrize("layout", [torch.clone, slow(channels_last)])
def test_pooling_and_padding(name, layout, device):
    function, shape = POOLINGS[name]
    x = layout(normal(*shape, device=device))
    if x.is_cuda and layout is channels_last and name in ("average", "average-looped"):
        # Eager's own gradient is wrong here (pytorch#188344), so the CPU's is the reference.
        actual, expected = (
            with_gradients(compiled(function)[0])(x),
            with_gradients(function)(x.cpu()),
        )
        assert_close(actual, expected, check_device=False)
    else:
        scatters = (
            x.is_cpu and name in ("max", "max-ceil", "max-1d", "max-adaptive") and x.stride(-1) == 1
        )
        calls = [call.op for call in check_gradients(function, x).library_calls]
        assert ["backward" in op for op in calls] == [True] * scatters


@pytest.mark.parametrize(
    "function",
    [
        partial(F.max_pool2d, kernel_size=3, stride=2, padding=1, return_indices=True),
        slow(partial(F.adaptive_max_pool2d, output_size=1, return_indices=True)),
    ],
    ids=["unrolled", "looped"],
)
def test_the_first_of_a_tie_and_the_last_nan_are_named(function, device):
    x = normal(2, 2, 12, 12, device=device).round()
    x[0, 0], x[0, 1, ::5, 1::2] = -math.inf, math.nan
    assert_close(fusewright.trace(function, x)(x), function(x), rtol=0, atol=0, equal_nan=True)


def test_max_pooling_saves_one_byte_for_each_result(device):
    x, saved = normal(*IMAGE, device=device).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        y = compiled(lambda x: F.max_pool2d(x, 2))[0](x)
    assert [(x.dtype, x.shape) for x in saved] == [(torch.uint8, y.shape)]


CONVOLUTIONS = {
    "strided": (F.conv2d, IMAGE, (3, 1, 3, 3), {"stride": 2, "padding": 1}),
    "multiplied": (F.conv2d, IMAGE, (6, 1, 2, 3), {"stride": (2, 3), "dilation": 2, "padding": 3}),
    "large": (F.conv2d, IMAGE, (3, 1, 7, 7), {"padding": 3}),
    "1d": (F.conv1d, IMAGE[:3], (3, 1, 4), {"padding": 3}),
    "3d": (F.conv3d, VOLUME, (3, 1, 2, 3, 2), {"padding": (0, 1, 1)}),
}


@pytest.mark.parametrize("name", ["strided", *map(slow, list(CONVOLUTIONS)[1:])])
@pytest.mark.parametrize(
    ("layout", "dtype"), [(torch.clone, torch.float32), slow(channels_last, torch.bfloat16)]
)
def test_depthwise_convolution(name, layout, dtype, device, monkeypatch):
    function, image, filters, options = CONVOLUTIONS[name]
    x, weight, bias = (
        normal(*s, device=device, dtype=dtype) for s in (image, filters, filters[:1])
    )
    monkeypatch.setattr(depthwise, "MOST_TAPS_ON_THE_CPU", 49)
    report = check_gradients(partial(function, groups=3, **options), layout(x), weight, bias)
    expected = ["aten.convolution_backward.default"] * (name == "large")
    assert [call.op for call in report.library_calls] == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.conv2d(x, x[:, :2, :3, :3].repeat(2, 1, 1, 1), groups=2),
        lambda x: F.max_pool2d(x, 13, 1, 6),
    ],
    ids=["grouped", "large window"],
)
def test_what_the_library_does_better_stays_there(function, device):
    assert len(check(function, normal(2, 4, 6, 6, device=device)).library_calls) == 1


@pytest.mark.parametrize(
    ("mode", "padding", "corners", "image"),
    [
        ("bilinear", "reflection", False, IMAGE),
        slow("bilinear", "zeros", True, (2, 6, 5, 9)),
        slow("bilinear", "border", False, VOLUME),
        slow("bicubic", "reflection", True, IMAGE),
        slow("nearest", "zeros", False, VOLUME),
    ],
)
def test_grid_sample(mode, padding, corners, image, device):
    x, rank = normal(*image, device=device), len(image) - 2
    grid = normal(2, *[4] * rank, rank, device=device)
    function = partial(F.grid_sample, mode=mode, padding_mode=padding, align_corners=corners)
    if mode == "nearest":  # The grid has no gradient.
        function = partial(function, grid=grid)
    inputs = (x,) if mode == "nearest" else (x, grid)
    actual = with_gradients(fusewright.trace(function, *inputs, dynamic=True))(*inputs)
    eager = with_gradients(function)
    assert_close(actual, eager(*inputs))


@pytest.mark.slow
def test_grid_sample_through_torch_compile(device):
    x, grid = normal(2, 6, 5, 9, device=device), normal(2, 4, 3, 2, device=device)
    function = partial(F.grid_sample, align_corners=True)
    assert not check_gradients(lambda x, at: function(x.detach(), at), x, grid).library_calls
    check_gradients(function, x, grid)
    grid[0, 0, :, 0] = grid.new_tensor([math.nan, math.inf, -1e30])
    with torch.backends.cudnn.flags(enabled=False):  # cuDNN leaves such positions undefined.
        expected = function(x, grid)
    assert_close(compiled(function)[0](x, grid), expected, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("front_end", ["trace", "compile"])
def test_symbolic_sizes(front_end, device):
    weight = normal(3, 1, 3, 3, device=device)

    def function(x):
        y = F.max_pool2d(F.conv2d(x, weight, None, 2, 1, 1, 3), 3, 2, 1, ceil_mode=True)
        z = F.pad(F.interpolate(x, scale_factor=2, mode="bilinear"), (1, 2, 0, 3), "reflect")
        return (
            y,
            z,
            F.interpolate(x, (13, 30)),
            F.avg_pool2d(x, 3, 2, 1, False, False),
            F.adaptive_avg_pool2d(x, (3, 2)),
        )

    first, second = normal(2, 3, 19, 22, device=device), normal(4, 3, 24, 17, device=device)
    if front_end == "trace":
        if torch.__version__ < "2.13":  # Its rule for a pooling's size assumes each side's parity.
            second = normal(4, 3, 27, 18, device=device)
        ours = fusewright.trace(function, first, dynamic=True)
    else:
        ours = compiled(function, dynamic=True)[0]
    for x in (first, second):
        assert_close(with_gradients(ours)(x), with_gradients(function)(x))


@pytest.mark.slow
def test_windows_on_windows_are_not_unrolled_into_one_another(device):
    def function(x):
        for _ in range(5):
            x = F.avg_pool2d(F.pad(x, (1,) * 4, "reflect"), 3, 1).relu()
        return x

    assert len(check(function, normal(1, 2, 4, 4, device=device)).kernels) > 1


def every_family(x, weight):
    y = F.conv2d(F.pad(x, (1, 2, 0, 1), "reflect"), weight, None, 2, 1, 1, 4)
    y = F.interpolate(F.max_pool2d(y, 3, 1, 1), scale_factor=2, mode="bicubic")
    return F.avg_pool2d(y, 3, 2, 1, count_include_pad=False)


@pytest.mark.slow
def test_bisect_finds_a_wrong_tap(device, monkeypatch):
    inputs = normal(2, 4, 6, 7, device=device), normal(4, 1, 3, 3, device=device)
    assert fusewright.bisect(every_family, *inputs, gradients=True) is None
    right = ops.AveragePool.term
    monkeypatch.setattr(ops.AveragePool, "term", lambda *given: right(*given) * 1.01)
    assert fusewright.bisect(every_family, *inputs).op == "average_pool"


@pytest.mark.slow
def test_exports_with_symbolic_sizes(tmp_path):
    weight = normal(4, 1, 3, 3)
    program = fusewright.trace(lambda x: every_family(x, weight), normal(2, 4, 9, 7), dynamic=True)
    x = normal(3, 4, 8, 11)
    expected = with_gradients(partial(every_family, weight=weight))(x)
    assert_close(with_gradients(reloaded(program, tmp_path))(x), expected)
    assert_close(run_python(program, x), expected[0][0])


@pytest.mark.slow
def test_shards_of_the_batch_and_the_channels_make_shards_of_the_result():
    inputs = normal(2, 4, 6, 7), normal(4, 1, 3, 3)
    graph = expand_composites(bundle_of(fusewright.trace(every_family, *inputs).backward()).graph)
    values = ops.evaluate_nodes(graph, [*inputs, torch.ones_like(every_family(*inputs))])
    nodes = [x for x in graph.nodes if hasattr(x.op, "stencil")]
    assert len(nodes) > 8

    def halves(x, labels, label):
        return values[x].chunk(2, labels.index(label)) if label in labels else [values[x]] * 2

    for node, label in itertools.product(nodes, (0, 1)):
        factors = factors_of(node)
        operands = map(halves, node.operands, factors.operands, itertools.repeat(label))
        parts = [node.op.reference(*shard) for shard in zip(*operands, strict=True)]
        parts = [part[0] if isinstance(part, tuple) else part for part in parts]
        labels = factors.results[0]
        assert label in labels or factors.merge == "sum"
        whole = torch.cat(parts, labels.index(label)) if label in labels else sum(parts)
        assert_close(whole, values[node.results[0]])


def test_strided_taps_whose_masks_are_constants(device):
    x, weight = normal(2, 2, 2, 8, device=device), normal(16, 1, 3, 3, device=device)
    assert not check(lambda x, w: F.conv2d(x, w, None, (1, 3), 2, 1, 2), x, weight).library_calls
