"""A program in autograd: PyTorch's gradients, or else an error."""

import pytest
import torch
import torch.nn.functional as F
from consumers import reloaded, run_python
from torch import nn
from torch.testing import assert_close

import fusewright
from fusewright import GradientError, trace

KINKS = [-200.0, -3, -1, -0.5, 0, 0, 0.5, 1, 1, 3, 6, 200]
TARGETS = torch.tensor([1, -100, 3])


def without_gradient(x):
    with torch.no_grad():
        scale = x.abs().max()
    return x / scale + x.detach().sin() * x + x.data.cos()


FUNCTIONS = {
    "clamp": lambda x: x.clamp(-1, 1) + x.clamp(min=0) + x.clamp_max(3),
    "clamp to tensors": lambda x: x[:6].clamp_min(x[1:7]) + x[:6].clamp(max=x[1:7]) * 2,
    "fmax": lambda x: x[:6].fmax(x[1:7]) + x[:6].fmin(x[1:7]) * 2,
    "hard": lambda x: F.relu6(x) + F.hardtanh(x) + x.relu() + x.abs() + F.leaky_relu(x),
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
    "overflowing branches": lambda x: F.softplus(x) + F.elu(x) + F.logsigmoid(x) + F.mish(x),
    "gates": lambda x: F.silu(x) + F.gelu(x) + F.gelu(x, approximate="tanh") + x.sigmoid(),
    "shrinks": lambda x: F.softshrink(x) + F.hardshrink(x) + F.threshold(x, 1, 2),
    "ties": lambda x: x.view(6, 2).amax(1) + x.view(6, 2).max(1).values + x[:6].maximum(x[1:7]),
    "norm of zeros": lambda x: (
        x.view(6, 2).norm(dim=1) + x.view(6, 2).std(1) + x.view(6, 2).norm(3, 1)
    ),
    "logsumexp": lambda x: x.view(6, 2).logsumexp(1) + torch.logaddexp(x[:6], x[1:7]),
    "padding row": lambda x: F.embedding(torch.tensor([0, 1, 1, 2]), x.view(4, 3), padding_idx=1),
    "cross entropy": lambda x: F.cross_entropy(x.view(3, 4), TARGETS, label_smoothing=0.1),
    "losses": lambda x: (
        F.binary_cross_entropy_with_logits(x, x.detach().sigmoid()) + F.smooth_l1_loss(x, x.flip(0))
    ),
    "written copy": lambda x: x.clone().index_fill_(0, torch.tensor([2]), 5).mul_(x),
    "not recorded": without_gradient,
}


def gradient(function, x):
    y = function(x)
    seed = torch.linspace(1, 2, y.numel(), device=y.device).view(y.shape)
    return torch.autograd.grad(y, x, seed)[0]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_at_kinks_and_extremes_are_pytorchs(name):
    function, x = FUNCTIONS[name], torch.tensor(KINKS, requires_grad=True)
    program = trace(function, x)
    for run in (program, program.replay):
        assert_close(gradient(run, x), gradient(function, x))


def test_training_follows_eager(device):
    def make():
        torch.manual_seed(0)
        layers = [
            nn.Conv2d(2, 4, 3, bias=False),
            nn.BatchNorm2d(4),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
        ]
        return nn.Sequential(*layers, nn.Linear(16, 3)).to(device, torch.float64)

    ours, theirs = make(), make()
    batches = [torch.randn(n, 2, 6, 6, device=device, dtype=torch.float64) for n in (4, 7, 3)]
    for model, run in ((ours, trace(ours, batches[0], dynamic=True)), (theirs, theirs)):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in batches:
            optimizer.zero_grad()
            run(batch).square().mean().backward()
            optimizer.step()
    assert_close(ours.state_dict(), theirs.state_dict())


def test_the_backward_is_a_program_too(device, tmp_path):
    model, x = nn.LayerNorm(8).to(device), torch.randn(4, 8, device=device, requires_grad=True)
    backward, seed = (
        trace(lambda x: model(x).tanh(), x).backward(),
        torch.randn(4, 8, device=device),
    )
    expected = torch.autograd.grad(model(x).tanh(), [x, *model.parameters()], seed)
    expected = dict(zip(["x", "LayerNorm.weight", "LayerNorm.bias"], expected, strict=True))
    for run in (backward, backward.replay, reloaded(backward, tmp_path)):
        assert_close(run(x, seed), expected)
    assert_close(run_python(backward, x, seed), expected)
    report = fusewright.explain(backward, x, seed)
    assert len(report.kernels) <= 2 and not report.library_calls and not report.fallbacks


def test_second_derivatives_go_through_the_backward_program():
    x = torch.randn(5, requires_grad=True)
    program = trace(lambda x: x.sin(), x)
    with pytest.raises(GradientError, match="create_graph"):
        torch.autograd.grad(program(x).sum(), x, create_graph=True)
    first = program.backward()(x, torch.ones(5))["x"]
    assert_close(torch.autograd.grad(first.sum(), x)[0], -x.sin())


def test_a_missing_rule_matters_only_to_the_gradient_that_needs_it():
    x = torch.rand(4, requires_grad=True)
    plain, special = trace(lambda x: (x * 3, torch.special.i0(x)), x)(x)
    assert_close(torch.autograd.grad(plain.sum(), x, retain_graph=True)[0], torch.full((4,), 3.0))
    with pytest.raises(GradientError, match=r"i0.* has no gradient rule\n.*test_program_gradients"):
        special.sum().backward()


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad


def rounded_unseen(x):
    y = x * 2
    y.data.copy_(y.round())
    return y * x


@pytest.mark.parametrize(
    ("function", "complaint"),
    [(lambda x: StraightThrough.apply(x) * x, "StraightThrough"), (rounded_unseen, "does not see")],
)
def test_a_gradient_that_would_differ_from_eagers_is_refused(function, complaint, tmp_path):
    x = torch.randn(4, requires_grad=True)
    program = trace(function, x)
    for run in (program, reloaded(program, tmp_path)):
        y = run(x)
        assert_close(y, function(x))
        with pytest.raises(GradientError, match=complaint):
            y.sum().backward()


def test_changing_what_was_saved_never_gives_a_wrong_gradient():
    x, w = torch.randn(3, 3, requires_grad=True), torch.randn(3, 3)
    program = trace(lambda x, w: (x @ w).softmax(1), x, w)
    y = program(x, w)
    y.mul_(3)
    assert_close(gradient(lambda _: y, x), gradient(lambda x: (x @ w).softmax(1) * 3, x))
    y = program(x, w)
    w.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_write_that_autograd_would_have_to_follow_is_refused_before_it_happens():
    x, total = torch.ones(3, requires_grad=True), torch.zeros(3)
    with pytest.raises(GradientError, match="writes into total"):
        trace(lambda x, total: total.add_(x), x, total)(x, total)
    assert not total.any()
