"""Generated products of few rows, with what fuses into them, and attention for few queries."""

import pytest
import torch
import torch.nn.functional as F
from core.targets import GPU, Target

BF16 = torch.bfloat16
NF4 = [-1, -0.7, -0.53, -0.39, -0.28, -0.18, -0.09, 0, 0.08, 0.16, 0.25, 0.34, 0.44, 0.56, 0.72, 1]


def launches(target):
    """The number of steps, of which none may be a library call."""
    steps = target.plans[-1].steps
    assert len(target.runners) == len(steps), [x.op.name for x in steps if hasattr(x, "op")]
    return len(steps)


def rms_norm(x, gain):
    wide = x.float()
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rotate(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin


@pytest.mark.parametrize(
    ("rows", "columns", "depth", "dtype", "transposed"),
    [
        (1, 48, 256, BF16, False),
        (3, 70, 203, torch.float16, False),
        (19, 80, 136, BF16, True),
        (2, 67, 77, BF16, True),
        (5, 40, 132, torch.float32, False),
        (1, 96, 64, torch.float32, True),
        (2, 16, 9000, BF16, False),
    ],
)
def test_any_sizes_in_either_layout(target, rows, columns, depth, dtype, transposed):
    x, bias = target.randn(rows, depth, dtype=dtype), target.randn(columns, dtype=dtype)
    weight = target.randn(columns, depth, dtype=dtype)
    target.check(F.linear, x, weight.t().contiguous().t() if transposed else weight, bias)
    assert launches(target) == 1


def test_batches_and_a_weight_on_the_left(target):
    a, b = target.randn(3, 70, 64, dtype=BF16), target.randn(3, 64, 2, dtype=BF16)
    target.check(lambda a, b: torch.bmm(a, b).relu(), a, b)
    assert launches(target) == 1


@pytest.mark.parametrize("rows", [1, 9])
def test_a_gated_block_is_two_launches(target, rows):
    def block(x, gain, gate, up, down):
        y = rms_norm(x, gain)
        return x + F.linear(F.silu(F.linear(y, gate)) * F.linear(y, up), down)

    shapes = (rows, 64), (64,), (96, 64), (96, 64), (64, 96)
    target.check(block, *(target.randn(*shape, dtype=BF16) / 2 for shape in shapes))
    assert launches(target) == 2


def test_a_layer_norm_and_the_halves_of_one_weight(target):
    def block(x, gain, bias, weight):
        gate, up = F.linear(F.layer_norm(x, (80,), gain, bias), weight).chunk(2, -1)
        return F.gelu(gate) * up

    target.check(block, *(target.randn(*s) for s in ((2, 3, 80), (80,), (80,), (64, 80))))
    assert launches(target) == 1


def test_rows_that_are_scaled_by_a_count(target):
    def project(marks, weight):
        return F.linear((marks * marks.sum(-1, keepdim=True)).float(), weight)

    target.check(project, target.randn(1, 64) > 0, target.randn(100, 64))


def test_projections_with_rotation_and_cache_writes_share_a_launch(target):
    def project(x, gain, weights, cos, sin, keys, values, position):
        y = rms_norm(x, gain)
        q, k, v = (F.linear(y, w).view(2, 1, -1, 16).transpose(1, 2) for w in weights)
        keys.index_copy_(2, position, rotate(k, cos, sin))
        values.index_copy_(2, position, v)
        return rotate(q, cos, sin)

    def inputs():
        torch.manual_seed(0)
        shapes = (2, 1, 128), (128,), (64, 128), (32, 128), (32, 128), (16,), (16,)
        x, gain, *weights, cos, sin = (target.randn(*shape, dtype=BF16) for shape in shapes)
        caches = (target.randn(2, 2, 7, 16, dtype=BF16) for _ in range(2))
        return x, gain, weights, cos, sin, *caches, torch.tensor([5], device=target.device)

    ours, eager = inputs(), inputs()
    actual = target.compile(project)(*ours), ours[5:7]
    torch.testing.assert_close(actual, (project(*eager), eager[5:7]), rtol=2e-2, atol=0.13)
    assert launches(target) == 1


def nibbles(packed):
    return torch.stack([packed & 15, packed >> 4], -1).flatten(1)


def by_group(codes, scale):
    return (codes.view(*scale.shape[:2], -1) * scale).flatten(1)


DEQUANTISERS = {
    "int8": lambda p, scale: by_group(p.to(BF16), scale),
    "float8": lambda p, scale: by_group(p.to(BF16), scale),
    "4 bits": lambda p, scale: by_group(nibbles(p).to(BF16) - 8, scale),
    "zero points": lambda p, scale: by_group(
        nibbles(p).to(BF16).view(*scale.shape[:2], -1) - (scale * 4).round(), scale
    ),
    "table": lambda p, scale: by_group(p.new_tensor(NF4, dtype=BF16)[nibbles(p).long()], scale),
}


@pytest.mark.parametrize("name", DEQUANTISERS)
def test_the_float_weight_is_never_built(target, name):
    packed = torch.randint(256, (32, 128), dtype=torch.uint8, device=target.device)
    if name in ("int8", "float8"):
        packed = (target.randn(32, 256) * 30).to(
            torch.int8 if name == "int8" else torch.float8_e4m3fn
        )
    x, scale = target.randn(2, 256, dtype=BF16), target.randn(32, 4, 1, dtype=BF16)

    def function(x, packed, scale):
        return F.linear(x, DEQUANTISERS[name](packed, scale))

    expected = F.linear(x.double(), DEQUANTISERS[name](packed, scale).double()).to(BF16)
    torch.testing.assert_close(target.compile(function)(x, packed, scale), expected)
    assert launches(target) == 1


@pytest.mark.parametrize("size", [1e-25, 1.0, 1e35])
def test_a_dequantised_weight_is_rounded_as_in_eager(target, size):
    """Each row of the input picks out one weight, so the product adds no rounding."""
    packed = torch.randint(256, (256, 16), dtype=torch.uint8, device=target.device)
    x, scale = torch.eye(32, device=target.device, dtype=BF16), target.randn(256, 2, 1) * size

    def function(x, packed, scale):
        return F.linear(x.float(), DEQUANTISERS["4 bits"](packed, scale).float())

    inputs = x, packed, scale.to(BF16)
    assert torch.equal(target.compile(function)(*inputs), function(*inputs))


def test_experts_by_index_and_by_group(target):
    x, weights = target.randn(5, 64, dtype=BF16), target.randn(6, 64, 64, dtype=BF16)
    chosen = torch.tensor([0, 0, 3, 5, 5], device=target.device)
    ends = torch.tensor([2, 2, 2, 3, 3, 5], device=target.device, dtype=torch.int32)

    def by_index(x, weights, chosen):
        return torch.bmm(weights[chosen], x[..., None])[..., 0]

    target.check(by_index, x, weights, chosen)
    assert launches(target) == 1
    grouped = target.compile(lambda x, w, ends: torch._grouped_mm(x, w.mT, ends))(x, weights, ends)
    torch.testing.assert_close(grouped, by_index(x.double(), weights.double(), chosen).to(BF16))
    assert launches(target) == 2


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_a_row_has_the_same_bits_at_every_row_count(target, dtype):
    x, weight = target.randn(32, 1096, dtype=dtype), target.randn(40, 1096, dtype=dtype)
    ours = target.compile(lambda x, weight: F.linear(rms_norm(x, 1), weight))
    whole = ours(x, weight)
    for rows in (1, 11):
        assert torch.equal(ours(x[:rows], weight), whole[:rows])


@pytest.mark.parametrize("depth", [2700, pytest.param(8200, marks=pytest.mark.slow)])
def test_the_splits_of_a_deep_product_do_not_depend_on_the_rows(target, depth):
    x, weight = target.randn(12, depth), target.randn(16, depth)
    ours = target.compile(lambda x, weight: F.linear(x, weight))
    assert torch.equal(ours(x[:1], weight), ours(x, weight)[:1])


def attend(q, k, v, mask):
    k, v = (x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)


@pytest.mark.parametrize(("queries", "keys", "dtype"), [(1, 70, BF16), (3, 33, torch.float32)])
def test_attention_with_grouped_heads_and_a_mask(target, queries, keys, dtype):
    q = target.randn(2, 6, queries, 32, dtype=dtype)
    k, v = (target.randn(2, 2, keys, 32, dtype=dtype) for _ in range(2))
    mask = torch.rand(2, 1, queries, keys, device=target.device) < 0.6
    target.check(attend, q, k, v, mask)
    assert launches(target) == 3
    assert all(x.size <= k.numel() for runner in target.runners for x in runner.kernel.buffers)


def test_keys_that_no_query_sees_are_not_read(target):
    q, k, v = (target.randn(2, n, t, 16, dtype=BF16) for n, t in ((3, 1), (1, 40), (1, 40)))
    mask = (
        torch.arange(40, device=target.device)
        < torch.tensor([25, 0], device=target.device)[:, None]
    )
    mask, ours = mask[:, None, None], target.compile(attend)
    clean = ours(q, k, v, mask)
    k[:, :, 25:] = v[:, :, 25:] = float("nan")
    assert torch.equal(ours(q, k, v, mask)[0], clean[0])
    assert target.device == "cuda" or not clean[1].any(), "cuDNN lets such a query see all keys"


@pytest.mark.parametrize("fill", [-65504.0, torch.finfo(BF16).min])
def test_a_finite_mask_hides_keys_only_beside_one_in_sight(target, fill):
    def masked(q, k, v, lengths):
        is_seen = torch.arange(40, device=q.device) < lengths[:, None, None, None]
        return attend(q, k, v, torch.where(is_seen, 0.0, fill).to(BF16))

    q, k, v = (target.randn(2, n, t, 16, dtype=BF16) for n, t in ((3, 1), (1, 40), (1, 40)))
    lengths, ours = torch.tensor([25, 0], device=target.device), target.compile(masked)
    clean = ours(q, k, v, lengths)
    k[0, :, 25:] = v[0, :, 25:] = float("nan")
    assert torch.equal(ours(q, k, v, lengths), clean) and clean[1].all()


def test_causal_attention_over_a_long_cache(target):
    q, k, v = (target.randn(1, 1, n, 16, dtype=torch.float16) for n in (2, 9001, 9001))
    target.check(F.scaled_dot_product_attention, q, k, v)
    k, v = k[:, :, :20], v[:, :, :20]
    target.check(lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), q, k, v)
    assert launches(target) == 3


@pytest.mark.parametrize("backend", ["host-sm90", GPU])
def test_a_weight_is_read_early_only_if_the_kernel_before_leaves_it_alone(backend):
    def reads_early(function):
        inputs = [target.randn(*shape, dtype=BF16) for shape in ((2, 64), (64, 64), (64, 64))]
        expected = function(*(x.clone() for x in inputs))
        torch.testing.assert_close(target.compile(function)(*inputs), expected, rtol=2e-2, atol=0.3)
        sources = (runner.variants[0].variant.launches[0].source for runner in target.runners)
        return ["read_once" in source.partition("await_previous_kernel")[0] for source in sources]

    def updating(x, first, second):
        return F.linear(x, second.copy_(first.flip(0).cumsum(1) / 8))

    target = Target(backend)
    assert reads_early(lambda x, a, b: F.linear(F.linear(x, a), b)) == [False, True]
    assert reads_early(updating) == [False, False]


def test_the_size_class_chooses_between_our_kernel_and_the_library(target):
    ours = target.compile(lambda x, weight: F.linear(x, weight).relu(), dynamic=True)
    weight = target.randn(70, 92)
    for rows, plans, is_generated in ((5, 1, True), (32, 1, True), (33, 2, False), (2, 2, False)):
        x = target.randn(rows, 92)
        target.check_result(
            lambda x, weight: F.linear(x, weight).relu(), (x, weight), ours(x, weight)
        )
        calls = [step.op.name for step in target.plans[-1].steps if hasattr(step, "op")]
        assert (len(target.plans), "linear" not in calls) == (plans, is_generated)


def test_attention_over_a_growing_cache(target):
    def step(q, k, v, new):
        k, v = torch.cat([k, new], 2), torch.cat([v, new], 2)
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True), k, v

    ours = target.compile(step, dynamic=None)
    q, new = (target.randn(1, heads, 1, 16, dtype=BF16) for heads in (4, 2))
    for length in (20, 21, 23, 2, 90):
        inputs = q, *(target.randn(1, 2, length, 16, dtype=BF16) for _ in range(2)), new
        target.check_result(step, inputs, ours(*inputs))
    assert launches(target) == 3


def test_columns_that_repeat_within_a_masked_tile(target):
    def repeated(q, k):
        q, k = q.repeat(1, 2, 1, 1), k.repeat(1, 2, 1, 1)
        return F.scaled_dot_product_attention(q, k, k, is_causal=True)

    target.check(repeated, target.randn(1, 1, 2, 18), target.randn(1, 1, 3, 18))
