"""A pytest plugin under which eager's matrix products and attention avoid cuBLAS and cuDNN.

On Hopper, racecheck aborts the process when cuBLAS runs a 16-bit product, whatever its kernel filter
says. Tests need eager only for the expected values, so those products are computed on the CPU.
"""

import functools

import torch

LIBRARY = torch.library.Library("aten", "IMPL")


def on_the_cpu(op, *tensors, **scalars):
    return op(*(x.cpu() for x in tensors), **scalars).to(tensors[0].device)


def pytest_configure():
    torch.backends.cuda.enable_cudnn_sdp(False)
    for name in ("mm", "addmm", "bmm", "baddbmm"):
        LIBRARY.impl(name, functools.partial(on_the_cpu, getattr(torch.ops.aten, name)), "CUDA")
