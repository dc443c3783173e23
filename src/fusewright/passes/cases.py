"""An element of a value that is computed from indices alone, as a list of cases.

A case gives the inequalities under which it applies, and the element there: a number, or an integer
expression. The ops' own lowerings say what they compute, so no op is named here but the scan.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from fusewright import ops
from fusewright.ir import dtypes, scalar
from fusewright.ir.graph import Value
from fusewright.ir.inequalities import are_contradictory
from fusewright.ir.layout import Index, flatten
from fusewright.ir.scalar import TRUE, Apply, Buffer, Scalar
from fusewright.ir.symbolic import Axis, Int, Sym, bounds, terms_of
from fusewright.ir.target import Target

MOST_STEPS = 2000

Region: TypeAlias = tuple[Int, ...]
"""Where each of these is at most zero."""
Case: TypeAlias = tuple[Region, Any]

_ARITHMETIC: dict[str, Callable[..., Int]] = {
    name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")
}
_SIGNS = {"lt": (-1,), "le": (-1, 0), "eq": (0,), "ne": (-1, 1), "ge": (0, 1), "gt": (1,)}
"""The signs of the operands' difference for which each comparison holds."""


class Unknown(Exception):
    """The element depends on data, or on arithmetic that is beyond the cases."""


def axes_over(shape: Sequence[Int]) -> Index:
    return tuple(0 if size == 1 else Axis(f"d{dim}", size) for dim, size in enumerate(shape))


def cases_of(value: Value, index: Index) -> list[Case]:
    """They cover every place of the axes in `index`. Raises `Unknown`."""
    return list(_CaseSplitter().cases(element_of(value, index), ()))


def element_of(value: Value, index: Index) -> Scalar:
    """That of an input is a load at its row-major position. Raises `Unknown`."""
    op = value.node.op
    if isinstance(op, ops.Input):
        return scalar.load(Buffer(op.label, value.dtype, 0), flatten(index, value.shape))
    if isinstance(op, ops.Cumulative) and op.kind == "sum":
        (x,) = value.node.operands
        if all(term == 0 for _, term in cases_of(x, axes_over(x.shape))):
            return scalar.constant(0, value.dtype)
    if not isinstance(op, ops.Map):
        raise Unknown
    return op.lower(_Site(value.node.operands, index))


@dataclass(frozen=True)
class _Site:
    """Implements `ops.Site`."""

    operands: tuple[Value, ...]
    index: Index
    mask: Scalar = TRUE
    target: Target = Target()  # noqa: RUF009 - It is frozen.

    def read(self, operand: Value, index: Index, mask: Scalar = TRUE) -> Scalar:
        return element_of(operand, index)

    def axes(self, shape: Sequence[Int]) -> Index:
        raise Unknown

    def lookup(self, value: Scalar, extent: Int, mask: Scalar = TRUE) -> Int:
        """An index that might be out of range must stay in the graph, and raise its error."""
        place, *others = {place for _, place in _CaseSplitter().cases(value, ())}
        if others or not (are_contradictory([place + 1]) and are_contradictory([extent - place])):
            raise Unknown
        return place  # type: ignore[no-any-return]

    def position(self, index: Int) -> Scalar:
        return scalar.position(index)

    def less(self, left: Int, right: Int) -> Scalar:
        return scalar.negative(left - right)


class _CaseSplitter:
    def __init__(self) -> None:
        self._steps = 0

    def cases(self, node: Scalar, region: Region) -> Iterator[Case]:
        self._steps += 1
        if self._steps > MOST_STEPS:
            raise Unknown
        match node:
            case scalar.Constant():
                yield region, node.value
            case scalar.Position():
                yield region, node.index
            case scalar.Negative():
                yield from ((part, sign < 0) for part, sign in _by_sign(node.index, region))
            case Apply("where", [condition, chosen, otherwise]):
                for part, holds in self.cases(condition, region):
                    yield from self.cases(chosen if holds else otherwise, part)
            case Apply():
                for part, operands in self._all_cases(node.operands, region):
                    yield from _applied(node, operands, part)
            case _:
                raise Unknown

    def _all_cases(self, nodes: Sequence[Scalar], region: Region) -> Iterator[Case]:
        if not nodes:
            yield region, ()
        for part, first in self.cases(nodes[0], region) if nodes else ():
            for inner, rest in self._all_cases(nodes[1:], part):
                yield inner, (first, *rest)


def _applied(node: Apply, operands: Sequence[Any], region: Region) -> Iterator[Case]:
    name, first = node.function, operands[0]
    if not any(isinstance(x, Sym) for x in operands):
        yield region, _folded(node, operands)
    elif name in _SIGNS:
        parts = _by_sign(first - operands[1], region)
        yield from ((part, sign in _SIGNS[name]) for part, sign in parts)
    elif name == "cast" and node.dtype is torch.bool:
        yield from ((part, sign != 0) for part, sign in _by_sign(first, region))
    elif node.dtype in dtypes.INTEGERS and (name in _ARITHMETIC or name == "cast"):
        result = first if name == "cast" else _ARITHMETIC[name](*operands)
        low, high = bounds(result)
        fits = dtypes.lowest(node.dtype) <= low and high <= dtypes.highest(node.dtype)
        # A size has no upper bound, yet sums of sizes do not wrap around in 64 bits.
        if not (fits or (node.dtype is torch.int64 and _is_moderate(result))):
            raise Unknown
        yield region, result
    else:
        raise Unknown


def _is_moderate(value: Int) -> bool:
    terms = terms_of(value).items()
    return all(len(monomial) <= 1 and abs(weight) < 1 << 20 for monomial, weight in terms)


def _folded(node: Apply, operands: Sequence[Any]) -> Any:
    if node.function == "cast":
        return dtypes.convert(operands[0], node.dtype)
    if (function := ops.FUNCTIONS.get(node.function)) is None or function.divides:
        raise Unknown
    pairs = zip(operands, node.operands, strict=True)
    return function.reference(*(torch.tensor(x, dtype=like.dtype) for x, like in pairs)).item()


def _by_sign(value: Int, region: Region) -> Iterator[tuple[Region, int]]:
    """The parts of `region` in which `value` is negative, zero and positive, unless empty."""
    for sign, added in ((-1, (value + 1,)), (0, (value, -value)), (1, (1 - value,))):
        if not are_contradictory(part := (*region, *added)):
            yield part, sign
