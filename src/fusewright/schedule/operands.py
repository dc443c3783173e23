"""Copies the operands of a tiled product that a call has placed off a 16-byte boundary."""

from __future__ import annotations

from fusewright.ir import scalar
from fusewright.ir.scalar import Load, Scalar
from fusewright.ir.symbolic import Axis
from fusewright.kernel.form import Part, redirected, store
from fusewright.kernel.sizes import SizeClass
from fusewright.kernel.tiled_products import ALIGNMENT, TiledProduct
from fusewright.schedule.partials import Allocate


def align_operands(
    product: TiledProduct, sizes: SizeClass, allocate: Allocate
) -> list[Part] | None:
    """The copies, then the product of the copies. None if all operands are aligned."""
    buffers = dict.fromkeys(operand.load.buffer for operand in product.operands)
    skewed = (x for x in buffers if sizes.skew(x, ALIGNMENT * x.dtype.itemsize))
    copies = {buffer: allocate(buffer.dtype, buffer.size) for buffer in skewed}
    parts = []
    for buffer, copy in copies.items():
        element = Axis("i0", buffer.size)
        parts.append(
            Part((element,), (store(copy, element, scalar.load(buffer, element), [element]),))
        )

    def from_copy(node: Scalar) -> Scalar | None:
        is_copied = isinstance(node, Load) and node.buffer in copies
        return (
            redirected(node, copies[node.buffer]) if isinstance(node, Load) and is_copied else None
        )

    return [*parts, product.part.rewritten(from_copy)] if copies else None
