import os

import pytest

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.
jax = pytest.importorskip("jax")
jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def platform(request):
    with jax.default_device(jax.devices(request.param)[0]):
        yield request.param


@pytest.fixture
def cpus():
    devices = jax.devices("cpu")
    assert len(devices) == 4
    with jax.default_device(devices[0]):
        yield devices
