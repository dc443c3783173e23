"""Runs a PyTorch function on a chosen back end, the host-run CUDA ones included."""

import dataclasses
import functools
from unittest import mock

import pytest
import torch
from host_cuda import DEVICES, SMALL_AMPERE, SMALL_HOPPER, HostCuda

from benchmarks import accuracy
from fusewright.cuda.backend import CudaBackend
from fusewright.cuda.generator import CudaGenerator
from fusewright.frontend import compiled
from fusewright.runtime.backends import backend_for
from fusewright.runtime.driver import compile_graph


class Target:
    def __init__(self, name):
        self.name = name
        self.device = "cuda" if name.startswith("gpu") else "cpu"
        self.is_cuda = name != "cpu"
        self.plans = []

    def recording(self):
        """Graphs that are compiled in this context run on the target, and their plans are kept."""

        def record(graph):
            self.plans.append(compile_graph(graph, _backends(self.name)))
            return self.plans[-1]

        return mock.patch.object(compiled, "compile_graph", record)

    def compile(self, fn, dynamic=False):
        torch._dynamo.reset()
        optimized = torch.compile(fn, backend="fusewright", dynamic=dynamic, fullgraph=True)

        def call(*inputs):
            with self.recording():
                return optimized(*inputs)

        return call

    def check(self, fn, *inputs, dynamic=False):
        self.check_result(fn, inputs, self.compile(fn, dynamic)(*inputs))

    def check_result(self, fn, inputs, actual):
        assert self.plans, "nothing was compiled"
        accuracy.check(fn, inputs, actual)

    def randn(self, *shape, dtype=torch.float32):
        return torch.randn(shape, device=self.device).to(dtype)

    @property
    def runners(self):
        return [step.runner for step in self.plans[-1].steps if hasattr(step, "runner")]

    @property
    def schedule(self):
        launches = (x for runner in self.runners for x in runner.variants[-1].variant.launches)
        return "\n\n".join(str(schedule) for launch in launches for schedule in launch.schedules)

    @property
    def source(self):
        return self.runners[0].variants[-1].variant.launches[0].source


@functools.cache
def _backends(name):
    if name in ("cpu", "gpu"):
        return backend_for
    if name == "gpu-small":  # A real GPU, scheduled as if it were as small as the host-run one.
        backend = CudaBackend(0)
        small = SMALL_HOPPER if backend.device.capability >= 90 else SMALL_AMPERE
        device = dataclasses.replace(backend.device, multiprocessors=2, clusters=small.clusters)
        CudaGenerator.__init__(backend, device)
    else:
        backend = HostCuda(DEVICES[name])
    return lambda device: backend


GPU = pytest.param("gpu", marks=pytest.mark.gpu)
