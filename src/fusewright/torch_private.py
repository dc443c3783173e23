"""The private PyTorch functions that plans call, each with a public fallback."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

_guards: Any = getattr(getattr(torch._C, "_dynamo", None), "guards", None)


def _as_strided(base: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    return base.as_strided(shape, strides, base.storage_offset() + offset)


reinterpret: Callable[[Tensor, Sequence[int], Sequence[int], int], Tensor] = getattr(
    _guards, "_reinterpret_tensor", _as_strided
)
"""A window on a tensor's memory, `offset` elements past its start, without autograd's records."""


def empty_strided(
    device: torch.device,
) -> Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor]:
    # The private CUDA function allocates on whichever device is current.
    is_only = device.type == "cpu" or torch.cuda.device_count() == 1
    fast = getattr(_guards, f"_empty_strided_{device.type}", None) if is_only else None
    return fast or (
        lambda shape, strides, dtype: torch.empty_strided(
            shape, strides, dtype=dtype, device=device
        )
    )


def stream_getter(index: int) -> Callable[[], int]:
    """Gives the handle of the current CUDA stream on a device."""
    fast = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return partial(fast, index) if fast else lambda: torch.cuda.current_stream(index).cuda_stream


def fake_tensor(tensor: Tensor) -> Tensor:
    """A tensor with the same sizes, strides, dtype and device, and no memory."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode().from_tensor(tensor, static_shapes=True)
