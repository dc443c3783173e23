"""nvFuser's helpers for PyTorch's dtypes and devices."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from fusewright.nvfuser.datatypes import FROM_PYTHON, FROM_TORCH, Number
from fusewright.nvfuser.enums import DataType

P = ParamSpec("P")
R = TypeVar("R")

_DATA_TYPES: dict[torch.dtype | type, DataType] = {
    **{dtype: data_type for dtype, data_type in FROM_TORCH.items() if dtype is not torch.uint64},
    **dict(FROM_PYTHON.items()),
}


def torch_dtype_to_nvfuser_dtype(dtype: torch.dtype | type) -> DataType:
    """Raises `KeyError` for a type that nvFuser lacks."""
    return _DATA_TYPES[dtype]


def python_scalar_to_nvfuser_dtype(a: Number) -> DataType:
    return _DATA_TYPES[type(a)]


def retry_on_oom_or_skip_test(function: Callable[P, R]) -> Callable[P, R]:
    """Retry a test that runs out of GPU memory once, on an emptied cache, and then skip it."""

    @functools.wraps(function)
    def retried(*arguments: P.args, **keywords: P.kwargs) -> R:
        try:
            return function(*arguments, **keywords)
        except torch.OutOfMemoryError:
            pass  # Leaving the handler frees the tensors that its traceback holds.
        gc.collect()
        torch.cuda.empty_cache()
        try:
            return function(*arguments, **keywords)
        except torch.OutOfMemoryError as error:
            import pytest

            pytest.skip(f"out of GPU memory: {error}")

    return retried


def peak_bandwidth_gbs(device: torch.device) -> float:
    """The memory bandwidth by a GPU's specification, or 0 for the CPU."""
    if device.type != "cuda":
        return 0.0
    gpu: Any = torch.cuda.get_device_properties(device)
    return float(2 * gpu.memory_clock_rate * gpu.memory_bus_width / 8 / 1e6)


def get_device_properties() -> dict[str, Any]:
    """Of the current GPU."""
    index = torch.cuda.current_device()
    gpu: Any = torch.cuda.get_device_properties(index)
    facts = {
        "name": gpu.name,
        "compute_capability_major": gpu.major,
        "compute_capability_minor": gpu.minor,
        "gmem_bytes": gpu.total_memory,
        "sm_count": gpu.multi_processor_count,
        "max_threads_per_block": 1024,  # These two are the same from sm_50 on.
        "regs_per_block": 65536,
        "max_threads_per_sm": gpu.max_threads_per_multi_processor,
        "smem_bytes_per_block": gpu.shared_memory_per_block,
        "clock_rate_khz": gpu.clock_rate,
        "l2_bytes": gpu.L2_cache_size,
        "mem_bus_width": gpu.memory_bus_width,
        "mem_clock_khz": gpu.memory_clock_rate,
        "peak_bandwidth_gbps": peak_bandwidth_gbs(torch.device("cuda", index)),
    }
    return {f"gpu_{name}": value for name, value in facts.items()}


def __getattr__(name: str) -> dict[str, Any] | None:
    """`DEVICE_PROPERTIES` is read on first use, so that importing does not start CUDA."""
    if name != "DEVICE_PROPERTIES":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return get_device_properties() if torch.cuda.is_available() else None
