"""The mean that a norm subtracts has an error that is small beside the mean itself."""

import pytest
import torch
from robustness.graphs import graph_of

from fusewright.runtime.driver import compile_graph
from fuzz.routes import backends_of
from fuzz.verdicts import TARGETS


@pytest.mark.parametrize(
    "target", ["cpu", "host-h100", pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("centre", [0, 100_000])
def test_the_mean_of_repeated_values_has_no_bias(centre, target):
    def fn(x):
        return torch.native_layer_norm(x, x.shape[1:], None, None, 1e-5)

    whole = torch.randint(-4, 5, (8, 1048), generator=torch.Generator().manual_seed(0))
    x = (whole + centre).to(TARGETS[target], torch.float32)
    _, mean, _ = compile_graph(graph_of(fn, x), backends_of(target))(x)
    torch.testing.assert_close(mean.double(), x.double().mean(1, keepdim=True), rtol=2**-23, atol=0)
