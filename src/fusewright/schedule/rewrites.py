"""Steps that change how a part computes its results, before it has any loops."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fusewright.ir import dtypes, scalar
from fusewright.ir.scalar import (
    Apply,
    Buffer,
    Component,
    Constant,
    Memory,
    Position,
    Reduce,
    Scalar,
)
from fusewright.ir.symbolic import Axis, Int
from fusewright.kernel.form import Part, Store, store
from fusewright.kernel.sizes import SizeClass
from fusewright.schedule.specialize import NARROW_LIMIT
from fusewright.schedule.steps import Rewrite


class TwoPass(Rewrite):
    """Take moments and log-sum-exps over `axes` in two passes, which is cheaper on a held row."""

    axes: tuple[Axis, ...]

    def apply(self, part: Part, sizes: SizeClass) -> Part:
        def rule(node: Scalar) -> Scalar | None:
            if isinstance(node, Component) and isinstance(state := node.operands[0], Reduce):
                rewrite, (value, *rest) = state.combiner.in_two_passes, state.operands
                # Partial results that are being merged have weights, and stay as they are.
                is_elements = all(isinstance(weight, Constant) for weight in rest)
                if rewrite is not None and is_elements and state.over == frozenset(self.axes):
                    return rewrite(value, state.over)[node.position]
            return None

        return part.rewritten(rule)


class CacheRead(Rewrite):
    """Store each value in a tile of scratch, over `axes`, and have `readers` load it from there."""

    values: tuple[Scalar, ...]
    readers: tuple[Store, ...]
    axes: tuple[Axis, ...]
    index: Int
    size: int

    def apply(self, part: Part, sizes: SizeClass) -> Part:
        tiles = dict(zip(self.values, _new_tiles(part, self.values, self.size), strict=True))
        loads = {value: scalar.load(tile, self.index) for value, tile in tiles.items()}
        readers = Part(part.axes, self.readers).rewritten(known=loads).stores
        replaced = dict(zip(self.readers, readers, strict=True))
        fills = (store(tile, self.index, value, self.axes) for value, tile in tiles.items())
        return Part(part.axes, (*(replaced.get(x, x) for x in part.stores), *fills))


class CacheWrite(Rewrite):
    """Have each store write a tile of scratch, and add a store that copies the tile out."""

    stores: tuple[Store, ...]
    index: Int
    size: int

    def apply(self, part: Part, sizes: SizeClass) -> Part:
        pairs = list(zip(self.stores, _new_tiles(part, self.stores, self.size), strict=True))
        replaced = {x: store(tile, self.index, x.value, x.axes) for x, tile in pairs}
        drains = (store(x.buffer, x.index, scalar.load(t, self.index), x.axes) for x, t in pairs)
        return Part(part.axes, (*(replaced.get(x, x) for x in part.stores), *drains))


class Narrow(Rewrite):
    """Use 16-bit arithmetic and 32-bit comparisons where they give the same bits."""

    def apply(self, part: Part, sizes: SizeClass) -> Part:
        return part.rewritten(lambda x: _in_pairs(x, part) or _compared_narrowly(x, sizes))


def _new_tiles(part: Part, values: Sequence[Scalar], size: int) -> list[Buffer]:
    taken = sum(x.buffer.memory is Memory.SHARED for x in part.stores)
    return [Buffer(f"tile{n}", x.dtype, size, Memory.SHARED) for n, x in enumerate(values, taken)]


def _in_pairs(node: Scalar, part: Part) -> Scalar | None:
    """Widen, compute and round again has a shorter form on pairs, with the same result."""
    match node:
        case Apply("cast", [Apply("add" | "sub" | "mul" | "div" as name, wide)]) if (
            node.dtype in dtypes.HALVES
        ):
            # A divisor that a row shares is inverted once for the row, which is shorter still.
            if name == "div" and wide[1].axes.isdisjoint(part.axes[-1:]):
                return None
            narrow = [x for x in (_narrowed(operand, node) for operand in wide) if x is not None]
            return Apply(name, tuple(narrow), node.dtype) if len(narrow) == len(wide) else None
    return None


def _narrowed(wide: Scalar, like: Scalar) -> Scalar | None:
    match wide:
        case Apply("cast", [narrow]) if narrow.dtype is like.dtype:
            return narrow
        case Constant() if dtypes.convert(wide.value, like.dtype) == wide.value:
            return scalar.cast(wide, like.dtype)
    return None


def _compared_narrowly(node: Scalar, sizes: SizeClass) -> Scalar | None:
    """Compare positions in 32 bits with a value that is clamped once for many, such as a label."""
    if not (isinstance(node, Apply) and node.function in ("eq", "ne", "lt", "le", "gt", "ge")):
        return None
    for position, other in (node.operands, node.operands[::-1]):
        axis = position.index if isinstance(position, Position) and not position.operands else None
        if (
            isinstance(axis, Axis)
            and axis not in other.axes
            and sizes.at_most(axis.extent, NARROW_LIMIT)
        ):
            clamped = scalar.apply("minimum", scalar.apply("maximum", other, -1), NARROW_LIMIT)
            narrow = (
                scalar.cast(x if x is position else clamped, torch.int32) for x in node.operands
            )
            return scalar.compare(node.function, *narrow)
    return None
