"""The printed forms, beyond what the test of every op covers."""

import ast
import re

import pytest
import torch
import torch.nn.functional as F
from consumers import reloaded, run_python, run_stablehlo
from torch import nn
from torch.testing import assert_close

from fusewright import ExportError, InputError, trace

HOSTILE = 'x"]; } evil [label="\\N &lt;\n\'); raise SystemExit #'


def test_main_takes_the_inputs_in_order_and_then_any_weights():
    pytest.importorskip("jax")
    layer, mask = nn.Linear(3, 2).bfloat16(), torch.tensor([True, False])

    def function(a, pair, *, b):
        return layer((a - pair[0] * 2 + pair[1] / b).bfloat16()) * mask

    a, c, d, b = torch.rand(4, 5, 3).add(1).unbind()
    program, expected = trace(function, a, (c, d), b=b), [function(a, (c, d), b=b)]
    assert_close(run_stablehlo(program.to_stablehlo(), a, c, d, b), expected)
    text = program.to_stablehlo(embed_weights=False)
    assert_close(run_stablehlo(text, a, c, d, b, *program.weights.values()), expected)
    assert '"0x' not in text


def test_a_dynamic_program_is_exported_at_the_sizes_asked_for():
    pytest.importorskip("jax")
    program = trace(lambda x: x[1:].sum(0) / x.shape[0], torch.ones(4, 2), dynamic=True)
    assert "tensor<4x2xf32>" in program.to_stablehlo()
    x = torch.randn(7, 3)
    assert_close(run_stablehlo(program.to_stablehlo(x), x), [program(x)])
    with pytest.raises(InputError):
        program.to_stablehlo(torch.ones(7))


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (lambda x: torch.special.i0(x), r"aten\.i0.* to StableHLO\n.*test_exports"),
        (lambda x: x.nonzero(), "aten.nonzero.* depend on data"),
        (lambda x: torch.rand_like(x), "aten.randint"),
    ],
)
def test_an_op_that_cannot_be_exported_is_named(function, complaint):
    with pytest.raises(ExportError, match=complaint):
        trace(function, torch.ones(3)).to_stablehlo()


def test_printed_python_keeps_sizes_that_come_from_data():
    program = trace(lambda x: x[x > 0].flip(0) + x.shape[0], torch.ones(4), dynamic=True)
    assert_close(run_python(program, torch.tensor([1.0, -1, 2])), torch.tensor([5.0, 4]))


def test_names_cannot_become_code(tmp_path):
    model = nn.Module()
    model.register_buffer(HOSTILE, torch.arange(3.0))
    model.forward = lambda **given: {
        HOSTILE: given[HOSTILE] * model.get_buffer(HOSTILE) + given["torch"][HOSTILE]
    }
    x = torch.ones(3)
    program = reloaded(trace(model, **{HOSTILE: x, "torch": {HOSTILE: x}}), tmp_path)
    expected = {HOSTILE: torch.tensor([1.0, 2, 3])}
    assert_close(program(**{HOSTILE: x, "torch": {HOSTILE: x}}), expected)
    assert_close(run_python(program, x, {HOSTILE: x}), expected)
    assert not any(isinstance(node, ast.Raise) for node in ast.walk(ast.parse(program.to_python())))
    assert "evil" not in program.to_stablehlo()
    outside_strings = re.sub(r'"(\\.|[^"\\\n])*"', "", program.to_dot())
    assert "evil" in program.to_dot() and not re.search('evil|"', outside_strings)


def test_dot_has_an_edge_for_each_operand():
    text = trace(lambda a, b: (a - b).exp(), torch.ones(2), torch.ones(2)).to_dot()
    names = dict(re.findall(r'(\w+) \[label="(\w+)', text))
    edges = {(names[a], names[b]) for a, b in re.findall(r"(\w+) -> (\w+)", text)}
    assert {("a", "sub"), ("b", "sub"), ("sub", "exp")} <= edges


FLOATS_FROM_SIZES = {
    "scale": lambda x: x * x.shape[-1] ** -0.5 - abs(1.5 - x.shape[0] / x.shape[1]) % 0.7,
    "attention": lambda x: F.scaled_dot_product_attention(x, x * 2, x + 1),
    "smoothing": lambda x: F.cross_entropy(x, x.argmax(1), label_smoothing=0.1),
    "upsampling": lambda x: F.interpolate(x, scale_factor=2),
}


@pytest.mark.parametrize("name", FLOATS_FROM_SIZES)
def test_arithmetic_on_python_floats_is_exported(name, device, tmp_path):
    pytest.importorskip("jax")
    function, generator = FLOATS_FROM_SIZES[name], torch.Generator().manual_seed(0)
    traced, x = (torch.randn(s, generator=generator).to(device) for s in ((2, 3, 4), (3, 7, 4)))
    program, expected = trace(function, traced, dynamic=True), function(x)
    assert_close(reloaded(program, tmp_path)(x), expected)
    assert_close(run_python(program, x), expected)
    assert_close(run_stablehlo(program.to_stablehlo(x), x), [expected.cpu()])


def test_a_float_read_from_a_tensor_is_saved_and_carries_no_gradient(tmp_path):
    program = reloaded(trace(lambda x: x * (x[0].item() / 2), torch.ones(2)), tmp_path)
    x = torch.tensor([3.0, 5.0], requires_grad=True)
    assert program(x).tolist() == [4.5, 7.5]
    assert torch.autograd.grad(program(x).sum(), x)[0].tolist() == [1.5, 1.5]
