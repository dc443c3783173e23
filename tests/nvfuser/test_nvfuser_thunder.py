"""Lightning Thunder 0.2.6 with fusewright in nvFuser's place. It needs PyTorch 2.11 and a GPU."""

import copy
import importlib.util

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import accuracy
from benchmarks.workloads import WORKLOADS
from fusewright import nvfuser

pytestmark = pytest.mark.gpu


@pytest.fixture
def gpu():
    torch.manual_seed(0)
    return "cuda"


@pytest.fixture
def thunder():
    if importlib.util.find_spec("thunder") is None:  # A Thunder that cannot start is a failure.
        pytest.skip("needs lightning-thunder")
    nvfuser.install()
    module = importlib.import_module("thunder")
    assert module.nvfuser_executor is not None, "Thunder did not take fusewright for nvFuser"
    return module


def jit(thunder, function, **options):
    """With no executor that could take the work from nvFuser's."""
    return thunder.jit(function, executors=[thunder.nvfuser_executor], **options)


def assert_ran_through_us(trace, *ops):
    """Each of the trace's nvFuser regions was executed here, and `ops` were among their work."""
    regions = [x for name, x in trace.python_ctx().items() if name.startswith("nvFusion")]
    assert regions, "Thunder gave nvFuser nothing to do"
    assert all(isinstance(x.last_used.fec, nvfuser.FusionExecutorCache) for x in regions)
    printed = "".join(repr(x.last_used) for x in regions)
    assert [op for op in ops if f"fd.ops.{op}(" not in printed] == []


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_workloads(thunder, gpu, workload):
    inputs = workload.build(gpu, torch.bfloat16, shrink=64)
    jitted = jit(thunder, workload.fn)
    accuracy.check(workload.fn, inputs, jitted(*inputs))
    if workload.name != "nchw_to_nhwc":  # Thunder leaves a lone copy to PyTorch.
        assert_ran_through_us(thunder.last_traces(jitted)[-1])


class Block(nn.Module):
    def __init__(self, words=100, width=128, heads=4):
        super().__init__()
        self.heads = heads
        self.embedding = nn.Embedding(words, width)
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, tokens):
        x = self.embedding(tokens)
        batch, length, width = x.shape
        qkv = self.qkv(self.norms[0](x)).view(batch, length, 3 * self.heads, width // self.heads)
        q, k, v = qkv.transpose(1, 2).chunk(3, dim=1)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).reshape(x.shape))
        x = x + self.down(F.gelu(self.up(self.norms[1](x))))
        return x, F.cross_entropy(x.float().flatten(0, 1), tokens.flatten())


def output_and_gradients(run, model, tokens):
    output, loss = run(tokens)
    return [output, *torch.autograd.grad(loss, list(model.parameters()))]


EVERYTHING = dict.fromkeys(["nv_enable_linear", "nv_enable_matmul", "nv_enable_sdpa"], True)


@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["default", "with_products"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_transformer_block_forward_and_backward(thunder, gpu, dtype, options):
    if dtype is torch.float32:
        options = options | {"nv_enable_sdpa": False}  # Thunder raises for float32 attention.
    model, tokens = Block().to(gpu, dtype), torch.randint(100, (4, 64), device=gpu)
    exact, jitted = copy.deepcopy(model).double(), jit(thunder, model, **options)
    accuracy.assert_accurate(
        output_and_gradients(jitted, model, tokens),
        output_and_gradients(model, model, tokens),
        output_and_gradients(exact, exact, tokens),
    )
    forward, backward = ["index_select", "welford", "erf", "take_along_axis"], ["sum", "exp"]
    if options.get("nv_enable_linear"):
        forward, backward = [*forward, "linear"], [*backward, "matmul"]
    if options.get("nv_enable_sdpa"):
        forward, backward = [*forward, "sdpfa_fwd"], [*backward, "sdpfa_bwd"]
    assert_ran_through_us(thunder.last_traces(jitted)[-1], *forward)
    assert_ran_through_us(thunder.last_backward_traces(jitted)[-1], *backward)


def test_dropout_and_updates_in_place(thunder, gpu):
    def step(total, x):
        dropped = F.dropout(x, 0.25)
        total.add_(dropped.detach())
        return dropped

    total, x = torch.zeros(256, 256, device=gpu), torch.ones(256, 256, device=gpu)
    jitted = jit(thunder, step)
    dropped = jitted(total, x.requires_grad_())
    assert total.equal(dropped) and 0.24 < dropped.eq(0).float().mean() < 0.26
    torch.testing.assert_close(torch.autograd.grad(dropped.sum(), x)[0], dropped)
    assert_ran_through_us(thunder.last_traces(jitted)[-1], "uniform")
