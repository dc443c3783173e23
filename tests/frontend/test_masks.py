"""Masks that are provably causal or full are said so to PyTorch, and no others are."""

import contextlib
import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
import transformers
from frontend.checking import compiled, normal, with_gradients
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from fusewright.aten import attention_forms
from fusewright.ir.inequalities import are_contradictory
from fusewright.ir.symbolic import Axis, evaluate

slow = pytest.mark.slow


@pytest.fixture
def said(monkeypatch):
    """For each call that was rewritten: whether it is causal, and whether heads are grouped."""
    calls, real = [], attention_forms._replace

    def replace(node, arguments):
        calls.append((arguments.get("is_causal", False), arguments.get("enable_gqa", False)))
        real(node, arguments)

    monkeypatch.setattr(attention_forms, "_replace", replace)
    torch._dynamo.reset()
    return calls


def check(function, inputs, dynamic=False, more=()):
    ours = compiled(function, dynamic=dynamic)[0]
    for arguments in (inputs, *more):
        actual, expected = (with_gradients(f)(*arguments) for f in (ours, function))
        tolerance = 1e-4 if arguments[0].dtype is torch.float32 else 5e-2
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def heads(device, queries=24, keys=None, dtype=torch.float32, shared=4):
    shapes = (4, queries), *[(shared, keys or queries)] * 2
    return [normal(2, *x, 16, device=device, dtype=dtype, seed=n) for n, x in enumerate(shapes)]


def places(q, k):
    return torch.arange(q.shape[2], device=q.device)[:, None], torch.arange(
        k.shape[2], device=q.device
    )


def ones(q, k):
    return q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool)


def packed(q, k):
    i, j = places(q, k)
    documents = (j.diff(prepend=j[:1] - 1) != 1).cumsum(0)
    return (j <= i) & (documents[i] == documents[j])


def changed(mask, value):
    mask[5, 2] = value
    return mask


def written_by_data(q, k):
    mask = ones(q, k).tril()
    mask[1:].logical_and_(q[0, 0, 1:, :1] > 0).logical_or_(ones(q, k).tril(0).triu(0)[1:])
    return mask


def by_index(rule):
    return lambda q, k: rule(*places(q, k))


CAUSAL, FULL, KEPT = [(True, False)], [(False, False)], []
MASKS = {
    "compared": (by_index(lambda i, j: j <= i), CAUSAL),
    "packed": (packed, CAUSAL),
    "written by data": (written_by_data, KEPT),
    "tril": (lambda q, k: ones(q, k).tril(), CAUSAL),
    "in place": (lambda q, k: ones(q, k).triu_(1).logical_not_(), CAUSAL),
    "additive": (lambda q, k: (ones(q, k) * -math.inf).triu(1), CAUSAL),
    "lowest": (by_index(lambda i, j: torch.where(j > i, torch.finfo().min, 0)), CAUSAL),
    "all seen": (by_index(lambda i, j: (i >= 0) & (j >= 0)), FULL),
    "one ahead": (by_index(lambda i, j: j <= i + 1), KEPT),
    "prefix": (by_index(lambda i, j: (j <= i) | (j < 3)), KEPT),
    "window": (by_index(lambda i, j: (j <= i) & (j > i - 8)), KEPT),
    "small bias": (by_index(lambda i, j: torch.where(j > i, -3.0, 0)), KEPT),
    "one changed": (lambda q, k: changed(ones(q, k).tril(), False), KEPT),
    "by data": (lambda q, k: ones(q, k).tril() | (k[0, 0, :, 0] > 1), KEPT),
    "wrapped": (by_index(lambda i, j: (j * 16).to(torch.int8) <= (i * 16).to(torch.int8)), KEPT),
}


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=slow)])
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[slow] * (n > 2)) for n, x in enumerate(MASKS)]
)
def test_a_mask_is_replaced_only_by_its_meaning(name, dynamic, said, device):
    make, expected = MASKS[name]
    more = [heads(device, 37)] * dynamic
    check(
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, make(q, k)),
        heads(device),
        dynamic,
        more,
    )
    assert said == expected


@slow
@pytest.mark.parametrize("seed", range(40))
def test_masks_that_are_nearly_causal(seed, said, device):
    rng = random.Random(seed)
    queries = rng.randint(18, 30)
    keys = queries + rng.choice([0, 0, 0, -1, 5])
    shift, prefix = rng.choice([0, 0, 0, 1, keys - queries, 40]), rng.choice([0, 0, 1, 2])
    window, hole = rng.choice([queries, queries - 1, 99]), rng.choice([99, 99, queries - 1])

    def mask(q, k):
        i, j = places(q, k)
        return ((j <= i + shift) & (j > i - window) | (j < prefix)) & ((i != hole) | (j != 1))

    inputs = heads(device, queries, keys)
    check(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, mask(q, k)), inputs)
    seen = mask(*inputs[:2])
    assert said == (
        FULL if seen.all() else CAUSAL if seen.equal(ones(*inputs[:2]).tril()) else KEPT
    )


def test_a_contradiction_is_found_only_where_there_is_one():
    rng, axes, found = random.Random(0), (Axis("i", 5), Axis("j", 6)), 0
    points = [dict(zip(axes, x, strict=True)) for x in itertools.product(range(5), range(6))]
    terms = (*axes, axes[0] * axes[1], (axes[0] + axes[1]) // 3, 4)
    for _ in range(150):
        system = [sum(rng.randint(-3, 3) * x for x in rng.sample(terms, 3)) for _ in range(3)]
        if are_contradictory(system):
            found += 1
            assert not any(all(evaluate(x, at) <= 0 for x in system) for at in points), system
    assert found > 20


REPEATS = {
    "expanded": (lambda x: x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2), True),
    "interleaved": (lambda x: x.repeat_interleave(2, 1), True),
    "tiled": (lambda x: x.repeat(1, 2, 1, 1), False),
}


@pytest.mark.parametrize(
    "name", ["expanded", *(pytest.param(x, marks=slow) for x in list(REPEATS)[1:])]
)
def test_repeated_heads_are_grouped(name, said, device):
    repeat, is_grouped = REPEATS[name]

    def function(q, k, v):
        return F.scaled_dot_product_attention(q, repeat(k), repeat(v), ones(q, k).tril())

    check(function, heads(device, dtype=torch.bfloat16, shared=2))
    assert said == [(True, is_grouped)]


def spelled(q, k, v, mask=lambda x: x):
    weights = mask(q @ k.transpose(-2, -1) / 4).softmax(-1, dtype=torch.float32).to(q.dtype)
    return F.dropout(weights, 0.1, training=False) @ v, weights


SPELLINGS = {
    "filled": (
        lambda *x: spelled(*x, lambda s: s.masked_fill(~ones(*x[:2]).tril(), -math.inf))[0],
        CAUSAL,
    ),
    "plain": (lambda *x: spelled(*x)[0].view(-1), FULL),
    "added": (lambda *x: spelled(*x, lambda s: s + MASKS["additive"][0](*x[:2]))[0], CAUSAL),
    "weights returned": (spelled, KEPT),
    "an empty row": (
        lambda *x: spelled(*x, lambda s: s.masked_fill(~ones(*x[:2]).tril(-1), -math.inf))[0],
        KEPT,
    ),
}


@pytest.mark.parametrize(
    "name", ["filled", *(pytest.param(x, marks=slow) for x in list(SPELLINGS)[1:])]
)
def test_spelled_out_attention_becomes_the_one_op(name, said, device):
    function, expected = SPELLINGS[name]
    check(function, heads(device))
    assert said == expected


def test_one_call_may_read_the_result_of_another(said, device):
    def function(q, k, v):
        first = F.scaled_dot_product_attention(q, k, v, ones(q, k).tril())
        return attended(first, k, attended(k, q, first))

    inputs = heads(device)
    actual = compiled(function)[0](*inputs)
    torch.testing.assert_close(actual, function(*inputs), rtol=1e-4, atol=1e-4)
    assert sorted(said) == FULL * 2 + CAUSAL


@pytest.fixture
def hide_from():
    """An op that is defined by its schema, as C++ ones are, does not count its writes."""
    library = torch.library.Library("masking", "FRAGMENT")
    library.define("hide_from(Tensor(a!) x, Tensor signs) -> ()")

    def hide(x, signs):
        x.masked_fill_(signs > 0, 0)

    library.impl("hide_from", hide, "CompositeExplicitAutograd")
    torch.library.register_fake("masking::hide_from", lambda x, signs: None, lib=library)
    yield torch.ops.masking.hide_from
    library._destroy()


def written_mask(write, q, k, v):
    mask = ones(q, k)
    write(mask[1:], k[0, 0, :, 0])
    return F.scaled_dot_product_attention(q, k, v, mask)


def written_keys(write, q, k, v):
    k = k * 2
    weights = (q @ k.transpose(-2, -1)).softmax(-1)
    write(k, q)
    return weights @ v


def written_heads(write, q, k, v):
    k, v = (x[:, :2] * 2 for x in (k, v))
    repeats = [x.repeat_interleave(2, 1) for x in (k, v)]
    write(k, v)
    return F.scaled_dot_product_attention(q, *repeats)


@pytest.mark.parametrize("way", ["op", pytest.param("data", marks=slow)])
@pytest.mark.parametrize(
    "function",
    [written_mask, *(pytest.param(x, marks=slow) for x in (written_keys, written_heads))],
)
def test_a_write_that_changes_no_version_is_seen(function, way, hide_from, said, device):
    write = hide_from if way == "op" else lambda x, signs: x.data.masked_fill_(signs > 0, 0)
    inputs = heads(device)
    actual = compiled(lambda *x: function(write, *x))[0](*inputs)
    torch.testing.assert_close(actual, function(write, *inputs), rtol=1e-4, atol=1e-4)


@slow
def test_data_may_decide_the_number_of_queries(said, device):
    def function(q, k, v):
        return attended(q[:, :, k[0, 0, :, 0] > 0], k, v)

    inputs = heads(device)
    actual = compiled(function)[0](*inputs)
    torch.testing.assert_close(actual, function(*inputs), rtol=1e-4, atol=1e-4)


def frozen_weights(q, k, v):
    with torch.no_grad():
        weights = (q @ k.transpose(-2, -1)).softmax(-1)
    return weights @ v


def frozen_keys(q, k, v):
    with torch.no_grad():
        keys = k.transpose(-2, -1)
    return (q @ keys).softmax(-1) @ v


def frozen_softmax(q, k, v):
    scores = q @ k.transpose(-2, -1)
    with torch.no_grad():
        weights = scores.softmax(-1)
    return weights @ v


def detached_repeats(q, k, v):
    k, v = (x[:, :2].repeat_interleave(2, 1) for x in (k, v))
    return F.scaled_dot_product_attention(q, k.detach(), v)


@pytest.mark.parametrize(
    "function",
    [
        frozen_weights,
        *(pytest.param(x, marks=slow) for x in (frozen_keys, frozen_softmax, detached_repeats)),
    ],
)
def test_a_stopped_gradient_stays_stopped(function, said, device):
    inputs = heads(device)
    actual, expected = (with_gradients(f)(*inputs) for f in (compiled(function)[0], function))
    for ours, eager in zip(actual[1], expected[1], strict=True):
        if eager is None:
            assert ours is None or not ours.any()
        else:
            torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)


def attended(q, k, v):
    return spelled(q, k, v)[0]


def with_a_tangent(q, k, v):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(attended(forward_ad.make_dual(q, v), k, v)))


def second_derivative(q, k, v):
    first = torch.func.grad(lambda q: attended(q, k, v).square().sum())
    return torch.func.grad(lambda q: first(q).square().sum())(q)


@pytest.mark.parametrize(
    "function",
    [
        lambda *x: torch.func.jvp(attended, x, x),
        *(pytest.param(x, marks=slow) for x in (with_a_tangent, second_derivative)),
    ],
)
def test_derivatives_that_fused_kernels_lack(function, said, device):
    inputs = heads(device)
    actual = compiled(function)[0](*inputs)
    torch.testing.assert_close(actual, function(*inputs), rtol=1e-3, atol=1e-3)


@slow
@pytest.mark.parametrize("is_inside", [False, True])
def test_spelled_out_attention_needs_no_kernel_that_is_switched_off(is_inside, said):
    def inside(*inputs):
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            return attended(*inputs)

    inputs = heads("cpu")
    with contextlib.nullcontext() if is_inside else sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        actual = compiled(inside if is_inside else attended)[0](*inputs)
    torch.testing.assert_close(actual, attended(*inputs), rtol=1e-4, atol=1e-4)


@slow
def test_a_mask_reaches_a_checkpointed_block(said, device):
    def function(q, k, v):
        mask = ones(q, k).tril()
        return checkpoint(
            lambda *x: F.scaled_dot_product_attention(*x, mask).sin(), q, k, v, use_reentrant=False
        )

    check(function, heads(device))
    assert said == CAUSAL


@slow
@pytest.mark.parametrize(
    ("implementation", "dynamic"), [("sdpa", False), ("sdpa", True), ("eager", False)]
)
def test_the_mask_of_hugging_face_in_training(implementation, dynamic, said, device):
    sizes = {"hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 99}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    model = transformers.AutoModel.from_config(config, attn_implementation=implementation)
    model, tokens = model.to(device, torch.bfloat16), torch.randint(99, (2, 24), device=device)
    ours = compiled(model, dynamic=dynamic)[0]
    actual, expected = (f(tokens, use_cache=False).last_hidden_state for f in (ours, model))
    torch.testing.assert_close(actual, expected, rtol=5e-2, atol=5e-2)
    assert said[-2:] == [(True, True)] * 2


def test_an_unrelated_tensor_that_data_fill_does_not_hide_the_proof(device, said):
    def attend(q, k, v):
        order = q[0, 0, :, 0].argsort()
        inverse = torch.empty_like(order)
        inverse[order] = torch.arange(len(order), device=q.device)
        return F.scaled_dot_product_attention(q, k, v, ones(q, k).tril())[:, :, inverse]

    check(attend, heads(device))
    assert said == [(True, False)]
