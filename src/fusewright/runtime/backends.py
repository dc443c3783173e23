"""Finds the back end for a device. Each is imported only when it is first needed."""

from __future__ import annotations

from functools import cache

import torch

from fusewright.errors import InputError
from fusewright.native.backend import Backend


@cache
def backend_for(device: torch.device) -> Backend:
    if device.type == "cuda":
        from fusewright.cuda.backend import CudaBackend

        return CudaBackend(torch.cuda.current_device() if device.index is None else device.index)
    if device.type == "cpu":
        from fusewright.cpu.backend import CpuBackend

        return CpuBackend()
    raise InputError(f"expected tensors on a CPU or a CUDA device, got {device}")
