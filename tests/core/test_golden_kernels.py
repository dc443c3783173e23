"""The schedule and a digest of the source of each benchmarked kernel, on four targets."""

import functools
import hashlib
from unittest import mock

import pytest
import torch
from cpu.cpu_harness import backend, graph_of
from golden import assert_golden

from benchmarks.model_zoo import MODELS
from benchmarks.others import OTHERS
from benchmarks.workloads import WORKLOADS
from fusewright.cuda.device import A10, A100, H100
from fusewright.cuda.generator import CudaGenerator
from fusewright.fusion.pipeline import FusedKernel, fuse_graph
from fusewright.kernel.sizes import SizeClass
from fusewright.loops.variants import build_variant
from fusewright.passes.pipeline import optimize
from fusewright.schedule.builder import Schedule, apply_text

GPUS = {"H100": H100, "A100": A100, "A10": A10}


def workload_graph(workload, dtype, shrink):
    like = workload.build("meta", dtype, shrink)
    inputs = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) for x in like]
    return graph_of(lambda *x: workload.fn(*x), inputs)


def model_graph(name, dtype, shrink):
    """The forward pass of one layer at its real width."""
    # Earlier releases write these models with other ops.
    transformers, model = pytest.importorskip("transformers", "5.27"), MODELS[name]
    kind = getattr(transformers, model.class_name)
    config = kind.config_class(**model.config | {"num_hidden_layers": 1}, use_cache=False)
    with torch.device("meta"):
        module = kind(config).to(dtype).eval()
    state = dict([*module.named_parameters(), *module.named_buffers()])

    def forward(tokens, *tensors):
        given = dict(zip(state, tensors, strict=True))
        with mock.patch("torch.compiler.is_compiling", lambda: True):  # No branch may read data.
            return torch.func.functional_call(module, given, (tokens,))[0]

    tokens = torch.empty(model.batch, model.length // shrink, dtype=torch.int64)
    return graph_of(forward, [tokens, *(torch.empty_like(x, device="cpu") for x in state.values())])


GRAPHS = {x.name: functools.partial(workload_graph, x) for x in (*WORKLOADS, *OTHERS)}
GRAPHS |= {name: functools.partial(model_graph, name) for name in ("bert", "gpt2", "llama")}


def described(graph, generator):
    def targets(_):
        return generator.target

    steps = fuse_graph(optimize(graph, targets), targets).steps
    for kernel in dict.fromkeys(x.kernel for x in steps if isinstance(x, FusedKernel)):
        variant = build_variant(kernel, SizeClass({}), generator)
        for launch in variant.launches:
            for schedule in launch.schedules:
                if isinstance(schedule, Schedule):  # That of attention is a few numbers, not steps.
                    again = apply_text(str(schedule), schedule.part, variant.sizes)
                    assert (again, again.nests) == (schedule, schedule.nests)
                yield str(schedule)
            yield f"# source {hashlib.sha256(launch.source.encode()).hexdigest()[:16]}\n"


@pytest.mark.parametrize("name", GRAPHS)
def test_golden_schedules_hold_and_their_text_applies_them_again(name):
    graph, lines = GRAPHS[name](torch.bfloat16, 1), []
    for label, device in GPUS.items():
        lines += [f"# {label}", *described(graph, CudaGenerator(device))]
    lines += ["# AVX2", *described(GRAPHS[name](torch.float32, 8), backend("avx2"))]
    assert_golden(f"kernels/{name}", "\n".join(lines).rstrip())
