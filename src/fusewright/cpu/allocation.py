"""Large tensors without the page faults, which can cost several times the kernel that fills them.

Fresh memory is asked for in huge pages, and a storage that nothing refers to any more is used
again. Either way the tensor is an ordinary one, on memory from PyTorch's own allocator.
"""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, UntypedStorage

from fusewright import torch_private
from fusewright.errors import FusewrightError
from fusewright.ir.rounding import round_up
from fusewright.native.backend import Allocator

LARGE_BYTES = 1 << 20
"""The C library keeps and reuses smaller blocks by itself."""
MOST_STORAGES = 32
DEFAULT_POOL_MEBIBYTES = 512
_HUGE_PAGE = 2 << 20

_empty = torch_private.empty_strided(torch.device("cpu"))


def allocator(static_bytes: int | None) -> Allocator:
    is_small = static_bytes is not None and static_bytes < LARGE_BYTES
    return _empty if is_small else shared_pool().allocate


def release_memory() -> None:
    """Give back the memory that is kept for reuse. Tensors that are alive keep theirs."""
    shared_pool().clear()


@cache
def shared_pool() -> StoragePool:
    text = os.environ.get("FUSEWRIGHT_CPU_POOL_MB") or str(DEFAULT_POOL_MEBIBYTES)
    if not text.isdecimal():
        raise FusewrightError(f"FUSEWRIGHT_CPU_POOL_MB must be a whole number of MiB, got {text!r}")
    return StoragePool(int(text) << 20)


class StoragePool:
    """Keeps the latest storages of sizes that recur, up to `limit` bytes of them."""

    def __init__(self, limit: int) -> None:
        self._limit = limit if torch_private.storage_users else 0
        self._kept: list[_Kept] = []
        """The most recently used comes last."""
        self._recent_sizes: deque[int] = deque(maxlen=2 * MOST_STORAGES)
        self._lock = threading.Lock()
        # What an unused storage looks like differs between versions of Python and PyTorch.
        self._unused = _Kept.of(_empty((1,), (1,), torch.uint8)).references()

    @property
    def bytes_kept(self) -> int:
        return sum(kept.size for kept in self._kept)

    def allocate(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        if math.prod(shape) * dtype.itemsize < LARGE_BYTES:
            return _empty(shape, strides, dtype)
        reach = sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        size = (reach + 1) * dtype.itemsize
        # Never wait: after a fork, the thread that holds the lock may not exist.
        if size > self._limit or not self._lock.acquire(blocking=False):
            return self._fresh(shape, strides, dtype)
        try:
            is_recurring = size in self._recent_sizes
            self._recent_sizes.append(size)
            if not is_recurring:
                return self._fresh(shape, strides, dtype)
            kept = self._take(size)
            if kept is None:
                self._make_room(size)
                tensor = self._fresh(shape, strides, dtype)
                kept = _Kept.of(tensor)
            else:
                tensor = _empty((0,), (1,), dtype).set_(kept.storage, 0, shape, strides)
            self._kept.append(kept)
            return tensor
        finally:
            self._lock.release()

    def clear(self) -> None:
        self._kept = []

    def _take(self, size: int) -> _Kept | None:
        """Only of the exact size: `torch.save` writes whole storages, stale ends included."""
        storages = self._kept
        for position in reversed(range(len(storages))):
            kept = storages[position]
            if kept.size == size and kept.references() == self._unused:
                del storages[position]
                if kept.is_unchanged():
                    return kept
        return None

    def _make_room(self, size: int) -> None:
        storages = self._kept
        while storages and (len(storages) >= MOST_STORAGES or self.bytes_kept + size > self._limit):
            del storages[0]

    def _fresh(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        try:
            tensor = _empty(shape, strides, dtype)
        except RuntimeError:  # What is kept must never be the reason for running out.
            self.clear()
            tensor = _empty(shape, strides, dtype)
        start = round_up(tensor.data_ptr(), _HUGE_PAGE)
        length = (tensor.data_ptr() + tensor.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
        if length > 0 and (advise := _madvise()) is not None:
            advise(start, length, mmap.MADV_HUGEPAGE)  # A refusal only leaves the pages small.
        return tensor


@dataclass(frozen=True, eq=False)
class _Kept:
    storage: UntypedStorage
    address: int
    size: int

    @staticmethod
    def of(tensor: Tensor) -> _Kept:
        storage = tensor.untyped_storage()
        return _Kept(storage, storage.data_ptr(), storage.nbytes())

    def references(self) -> tuple[int, ...]:
        """From tensors, and from Python objects that hold the storage itself."""
        users = torch_private.storage_users(self.storage) if torch_private.storage_users else 0
        return users, sys.getrefcount(self.storage), weakref.getweakrefcount(self.storage)

    def is_unchanged(self) -> bool:
        """Resizing and sharing with other processes move it, and NumPy fixes its size."""
        storage = self.storage
        return (
            (storage.nbytes(), storage.data_ptr()) == (self.size, self.address)
            and storage.resizable()
            and not vars(storage)
        )


@cache
def _madvise() -> Callable[[int, int, int], int] | None:
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return None
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return prototype(("madvise", ctypes.CDLL(None)))
