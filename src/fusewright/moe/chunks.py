"""Reordering runs of rows, as between an all-to-all and the experts."""

from __future__ import annotations

import torch
from torch import Tensor

from fusewright.moe import operators
from fusewright.moe.checks import FLOATS, INDICES, require
from fusewright.moe.float8 import FLOAT8, as_dtype_of, as_movable
from fusewright.moe.graphs.chunks import BAD_CHUNKS


def moe_sort_chunks_by_index(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Tensor:
    """Cut the rows by `split_sizes`, and make chunk `sorted_index[j]` the j-th.

    Rows past the sum of the sizes stay where they are.
    """
    return _sort_chunks(inp, None, split_sizes, sorted_index)[0]


def moe_sort_chunks_by_index_with_probs(
    inp: Tensor, probs: Tensor, split_sizes: Tensor, sorted_index: Tensor
) -> tuple[Tensor, Tensor]:
    """As `moe_sort_chunks_by_index`, moving one probability with each row."""
    return _sort_chunks(inp, probs, split_sizes, sorted_index)


def _sort_chunks(
    inp: Tensor, probs: Tensor | None, sizes: Tensor, order: Tensor
) -> tuple[Tensor, Tensor]:
    require("inp", inp, ["rows", "hidden"], FLOATS + FLOAT8)
    require("split_sizes", sizes, ["chunks"], INDICES)
    require("sorted_index", order, sizes.shape, INDICES)
    if probs is not None:
        require("probs", probs, inp.shape[:1], FLOATS, inp.device)
    out, permuted, _, is_valid = operators.sort_chunks(
        as_movable(inp), probs, sizes.to(inp.device), order.to(inp.device)
    )
    torch._assert_async(is_valid, BAD_CHUNKS)
    return as_dtype_of(inp, out), permuted
