"""Handlers take the place of an op in optimised runs, and nowhere else."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fusewright
from fusewright import InputError, override, trace


def zeros(x, **_):
    return torch.zeros_like(x)


def test_a_compiled_program_follows_overrides_as_they_come_and_go(device):
    x = torch.randn(2, 3, device=device)
    program, expected = trace(lambda x: x.softmax(1) + 1, x), x.softmax(1) + 1
    assert_close(program(x), expected)
    outer = override("softmax", zeros)
    try:
        with override("softmax", lambda x, dim: torch.full_like(x, dim)):
            assert (program(x) == 2).all()
            assert_close(program.replay(x), expected)
        assert (program(x) == 1).all()
    finally:
        outer.remove()
    assert_close(program(x), expected)


def test_handlers_get_operands_and_attributes(device):
    calls = {}

    def noting(name, function):
        def handler(*tensors, **attributes):
            calls[name] = [tuple(x.shape) for x in tensors], attributes
            return function(*tensors, **attributes)

        return override(name, handler)

    def model(x, w, b):
        return F.layer_norm(F.linear(x.permute(1, 0, 2), w, b), (5,), b).exp()

    x, w, b = (torch.randn(shape, device=device) for shape in ((2, 3, 4), (5, 4), 5))
    program = trace(model, x, w, b, dynamic=True)
    with (
        noting("permute", lambda x, dims: x.permute(dims)),
        noting("linear", F.linear),
        noting("layer_norm", lambda x, w, epsilon, **_: F.layer_norm(x, w.shape, w, eps=epsilon)),
    ):
        assert_close(program(x, w, b), model(x, w, b))
        assert_close(
            *(torch.autograd.grad(f(x, w.requires_grad_(), b).sum(), w) for f in (program, model))
        )
        program(x, w.detach(), b)
    norm = {"rank": 1, "epsilon": 1e-5, "has_weight": True, "has_bias": False}
    assert calls == {
        "permute": ([(2, 3, 4)], {"dims": (1, 0, 2)}),
        "linear": ([(3, 2, 4), (5, 4), (5,)], {}),
        "layer_norm": ([(3, 2, 5), (5,)], norm),
    }


def test_an_override_reaches_inside_composites():
    x = torch.randn(5)
    with override("erf", zeros):
        assert_close(trace(F.gelu, x)(x), x / 2)


def test_overrides_reach_torch_compile_and_fusion_definitions():
    with fusewright.FusionDefinition() as fd:
        fd.add_output(fd.ops.tanh(fd.define_tensor([-1], contiguity=True)))
    x = torch.randn(5)
    for run in (
        torch.compile(lambda x: x.tanh(), backend="fusewright"),
        lambda x: fd.execute([x])[0],
    ):
        assert_close(run(x), x.tanh())
        with override("tanh", zeros):
            assert not run(x).any()
        assert_close(run(x), x.tanh())


def test_a_handler_may_call_a_program_with_the_same_op():
    x = torch.randn(5)
    program = trace(lambda x: x.tanh(), x)
    with override("tanh", lambda x: program(x) * 2):
        assert_close(program(x), x.tanh() * 2)


def test_a_handler_that_returns_its_operand_does_not_get_it_overwritten():
    x = torch.ones(5)
    with override("tanh", lambda x: x):
        y = trace(lambda x: x.tanh() + 1, x)(x)
    assert (x == 1).all() and (y == 2).all()


@pytest.mark.parametrize(
    "handler", [lambda x: x[1:], lambda x: x.half(), lambda x: None, lambda x: (x, x)]
)
def test_a_result_that_kernels_could_not_read_is_refused(handler):
    program = trace(lambda x: x.tanh() + 1, torch.ones(5))
    with override("tanh", handler), pytest.raises(InputError, match="handler of tanh returned"):
        program(torch.ones(5))


def test_an_unknown_op_is_refused_with_the_nearest_names():
    with pytest.raises(InputError, match=r"no op 'layernorm'.*\n.*layer_norm"):
        override("layernorm", zeros)
