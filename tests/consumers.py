"""Runs a program by way of each thing that it can be exported to."""

import numpy as np
import torch

import fusewright


def run_python(program, *inputs, **keywords):
    defined = {}
    exec(program.to_python(), defined)
    weights = {"weights": program.weights} if program.weights else {}
    return defined["program"](*inputs, **keywords, **weights)


def reloaded(program, folder, device=None):
    program.save(folder / "program.safetensors")
    return fusewright.load(folder / "program.safetensors", device)


def run_stablehlo(text, *inputs):
    """Compiled and executed by jaxlib on the CPU. Numbers go in and come out as 0-d tensors."""
    import jax
    import jax.extend

    def to_jax(x):
        x = x.detach().cpu() if isinstance(x, torch.Tensor) else torch.tensor(np.array(x))
        is_bfloat = x.dtype is torch.bfloat16
        array = x.float().numpy().astype(jax.numpy.bfloat16) if is_bfloat else x.numpy()
        return jax.device_put(array, backend.devices()[0])

    def to_torch(x):
        if x.dtype == jax.numpy.bfloat16:
            return torch.tensor(np.array(x).astype(np.float32)).bfloat16()
        return torch.tensor(np.array(x))

    backend = jax.extend.backend.get_backend("cpu")
    options = jax.extend.backend.get_compile_options(num_replicas=1, num_partitions=1)
    with jax.enable_x64(True):
        executable = backend.compile_and_load(text, backend.devices()[:1], options)
        return list(map(to_torch, executable.execute(list(map(to_jax, inputs)))))
