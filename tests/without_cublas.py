"""A pytest plugin under which eager's matrix products and attention avoid cuBLAS and cuDNN.

On Hopper, racecheck aborts the process when PyTorch runs a 16-bit product, though its filter
leaves that kernel out. Eager only gives the expected values, so the CPU computes its products.
"""

import functools

import torch
from torch.utils._pytree import tree_map_only

LIBRARY = torch.library.Library("aten", "IMPL")


def on_the_cpu(op, *operands, **keywords):
    given, named = tree_map_only(torch.Tensor, torch.Tensor.cpu, (operands, keywords))
    return op(*given, **named).to(operands[0].device)


def pytest_configure():
    torch.backends.cuda.enable_cudnn_sdp(False)
    for name in ("mm", "addmm", "bmm", "baddbmm", "_grouped_mm"):
        LIBRARY.impl(name, functools.partial(on_the_cpu, getattr(torch.ops.aten, name)), "CUDA")
