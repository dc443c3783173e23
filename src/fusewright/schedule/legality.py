"""The rules that a finished schedule must keep, which no single step can check."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.errors import ScheduleError
from fusewright.ir.layout import position_of
from fusewright.ir.scalar import Reduce, Scan
from fusewright.ir.symbolic import at_most, axes_of, coefficient, substitute
from fusewright.kernel.form import Part
from fusewright.schedule.nest import Loop, LoopNest

_SLOWEST_FIRST = (Loop.SERIAL, Loop.UNROLL, Loop.THREAD, Loop.VECTOR)


def check_nests(part: Part, nests: Sequence[LoopNest]) -> None:
    if {store for nest in nests for store in nest.part.stores} != set(part.stores):
        raise ScheduleError("every store must be in some phase")
    if len({(nest.threads, nest.blocks) for nest in nests}) > 1:
        raise ScheduleError("the phases of a block must have the same threads and grid")
    for nest in nests:
        for reduction in () if nest.fragments or nest.pipeline else nest.part.reductions:
            _check_reduction(nest, reduction)
            if nest.edge is not None:
                _check_peeled_reduction(nest, reduction)
        _check_peeled_ends(nest)


def _check_reduction(nest: LoopNest, reduction: Reduce | Scan) -> None:
    if reduction.over != nest.swept:
        if isinstance(reduction, Scan) or reduction.over & nest.swept:
            swept, over = (sorted(axes, key=str) for axes in (nest.swept, reduction.over))
            raise ScheduleError(f"cannot sweep {swept} for {over}")
        if nest.bound(Loop.VECTOR, swept=False):
            raise ScheduleError("cannot vectorise the rows that a reduction is carried across")
        return
    threads, sharing = nest.bound(Loop.THREAD), nest.bound(Loop.THREAD, swept=True)
    first = threads.index(sharing[0]) if sharing else 0
    if threads[first : first + len(sharing)] != sharing or nest.bound(Loop.CLUSTER, swept=False):
        raise ScheduleError(
            "the threads that share a reduction must be adjacent loops of one cluster"
        )
    if isinstance(reduction, Scan):
        order = [loop for kind in _SLOWEST_FIRST for loop in nest.bound(kind, swept=True)]
        position = position_of(order)
        if substitute(reduction.index, nest.traversal.index) != position:
            raise ScheduleError(
                "a scan's loops must be serial, unrolled, thread, vector, in that order"
            )


def _check_peeled_reduction(nest: LoopNest, reduction: Reduce | Scan) -> None:
    """A thread must keep the same kept elements for as long as it accumulates."""
    kept = [nest.traversal.index[axis] for axis in nest.part.axes if axis not in reduction.over]
    for loop in nest.bound(*(Loop if reduction.over == nest.swept else (Loop.SERIAL, Loop.UNROLL))):
        is_merged = nest.roots[loop] <= reduction.over and loop not in nest.partials
        if isinstance(reduction, Scan) or (is_merged and any(loop in axes_of(x) for x in kept)):
            raise ScheduleError(f"cannot peel: the alignment changes along the reduced {loop}")


def _check_peeled_ends(nest: LoopNest) -> None:
    """The ends of a row go with its first vectors, so one iteration must cover all of those."""
    if (edge := nest.edge) is None:
        return
    number = edge.traversal.index[edge.vectors]
    for loop in (loop for loop in nest.bound(Loop.SERIAL) if loop in axes_of(number)):
        step = coefficient(number, loop)
        if not nest.is_swept(loop) or step is None or not at_most(edge.count, step):
            raise ScheduleError(
                f"cannot peel under the serial loop {loop}",
                hint=f"it must be swept, and each iteration must cover {edge.count} vectors",
            )
