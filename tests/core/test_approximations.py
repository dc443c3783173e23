"""The shorter formulas that a GPU uses for functions of 16-bit floats, at every such float."""

import pytest
import torch
import torch.nn.functional as F


def gelu_gradient(x):
    return torch.ops.aten.gelu_backward(torch.ones_like(x), x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("function", [torch.tanh, F.gelu, gelu_gradient])
def test_they_round_as_float32_would(cuda_target, function, dtype):
    x = torch.arange(-(2**15), 2**15, device=cuda_target.device).short().view(dtype)
    x = x[x.abs() < 1e18] if function is not torch.tanh else x
    actual, exact = cuda_target.compile(lambda x: function(x))(x), function(x.double())
    assert "shorten_functions" in cuda_target.schedule
    # Half a unit for the rounding, and what float32 loses when it adds an erf to 1.
    limits = torch.finfo(dtype)
    lost = 0 if function is torch.tanh else 2e-7 * x.double().abs().clamp(min=1)
    allowed = 0.55 * limits.eps * exact.abs().clamp(min=limits.tiny) + lost
    assert torch.equal(actual.isnan(), x.isnan())
    assert ((actual - exact).abs() <= allowed)[~x.isnan()].all()


def test_a_float32_result_keeps_the_exact_function(cuda_target):
    x = torch.linspace(-6.5, -5.5, 64, device=cuda_target.device).bfloat16()
    cuda_target.check(lambda x: torch.erf(x.float() * 0.5) + 1, x)
    assert "shorten_functions" not in cuda_target.schedule
