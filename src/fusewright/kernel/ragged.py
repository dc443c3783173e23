"""Finds an axis along which masks leave only a prefix of the work, of a length that data give.

The masks alone make such a part right. A scheduler that knows the length can end its loop there,
so that a token with 8 of 256 experts takes 8 steps.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fusewright.ir import scalar
from fusewright.ir.scalar import Apply, Checked, Constant, Load, Reduce, Scalar, Scan
from fusewright.ir.symbolic import Axis, extent_of, product
from fusewright.kernel.form import Part
from fusewright.kernel.sizes import SizeClass

USUAL_LENGTHS = (1, 2, 3, 4, 6, 8)


@dataclass(frozen=True)
class Ragged:
    axis: Axis
    length: Scalar
    """An int64 that does not vary with `axis`. Nothing from there on has any effect."""

    def usual_length(self, part: Part, sizes: SizeClass) -> int:
        """A guess, from supposing that each place that is looked up belongs to one live slot."""
        looking = (x for x in part.accesses if any(self.axis in y.axes for y in x.lookups))
        widest = max(looking, key=lambda access: len(access.axes))
        places = product(x.extent for x in widest.lookups if isinstance(x, Checked))
        runs = extent_of(self.length.axes)
        fitting = (n for n in USUAL_LENGTHS[:-1] if sizes.at_most(places - n * runs, 0))
        return next(fitting, USUAL_LENGTHS[-1])


def ragged_slots(part: Part, sizes: SizeClass) -> Ragged | None:
    """An axis of slots that are gathered or scattered while they are below a loaded count.

    What is left is at most one more axis beyond those of the count, and it is the innermost.
    """
    looked_up = {axis for x in part.accesses for lookup in x.lookups for axis in lookup.axes}
    for axis in (axis for axis in part.axes if axis in looked_up):
        for condition in _conditions_of_effects(part, axis):
            match condition:
                case Apply("lt", [slot, length]) if (
                    _counts(slot, axis, sizes) and axis not in length.axes and not _is_late(length)
                ):
                    rest = set(part.axes) - length.axes - {axis}
                    reduced = {reduction.over for reduction in part.reductions}
                    is_simple = any(reduced <= {frozenset(over)} for over in ([axis], rest))
                    if length.axes and rest <= {part.axes[-1]} and is_simple:
                        return Ragged(axis, scalar.cast(length, torch.int64))
    return None


def skipped_rows(part: Part) -> Ragged | None:
    """The innermost axis of a part that reads nothing along it, and writes only chosen rows."""
    if part.reductions or len(part.axes) < 2:
        return None
    axis = part.axes[-1]
    guards = [x for x in _conditions_of_effects(part, axis) if axis not in x.axes]
    if not guards or any(axis in load.axes for load in part.find(Load)):
        return None
    whole, nothing = scalar.position(axis.extent), scalar.position(0)
    return Ragged(axis, scalar.where(scalar.all_of(*guards), whole, nothing))


def _conditions_of_effects(part: Part, axis: Axis) -> list[Scalar]:
    """What must hold for a step along `axis` to store anything or to change a reduction."""
    masks = [store.mask for store in part.stores if axis in store.axes]
    for reduction in part.reductions:
        if isinstance(reduction, Scan):
            return []
        if axis in reduction.over:
            masks.append(_mask_of_terms(reduction))
    first, *others = [_conjuncts(mask) for mask in masks] or [[]]
    return [x for x in first if x is not scalar.TRUE and all(x in other for other in others)]


def _mask_of_terms(reduction: Reduce) -> Scalar:
    match reduction.operands:
        case [Apply("where", [mask, _, Constant() as other])]:
            (identity,) = reduction.combiner.identity(other.dtype)
            return mask if other is scalar.constant(identity, other.dtype) else scalar.TRUE
    return scalar.TRUE


def _conjuncts(mask: Scalar) -> list[Scalar]:
    def is_leaf(node: Scalar) -> bool:
        return not (isinstance(node, Apply) and node.function == "bitwise_and")

    return list(filter(is_leaf, scalar.walk([mask], is_leaf)))


def _counts(value: Scalar, axis: Axis, sizes: SizeClass) -> bool:
    """Whether `value` is the position along `axis`. Targets may have narrowed it."""
    position = scalar.position(axis)
    if value is scalar.cast(position, torch.int32):
        return sizes.at_most(axis.extent, torch.iinfo(torch.int32).max)
    return value is position


def _is_late(value: Scalar) -> bool:
    return any(isinstance(node, Reduce) for node in scalar.walk([value]))
