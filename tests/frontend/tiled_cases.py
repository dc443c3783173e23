"""Runs attention in generated tiles, on a GPU or on the host's model of one."""

import functools

import pytest
import torch
from checking import compiled, normal, with_gradients
from flex_cases import attend, dense
from host_cuda import HostCuda
from torch.nn.attention import flex_attention as flex

from benchmarks.accuracy import assert_accurate, float64_reference
from fusewright.frontend import compiled as frontend
from fusewright.runtime.driver import compile_graph

TILE = (128, 128)
_host = functools.cache(HostCuda)


def hosted(device):
    return _host()


@pytest.fixture(autouse=True)
def hopper(device, monkeypatch):
    """On the CPU, every graph is compiled for the model."""
    torch.compiler.reset()
    if device.type == "cpu":
        for_host = functools.partial(compile_graph, backends=hosted)
        monkeypatch.setattr(frontend, "compile_graph", for_host)
        monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
    elif torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm_90")


def heads(device, batch, counts, lengths, widths=(64, 64), dtype=torch.bfloat16):
    """Queries, keys and values, with the tokens outside the heads as in a model."""
    sizes = zip((*counts, counts[1]), (*lengths, lengths[1]), (widths[0], *widths), strict=True)
    return [
        normal(batch, n, h, width, device=device, dtype=dtype, seed=seed).transpose(1, 2)
        for seed, (h, n, width) in enumerate(sizes)
    ]


def window(b, h, i, j):
    """The first queries see nothing, and the later ones have empty, partial and full tiles."""
    return (i >= 20) & (j <= i) & (i - j < 270)


def padded(lengths, size, device, *, left=False):
    """Causal, with the keys after each length hidden, or as many at the start."""
    tokens, kept = torch.arange(size, device=device), torch.tensor(lengths, device=device)
    is_real = (size - 1 - tokens if left else tokens) < kept[:, None, None, None]
    return (tokens <= tokens[:, None]) & is_real


def tiled_kernels(report):
    return [kernel for kernel in report.kernels if "# attention" in kernel.schedule]


def check_tiled(ours, eager, inputs, report, passes=2):
    """Both functions are differentiated unless there is one pass."""
    ours, eager = (with_gradients(f) if passes == 2 else f for f in (ours, eager))
    before = len(tiled_kernels(report))
    actual = ours(*inputs)
    assert len(tiled_kernels(report)) - before == passes
    assert not report.fallbacks
    assert not [call for call in report.library_calls if "attention" in call.op]
    assert_accurate(actual, eager(*inputs), float64_reference(eager, inputs))
    return actual


def check_flex(inputs, score=None, mask=None, blocks=None, passes=2):
    ours, report = compiled(lambda *x: attend(*x, score, blocks))
    return check_tiled(ours, lambda *x: dense(*x, score, mask), inputs, report, passes)
