"""The schedule of a pass of attention, which follows from the widths of its heads."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from fusewright.ir.rounding import round_up
from fusewright.ir.scalar import Scalar
from fusewright.ir.symbolic import hint
from fusewright.kernel.attention import AttentionPass, TileRole
from fusewright.loops.warpgroups import GROUP_ROWS, LINE
from fusewright.ops.tiled_attention import TILE
from fusewright.schedule.nest import WARP_ROWS

CONSUMERS = TILE // GROUP_ROWS
FRAGMENT_REGISTERS = 192
"""What a thread can give to sums, scores and weights. The rest hold indices and statistics."""
FEWEST_REGISTERS, AMPLE_REGISTERS = 24, 40
"""For the producer. They leave each consumer 240 or 232."""
MOST_STAGES = 4
RESERVED_BYTES = CONSUMERS * 4 * WARP_ROWS * LINE * 2 + 2048
"""Scratch for the results on their way out, and for barriers and notes."""


class Order(Enum):
    """How a consumer issues the scores of one step, and the sums of the step before."""

    OVERLAPPED = "overlapped"
    """The scores first. It works on them while the sums are still running."""
    CHAINED = "chained"
    """The sums first, and the scores straight after them."""
    DRAINED = "drained"
    """As before, but the last product waits for the sums, and takes their weights' registers."""


@dataclass(frozen=True)
class AttentionSchedule:
    columns: int
    """Of scores, in one step."""
    stages: int
    """For each tensor that is streamed."""
    held_stages: int
    order: Order
    producer_registers: int

    def __str__(self) -> str:
        return (
            f"# attention in steps of {TILE} x {self.columns} scores, {self.order.value}; "
            f"{self.stages} stages, {self.held_stages} for rows"
        )


def padded_width(attention: AttentionPass, node: Scalar) -> int:
    return round_up(hint(attention.width_of(node).extent), LINE)


def choose_schedule(attention: AttentionPass, scratch_bytes: float) -> AttentionSchedule:
    """The widest steps that fit, since each step has a fixed cost and reads its rows again."""
    products, sums = len(attention.find(TileRole.PRODUCT)), attention.find(TileRole.SUM)
    has_terms = bool(attention.find(TileRole.TERM) or attention.find(TileRole.TERM_SUM))
    for_sums = sum(padded_width(attention, x.operands[0]) // 2 for x in sums)
    held = sum(padded_width(attention, x) for x in attention.held) * TILE * 2
    line = sum(padded_width(attention, x) for x in attention.streamed) * 2
    vectors = sum(x.dtype.itemsize for x in attention.column_vectors)

    def has_room(columns: int, stages: int, held_stages: int = 1) -> bool:
        streamed = columns * (stages * line + (stages + 1) * vectors)
        return RESERVED_BYTES + held_stages * held + streamed <= scratch_bytes

    def has_registers(columns: int) -> bool:
        return for_sums + (products + has_terms) * columns // 2 <= FRAGMENT_REGISTERS

    columns = next(x for x in (TILE, TILE // 2, TILE // 4) if has_registers(x) and has_room(x, 2))
    stages = max(x for x in range(2, MOST_STAGES + 1) if has_room(columns, x))
    held_stages = 2 if has_room(columns, stages, 2) else 1
    with_weights = for_sums + products * columns // 2 + len(sums) * columns // 4
    if with_weights > FRAGMENT_REGISTERS:
        return AttentionSchedule(columns, stages, held_stages, Order.DRAINED, FEWEST_REGISTERS)
    # A backward pass reads the same tiles twice, so overlapped steps would hold two stages.
    order = Order.CHAINED if products > 1 and stages < 3 else Order.OVERLAPPED
    return AttentionSchedule(columns, stages, held_stages, order, AMPLE_REGISTERS)
