"""Attention in generated tiles, against the same attention with all of its scores."""

import math
import random
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from checking import compiled, layouts, normal, slow_on_the_cpu, with_gradients
from flex_cases import attend, block_mask, capped, dense, indices
from host_cuda import HostCuda
from tiled_cases import TILE, check_flex, check_tiled, heads, padded, tiled_kernels, window
from tiled_cases import hopper as hopper
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import AuxRequest, BlockMask

from benchmarks.accuracy import assert_accurate, float64_reference
from fusewright.nvfuser import FusionDefinition
from fusewright.passes import capture_gradients, tiled_attention
from fusewright.runtime.backends import backend_for
from fusewright.schedule import specialize


def test_training_with_a_window_capped_scores_and_grouped_heads(device):
    blocks = block_mask(window, (1, 1, 400, 391), device, TILE)
    check_flex(heads(device, 1, (2, 1), (400, 391)), capped, window, blocks)


@slow_on_the_cpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("widths", [(128, 128), (256, 256), (192, 128), (80, 40)], ids=str)
def test_widths(widths, dtype, device):
    blocks = block_mask(window, (1, 1, 384, 384), device, TILE)
    check_flex(heads(device, 1, (2, 2), (384, 384), widths, dtype), None, window, blocks)


@slow_on_the_cpu
@pytest.mark.parametrize("lengths", [(1, 300), (300, 1), (130, 257)], ids=str)
def test_no_block_mask(lengths, device):
    check_flex(heads(device, 2, (2, 1), lengths), capped if lengths[0] > 1 else None)


@slow_on_the_cpu
def test_captured_tensors_and_rows_with_no_tile(device):
    slopes, table = normal(2, device=device) / 50, normal(2, 700, device=device)
    documents = (torch.arange(600, device=device) // 140).view(2, 300)

    def score(s, b, h, i, j):
        return s + slopes[h] * (j - i) + table[h, i - j]

    def mask(b, h, i, j):
        return (documents[b, i] == documents[b, j]) & ((b == 0) | (i < 128))

    blocks = block_mask(mask, (2, 1, 300, 300), device, TILE)
    check_flex(heads(device, 2, (2, 2), (300, 300)), score, mask, blocks)


def random_mask(draw, shape, device):
    """Blocks that are empty, full or mixed at random, and a row that sees nothing."""
    generator = torch.Generator().manual_seed(draw.randrange(1 << 30))
    b, h, i, j = indices(shape, "cpu")
    odds = torch.rand(*shape[:2], 9, 9, generator=generator) * 4 - draw.uniform(1, 2)
    seen = torch.rand(shape, generator=generator) < odds[b, h, i // 128, j // 128]
    seen[:, :, draw.randrange(shape[2])] = False
    return seen.to(device)


def drawn_score(draw, device):
    """A chain of random steps, each of which keeps the scores moderate."""
    gains, bias = normal(4, device=device), normal(64, device=device, dtype=torch.bfloat16)
    cap, period = draw.choice([2, 30.0]), draw.randint(2, 64)
    steps = draw.choices(
        [
            lambda s, b, h, i, j: torch.tanh(s / cap) * cap,
            lambda s, b, h, i, j: s * -0.5,
            lambda s, b, h, i, j: s * gains[h],
            lambda s, b, h, i, j: s - (i - j).abs() / (64 + b),
            lambda s, b, h, i, j: s + bias[(i + 3 * j) % period],
            lambda s, b, h, i, j: torch.where(j % period == 1, -math.inf, s),
            lambda s, b, h, i, j: torch.where(i + 7 > j, s, s.relu()),
        ],
        k=draw.randint(0, 3),
    )
    # An infinite score has no gradient, so that step comes last.
    steps.sort(key=lambda step: "inf" in step.__code__.co_names)

    def score(s, *where):
        for step in steps:
            s = step(s, *where)
        return s

    return score


@slow_on_the_cpu
@pytest.mark.parametrize("seed", range(8))
def test_drawn_programs(seed, device):
    draw = random.Random(seed)
    batch, counts = draw.randint(1, 2), draw.choice([(1, 1), (2, 2), (3, 1), (4, 2)])
    lengths = [draw.choice([256, draw.randint(2, 420)]) for _ in "qk"]
    shape = (draw.choice([1, batch]), draw.choice([1, counts[0]]), *lengths)
    table = random_mask(draw, shape, device).expand(batch, counts[0], *lengths)

    def mask(b, h, i, j):
        return table[b, h, i, j]

    blocks = block_mask(mask, shape, device, draw.choice([TILE, TILE, (64, 32), (256, 48)]))
    widths, dtype = [draw.choice([32, 64, 128])] * 2, draw.choice([torch.bfloat16, torch.float16])
    inputs = heads(device, batch, counts, lengths, widths, dtype)
    check_flex(inputs, drawn_score(draw, device), mask, blocks)


@slow_on_the_cpu
def test_symbolic_lengths(device):
    ours, report = compiled(lambda q, k, v, blocks: attend(q, k, v, capped, blocks), dynamic=True)
    for lengths in ((300, 270), (512, 384), (140, 400)):
        blocks = block_mask(window, (1, 1, *lengths), device, TILE)
        inputs = heads(device, 2, (4, 2), lengths)
        for x in inputs:
            torch._dynamo.mark_static(x, 3)
        check_tiled(
            lambda *x, blocks=blocks: ours(*x, blocks),
            lambda *x: dense(*x, capped, window),
            inputs,
            report,
        )


@slow_on_the_cpu
def test_captured_sizes_and_a_symbolic_batch_with_wide_indices(device, monkeypatch):
    monkeypatch.setattr(specialize, "NARROW_LIMIT", 100)

    def program(attend):
        def run(q, k, v, table):
            return attend(q, k, v, lambda s, b, h, i, j: s + table[b, j] + (i - j) / q.shape[2])

        return run

    ours, report = compiled(program(attend), dynamic=True)
    for batch, lengths in ((2, (140, 150)), (3, (50, 129))):
        inputs = [*heads(device, batch, (1, 1), lengths), normal(batch, lengths[1], device=device)]
        check_tiled(ours, program(dense), inputs, report)
    assert all("for (i64" in kernel.source for kernel in tiled_kernels(report))


@slow_on_the_cpu
def test_the_largest_scores_are_eagers(device, monkeypatch):
    # This step of PyTorch's wrapper refuses to return the largest scores on a CPU.
    monkeypatch.setattr(flex, "_apply_kernel_options", lambda *_: {"BACKEND": "AUTO"})
    blocks, request = (
        block_mask(window, (1, 1, 150, 150), device, TILE),
        AuxRequest(max_scores=True),
    )
    ours, report = compiled(
        lambda *x: flex.flex_attention(*x, capped, blocks, return_aux=request)[1].max_scores
    )

    def eager(q, k, v):
        wide = torch.promote_types(q.dtype, torch.float32)
        where = indices((1, 1, 150, 150), device)
        scores = capped(q.to(wide) @ k.to(wide).mT / 8, *where)
        return torch.where(window(*where), scores, -math.inf).amax(3)

    check_tiled(ours, eager, heads(device, 1, (1, 1), (150, 150)), report, passes=1)


@slow_on_the_cpu
def test_operands_that_the_copy_engine_cannot_read_are_copied(device):
    q, k, v = heads(device, 2, (2, 2), (200, 200), (68, 64))
    inputs = q[..., 1:65], k[:1, ..., :64].contiguous(), v[:1].mT.contiguous().mT
    blocks = block_mask(window, (2, 1, 200, 200), device, TILE)
    actual = check_flex(inputs, None, window, blocks)
    assert layouts(actual[0][0]) == layouts(attend(*inputs, None, blocks)[0])


@slow_on_the_cpu
def test_queries_that_are_expanded_and_keys_that_are_the_values(device):
    def program(attend):
        return lambda q, k: attend(q[:, :, :1].expand(q.shape), k, k, capped)[0].sum(2)

    ours, report = compiled(program(attend))
    check_tiled(ours, program(dense), heads(device, 2, (2, 2), (140, 140))[:2], report)


@slow_on_the_cpu
def test_a_misaligned_call_and_keys_that_all_batches_share(device):
    q, k, v = heads(device, 2, (2, 2), (200, 200))
    blocks = block_mask(window, (2, 1, 200, 200), device, TILE)
    ours, report = compiled(lambda *x: attend(*x, None, blocks))
    shifted = torch.cat([q.new_zeros(1), q.flatten()])[1:].view(q.shape)
    for queries in (q.contiguous(), shifted):
        check_tiled(ours, partial(dense, mask=window), (queries, k[:1], v[:1]), report, passes=1)


@slow_on_the_cpu
@pytest.mark.parametrize("side", [128, 64])
def test_lists_of_blocks_decide(side, device):
    """Eager ignores the lists. PyTorch's compiled kernels follow them."""
    ones = torch.ones(1, 1, 3, dtype=torch.int32, device=device)
    own = torch.arange(3, dtype=torch.int32, device=device).view(1, 1, 3, 1).expand(1, 1, 3, 3)
    lengths = (3 * side - 9,) * 2
    blocks = BlockMask.from_kv_blocks(
        ones, own.contiguous(), ones, (own + 2) % 3, side, lambda b, h, i, j: j % 2 == 0, lengths
    )

    def mask(b, h, i, j):
        return ((i // side == j // side) & (j % 2 == 0)) | ((i // side + 2) % 3 == j // side)

    check_flex(heads(device, 1, (1, 1), lengths), None, mask, blocks)


@slow_on_the_cpu
def test_scores_that_are_huge_or_not_finite_under_the_mask(device):
    q, k, v = heads(device, 1, (1, 1), (256, 256))
    blocks = block_mask(window, (1, 1, 256, 256), device, TILE)
    check_flex([q * 2**18, k * 2**18, v], None, window, blocks, passes=1)
    ours, report = compiled(
        lambda *x: attend(*x, lambda s, b, h, i, j: s / (i - j + 1).sqrt(), blocks)
    )

    def eager(*x):
        return dense(*x, lambda s, b, h, i, j: s / (i - j + 1).clamp(min=1).sqrt(), window)

    check_tiled(ours, eager, [q, k, v], report)


@slow_on_the_cpu
@pytest.mark.parametrize("passes", [1, 2])
def test_a_score_function_that_ignores_the_score_or_has_no_slope(passes, device):
    def score(s, b, h, i, j):
        return (j - i) / 64 + b if passes == 1 else (s * 2**-20).round()

    blocks = block_mask(window, (1, 1, 150, 150), device, TILE)
    check_flex(heads(device, 1, (1, 1), (150, 150)), score, window, blocks, passes)


CAPTURES = {
    "number": ((), lambda x, s, b, h, i, j: s * x),
    "for each head": ((2,), lambda x, s, b, h, i, j: s + x[h] * (j - i) / 320),
    "for each score": ((2, 2, 150, 201), lambda x, s, b, h, i, j: s + x[b, h, i, j]),
    "by distance": ((2, 400), lambda x, s, b, h, i, j: s + x[h, i - j]),
    "read three times": ((201,), lambda x, s, b, h, i, j: s * x[i] + x[j] * x[1]),
}


@slow_on_the_cpu
@pytest.mark.parametrize("name", CAPTURES)
def test_gradients_of_captured_tensors(name, device):
    (shape, score), blocks = CAPTURES[name], block_mask(window, (1, 1, 150, 201), device, TILE)
    ours, report = compiled(lambda q, k, v, x: attend(q, k, v, partial(score, x), blocks))
    inputs = [*heads(device, 2, (2, 1), (150, 201)), normal(*shape, device=device).bfloat16()]
    check_tiled(ours, lambda q, k, v, x: dense(q, k, v, partial(score, x), window), inputs, report)


@slow_on_the_cpu
def test_terms_that_would_take_too_much_memory_leave_the_backward_pass_to_the_loop(
    device, monkeypatch
):
    monkeypatch.setattr(capture_gradients, "MOST_SCORES", 1000)

    def biased(table):
        return lambda s, b, h, i, j: s + table[h, i - j]

    inputs = [*heads(device, 1, (2, 2), (200, 200)), normal(2, 400, device=device)]
    ours, report = compiled(lambda q, k, v, table: attend(q, k, v, biased(table)))
    eager = with_gradients(lambda q, k, v, table: dense(q, k, v, biased(table)))
    assert_accurate(with_gradients(ours)(*inputs), eager(*inputs), float64_reference(eager, inputs))
    assert len(tiled_kernels(report)) == 1
    assert "flex_attention_backward" in [call.op for call in report.library_calls]


@pytest.fixture
def short_sequences(monkeypatch):
    monkeypatch.setattr(tiled_attention, "SHORTEST_MASKED", 128)


def additive(seen, fill):
    return torch.where(seen, 0, fill).bfloat16()


MASKS = {
    "right padding": lambda device: padded([300, 140], 300, device),
    "left padding": lambda device: padded([300, 140], 300, device, left=True),
    "keys alone": lambda device: padded([300, 100], 300, device)[:, :, -1:],
    "minus infinity": lambda device: additive(padded([9], 300, device, left=True), -math.inf)[0, 0],
    "lowest": lambda device: additive(padded([300, 140], 300, device), -3.38e38),
    "dense": lambda device: normal(1, 1, 300, 300, device=device, dtype=torch.bfloat16),
}


@pytest.mark.parametrize(
    "name", [x if x == "right padding" else pytest.param(x, marks=pytest.mark.slow) for x in MASKS]
)
def test_attention_with_a_mask_tensor(name, device, short_sequences):
    mask = MASKS[name](device)

    def program(q, k, v):
        given = mask.to(q.dtype) if mask.is_floating_point() else mask
        return F.scaled_dot_product_attention(q, k, v, given)

    inputs, (ours, report) = heads(device, 2, (1, 1), (300, 300)), compiled(program)
    actual = check_tiled(ours, program, inputs, report)
    assert layouts(actual) == layouts(with_gradients(program)(*inputs))


@slow_on_the_cpu
def test_a_mask_tensor_with_grouped_heads(device, short_sequences):
    mask = padded([200, 70], 200, device)

    def program(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, mask, scale=0.2, enable_gqa=True)

    ours, report = compiled(program)
    check_tiled(ours, program, heads(device, 2, (4, 2), (200, 200)), report)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("learns_bias", [False, True])
def test_pytorchs_backward_kernel_takes_what_ours_saved(learns_bias, device, short_sequences):
    """This kernel pads its mask and its log-sum-exp, and the first rows see no key."""
    bias = additive(padded([299, 140], 299, device, left=True), -math.inf)

    def program(q, k, v, *learned):
        mask = learned[0] if learned else bias.to(q.dtype)
        return F.scaled_dot_product_attention(q, k, v, mask)

    (ours, report), eager = compiled(program), with_gradients(program)
    inputs = [*heads(device, 2, (2, 2), (299, 299)), *[bias] * learns_bias]
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        actual, expected = with_gradients(ours)(*inputs), eager(*inputs)
    assert_accurate(actual, expected, float64_reference(eager, inputs))
    assert len(tiled_kernels(report)) == 2 - learns_bias


@slow_on_the_cpu
@pytest.mark.parametrize(
    ("counts", "lengths", "width", "dynamic"),
    [
        ((2, 1), (300, 300), 64, False),
        pytest.param((2, 2), (256, 256), 40, True, marks=pytest.mark.slow),
        pytest.param((1, 1), (140, 400), 64, False, marks=pytest.mark.slow),
        pytest.param((1, 1), (400, 140), 32, False, marks=pytest.mark.slow),
        pytest.param((1, 1), (129, 129), 192, False, marks=pytest.mark.slow),
    ],
)
def test_the_gradient_of_causal_attention(
    counts, lengths, width, dynamic, device, short_sequences, monkeypatch
):
    monkeypatch.setattr(tiled_attention, "FEWEST_CAUSAL_JOBS", 0)

    def program(*inputs):
        for x in inputs:
            torch._dynamo.mark_static(x, 3)
        return F.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)

    inputs = heads(device, 2, counts, lengths, (width, width))
    ours, report = compiled(program, dynamic=dynamic)
    actual, eager = with_gradients(ours)(*inputs), with_gradients(program)
    assert len(tiled_kernels(report)) == (width <= 128)
    assert_accurate(actual, eager(*inputs), float64_reference(eager, inputs))


@slow_on_the_cpu
def test_a_definition_gets_the_causal_gradient_too(device, short_sequences, monkeypatch, request):
    monkeypatch.setattr(tiled_attention, "FEWEST_CAUSAL_JOBS", 0)
    monkeypatch.setattr("fusewright.cpu.backend.CpuBackend", HostCuda)
    backend_for.cache_clear()
    request.addfinalizer(backend_for.cache_clear)
    inputs = [normal(1, 1, 200, 32, device=device, dtype=torch.bfloat16, seed=n) for n in range(4)]
    with FusionDefinition() as fd:
        q, k, v, grad = (fd.from_pytorch(x, static_sizes=True) for x in inputs)
        dropout, is_causal = fd.define_scalar(0.0), fd.define_scalar(True)
        output, lse, *state = fd.ops.sdpfa_fwd(q, k, v, dropout_p=dropout, is_causal=is_causal)
        for x in fd.ops.sdpfa_bwd(grad, q, k, v, output, lse, dropout, is_causal, *state, None):
            fd.add_output(x)

    def eager(*inputs):
        leaves = [x.detach().requires_grad_() for x in inputs[:3]]
        output = F.scaled_dot_product_attention(*leaves, is_causal=True)
        return torch.autograd.grad(output, leaves, inputs[3])

    with mock.patch.object(tiled_attention, "_rows", wraps=tiled_attention._rows) as generated:
        assert_accurate(fd.execute(inputs), eager(*inputs), float64_reference(eager, inputs))
    assert generated.called


def test_layers_share_the_marking_of_a_mask_at_symbolic_lengths(device, short_sequences):
    def program(q, k, v, mask):
        for _ in range(2):
            q = F.scaled_dot_product_attention(q, k, v, mask)
        return q

    ours, report = compiled(program, dynamic=True)
    for size in (300, 256):
        inputs = [*heads(device, 2, (2, 2), (size, size)), padded([size, 77], size, device)]
        for x in inputs[:3]:
            torch._dynamo.mark_static(x, 3)
        assert_accurate(ours(*inputs), program(*inputs), float64_reference(program, inputs))
    assert len(tiled_kernels(report)) == 4
    assert sum("cumulative" in kernel.ops for kernel in report.kernels) == 2
