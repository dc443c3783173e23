"""Every CUDA scheduler, at sizes with tails."""

import pytest
import torch
import torch.nn.functional as F
from core.targets import Target
from golden import assert_golden

from benchmarks import workloads
from fusewright.cuda.schedulers import vectors
from fusewright.schedule import specialize

BF16, F32 = torch.bfloat16, torch.float32


def softmax(x):
    return x.softmax(-1)


def layer_norm(x):
    return F.layer_norm(x, x.shape[-1:], x[0], x[-1])


def layer_norm_backward(x, grad=None):
    mean, scale = x[:, :1].float(), x[:, 1:2].float().abs()
    return workloads.layernorm_backward(x.flip(0) if grad is None else grad, x, x[0], mean, scale)


def shifted(x):
    return x[:, 1:] * 3 + x[:, :-1]


def transposed(x):
    return x.transpose(-1, -2).contiguous()


def both_layouts(x):
    y = x.relu() + x[0]
    return y, y.t().contiguous() * 2


def many_crossing(x):
    rows, y = x.t(), x.flatten().view(x.shape[::-1])
    return (y * rows.exp() + rows.sin()) * y + rows.tanh()


CASES = {
    "pointwise": (lambda x: x * 2 + 1, (37, 104), BF16),
    "pointwise-odd": (lambda x: x * 2 + 1, (37, 103), BF16),
    "pointwise-odd-rows": (lambda x: x + x[0] * x[:, :1], (9, 301), BF16),
    "pointwise-realigned": (lambda x: x * x[0].float() + x[1], (131, 1027), BF16),
    "pointwise-short-rows": (lambda x: x + x[0] * x[:, :1], (301, 33), BF16),
    "pointwise-masked-rows": (lambda x: F.softsign(x.tril()), (3, 34, 300), BF16),
    "pointwise-masked-odd-rows": (lambda x: x.triu(2) + x[:, :1, :1], (3, 33, 301), BF16),
    "pointwise-shifted": (shifted, (9, 257), BF16),
    "pointwise-table": (lambda x: x * x[0] + 1, (12, 67, 520), BF16),
    "pointwise-widening": (lambda x: (x.float(), x > 0), (9, 256), BF16),
    "transpose": (transposed, (136, 200), BF16),
    "transpose-odd": (transposed, (231, 201), BF16),
    "transpose-odd-rows": (transposed, (2, 200, 201), F32),
    "transpose-from-short": (transposed, (2501, 7), BF16),
    "transpose-to-short": (transposed, (6, 3001), F32),
    "transpose-from-run": (transposed, (1001, 127), BF16),
    "transpose-to-run": (transposed, (33, 1001), BF16),
    "transpose-stacked": (transposed, (77, 16, 16), BF16),
    "transpose-stacked-odd": (transposed, (1001, 5, 7), BF16),
    "transpose-interleaved": (lambda x: F.pixel_shuffle(x, 2), (3, 8, 21, 40), BF16),
    "transpose-many-values": (many_crossing, (301, 200), torch.float64),
    "transpose-masked": (lambda x: F.pad(x, (3, 0))[:, :200] + x.t(), (200, 200), F32),
    "transpose-both-layouts": (both_layouts, (200, 264), F32),
    "rows-in-a-warp": (softmax, (333, 40), BF16),
    "rows-in-a-block": (softmax, (301, 2056), BF16),
    "rows-peeled": (layer_norm, (301, 1001), BF16),
    "rows-realigned": (layer_norm, (131, 4099), BF16),
    "rows-short": (softmax, (9001, 7), BF16),
    "rows-short-shared": (layer_norm, (1301, 77), BF16),
    "rows-short-sum": (lambda x: x.sum(-1), (3001, 33), BF16),
    "rows-staged": (layer_norm, (3, 40_000), BF16),
    "rows-cluster": (softmax, (3, 100_003), BF16),
    "rows-too-long": (softmax, (1, 1_000_003), F32),
    "rows-too-long-moments": (layer_norm, (2, 600_000), F32),
    "rows-over-two-axes": (lambda x: x - x.mean((0, 2), True), (5, 3, 196), F32),
    "sum-rows": (lambda x: x.sum(-1), (40, 20_001), BF16),
    "sum-all": (lambda x: x.sum(), (300_001,), F32),
    "argmax": (lambda x: x.round().argmax(-1), (7, 3001), F32),
    "argmax-all": (lambda x: x.round().argmin(), (200_000,), BF16),
    "variance": (lambda x: torch.var_mean(x + 100, -1), (7, 5000), F32),
    "columns": (lambda x: x.sum(0), (4201, 264), BF16),
    "columns-odd": (lambda x: x.amax(0), (301, 1001), BF16),
    "columns-narrow": (lambda x: x.sum(1), (3, 2001, 7), BF16),
    "columns-few-rows": (lambda x: x.sum(1), (30, 5, 520), F32),
    "columns-variance": (lambda x: x.var(0), (1001, 16), F32),
    "columns-held": (lambda x: x.softmax(1), (3, 100, 72), BF16),
    "columns-held-alone": (lambda x: x.softmax(1), (3, 21, 1000), BF16),
    "columns-staged": (lambda x: x.softmax(0), (801, 520), BF16),
    "columns-too-long": (lambda x: (x - x.mean(0)) / x.std(0), (70_001, 8), F32),
    "both-short": (layer_norm_backward, (1501, 8), BF16),
    "both-short-shared": (lambda x: layer_norm_backward(x, x * 2), (1501, 33), BF16),
    "both": (layer_norm_backward, (301, 776), BF16),
    "both-peeled": (layer_norm_backward, (301, 1001), BF16),
    "both-cluster": (layer_norm_backward, (21, 12_296), F32),
    "both-heavy": (layer_norm_backward, (21, 40_000), BF16),
    "both-heavy-peeled": (layer_norm_backward, (19, 50_257), BF16),
    "both-too-long": (layer_norm_backward, (11, 170_001), BF16),
    "scan-rows": (lambda x: x.cumsum(-1), (37, 3000), F32),
    "scan-chunks": (lambda x: x.cumsum(-1) - x, (2, 70_001), torch.float64),
    "scan-column-chunks": (lambda x: x.cumsum(0), (2100, 12), F32),
    "any-cluster": (lambda x: x * (x > 4).any(), (100_000,), BF16),
    "scan-one-vector": (lambda x: x.cumsum(-1), (4,), F32),
    "scan-short-rows": (lambda x: x.cumsum(-1) * 2, (301, 13), F32),
    "scan-columns": (lambda x: x.cumsum(1), (3, 301, 20), F32),
}


@pytest.fixture(autouse=True)
def small_tensors_are_realigned(monkeypatch):
    monkeypatch.setattr(vectors, "REALIGNED_ELEMENTS", 1 << 17)


@pytest.mark.parametrize("name", CASES)
def test_a_scheduler_is_right_repeatable_and_gives_its_golden_steps(name, cuda_target):
    fn, shape, dtype = CASES[name]
    x = cuda_target.randn(*shape, dtype=dtype)
    compiled = cuda_target.compile(fn)
    first = compiled(x)
    cuda_target.check_result(fn, [x], first)
    torch.testing.assert_close(compiled(x), first, rtol=0, atol=0)
    if cuda_target.name == "host-sm90":
        assert_golden(f"schedulers/{name}", cuda_target.schedule)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.slow) if i % 6 else n for i, n in enumerate(CASES)]
)
def test_a_scheduler_is_right_for_symbolic_sizes_and_a_misaligned_pointer(name, cuda_target):
    fn, shape, dtype = CASES[name]
    x = cuda_target.randn(1 + torch.Size(shape).numel(), dtype=dtype)[1:].view(shape).detach()
    cuda_target.check(fn, x, dynamic=True)


@pytest.mark.parametrize("name", [name for name in CASES if "cluster" in name or "heavy" in name])
def test_long_rows_are_right_on_a_device_without_clusters(name):
    fn, shape, dtype = CASES[name]
    target = Target("host-sm80")
    target.check(fn, target.randn(*shape, dtype=dtype))
    assert "cluster" not in target.schedule


@pytest.mark.parametrize("name", ["pointwise-odd", "transpose-odd", "rows-cluster", "both-peeled"])
def test_a_scheduler_is_right_with_64_bit_indices(name, cuda_target, monkeypatch):
    monkeypatch.setattr(specialize, "NARROW_LIMIT", 0)
    fn, (rows, *shape), dtype = CASES[name]
    cuda_target.check(fn, cuda_target.randn(rows + 2, *shape, dtype=dtype))
    assert "(i64)" in cuda_target.source


SCATTERS = {
    "added rows": lambda x, index: x.index_add(0, index, x[:64] * 2),
    "set columns": lambda x, index: x.index_copy(1, index, x[:, :64] * 2),
    "a diagonal": lambda x, index: x.diagonal_scatter(x[0] * 2),
}


@pytest.mark.parametrize("name", SCATTERS)
def test_neighbouring_threads_scatter_neighbouring_elements(name, cuda_target):
    x, index = cuda_target.randn(72, 72), torch.randperm(72, device=cuda_target.device)[:64]
    cuda_target.check(SCATTERS[name], x, index)
    runner = cuda_target.runners[-1]
    assert "vector" not in str(runner.variants[-1].variant.launches[0].schedules[0])
    if name == "set columns":
        assert [axis.extent for axis in runner.kernel.parts[0].axes] == [72, 64]


def test_the_tiles_of_two_transposes_in_one_launch_keep_apart(cuda_target):
    def transposes(x, y, z):
        return transposed(x), x[
            :192
        ].t().contiguous() * z + y.t() * z.abs() + z.sign() * y.t().abs()

    x, y = cuda_target.randn(256, 192), cuda_target.randn(192, 192)
    cuda_target.check(transposes, x, y, cuda_target.randn(192, 192))
    assert len(cuda_target.runners) == 1


@pytest.mark.parametrize("rows", [2, 301])
@pytest.mark.parametrize("length", [193, 225, 479])
def test_a_short_peeled_row_of_bytes_has_threads_for_its_ends(rows, length, cuda_target):
    cuda_target.check(lambda x: x.sum(1), cuda_target.randn(rows, length) > 0)


def test_a_read_that_waits_for_a_column_reduction_is_not_made_ahead():
    def picked(x, y):
        return y.gather(1, x.argmax(1, keepdim=True)), x.amax(0)

    target = Target("host-h100")
    target.check(picked, target.randn(160, 13).t(), target.randn(13, 160))
    assert "prefetch" in target.schedule


LOOKUPS = {
    "positions": lambda ids, table: table.gather(1, (ids.ne(1).cumsum(1) * ids.ne(1)).long()),
    "running maximum": lambda ids, table: table.gather(1, ids.cummax(1).values) + ids,
    "twice removed": lambda ids, table: table.gather(1, table.gather(1, ids.cumsum(1) // 9)),
    "down columns": lambda ids, table: table.gather(1, ids.cumsum(0)),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_scan_can_steer_a_read(name, cuda_target):
    ids, table = (torch.randint(9, (3, n), device=cuda_target.device) for n in (64, 512))
    cuda_target.check(LOOKUPS[name], ids, table)


def test_a_constant_made_from_a_float_keeps_its_place_in_a_clamped_difference(cuda_target):
    def shortfall(x):
        limits = torch.arange(2, device=x.device) * 2.0 + 1.5
        return (limits.floor().long().clamp(0, 30).int() - x).clamp(min=0)

    x = torch.tensor([[-4, 5], [2, 0]], dtype=torch.int32, device=cuda_target.device)
    assert cuda_target.compile(shortfall)(x.repeat(500, 1)).tolist() == [[5, 0], [0, 3]] * 500
    assert "unfolded(" in cuda_target.source


def test_a_shared_divisor_gives_the_correctly_rounded_quotient(cuda_target):
    special = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, 1, -3, 1e30])
    scales = torch.logspace(-15, 15, 248)
    x = torch.cat([special, torch.randn(248) * scales]).repeat(67, 1).to(cuda_target.device)
    tiny = torch.tensor([1e-42, -1e-38, 1e-31])
    divisors = torch.cat([special[:-1], tiny, torch.randn(57) * scales[:228:4]])
    divisors = divisors[:, None].to(cuda_target.device)
    actual = cuda_target.compile(lambda x, y: x / y)(x, divisors)
    torch.testing.assert_close(actual, x / divisors, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.nan_to_num().signbit(), (x / divisors).nan_to_num().signbit())
    assert "divide_by_shared" in cuda_target.source


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_a_quotient_of_16_bit_floats_has_eagers_bits(dtype, cuda_target):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    limits = torch.finfo(dtype)
    least = limits.tiny * limits.eps
    special = [0.0, -0.0, torch.inf, torch.nan, least, -7 * least, limits.max, 3, 6, 14, -0.1]
    fixed = torch.tensor(special, dtype=dtype)[:, None].expand(-1, len(every))
    drawn = every[torch.randint(len(every), fixed.shape)]
    x = torch.cat([fixed, every.expand_as(fixed), drawn])
    y = torch.cat([every.expand_as(fixed), fixed, every.expand_as(fixed)])
    actual = cuda_target.compile(lambda x, y: x / y)(*(t.to(cuda_target.device) for t in (x, y)))
    actual, expected = actual.cpu(), (x.float() / y.float()).to(dtype)
    assert torch.equal(actual.isnan(), expected.isnan())
    actual, expected = (t[~t.isnan()].view(torch.int16) for t in (actual, expected))
    assert torch.equal(actual, expected)
    assert "div_" in cuda_target.source


@pytest.mark.gpu
@pytest.mark.parametrize(
    "fn",
    [lambda x: x + 1, lambda x: x.amax(0), lambda x: x - x.amax(1, True), transposed],
    ids=["pointwise", "columns", "rows", "transpose"],
)
def test_more_elements_than_32_bits_count(fn):
    x = torch.randint(100, (2**16 + 8, 2**15 + 8), dtype=torch.int8, device="cuda")
    assert torch.equal(Target("gpu").compile(fn)(x), fn(x))
