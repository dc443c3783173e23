"""Brings parts and kernels into a canonical form, so that equal layers compile once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import permutations

from fusewright.ir.scalar import Buffer, Load, Lookup, Scalar
from fusewright.ir.symbolic import Axis, Int, Symbol, coefficient, hint, substitute, symbols
from fusewright.kernel.form import (
    Access,
    Kernel,
    Part,
    Store,
    integers_in,
    redirected,
    stride,
    typical_bytes,
)


def simplify_axes(part: Part) -> Part:
    """Order the axes as memory does, join those that always move together, and number them."""
    integers = list({value for node in part.nodes for value in integers_in(node)})
    sets = list(
        {store.axes for store in part.stores} | {reduction.over for reduction in part.reductions}
    )
    runs = {axis: [axis] for axis in _in_memory_order(part)}
    while (pair := _joinable(list(runs), integers, sets)) is not None:
        outer, inner = pair
        joined = Axis(inner.name, outer.extent * inner.extent)
        integers = [substitute(value, {outer: 0, inner: joined}) for value in integers]
        sets = [axes - {outer, inner} | {joined} if inner in axes else axes for axes in sets]
        run = runs.pop(outer) + runs[inner]
        runs = dict((joined, run) if axis is inner else (axis, runs[axis]) for axis in runs)
    replacements: dict[Symbol, Int] = {}
    axes = [Axis(f"i{number}", axis.extent) for number, axis in enumerate(runs)]
    for axis, run in zip(axes, runs.values(), strict=True):
        replacements |= dict.fromkeys(run[:-1], 0) | {run[-1]: axis}
    return part.rewritten(axes=axes, replacements=replacements)


def canonical_kernel(
    parts: Sequence[Part], aliases: Mapping[Buffer, Buffer]
) -> tuple[Kernel, list[Buffer]]:
    """The kernel with its buffers numbered, and the buffer that each number stands for.

    `aliases` sends a buffer to the one whose memory it takes over.
    """
    numbered: dict[Buffer, Buffer] = {}

    def rename(node: Scalar) -> Scalar | None:
        if not isinstance(node, Load | Store):
            return None
        owner = aliases.get(node.buffer, node.buffer)
        if owner not in numbered:
            numbered[owner] = Buffer(f"b{len(numbered)}", owner.dtype, owner.size, owner.memory)
        return redirected(node, numbered[owner])

    renamed = tuple(part.rewritten(rename) for part in parts)
    return Kernel(renamed, tuple(numbered.values())), list(numbered)


def canonical_sizes(kernel: Kernel) -> tuple[Kernel, dict[Symbol, Symbol]]:
    """The kernel with its size symbols numbered, and the symbol that each number stands for.

    Each layer of a decoder has its own symbol for the length of its cache.
    """
    integers = (x for part in kernel.parts for node in part.nodes for x in integers_in(node))
    lookups = {s for x in integers for s in symbols(x) if isinstance(s, Lookup)}
    extents = [*(x.extent for x in lookups), *(buffer.size for buffer in kernel.buffers)]
    found = set(kernel.symbols).union(*map(symbols, extents))
    if not found:
        return kernel, {}
    # A graph numbers its symbols as it meets them, so equal layers have theirs in the same order.
    ordered = sorted(found, key=lambda size: (len(size.name), size.name))
    renamed = {size: Symbol(f"s{i}", *size.bounds, size.hint) for i, size in enumerate(ordered)}
    replacements = renamed | {x: Lookup(x.position, substitute(x.extent, renamed)) for x in lookups}
    buffers = {
        b: Buffer(b.name, b.dtype, substitute(b.size, renamed), b.memory) for b in kernel.buffers
    }

    def resize(node: Scalar) -> Scalar | None:
        return redirected(node, buffers[node.buffer]) if isinstance(node, Load | Store) else None

    parts = tuple(part.with_sizes(replacements).rewritten(resize) for part in kernel.parts)
    resized = Kernel(parts, tuple(buffers.values()), frozenset(buffers[b] for b in kernel.settled))
    return resized, {new: old for old, new in renamed.items()}


def _in_memory_order(part: Part) -> list[Axis]:
    """By falling stride in the largest access. A store wins a tie, unless there is a reduction."""
    preferred = Load if part.reductions else Store
    ranked = sorted(
        part.accesses, key=lambda a: (-len(a.axes), not isinstance(a, preferred), -typical_bytes(a))
    )

    def step(axis: Axis) -> float:
        steps = (s for access in ranked[:1] for s in _steps(access, axis))
        return min((abs(hint(s)) for s in steps if s is not None and s != 0), default=float("inf"))

    return sorted(part.axes, key=lambda axis: -step(axis))


def _steps(access: Access, axis: Axis) -> list[Int | None]:
    """An axis that only leads to an index, as in `x[:, index]`, moves as the indexed dim does."""
    through = [
        coefficient(access.index, symbol)
        for symbol in symbols(access.index)
        if isinstance(symbol, Lookup) and axis in access.lookups[symbol.position].axes
    ]
    # An index tensor with as many dims as the data says nothing about their order.
    is_everywhere = any(lookup.axes == access.axes for lookup in access.lookups)
    return [stride(access, axis), *([] if is_everywhere else through)]


def _joinable(
    axes: Sequence[Axis], integers: Sequence[Int], sets: Sequence[frozenset[Axis]]
) -> tuple[Axis, Axis] | None:
    for outer, inner in permutations(axes, 2):
        if all((outer in axes) == (inner in axes) for axes in sets) and all(
            _moves_together(value, outer, inner) for value in integers
        ):
            return outer, inner
    return None


def _moves_together(value: Int, outer: Axis, inner: Axis) -> bool:
    """Whether `value` depends on the two axes only through `outer * inner.extent + inner`."""
    if outer not in symbols(value) and inner not in symbols(value):
        return True
    steps = coefficient(value, outer), coefficient(value, inner)
    if steps[0] is not None and steps[1] is not None:
        return steps[0] == steps[1] * inner.extent
    joined = Axis("joined", outer.extent * inner.extent)
    through = substitute(value, {outer: 0, inner: joined})
    return substitute(through, {joined: outer * inner.extent + inner}) == value
