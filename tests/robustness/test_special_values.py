"""Infinities give what they give in eager, wherever they lie in a reduction."""

import pytest
import torch
from robustness.graphs import graph_of

from fusewright.runtime.driver import compile_graph
from fuzz.routes import backends_of
from fuzz.verdicts import TARGETS


@pytest.mark.parametrize(
    "target",
    [
        "cpu",
        pytest.param("host-sm90", marks=pytest.mark.slow),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("shape", [(3, 17_000), (150, 300)], ids=str)
def test_the_variance_of_a_column_with_an_infinity_is_nan(shape, target):
    def fn(x):
        return [x.var(0, correction=0), x.sum(1)]

    x = torch.ones(shape, device=TARGETS[target])
    x.diagonal().fill_(torch.inf)
    x.diagonal(shape[0]).fill_(-torch.inf)
    actual = compile_graph(graph_of(fn, x), backends_of(target))(x)
    torch.testing.assert_close(actual, fn(x), equal_nan=True)
