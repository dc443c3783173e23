"""Every tensor that reaches a kernel from outside is checked, or made right."""

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd.graph import saved_tensors_hooks
from torch.fx.experimental.proxy_tensor import make_fx

import fusewright
from fusewright.nvfuser import FusionDefinition

FRONT_ENDS = {
    "compile": lambda fn, *_: torch.compile(fn, backend="fusewright", fullgraph=True),
    "dynamic": lambda fn, *_: torch.compile(fn, backend="fusewright", fullgraph=True, dynamic=True),
    "trace": fusewright.trace,
}


@pytest.fixture(params=FRONT_ENDS)
def optimize(request):
    torch.compiler.reset()
    torch.manual_seed(0)
    return FRONT_ENDS[request.param]


def negated(x):
    """The same values, from memory that holds their negation."""
    return (-x)._neg_view()


def transposed_in_memory(x):
    dims = list(range(x.ndim))[::-1]
    return x.permute(dims).contiguous().permute(dims)


HOOKS = {
    "contiguous": torch.Tensor.contiguous,
    "transposed": transposed_in_memory,
    "negated": negated,
    "wider": lambda x: x.double() if x.is_floating_point() else x,
    "offloaded": torch.Tensor.cpu,
}


@pytest.mark.parametrize("hook", HOOKS)
def test_saved_tensors_may_come_back_changed(hook, optimize, device):
    def fn(x, w, scale):
        return ((x.t() * scale).sin() @ w).softmax(1).square().sum()

    x, w = (torch.randn(n, m, device=device, requires_grad=True) for n, m in ((7, 5), (7, 3)))
    scale = torch.randn(7, device=device).expand(5, 7)
    optimized = optimize(fn, x, w, scale)
    for pack in (lambda x: x, HOOKS[hook]):
        with saved_tensors_hooks(pack, lambda x: x):
            loss = optimized(x, w, scale)
        expected = torch.autograd.grad(fn(x, w, scale), (x, w))
        torch.testing.assert_close(torch.autograd.grad(loss, (x, w)), expected)


def test_a_saved_tensor_of_another_shape_is_refused(optimize, device):
    x = torch.randn(64, 8, device=device, requires_grad=True)
    optimized = optimize(lambda x: x.sin().sum(), x)
    with saved_tensors_hooks(lambda x: x[:2], lambda x: x):
        loss = optimized(x)
    with pytest.raises(fusewright.InputError, match=r"expected .*\[64, 8\].* got .*\[2, 8\]"):
        loss.backward()


@pytest.mark.parametrize("loss", [torch.sgn, lambda y: y._neg_view() * 3], ids=["zero", "negated"])
def test_an_incoming_gradient_may_be_lazy(loss, optimize, device):
    def fn(x):
        return x.sin() * 2

    x = torch.randn(64, device=device, requires_grad=True)
    actual, expected = (torch.autograd.grad(loss(f(x)).sum(), x) for f in (optimize(fn, x), fn))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("lazy", ["written", "read"])
@pytest.mark.parametrize("fn", [lambda x, y: x.add_(y), lambda x, y: x.copy_(y)], ids=range(2))
def test_an_update_may_have_a_negated_argument(fn, lazy, optimize, device):
    x, y = torch.randn(2, 9, device=device).unbind()
    optimized, expected = optimize(fn, x.clone(), y.clone()), fn(x.clone(), y)
    for _ in range(2):
        given = (negated(x), y.clone()) if lazy == "written" else (x.clone(), negated(y))
        torch.testing.assert_close((optimized(*given), given[0]), (expected, expected))


def test_a_definition_writes_through_a_negated_input_and_reads_lazy_zeros(device):
    with FusionDefinition() as fd:
        x, y = (fd.define_tensor([-1], contiguity=True) for _ in range(2))
        fd.add_output(fd.ops.add(fd.ops.add(x, y), x), alias_input=x)
    for _ in range(2):
        given = negated(torch.ones(8, device=device))
        fd.execute([given, torch._efficientzerotensor(8, device=device)])
        assert given.tolist() == [2] * 8


@torch.library.custom_op("fusewright_tests::lazily", mutates_args=())
def lazily(x: torch.Tensor, zero: bool) -> torch.Tensor:
    return torch._efficientzerotensor(x.shape, device=x.device) if zero else negated(x)


lazily.register_fake(lambda x, zero: torch.empty_like(x))


@pytest.mark.parametrize("zero", [False, True])
def test_a_library_result_may_be_lazy(zero, optimize, device):
    def fn(x):
        return lazily(x, zero) + 1

    x = torch.randn(64, device=device)
    torch.testing.assert_close(optimize(fn, x)(x), fn(x))


@pytest.fixture
def program():
    program = fusewright.trace(lambda x: x.sin() * 2, torch.randn(8))
    program(torch.randn(8))
    return program


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "record",
    [
        lambda f, x: make_fx(f)(x),
        lambda f, x: make_fx(f, pre_dispatch=True)(x),
        lambda f, x: torch.jit.trace(f, x),
    ],
    ids=["make_fx", "pre_dispatch", "jit.trace"],
)
def test_a_program_is_never_left_out_of_a_record(record, program):
    with pytest.raises(fusewright.InputError, match="the record would miss them"):
        record(lambda x: program(x) + 1, torch.randn(8))


def test_a_record_on_fake_tensors_holds_a_programs_ops(program):
    recorded, x = (
        make_fx(lambda x: program(x) + 1, tracing_mode="fake")(torch.randn(8)),
        torch.randn(8),
    )
    torch.testing.assert_close(recorded(x), x.sin() * 2 + 1)


def freed(x):
    x.untyped_storage().resize_(0)
    return x


@pytest.mark.parametrize(
    "call",
    [
        lambda f, x: f(freed(x)),
        lambda f, x: f(FakeTensorMode().from_tensor(x)),
        lambda f, x: torch.func.functionalize(f)(x),
        lambda f, x: torch.func.vmap(f)(x.expand(3, 8)),
    ],
    ids=["freed", "fake", "functional", "batched"],
)
def test_a_tensor_without_memory_is_refused(call, program):
    with pytest.raises(fusewright.InputError, match="its own values in memory"):
        call(program, torch.randn(8))


def test_channels_last_gradients_survive_offloading(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.GELU(), nn.Conv2d(8, 4, 3))
    model.to(device, torch.float64, memory_format=torch.channels_last)
    x = torch.randn(2, 3, 12, 12).to(device, torch.float64, memory_format=torch.channels_last)

    def gradient(fn):
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            loss = fn(x).square().sum()
        return torch.autograd.grad(loss, model[0].weight)

    torch.testing.assert_close(
        gradient(torch.compile(model, backend="fusewright")), gradient(model)
    )
