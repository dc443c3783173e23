import inspect

import pytest
import torch
from frontend.checking import normal
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fusewright
from fusewright.debug import timing


def program(x, weight, *, scale):
    return torch.special.i0((x * scale).softmax(-1) @ weight)


def test_the_report_lists_kernels_library_calls_and_fallbacks(device):
    x, weight = normal(16, 32, device=device), normal(32, 8, device=device)
    report = fusewright.explain(program, x, weight, scale=2)
    (kernel,), (product,), (fallback,) = report.kernels, report.library_calls, report.fallbacks
    assert {"mul", "exponential_sum"} <= set(kernel.ops)
    assert kernel.bytes_moved == 2 * x.nbytes
    assert kernel.schedule
    assert ("KERNEL(" if device.type == "cuda" else "define") in kernel.source
    assert product.op == "matmul"
    assert (fallback.op, fallback.reason) == ("aten.i0.default", "the op has no lowering")
    line = inspect.getsourcelines(program)[1] + 1
    assert (fallback.location.file, fallback.location.line) == (__file__, line)
    for text in ("4,096", "matmul", "the op has no lowering", f"test_explain.py:{line}"):
        assert text in str(report)


def test_nothing_is_changed(device):
    module = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(4), nn.Dropout()).to(device)
    x = normal(6, 4, device=device)
    before = x.clone(), [b.clone() for b in module.buffers()], torch.get_rng_state()
    assert fusewright.explain(module, x).kernels
    torch.testing.assert_close((x, list(module.buffers()), torch.get_rng_state()), before)


@pytest.mark.filterwarnings("error:Dynamo does not know how to trace")
def test_a_backward_pass_and_graph_breaks_are_included():
    def step(x):
        return torch.autograd.grad((x @ x).sin().sum(), x)

    report = fusewright.explain(step, normal(4, 4).requires_grad_())
    assert len(report.library_calls) == 3


def test_repeated_reports_do_not_exhaust_dynamo():
    def double(x):
        return x * 2

    for size in range(2, torch._dynamo.config.recompile_limit + 4):
        assert fusewright.explain(double, torch.ones(size)).kernels[0].bytes_moved == 8 * size


def test_only_callables_are_accepted():
    with pytest.raises(fusewright.InputError, match="expected a function or a module, got Tensor"):
        fusewright.explain(torch.ones(2))


def test_graph_breaks_are_listed_with_their_lines():
    def branching(x):
        y = x.sin()
        return y.cos() if y.sum() > 0 else y.exp()

    report = fusewright.explain(branching, torch.rand(8))
    (found,) = report.graph_breaks
    assert "branch" in found.reason
    assert (found.location.file, found.location.line) == (
        __file__,
        branching.__code__.co_firstlineno + 2,
    )
    assert "graphs: 2; graph breaks: 1" in str(report)
    assert not fusewright.explain(torch.sin, torch.rand(8)).graph_breaks


def test_gradients_are_put_back():
    layer, unseen, leaf = nn.Linear(4, 4), nn.Linear(4, 1), normal(3, 4).requires_grad_()
    layer.bias.grad = kept = torch.ones(4)

    def step(x):
        torch.compiler.disable(unseen)(layer(x)).sum().backward()

    assert fusewright.explain(step, leaf * 2).library_calls
    assert [x.grad for x in (leaf, layer.weight, *unseen.parameters())] == [None] * 4
    assert layer.bias.grad is kept and kept.tolist() == [1] * 4


def test_steps_come_slowest_first_with_equal_layers_as_one(device):
    layers = (nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(3))
    model, x = nn.Sequential(*layers).to(device), normal(96, 64, device=device)
    with torch.no_grad():
        steps = fusewright.explain(model, x).steps
    assert [x.seconds for x in steps] == sorted((x.seconds for x in steps), reverse=True)
    assert sum(x.time_share for x in steps) == pytest.approx(1)
    (product,) = (x for x in steps if x.kind == "library call")
    assert (product.name, product.runs, product.modules) == ("linear", 3, ["*.0"])
    assert product.flops == 3 * 2 * 96 * 64 * 64
    (kernel,) = (x for x in steps if x.kind == "kernel")
    assert kernel.name.endswith("gelu") and (kernel.limit, kernel.flops) == ("memory", 0)


def test_the_limit_is_the_slower_of_memory_and_arithmetic(monkeypatch):
    monkeypatch.setattr(timing, "step_seconds", lambda plan, _: [4.0] * len(plan.steps))
    monkeypatch.setattr(timing, "copy_rate", lambda _: 3 * 4 * 64 * 64)
    monkeypatch.setattr(timing, "product_rate", lambda *_: 64**3)
    (step,) = fusewright.explain(torch.mm, normal(64, 64), normal(64, 64)).steps
    assert (step.limit, step.limit_share) == ("arithmetic", 0.5)


@pytest.mark.slow
def test_the_arithmetic_of_library_calls_is_pytorchs_count():
    def step(x, weight):
        y = torch.nn.functional.conv2d(x, weight, padding=1)
        return torch.autograd.grad((y @ y).sum(), (x, weight))

    inputs = normal(2, 8, 32, 32).requires_grad_(), normal(16, 8, 3, 3).requires_grad_()
    with FlopCounterMode(display=False) as counter:
        step(*inputs)
    assert (
        sum(x.flops for x in fusewright.explain(step, *inputs).steps) == counter.get_total_flops()
    )


def test_printing_does_not_run_the_users_handlers_again():
    calls = []
    with fusewright.override("tanh", lambda x: calls.append(x) or x.tanh()):
        report = fusewright.explain(lambda x: x.tanh() + 1, normal(4))
        assert "tanh" in str(report) and len(calls) == 1
        assert {step.seconds for step in report.steps} == {None}
