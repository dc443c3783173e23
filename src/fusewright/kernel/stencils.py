"""Recognises a part whose neighbouring elements read many of the same elements, as windows do."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

from fusewright.ir.scalar import Buffer, Load, Negative, walk
from fusewright.ir.symbolic import Axis, hint, substitute
from fusewright.kernel.form import Part, fastest_axis, stride

FEWEST_TAPS = 3
HEAVY_TAPS = 9
"""From this many on, sharing reads between neighbours matters more than a trip through memory."""


@dataclass(frozen=True)
class Taps:
    """The reads of the buffer that a part reads at the most places."""

    loads: tuple[Load, ...]
    sliding: tuple[Axis, ...]
    """The axes along which neighbours share some of them, outermost first."""

    @staticmethod
    def of(part: Part) -> Taps | None:
        groups: dict[Buffer, list[Load]] = defaultdict(list)
        for load in part.find(Load):
            groups[load.buffer] += [load] if not load.lookups else []
        wide = (x for x in groups.values() if len(x) >= FEWEST_TAPS)
        loads = max(wide, key=lambda x: (len(x[0].axes), len(x)), default=[])
        sliding = tuple(axis for axis in part.axes if loads and _shares(loads, axis))
        return Taps(tuple(loads), sliding) if sliding else None

    @property
    def is_heavy(self) -> bool:
        return len(self.loads) >= HEAVY_TAPS

    def in_memory_order(self, part: Part) -> list[Axis]:
        """By how far the taps move, even where a division makes that uneven. Outermost first."""

        def step(axis: Axis) -> float:
            index = self.loads[0].index
            return (
                abs(hint(substitute(index, {axis: 8}) - substitute(index, {axis: 0}))) or math.inf
            )

        return sorted(part.axes, key=lambda axis: -step(axis))

    def is_transposed(self, part: Part) -> bool:
        """Whether a result has another axis innermost than the taps have."""
        inner = self.in_memory_order(part)[-1]
        return any(stride(x, inner) != 1 and fastest_axis(x) is not inner for x in part.stores)


def _shares(loads: list[Load], axis: Axis) -> bool:
    """Whether neighbours along `axis` read some of the same elements.

    Two reads count as the same only under the same conditions on the other axes. A rotary embedding
    reads each half under opposite conditions, and so shares nothing.
    """
    if axis not in loads[0].axes:
        return False
    reads = {
        (
            x.index,
            frozenset(n for n in walk([x.mask]) if isinstance(n, Negative) and axis not in n.axes),
        )
        for x in loads
        if axis in x.axes
    }
    places = {(substitute(x, {axis: 4 * axis + step}), on) for step in range(4) for x, on in reads}
    return len(places) < 4 * len(reads)
