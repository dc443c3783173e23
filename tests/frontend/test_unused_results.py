"""A result that the caller does not use costs no gradient, and a used one still has its own."""

import pytest
import torch
import torch.nn.functional as F
from checking import compiled, normal

from fusewright.frontend import unused_results

USES = {
    "the loss": lambda loss, logits, hidden: loss,
    "the logits": lambda loss, logits, hidden: logits.square().sum(),
    "all": lambda loss, logits, hidden: loss + logits.sin().sum() + hidden.sum(),
}


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(unused_results, "FEWEST_ELEMENTS", 2)


def model(x, weight):
    hidden = x.tanh()
    logits = hidden @ weight
    return F.cross_entropy(logits, logits.argmin(1)), logits, hidden


def assert_same_gradients(ours, use, device, rows=6):
    inputs = [normal(*sizes, device=device).requires_grad_() for sizes in ((rows, 5), (5, 7))]
    actual, expected = (torch.autograd.grad(use(*f(*inputs)), inputs) for f in (ours, model))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_use_of_the_results_has_eagers_gradients(dynamic, device):
    ours = compiled(model, dynamic=dynamic)[0]
    for use in [*USES.values(), USES["the loss"]]:
        assert_same_gradients(ours, use, device)
    assert_same_gradients(ours, USES["the loss"], device, rows=9 if dynamic else 6)


def test_no_zeros_are_made_for_the_logits(device):
    inputs = [normal(*sizes, device=device).requires_grad_() for sizes in ((6, 5), (5, 7))]
    ours = compiled(model)[0]
    ours(*inputs)[0].backward()
    loss = ours(*inputs)[0]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss.backward()
    names = {event.name for event in profile.events()}
    assert "CompiledFunctionBackward" in names and "aten::zeros" not in names


def test_a_second_start_finds_the_plan_without_them(device, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("FUSEWRIGHT_GRAPH_CACHE", "1")
    for order in (["the loss", "all"], ["all", "the loss", "the logits"]):
        torch.compiler.reset()
        ours = torch.compile(model, backend="fusewright")
        for name in order:
            assert_same_gradients(ours, USES[name], device)


def test_a_complex_result_may_be_unused(device):
    x = normal(4, 6, device=device).requires_grad_()
    compiled(lambda x: (x.square().sum(), torch.fft.rfft(x)))[0](x)[0].backward()
    torch.testing.assert_close(x.grad, 2 * x)


@pytest.mark.slow
def test_compiled_autograd_may_be_on_for_the_backward_pass_alone(device):
    x = normal(4, 6, device=device).requires_grad_()
    loss, _ = torch.compile(lambda x: (x.square().sum(), x.sin()), backend="fusewright")(x)
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="fusewright")()
    torch.testing.assert_close(x.grad, 2 * x)


@pytest.mark.gpu
def test_under_cuda_graphs():
    ours = torch.compile(model, backend="fusewright", mode="reduce-overhead")
    for name in ["the loss"] * 4 + ["all"] * 4 + ["the loss"]:
        assert_same_gradients(ours, USES[name], torch.device("cuda", 0))
