"""Reordering runs of rows. Bad sizes or a bad order give a flag, and never a stray access."""

from __future__ import annotations

import torch

from fusewright import ops
from fusewright.ir.graph import Value
from fusewright.moe.graphs.routes import everywhere, positions
from fusewright.ops import elementwise as ew

BAD_CHUNKS = (
    "expected split sizes that are not negative and sum to at most the number of rows, "
    "and sorted indices that name each chunk once"
)


def sort_chunks(
    x: Value, probs: Value | None, sizes: Value, order: Value
) -> tuple[Value, Value, Value, Value]:
    """The rows, their probabilities (or nothing), each row's destination, and whether all fit."""
    sizes, order = ops.cast(sizes, torch.int64), ops.cast(order, torch.int64)
    row = ops.iota(x.shape[:1], 0, x.device)
    ends = ops.cumulative("sum", take_rows(sizes, order), 0)
    shifts = take_rows(ops.cumulative("sum", sizes, 0), order) - ends
    passed = ops.cast(ew.le(ends, ops.unsqueeze(row, [1])), torch.int32)
    # A row past the last chunk looks up no shift, and so stays where it is.
    sources = ops.materialize(row + take_rows(shifts, ops.reduce("sum", passed, [1])))
    number = ops.cast(row, torch.int32)
    return (
        take_rows(x, sources),
        ops.full([0], 0, torch.float32, x.device) if probs is None else take_rows(probs, sources),
        ops.deposit(row.shape, (number, everywhere(sources))),
        _is_valid(sizes, order, x),
    )


def take_rows(x: Value, rows: Value) -> Value:
    return ops.masked_gather(x, everywhere(rows))


def _is_valid(sizes: Value, order: Value, x: Value) -> Value:
    is_named = ops.reduce("max", ew.eq(order, ops.unsqueeze(positions(order, 0), [1])), [1])
    each = is_named & ew.ge(sizes, 0) & ew.le(sizes, x.shape[0])
    return ops.reduce("min", each, [0]) & ew.le(ops.reduce("sum", sizes, [0]), x.shape[0])
