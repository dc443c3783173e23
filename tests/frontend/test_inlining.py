"""A user's own definition or program, inside `trace` and inside `torch.compile`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from frontend.checking import compiled, normal
from torch import nn

import fusewright
from fusewright import DataType, FusionDefinition


def scaled_rows():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], contiguity=True)
        scale = fd.define_scalar(dtype=DataType.Double)
        total = fd.ops.sum(fd.ops.exp(x), [1], keepdim=True)
        fd.add_output(fd.ops.mul(fd.ops.div(x, total), scale))
    return fd


def plain_rows(x, scale):
    return x / x.exp().sum(1, keepdim=True) * scale


def inlined(route, function, *inputs, dynamic=False):
    """The function on that route, and one that gives the report of a call."""
    if route == "trace":
        program = fusewright.trace(function, *inputs, dynamic=dynamic)
        return program, lambda: fusewright.explain(program, *inputs)
    torch.compiler.reset()
    ours, report = compiled(function, dynamic=dynamic, fullgraph=True)
    return ours, lambda: report


def gradient(function, x):
    return torch.autograd.grad(function(x).square().sum(), x)


ROUTES = pytest.mark.parametrize("route", ["trace", "compile"])
SLOW = pytest.mark.slow


@ROUTES
def test_a_definition_fuses_with_its_neighbours(route, device):
    fd, x = scaled_rows(), normal(6, 10, device=device)
    ours, report = inlined(route, lambda x: fd.execute([x.sin(), 3.0])[0] + 1, x)
    torch.testing.assert_close(ours(x), plain_rows(x.sin(), 3) + 1)
    assert len(report().kernels) == 1 and not report().library_calls and not report().fallbacks


@ROUTES
def test_a_program_has_gradients(route, device):
    x = normal(6, 10, device=device).requires_grad_()
    program = scaled_rows().program([x, 3.0])
    ours, _ = inlined(route, lambda x: program(x.sin(), 3.0)[0] + 1, x)
    expected = gradient(lambda x: plain_rows(x.sin(), 3) + 1, x)
    torch.testing.assert_close(gradient(ours, x), expected)


@SLOW
@ROUTES
def test_execute_passes_no_gradient_just_as_on_its_own(route):
    fd, x = scaled_rows(), normal(6, 10).requires_grad_()

    def function(x):
        return fd.execute([x, 3.0])[0] * x

    torch.testing.assert_close(gradient(inlined(route, function, x)[0], x), gradient(function, x))


@SLOW
def test_two_definitions_make_an_autograd_function():
    with FusionDefinition() as forward:
        forward.add_output(forward.ops.sin(forward.define_tensor([-1], contiguity=True)))
    with FusionDefinition() as backward:
        x, grad = (backward.define_tensor([-1], contiguity=True) for _ in range(2))
        backward.add_output(backward.ops.mul(backward.ops.cos(x), grad))

    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward.execute([x])[0]

        @staticmethod
        def backward(ctx, grad):
            return backward.execute([*ctx.saved_tensors, grad.contiguous()])[0]

    x = normal(9).requires_grad_()
    ours, report = inlined("compile", lambda x: Sine.apply(x * 2) + 1, x)
    torch.testing.assert_close(gradient(ours, x), gradient(lambda x: (x * 2).sin() + 1, x))
    assert len(report().kernels) == 2


@SLOW
@ROUTES
def test_sizes_may_vary(route):
    fd = scaled_rows()
    ours, report = inlined(
        route, lambda x: fd.execute([x, 2.0])[0] + 1, normal(6, 10), dynamic=True
    )
    for x in (normal(6, 10), normal(3, 33)):
        torch.testing.assert_close(ours(x), plain_rows(x, 2) + 1)
    assert len(report().runs) == 1


@SLOW
def test_numbers_and_definitions_may_change_between_calls():
    fd, x = scaled_rows(), normal(6, 10)
    ours, _ = inlined("compile", lambda x, scale: fd.execute([x, scale])[0], x, dynamic=None)
    for scale in (2.0, 3.5, -1.0):
        torch.testing.assert_close(ours(x, scale), plain_rows(x, scale))
    with fd:
        given = fd.define_tensor([-1, -1], contiguity=True)
        fd.add_output(fd.ops.add(given, fd.define_scalar(dtype=DataType.Double)))
    torch.testing.assert_close(ours(x, -1.0), x - 1)


@SLOW
@ROUTES
def test_attention_complex_numbers_and_seeded_draws_match_execute(route, device):
    q, z = normal(1, 2, 8, 8, device=device), normal(5, device=device).cfloat()
    with FusionDefinition() as fd:
        query, number = fd.from_pytorch(q), fd.from_pytorch(z)
        attended = fd.ops.sdpfa_fwd(query, query, query, is_causal=True)[0]
        for y in (attended, fd.ops.exp(number), fd.ops.rand_like(query, 3, 4)):
            fd.add_output(y)

    def function(q, z):
        return [y * 2 for y in fd.execute([q, z])]

    torch.testing.assert_close(inlined(route, function, q, z)[0](q, z), function(q, z))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, batch, *, shift):
        self.calls.add_(1)
        y = self.linear(batch["x"]) * torch.tensor([1.0, 2, 3, 4]) + shift
        return {"y": y.t(), "calls": self.calls * 1}


@SLOW
@ROUTES
def test_a_traced_module_keeps_its_weights_writes_and_structure(route):
    module, x = Counting(), normal(3, 4)
    program = fusewright.trace(module, {"x": x}, shift=2)

    def calling(inner):
        return lambda x: inner({"x": x}, shift=2)["y"].t().view(-1)

    ours, _ = inlined(route, calling(program), x)
    for count in (1, 3):
        module.linear.weight = weight = nn.Parameter(normal(4, 4))
        result = ours(x)
        assert module.calls == count
        expected = calling(module)(x)
        torch.testing.assert_close(result, expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(y.sum(), weight) for y in (result, expected))
        )
    module.eval()
    with pytest.raises(Exception, match="has changed since the trace"):
        ours(x)


@SLOW
def test_what_cannot_be_inlined_runs_after_a_graph_break_or_is_refused():
    class ByHand(FusionDefinition):
        def definition(self):
            self.add_output(self.ops.neg(self.define_tensor([-1], contiguity=True)))

        def schedule(self):
            pass

    fd, x = ByHand(), normal(8)

    def function(x):
        return fd.execute([x + 1])[0] * 2

    torch.testing.assert_close(torch.compile(function, backend="fusewright")(x), -(x + 1) * 2)
    for route in ("trace", "compile"):
        with pytest.raises(Exception, match="schedule of its own"):
            inlined(route, function, x)[0](x)


@SLOW
@ROUTES
def test_checks_are_kept(route):
    table, x = normal(5, 4), normal(3)
    lookup = fusewright.trace(F.embedding, torch.tensor([0, 1]), table)
    indices = torch.tensor([0, -1])
    with pytest.raises(IndexError):
        inlined(route, lambda i: lookup(i, table), indices)[0](indices)
    sine = fusewright.trace(torch.sin, normal(4))
    with pytest.raises(Exception, match=r"made for the sizes .*\[4\], got \[\[3\]\]"):
        inlined(route, lambda x: sine(x), x)[0](x)


@SLOW
def test_a_gradient_that_a_program_refuses_is_not_dropped():
    class Own(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.round()

    x = normal(4).requires_grad_()
    program = fusewright.trace(lambda x: Own.apply(x) * x, x)

    def function(x):
        return program(x) + 1

    for ours in (fusewright.trace(function, x), torch.compile(function, backend="fusewright")):
        with pytest.raises(fusewright.GradientError):
            gradient(ours, x)


@ROUTES
def test_a_batch_norm_in_training_updates_its_statistics_and_has_gradients(route):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), normal(8, 4).requires_grad_()
    plain, program = copy.deepcopy(model), fusewright.trace(model, x)
    ours, _ = inlined(route, lambda x: program(x).sin(), x)
    torch.testing.assert_close(gradient(ours, x), gradient(lambda x: plain(x).sin(), x))
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert not model[1].running_mean.requires_grad


def test_a_whole_graph_says_why_a_program_refuses_its_call():
    model, x = nn.Dropout(), normal(4)
    program = fusewright.trace(model, x)
    model.eval()
    with pytest.raises(RuntimeError, match="training has changed since the trace"):
        torch.compile(lambda x: program(x) + 1, backend="fusewright", fullgraph=True)(x)
    with pytest.raises(fusewright.InputError, match="training has changed since the trace"):
        torch.compile(lambda x: program(x) + 2, backend="fusewright")(x)
