"""Spreads a long scan over blocks: total each chunk, scan the totals, then scan each chunk."""

from __future__ import annotations

from fusewright.ir import scalar
from fusewright.ir.layout import flatten
from fusewright.ir.scalar import Checked, Load, Scalar, Scan
from fusewright.ir.symbolic import Axis, Int, ceil_divide, extent_of
from fusewright.kernel.form import Part, Store, store
from fusewright.schedule.partials import Allocate


def chunk_scan(part: Part, length: int, allocate: Allocate) -> list[Part]:
    """Three parts to run in order. The part's one scan runs along a single axis."""
    (scan,) = part.find(Scan)
    (along,) = scan.over
    chunk, within = Axis(f"{along}c", ceil_divide(along.extent, length)), Axis(f"{along}w", length)
    axes = tuple(x for axis in part.axes for x in ((chunk, within) if axis is along else (axis,)))
    outer = tuple(axis for axis in axes if axis is not within)
    inside = scalar.negative(chunk * length + within - along.extent)
    (neutral,) = (scalar.constant(x, scan.dtype) for x in scan.combiner.identity(scan.dtype))

    def masked(node: Scalar) -> Scalar | None:
        if isinstance(node, Scan):
            return Scan(scan.combiner, scalar.where(inside, node.operands[0], neutral), within)
        if not isinstance(node, Load | Store | Checked) or within not in node.axes:
            return None
        operands, mask = list(node.operands), 0 if isinstance(node, Load) else 1
        operands[mask] = scalar.all_of(operands[mask], inside)
        return node.rebuild(operands, lambda index: index)

    chunked = part.rewritten(masked, axes=axes, replacements={along: chunk * length + within})
    (local,) = chunked.find(Scan)
    totals, running = (allocate(scan.dtype, extent_of(outer)) for _ in range(2))

    def place(number: Int) -> Int:
        return flatten([number if x is chunk else x for x in outer], [x.extent for x in outer])

    (total,) = scalar.reduced(scan.combiner, local.operands, [within])
    scanned = Scan(scan.combiner, scalar.load(totals, place(chunk)), chunk)
    follows = scalar.negative(-chunk)
    before = scalar.where(follows, Load(running, place(chunk - 1), follows, ()), neutral)
    (result,) = scan.combiner.merge((before,), (local,))
    return [
        Part(axes, (store(totals, place(chunk), total, outer),)),
        Part(outer, (store(running, place(chunk), scanned, outer),)),
        chunked.rewritten(known={local: result}),
    ]
