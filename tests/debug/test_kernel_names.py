"""Kernels go by what the user wrote: in reports, in profilers and in CUDA's own tools."""

import re

import pytest
import torch
import torch.nn.functional as F
from core.targets import Target
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

import fusewright
from fusewright.aten.sources import attribute_path


class RMSNorm(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = RMSNorm()
        self.weight = nn.Parameter(torch.randn(32, 32))

    def forward(self, x):
        return F.silu(self.norm(x)) @ self.weight


def profiled(call, device):
    """The names of our events, in order."""
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (device.type == "cuda")]
    with profile(activities=activities) as run:
        call()
        if device.type == "cuda":
            torch.cuda.synchronize()
    events = sorted(run.events(), key=lambda event: event.time_range.start)
    return [event.name for event in events if event.name.startswith("fusewright_")]


@torch.no_grad()
@pytest.mark.parametrize("route", ["compile", "trace"])
def test_a_profiler_shows_the_names_that_explain_gives(route, device):
    model, x = nn.Sequential(Block(), Block()).to(device), torch.randn(40, 32, device=device)
    traced = fusewright.trace(model, x) if route == "trace" else None
    ours = traced or torch.compile(model, backend="fusewright")
    kernels = fusewright.explain(traced or model, x).kernels
    assert [(k.name, k.calls, k.modules) for k in kernels] == [
        ("rms_norm_silu", ["rms_norm", "silu"], [f"{layer}.norm"]) for layer in range(2)
    ]
    results = [ours(x)]
    assert profiled(lambda: results.append(ours(x)), device) == ["fusewright_rms_norm_silu"] * 2
    assert torch.equal(*results)


def test_definitions_and_backward_passes_are_named(device):
    with fusewright.FusionDefinition() as fd:
        fd.add_output(fd.ops.sum(fd.ops.exp(fd.define_tensor([-1, -1], contiguity=True)), [1]))
    x = torch.randn(8, 16, device=device)
    program, leaf = fd.program([x]), x.clone().requires_grad_()

    def run():
        fd.execute([x])
        program(leaf)[0].backward(x[:, 0].contiguous())

    run()
    *forward, backward = profiled(run, device)
    assert forward == ["fusewright_exp_sum"] * 2 and re.fullmatch(r"\w*exp\w*_backward", backward)


@torch.no_grad()
@pytest.mark.parametrize("name", ["host-sm90", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_equal_layers_share_one_cuda_kernel_that_has_their_name(name):
    target = Target(name)
    model, x = nn.Sequential(Block(), Block(), Block()).to(target.device), target.randn(40, 32)
    torch.testing.assert_close(target.compile(model)(x), model(x), atol=1e-3, rtol=1e-4)
    _, second, third = target.runners  # The first may not write over its operand, as these do.
    assert second is third and len(second.variants) == 1
    assert " fusewright_rms_norm_silu(" in target.source


def test_any_class_name_makes_an_identifier():
    strange = type('9 é");\n', (nn.Module,), {"forward": lambda self, x: x.sin()})
    x = torch.randn(4)
    (kernel,) = fusewright.explain(fusewright.trace(nn.Sequential(strange()), x), x).kernels
    assert kernel.name == "9"


@pytest.mark.parametrize(
    ("source", "path"),
    [
        ("L['self']._modules['layers']._modules['0'].mlp", "layers.0.mlp"),
        ("L['function'].__closure__[1].cell_contents.layers[3]", "layers.3"),
        ("G['__import_train'].model._parameters['bias']", "model.bias"),
        ("L['encoder'].L", "encoder.L"),
        ("L['self']", ""),
        ("L['args'][0].model.norm", "model.norm"),
        ("L['args'][0]", "args.0"),
    ],
)
def test_dynamos_sources_become_attribute_paths(source, path):
    assert attribute_path(source) == path


def test_an_operators_overload_is_no_part_of_a_name():
    x = torch.randn(4)
    exported = fusewright.trace(torch.export.export(nn.Tanh(), (x,)))
    for function in (exported, lambda x: torch.ops.aten.tanh.default(x)):
        assert [kernel.name for kernel in fusewright.explain(function, x).kernels] == ["tanh"]


def test_a_kernel_that_only_computes_the_forward_pass_again_belongs_to_the_backward_pass():
    def step(x, w):
        checkpoint(lambda x: x.tanh() @ w, x, use_reentrant=False).sum().backward()

    report = fusewright.explain(step, torch.randn(64, 64), torch.randn(64, 64).requires_grad_())
    names = [step.name for step in report.steps if "tanh" in step.name]
    assert sorted(names) == ["tanh", "tanh_backward"]


def test_the_same_op_of_equal_blocks_is_one_step():
    model = nn.ModuleDict({"layers": nn.Sequential(Block(), Block(), Block())})
    report = fusewright.explain(lambda x: model.layers(x), torch.randn(128, 32))
    (product,) = (step for step in report.steps if step.name == "matmul")
    assert (product.runs, product.modules) == (3, ["layers.*"])
