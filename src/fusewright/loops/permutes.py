"""Reads whose lanes lie close together, as a few whole vectors and permutes in place of a gather.

Resizing and padding find each element by a division or a clamp, so no step between lanes is
constant. But the distance from the first lane is bounded, and that is enough.
"""

from __future__ import annotations

import torch

from fusewright.ir.rounding import ceil
from fusewright.ir.scalar import Buffer, Memory
from fusewright.ir.symbolic import (
    Atom,
    Axis,
    Compound,
    FloorDiv,
    Int,
    coefficient,
    substitute,
    terms_of,
)
from fusewright.loops.builder import InstructionBuilder
from fusewright.loops.form import Address, Operand
from fusewright.loops.indices import Indices

MOST_VECTORS = 4
"""With more, their loads, permutes and selects take as long as the gather."""


def reach(index: Int, lane: Axis) -> tuple[int, int] | None:
    """Bounds on `index` in any lane, less its value in the first."""
    low = high = 0
    for atoms, scale in terms_of(index).items():
        if any(lane in atom.symbols for atom in atoms):
            if len(atoms) > 1 or (own := _reach_of_atom(atoms[0], lane)) is None:
                return None
            least, most = sorted(scale * x for x in own)
            low, high = low + least, high + most
    return low, high


def _reach_of_atom(atom: Atom, lane: Axis) -> tuple[int, int] | None:
    if not isinstance(atom, Compound):
        assert atom is lane and isinstance(lane.extent, int)
        return 0, lane.extent - 1
    left, right = reach(atom.left, lane), reach(atom.right, lane)
    if left is None or right is None:
        return None
    if not isinstance(atom, FloorDiv):
        return min(left[0], right[0]), max(left[1], right[1])
    if isinstance(atom.right, int) and atom.right > 0:
        return left[0] // atom.right, ceil(left[1], atom.right)
    return None


def read_nearby(
    builder: InstructionBuilder, indices: Indices, buffer: Buffer, index: Int, lane: Axis
) -> Operand | None:
    """The elements at `index`, or None if a gather suits them. Lanes out of range are arbitrary."""
    lanes, size = lane.extent, buffer.size
    is_plain = buffer.memory is Memory.GLOBAL and buffer.dtype.itemsize in (2, 4)
    if (
        not is_plain
        or coefficient(index, lane) not in (None, 0)
        or not (near := reach(index, lane))
    ):
        return None
    assert isinstance(lanes, int)
    length = 1 if near == (0, 0) else ceil(near[1] - near[0] + 1, lanes) * lanes
    if length > MOST_VECTORS * lanes or not isinstance(size, int) or size < length:
        return None
    # The run is moved to lie inside the buffer, where it still holds every lane that is in range.
    start = indices.value(substitute(index, {lane: 0}) + near[0])
    start = builder.compute("maximum", start, indices.value(0))
    start = builder.compute("minimum", start, indices.value(size - length))
    if length == 1:
        return builder.read(Address(buffer, start, 0, 1))
    picks = builder.cast(builder.compute("sub", indices.value(index), start), torch.int32)
    result = None
    for first in range(0, length, lanes):
        vector = builder.read(Address(buffer, start, first, lanes))
        chosen = builder.compute("permute", picks, vector)
        if result is not None:
            limit = builder.constant(first, torch.int32)
            is_earlier = builder.compute("lt", picks, limit, dtype=torch.bool)
            chosen = builder.select(is_earlier, result, chosen)
        result = chosen
    return result
