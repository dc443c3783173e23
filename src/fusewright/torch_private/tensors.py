"""Tensors, their memory and their modes. Where PyTorch has a public way, it is the fallback."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.autograd import forward_ad
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import register_pytree_node, tree_leaves

_guards: Any = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
EXTENSION_FILE: str = torch._C.__file__
"""The shared library through which Python reaches all of PyTorch."""


def _as_strided(base: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    return base.as_strided(shape, strides, base.storage_offset() + offset)


reinterpret: Callable[[Tensor, Sequence[int], Sequence[int], int], Tensor] = getattr(
    _guards, "_reinterpret_tensor", _as_strided
)
"""A window on a tensor's memory, `offset` elements past its start, without autograd's records."""

storage_id: Callable[[Tensor], int] = getattr(
    torch._C, "_storage_id", lambda x: x.untyped_storage().data_ptr()
)
"""Equal for tensors that share a storage. Quicker than asking for the storage."""

without_autocast: Callable[[], Any] = torch._C._DisableAutocast
without_function_modes: Callable[[], Any] = torch._C.DisableTorchFunction


def may_share_elements(a: Tensor, b: Tensor) -> bool:
    """For two views of one storage. By this test AOTAutograd merges the arguments of a trace."""
    # It counts offsets in elements, so it cannot compare elements of two sizes.
    return a.element_size() != b.element_size() or bool(
        torch._C._dynamo.guards.compute_overlapping_tensors([a, b], symbolic=False)
    )


assert_layout: Callable[[Tensor, Sequence[int], Sequence[int]], bool] = _guards.assert_size_stride
"""True, or raises. It passes any stride on a dim of size 1, and any empty tensor."""


def is_zero_tensor(x: Tensor) -> bool:
    """Autograd gives some gradients as zeros that have no memory."""
    return x._is_zerotensor()


def may_be_recording() -> bool:
    """A quick test that is true whenever `is_recording` is."""
    return _python_dispatch._is_in_torch_dispatch_mode or torch._C._is_tracing()


def is_recording() -> bool:
    """Whether `make_fx`, `jit.trace` or fake tensors must see each op that this thread runs."""
    if not may_be_recording():
        return False
    keys = torch._C._TorchDispatchModeKey
    modes = (torch._C._get_dispatch_mode(key) for key in (keys.PROXY, keys.FAKE, keys.FUNCTIONAL))
    return (
        torch._C._is_tracing()
        or any(modes)
        or torch._ops._len_torch_dispatch_stack_pre_dispatch() > 0
    )


def is_faking() -> bool:
    """Whether this thread runs ops on fake tensors, as `trace` and `torch.export` do."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_autocast_on() -> bool:
    return torch._C._is_any_autocast_enabled()


def memory_format_of(x: Tensor) -> torch.memory_format:
    """The format that ATen's image ops give their result for this operand."""
    return suggest_memory_format(x)


def is_forward_ad_on() -> bool:
    return forward_ad._current_level >= 0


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


_use_count = getattr(torch._C, "_storage_Use_Count", None)
storage_users: Callable[[torch.UntypedStorage], int] | None = _use_count and (
    lambda storage: _use_count(storage._cdata)
)
"""Counts the tensors and objects that hold a storage. Without it, none is used twice."""


def version_of(tensor: Tensor) -> int | None:
    """Counts the writes to a tensor. One that was made in inference mode keeps no count."""
    return None if tensor.is_inference() else int(tensor._version)


def stream_getter(index: int) -> Callable[[], int]:
    """Gives the handle of the current CUDA stream on a device."""
    fast = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return partial(fast, index) if fast else lambda: torch.cuda.current_stream(index).cuda_stream


def fake_tensor(tensor: Tensor) -> Tensor:
    """A tensor with the same sizes, strides, dtype and device, and no memory."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode().from_tensor(tensor, static_shapes=True)


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Suspend fake tensors and tracing."""
    with _disable_current_modes():
        yield


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """`copy_` for each pair, in few launches."""
    if len(targets) == 1:  # The kernel for lists gives a small tensor very few blocks.
        targets[0].copy_(sources[0])
    elif targets:
        torch._foreach_copy_(targets, sources)


def leaves(nested: object) -> list[Any]:
    return tree_leaves(nested)


def register_mapping(kind: type[dict[str, Any]]) -> None:
    """Have PyTorch look inside a subclass of `dict`, as it does inside a `dict`."""
    register_pytree_node(
        kind,
        lambda mapping: (list(mapping.values()), list(mapping)),
        lambda values, keys: kind(zip(keys, values, strict=True)),
    )


def keep_device_busy(cycles: int) -> None:
    """Spin on the current CUDA stream, where this release can."""
    getattr(torch.cuda, "_sleep", lambda _: None)(cycles)
