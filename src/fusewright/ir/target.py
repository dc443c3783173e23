"""The description of a target, which every stage asks in place of testing a device's name."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch


@dataclass(frozen=True)
class Target:
    """The defaults describe a machine that runs one instruction at a time, on single values."""

    vector_bytes: int = 1
    alignment: int = 1
    """Vector accesses gain from knowing a pointer modulo this many bytes."""
    scratch_bytes: float = math.inf
    """The most scratch memory that one block can have."""
    has_threads: bool = False
    """Whether a block is many threads, as on a GPU. Otherwise it is one task."""
    has_simd_lanes: bool = False
    """Whether one instruction works on all lanes. If so, each lane keeps its own partial sum."""
    permuted_lanes: int = 0
    """One instruction orders this many lanes by a vector of indices, faster than a gather."""
    needs_early_reads: bool = False
    """Whether reads overlap only if all are issued before the first use, or any write."""
    has_async_copies: bool = False
    """Whether memory can be copied into scratch while a thread computes."""
    has_atomics: bool = False
    """Whether a scatter adds with atomics, in any order. Otherwise it takes its rows in turn."""
    traps_division_by_zero: bool = False
    """Whether an integer that is divided by zero raises an error, as in PyTorch on a CPU."""
    scans_in_float64: bool = False
    """Whether a float32 scan carries float64, as in PyTorch on a CPU. Long rows show it."""
    product_alignment: int = 1
    """The library's fast 16-bit products need rows that are multiples of this many elements."""
    product_rows: int = 1024
    """With this many rows, a large product in the library runs at its full speed."""
    widens_products: bool = False
    """Whether the library can add a product of 16-bit floats into a float32 result."""
    generates_products: bool = False
    """Whether products of few rows, and attention for few queries, are generated."""
    tile_blocks: int = 0
    """How many blocks multiply tiles at once, with a copy engine and warpgroup products."""
    slow_products: frozenset[torch.dtype] = frozenset()
    """The dtypes that the library only emulates, so that products of any size are generated."""
    overlaps_launches: bool = False
    """Whether a launch may begin, and read memory, while the one before it is still running."""
    convolves_channels_last: bool = False
    """Whether the library's fast convolutions take their images with the channels innermost."""
    adds_bias_apart: bool = False
    """Whether PyTorch adds a convolution's bias in a launch of its own, which then can fuse."""
    convolves_in_tf32: bool = False
    """Whether float32 convolutions may use tensor cores, and so are faster than products."""
    packs_filters: bool = False
    """Whether the library takes float32 filters in a form of its own, which freezing can keep."""
    labels_kernels: bool = False
    """Whether profilers and faults show text from the kernel's code. If not, the host adds it."""


Targets: TypeAlias = Callable[[torch.device], Target]
