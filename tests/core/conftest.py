from unittest import mock

import pytest
import torch
from core.targets import GPU, Target
from core.tiling import library_taking
from host_cuda import HostCuda

from fusewright.runtime.backends import backend_for


@pytest.fixture(params=["cpu", "host-sm90", GPU])
def target(request):
    return Target(request.param)


@pytest.fixture(params=["host-sm90", GPU, pytest.param("gpu-small", marks=pytest.mark.gpu)])
def cuda_target(request):
    return Target(request.param)


@pytest.fixture(params=["host-sm90", GPU, pytest.param("gpu-small", marks=pytest.mark.gpu)])
def hopper(request):
    """A target on which every product that can be tiled is."""
    if request.param != "host-sm90" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("tiles need sm_90")
    with library_taking(1e12):
        yield Target(request.param)


@pytest.fixture
def everywhere(hopper):
    """The same for programs, definitions and tools, which find a back end by the device."""
    if hopper.device == "cuda":
        yield hopper
        return
    backend_for.cache_clear()
    with mock.patch("fusewright.cpu.backend.CpuBackend", HostCuda):
        yield hopper
    backend_for.cache_clear()
