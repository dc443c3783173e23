"""Gives a scatter loops of its own where those of its part would add its terms several times."""

from __future__ import annotations

from fusewright.kernel.canonical import simplify_axes
from fusewright.kernel.form import Part


def separate_repeated_scatters(part: Part) -> list[Part]:
    """Parts to run in order, or none if this one is right as it is.

    A store for each row is written once because a reduction along the row ends there. That
    reduction may have been folded away, or finished by an earlier launch. The store is then
    written all along the row, which is harmless unless it accumulates.
    """
    whole = frozenset(part.axes)
    written_once = {whole, *(whole - reduction.over for reduction in part.reductions)}
    repeated = [x for x in part.stores if x.combiner and x.axes not in written_once]
    if not repeated:
        return []
    # The others go last, since they may overwrite what the scatters read.
    groups = [*([x] for x in repeated), [x for x in part.stores if x not in repeated]]
    return [simplify_axes(part.keeping(stores)) for stores in groups if stores]
