"""A part that computes attention in tiles: one pass over the scores, with sums along their rows.

The rows are queries, or keys where the gradients of keys and values are summed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

import torch

from fusewright.ir.scalar import Load, Scalar, State
from fusewright.ir.symbolic import Axis, Int
from fusewright.kernel.form import Part, Store


class TileRole(Enum):
    """Where two operands come as `full, partial`, the first serves in tiles that hide nothing."""

    MATRIX = auto()
    """Of `load, token, width`: an operand of products. Its load alone may lack those two axes."""
    PRODUCT = auto()
    """Of `left, right`: the dot product of a row's vector and a column's."""
    VECTOR = auto()
    """Its operand, which varies along only one side of a tile and is read ahead of the scores."""
    IS_FULL = auto()
    """Whether the lists that are its operands name this tile as full."""
    IS_IN_RANGE = auto()
    """Whether the column at its operand exists. In the last tile of a row, some may not."""
    PEAK = auto()
    """Of `full, partial, rate`: the highest score of a row."""
    TOTAL = auto()
    """Of a peak: a row's sum of the weights `exp2((score - peak) * rate)`."""
    SUM = auto()
    """Of `right, full, partial`: a row's sum of the columns' vectors times these weights.
    Of `right, peak`: the same with the weights of `TOTAL`.
    The product of queries and keys comes last, since a score function need not use it."""
    TERM = auto()
    """Of `full, partial`: a value for each score. What lies in an empty tile is zero."""
    TERM_SUM = auto()
    """Of `full, partial`: a row's sum of such values."""


class TileValue(Scalar):
    """A value that comes from the loop over tiles, and not from the arithmetic on one element."""

    def __init__(self, role: TileRole, dtype: torch.dtype, operands: State) -> None:
        self._describe(dtype, operands)
        self.role = role

    def rebuild(self, operands: Sequence[Scalar], index: Callable[[Int], Int]) -> Scalar:
        return TileValue(self.role, self.dtype, tuple(operands))


class Axes(NamedTuple):
    """The axes of the part, in order. Those of extent 1 are kept."""

    batch: Axis
    head: Axis
    key_head: Axis
    query: Axis
    key: Axis
    width: Axis
    value_width: Axis
    tile: Axis
    """The row of tiles whose lists are read."""
    partial_entry: Axis
    full_entry: Axis


@dataclass(frozen=True)
class AttentionPass:
    part: Part

    def find(self, role: TileRole) -> list[TileValue]:
        return [node for node in self.part.find(TileValue) if node.role is role]

    @cached_property
    def axes(self) -> Axes:
        return Axes(*self.part.axes)

    @cached_property
    def is_transposed(self) -> bool:
        """Whether the rows are keys."""
        return self.axes.key in self.part.stores[0].axes

    @property
    def row(self) -> Axis:
        return self.axes.key if self.is_transposed else self.axes.query

    @property
    def column(self) -> Axis:
        return self.axes.query if self.is_transposed else self.axes.key

    @property
    def row_head(self) -> Axis:
        return self.axes.key_head if self.is_transposed else self.axes.head

    @property
    def group(self) -> Int:
        """The query heads that share a key head."""
        return self.axes.head.extent // self.axes.key_head.extent

    @cached_property
    def held(self) -> list[Scalar]:
        """The tensors of which a row of tiles needs one tile."""
        return [x.operands[0] for x in self.find(TileRole.PRODUCT)]

    @cached_property
    def streamed(self) -> list[Scalar]:
        """The tensors of which it needs a tile at each step."""
        factors = [x.operands[1] for x in self.find(TileRole.PRODUCT)]
        return list(dict.fromkeys([*factors, *(x.operands[0] for x in self.find(TileRole.SUM))]))

    @cached_property
    def lists(self) -> list[Scalar]:
        return [x for node in self.find(TileRole.IS_FULL) for x in node.operands]

    @cached_property
    def row_vectors(self) -> list[TileValue]:
        """Those that stay the same along a whole row of tiles."""
        return [x for x in self.find(TileRole.VECTOR) if self.moving.isdisjoint(x.axes)]

    @cached_property
    def column_vectors(self) -> list[TileValue]:
        return [x for x in self.find(TileRole.VECTOR) if x not in self.row_vectors]

    @property
    def moving(self) -> set[Axis]:
        """The axes that change from one step to the next."""
        changes_head = self.is_transposed and self.group != 1
        return {self.column, self.axes.head} if changes_head else {self.column}

    @cached_property
    def term_stores(self) -> list[Store]:
        return [store for store in self.part.stores if store.value in self.find(TileRole.TERM)]

    def width_of(self, node: Scalar) -> Axis:
        """The axis along the vectors of a matrix or a store."""
        return self.axes.value_width if self.axes.value_width in node.axes else self.axes.width


def is_attention(part: Part) -> bool:
    return bool(part.find(TileValue))


def load_of(matrix: Scalar) -> Load:
    load = matrix.operands[0]
    assert isinstance(load, Load)
    return load
