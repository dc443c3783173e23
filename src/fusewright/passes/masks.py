"""Proves what an attention mask means, and that heads are repeats of others, from indices alone."""

from __future__ import annotations

from enum import Enum

import torch

from fusewright.ir.graph import Value
from fusewright.ir.inequalities import are_contradictory
from fusewright.ir.symbolic import Axis, Int
from fusewright.passes.cases import Unknown, axes_over, cases_of, element_of

HIDING_BIAS = -1e9
"""A key with this bias or less gets no weight, if the query also sees a key with no bias."""


class Meaning(Enum):
    FULL = "every query sees every key"
    CAUSAL = "query i sees the keys up to i"


def meaning_of(mask: Value, queries: Int, keys: Int) -> Meaning | None:
    """A bool mask is true for the keys that are seen, and any other is added to the scores."""
    query, key = Axis("query", queries), Axis("key", keys)
    shape = (1, 1, *mask.shape)
    places = (*axes_over(shape[:-2]), query, key)
    index = tuple(0 if size == 1 else place for size, place in zip(shape, places, strict=True))
    try:
        cases = [(region, _is_seen(x, mask.dtype)) for region, x in cases_of(mask, index[2:])]
    except Unknown:
        return None
    if all(is_seen for _, is_seen in cases):
        return Meaning.FULL
    wrong = ((*region, query + 1 - key if is_seen else key - query) for region, is_seen in cases)
    return Meaning.CAUSAL if all(map(are_contradictory, wrong)) else None


def _is_seen(element: float, dtype: torch.dtype) -> bool:
    if dtype is torch.bool:
        return bool(element)
    if dtype.is_floating_point and (element == 0 or element <= max(HIDING_BIAS, _least(dtype))):
        return element == 0
    raise Unknown


def _least(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).min


def repeats_heads(repeated: Value, heads: Value) -> bool:
    """Whether `repeated` has each of the input `heads` several times in a row, along dim 1."""
    own, count = heads.shape[1], repeated.shape[1]
    if not (isinstance(own, int) and isinstance(count, int) and 0 < own < count) or count % own:
        return False
    if (heads.shape[0], *heads.shape[2:]) != (repeated.shape[0], *repeated.shape[2:]):
        return False
    batch, head, *rest = axes_over(heads.shape)
    copy = Axis("copy", count // own)
    try:
        found = element_of(repeated, (batch, head * (count // own) + copy, *rest))
    except Unknown:
        return False
    return found is element_of(heads, (batch, head, *rest))
