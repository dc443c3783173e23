import copy
import gc
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from frontend.checking import check_gradients, compiled, normal
from torch import nn
from torch.utils.checkpoint import checkpoint

from fusewright.frontend.backend import compile_module
from fusewright.frontend.settings import Settings

DTYPES = [torch.float32, torch.bfloat16]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_norms(dtype, device):
    def norms(x, weight, bias):
        return (
            F.layer_norm(x, (6,), weight, bias),
            F.rms_norm(x, (6,), weight, 1e-5),
            F.group_norm(x, 2, weight, bias),
            F.batch_norm(x, None, None, weight, bias, training=True),
        )

    inputs = normal(5, 6, 7, 6), normal(6), normal(6, seed=1)
    check_gradients(norms, *(x.to(device, dtype) for x in inputs))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_cross_entropy(reduction, dtype, device):
    weight = torch.arange(1, 12, device=device) / 4

    def losses(logits, target):
        plain = F.cross_entropy(logits.float(), target, reduction=reduction)
        image = logits.view(2, 3, 11).transpose(1, 2)[..., None]
        options = {"weight": weight.to(logits.dtype), "ignore_index": -100, "reduction": reduction}
        return plain, F.cross_entropy(image, target.view(2, 3, 1), **options)

    target = torch.tensor([3, -100, 10, 0, 3, 7], device=device)
    check_gradients(losses, normal(6, 11, device=device, dtype=dtype), target)


def saved_bytes(function, *inputs):
    saved = {}

    def note(x):
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    ours, _ = compiled(function)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        ours(*inputs)
    return sum(saved.values())


def test_cross_entropy_saves_only_its_16_bit_logits(device):
    logits = normal(64, 1000, device=device, dtype=torch.bfloat16).requires_grad_()
    target = torch.arange(64, device=device)
    saved = saved_bytes(lambda x, y: F.cross_entropy(x.float(), y), logits, target)
    assert logits.nbytes <= saved < logits.nbytes * 1.1


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_gradient_of_cross_entropy_needs_no_reduction(dtype, device):
    target = torch.tensor([3, -100, 9, 0], device=device)
    logits = normal(4, 300, device=device, dtype=dtype)
    report = check_gradients(lambda x: F.cross_entropy(x, target), logits)
    assert "reduce" not in report.kernels[-1].ops
    assert "approximate_exp" in report.kernels[-1].ops


def test_a_chain_of_pointwise_ops_is_recomputed(device):
    x = normal(64, 64, device=device).requires_grad_()
    assert saved_bytes(lambda x: F.silu(x.cos().t()).tanh().exp().sum(), x) == x.nbytes


PROBES = []


@torch.library.custom_op("fusewright_tests::probe", mutates_args=())
def probe(x: torch.Tensor) -> torch.Tensor:
    """A copy, which runs `PROBES` in the forward pass and again in the backward pass."""
    for look in PROBES:
        look()
    return x.clone()


probe.register_fake(torch.empty_like)
probe.register_autograd(lambda _, grad: probe(grad))


def test_the_backward_pass_frees_each_activation_once_it_is_read(device, request):
    saved, alive = [], []

    def note(x):
        saved.append(weakref.ref(x.untyped_storage()))
        return x.detach()

    def look():
        gc.collect()
        alive.append({x.data_ptr() for reference in saved if (x := reference()) is not None})

    x = normal(16, 16, device=device).requires_grad_()
    weight = normal(16, 16, device=device, seed=1)
    # Not `compiled`: a report keeps the arguments of each pass, to time them later.
    ours = torch.compile(lambda x: ((probe(x) @ weight).sin() @ weight).sin(), backend="fusewright")
    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        loss = ours(x).sum()
    look()
    PROBES.append(look)
    request.addfinalizer(PROBES.clear)
    loss.backward()
    before, at_the_last_op = (storages - {weight.data_ptr()} for storages in alive)
    assert (len(before), len(at_the_last_op)) == (2, 0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_embedding_and_scatter_gradients(dtype, device):
    def lookups(table, tokens):
        rows = F.embedding(tokens, table, padding_idx=2)
        totals = torch.zeros_like(table).index_add(0, tokens[0], rows[1])
        return rows, totals, table[tokens, tokens % 4], table.gather(0, tokens[:, :4])

    tokens = torch.arange(60, device=device).view(2, 30) ** 2 % 7
    check_gradients(lookups, normal(7, 4, device=device, dtype=dtype), tokens)


def test_attention_stays_whole(device):
    def attend(q, k, v):
        heads = (x.view(2, 8, 4, 16).transpose(1, 2) for x in (q * 2, k, v))
        return F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)

    report = check_gradients(attend, *(normal(2, 8, 64, device=device, seed=s) for s in range(3)))
    assert ["attention" in call.op for call in report.library_calls] == [True, True]


def test_unused_inputs_get_no_gradient(device):
    x, y = (normal(4, device=device, seed=s).requires_grad_() for s in range(2))
    compiled(lambda x, y: x.sin() + y.detach())[0](x, y).sum().backward()
    assert y.grad is None
    torch.testing.assert_close(x.grad, x.detach().cos())


def test_retain_graph_after_a_plain_backward(device):
    x = normal(4, 4, device=device).requires_grad_()
    ours, _ = compiled(lambda x: (x @ x).sin().sum())
    (once,) = torch.autograd.grad(ours(x), x)
    loss = ours(x)
    loss.backward(retain_graph=True)
    loss.backward()
    torch.testing.assert_close(x.grad, 2 * once)


def small_network(device):
    torch.manual_seed(0)
    layers = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 3)
    return nn.Sequential(*layers).to(device)


def test_buffers_follow_eager(device):
    theirs = small_network(device)
    mine = copy.deepcopy(theirs)
    ours, report = compiled(mine)
    for seed in range(3):
        for network in (theirs, ours):
            network(normal(10, 8, device=device, seed=seed)).square().sum().backward()
    torch.testing.assert_close(mine.state_dict(), theirs.state_dict())
    assert not report.fallbacks


def test_autocast(device):
    def gradients(network, forward):
        with torch.autocast(device.type, torch.bfloat16):
            output = forward(normal(32, 8, device=device))
        assert output.dtype is torch.bfloat16
        output.float().square().mean().backward()
        return torch.cat([p.grad.flatten() for p in network.parameters()])

    exact = small_network(device)
    exact(normal(32, 8, device=device)).square().mean().backward()
    expected = torch.cat([p.grad.flatten() for p in exact.parameters()])
    theirs, mine = small_network(device), small_network(device)
    ours, report = compiled(mine)
    error, eager_error = (
        (gradients(*n) - expected).norm() for n in ((mine, ours), (theirs, theirs))
    )
    assert 0 < error <= 2 * eager_error
    assert report.kernels


def test_a_backward_pass_ignores_autocast_that_its_forward_pass_did_not_see(device):
    x = normal(8, 8, device=device).requires_grad_()
    ours, _ = compiled(lambda x: (x.sin() @ x).sum())
    expected, loss = torch.autograd.grad(ours(x), x), ours(x)
    with torch.autocast(device.type, torch.bfloat16):
        assert torch.equal(torch.autograd.grad(loss, x)[0], expected[0])


def test_checkpointing(device):
    def block(x, weight):
        heads = (x @ weight).view(1, 2, 20, 8)
        return F.scaled_dot_product_attention(heads, heads, heads).sin().reshape(20, 16)

    def network(x, weight):
        return checkpoint(
            block, checkpoint(block, x, weight, use_reentrant=False), weight, use_reentrant=False
        )

    report = check_gradients(
        network, normal(20, 16, device=device), normal(16, 16, device=device) / 4
    )
    calls = [call.op for call in report.library_calls]
    assert sum("attention" in op and "backward" not in op for op in calls) == 4
    assert not any("rng_state" in op for op in calls)


@pytest.mark.parametrize(
    "make",
    [
        lambda parameters: torch.optim.AdamW(parameters, lr=0.01, foreach=True),
        lambda parameters: torch.optim.SGD(parameters, lr=0.01, momentum=0.9, foreach=True),
        pytest.param(
            lambda parameters: torch.optim.RMSprop(parameters, foreach=True), marks=pytest.mark.slow
        ),
        pytest.param(
            lambda parameters: torch.optim.Adam(parameters, amsgrad=True, foreach=True),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["adamw", "sgd", "rmsprop", "amsgrad"],
)
def test_optimiser_steps(make, device):
    shapes = [(5, 7), (7,), (3, 4, 2), (33,), (2, 9), (1,)]
    theirs, mine = ([nn.Parameter(normal(*s, device=device)) for s in shapes] for _ in range(2))
    eager, optimiser = make(theirs), make(mine)
    step, report = compiled(optimiser.step, fullgraph=False)
    for seed in range(3):
        for a, b in zip(theirs, mine, strict=True):
            a.grad, b.grad = (normal(*a.shape, device=device, seed=seed) for _ in range(2))
        report.kernels.clear()
        eager.step()
        step()
    torch.testing.assert_close(mine, theirs)
    assert not report.fallbacks
    assert 0 < len(report.kernels) <= 4, report


def test_an_optimiser_that_takes_one_tensor_at_a_time(device):
    theirs, mine = (nn.Parameter(normal(5, 7, device=device)) for _ in range(2))
    theirs.grad, mine.grad = (normal(5, 7, device=device, seed=1) for _ in range(2))
    torch.optim.Adam([theirs], foreach=False).step()
    step, report = compiled(torch.optim.Adam([mine], foreach=False).step, fullgraph=False)
    step()
    torch.testing.assert_close(mine, theirs)
    assert report.kernels
    assert not report.fallbacks


def test_clipping_gradients(device):
    def clip(*parameters):
        return nn.utils.clip_grad_norm_(parameters, 0.5, foreach=True)

    theirs, mine = (
        [nn.Parameter(torch.ones(n, device=device)) for n in (5, 300, 17)] for _ in range(2)
    )
    for parameter in (*theirs, *mine):
        parameter.grad = normal(*parameter.shape, device=device)
    ours, report = compiled(clip, fullgraph=False)
    torch.testing.assert_close(ours(*mine), clip(*theirs))
    torch.testing.assert_close([p.grad for p in mine], [p.grad for p in theirs])
    assert report.kernels
    assert not report.fallbacks


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_cumprod_with_any_number_of_zeros(dtype, device):
    def products(x):
        return x.cumprod(1), torch.cumprod(x, dim=-1), x.cumprod(axis=0)

    x = normal(5, 9, 3)
    x[0, 0, 0] = x[1, 8, 1] = x[2, 3] = x[3, 2:4, 2] = x[3, 6, 2] = 0
    check_gradients(products, x.to(device, dtype))


def test_the_gradient_of_cumprod_does_not_grow_with_its_axis():
    def steps(length):
        graphs = []

        def keep(plan, _):
            graphs.append(plan)

        torch.compiler.reset()
        backend = partial(compile_module, settings=Settings(), observer=keep)
        x = torch.rand(3, length, requires_grad=True)
        torch.compile(lambda x: x.cumprod(1), backend=backend)(x).sum().backward()
        return [len(plan.steps) for plan in graphs]

    assert steps(40) == steps(80) and len(steps(40)) == 2
