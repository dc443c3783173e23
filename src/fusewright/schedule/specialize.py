"""What a size class says about a part before it is scheduled: emptiness, multiples, index width."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from fusewright.ir import scalar
from fusewright.ir.scalar import Buffer, Component, Reduce, Scalar
from fusewright.ir.symbolic import (
    Atom,
    Axis,
    Compound,
    FloorDiv,
    Int,
    Max,
    Symbol,
    compounds,
    known_divisor,
    product,
    substitute,
    symbols,
    terms_of,
    total,
)
from fusewright.kernel.form import Part, fastest_axis, integers_in, stride
from fusewright.kernel.sizes import SizeClass
from fusewright.schedule.nest import LoopNest

NARROW_LIMIT = 1 << 30
"""Half of what int32 holds: masked tails and split loops run somewhat past an extent."""


def specialize(part: Part, sizes: SizeClass, vector_bytes: int) -> Part:
    part = _without_empty_work(part, sizes)
    if not part.stores or not part.symbols:
        return part
    lanes = max(vector_bytes // min(max(access.dtype.itemsize, 2) for access in part.accesses), 1)
    multiples: dict[Symbol, Int] = {}
    for value in _wanted_aligned(part):
        for size in sorted(symbols(value) & part.symbols, key=str):
            if size not in multiples and known_divisor(substitute(value, multiples)) % lanes:
                halved = any(size in atom.symbols for atom in compounds(value))
                multiple = sizes.as_multiple(size, lanes * 2 if halved else lanes)
                multiples[size] = size if multiple is None else multiple
    return part.with_sizes(multiples)


def index_dtype(
    nests: Sequence[LoopNest], workspaces: Sequence[Buffer], sizes: SizeClass
) -> torch.dtype:
    integers: set[Int] = set()
    for nest in nests:
        # A ragged axis has loops of its own. Any others may have been merged into one.
        apart = {ragged.axis for ragged, _ in nest.stopped.values()}
        if nest.pipeline is not None:  # Tiles count their depth and their groups apart too.
            apart = {axis for reduction in nest.part.reductions for axis in reduction.over}
        integers.add(product(axis.extent for axis in nest.part.axes if axis not in apart))
        integers.update(axis.extent for axis in apart)
    integers |= {workspace.size for workspace in workspaces}
    return narrowest_index([nest.part for nest in nests], integers, sizes)


def narrowest_index(parts: Sequence[Part], others: Iterable[Int], sizes: SizeClass) -> torch.dtype:
    """A dtype that holds all the indices of `parts`, and these other integers."""
    integers = {value for part in parts for node in part.nodes for value in integers_in(node)}
    integers.update(others)
    integers |= {atom.left for value in integers for atom in compounds(value)}
    magnitudes = sorted({_magnitude(value) for value in integers}, key=str)
    fits = all(sizes.at_most(magnitude, NARROW_LIMIT) for magnitude in magnitudes)
    return torch.int32 if fits else torch.int64


def _without_empty_work(part: Part, sizes: SizeClass) -> Part:
    empty = {axis for axis in part.axes if sizes.at_most(axis.extent, 0)}
    if not empty:
        return part

    def rule(node: Scalar) -> Scalar | None:
        state = node.operands[0] if isinstance(node, Component) else None
        if isinstance(node, Component) and isinstance(state, Reduce) and state.over & empty:
            identity = state.combiner.identity(*(operand.dtype for operand in state.operands))
            return scalar.constant(identity[node.position], node.dtype)
        return None

    part = part.rewritten(rule)
    return part.keeping(store for store in part.stores if not store.axes & empty)


def _wanted_aligned(part: Part) -> list[Int]:
    """The extents and strides that decide whether consecutive elements form whole vectors."""
    wanted: dict[Int, None] = {}
    for access in part.accesses:
        along = fastest_axis(access)
        if along is not None and stride(access, along) == 1:
            wanted[along.extent] = None
            steps = (stride(access, axis) for axis in part.axes if axis is not along)
            wanted |= dict.fromkeys(step for step in steps if step is not None)
            wanted[substitute(access.index, dict.fromkeys(part.axes, 0))] = None
    return list(wanted)


def _magnitude(value: Int) -> Int:
    """An upper bound on `abs(value)` in terms of sizes alone."""

    def of_atom(atom: Atom) -> Int:
        if isinstance(atom, Axis):
            return _magnitude(atom.extent - 1 if isinstance(atom.extent, int) else atom.extent)
        if isinstance(atom, Compound):
            left, right = _magnitude(atom.left), _magnitude(atom.right)
            if isinstance(atom, FloorDiv):
                return left // right + 1 if right == atom.right else left
            return left + right
        return atom if atom.bounds[0] >= 0 else Max(atom, -atom)

    return total(product(map(of_atom, atoms)) * abs(c) for atoms, c in terms_of(value).items())
