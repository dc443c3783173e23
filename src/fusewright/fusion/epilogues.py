"""Joins tiled products with the elementwise work that reads them, and with gathers before them.

All work is rewritten over the product's own axes, so that its operands stay plain matrices.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence

from fusewright.fusion.products import unrolled
from fusewright.fusion.unify import solved
from fusewright.ir import scalar
from fusewright.ir.scalar import TRUE, Buffer, Load, Reduce, Scalar, Scan
from fusewright.ir.symbolic import Axis, Int, Symbol, extent_of, known_divisor
from fusewright.kernel.form import Part, Store
from fusewright.kernel.tiled_products import TiledProduct


def divisions(readers: Sequence[Part]) -> Iterator[tuple[Sequence[Part], Sequence[Part]]]:
    """Ways to divide the readers of a product into epilogues and work that follows them."""
    yield readers, []
    if any(x.reductions for x in readers):
        early, late = zip(*map(_before_reductions, readers), strict=True)
        yield early, [x for x in late if x.stores]


def _before_reductions(reader: Part) -> tuple[Part, Part]:
    """The elementwise stores, and the rest, which then loads what those have stored."""
    whole, late = frozenset(reader.axes), scalar.dependents(reader.nodes, reader.reductions)
    early = [x for x in reader.stores if x not in late and x.axes == whole and not x.combiner]
    plain = (x for x in early if x.operands[1:] == (TRUE,) and x.value.axes == whole)
    loads = {x.value: scalar.load(x.buffer, x.index) for x in plain}
    rest = reader.keeping(x for x in reader.stores if x not in early)
    return Part(reader.axes, tuple(early)), rest.rewritten(known=loads)


def side_by_side(first: Part, second: Part) -> Part | None:
    """Two products of the same sizes, over the same axes."""
    if first.axes != second.axes:
        return None
    return Part(first.axes, (*first.stores, *second.stores))


def in_halves(part: Part) -> Part | None:
    """A product as two, one for each half of its columns, as a gate reads them."""
    product = TiledProduct.of(part)
    if product is None or len(part.stores) > 1 or known_divisor(product.column.extent) % 2:
        return None
    half = Axis(f"{product.column}h", product.column.extent // 2)
    low, high = (part.rewritten(replacements={product.column: half + x}) for x in (0, half.extent))
    return Part(
        tuple(half if x is product.column else x for x in part.axes), low.stores + high.stores
    )


def with_epilogues(products: Part, readers: Sequence[Part]) -> Part | None:
    """The products' stores, then the readers', if each reads every result exactly once."""
    results = {scalar.load(x.buffer, x.index): x.value for x in products.stores}
    stores, buffers = list(products.stores), {x.buffer for x in products.stores}
    for reader in readers:
        # A concatenation reads under masks, which fall away once each half has a store.
        places = ((x, place) for x in unrolled(reader) if (place := _place_of(x, products.stores)))
        moved = (x.rewritten(replacements=place) for x, place in places)
        placed = next((x for x in moved if set(reads_of(x, buffers)) <= results.keys()), None)
        if placed is None:
            return None
        stores += placed.rewritten(known=results).stores
    return Part(products.axes, tuple(stores))


def _place_of(reader: Part, results: Sequence[Store]) -> dict[Symbol, Int] | None:
    """The reader's axes at the element that reads the first of `results`."""
    buffer = next((x.buffer for x in results if reads_of(reader, {x.buffer})), results[0].buffer)
    own, reads = [x for x in results if x.buffer == buffer], reads_of(reader, {buffer})
    if len(reads) != len(own):
        return None
    for read in reads:
        # The reads of two halves are dense together, with one more axis that chooses the half.
        half = Axis("half", len(own))
        index = read.index + half * (own[-1].index - own[0].index)
        place = solved([*reader.axes, *[half] * (len(own) - 1)], index, own[0].index)
        if place is not None and _count(place) == len(own) * _count(own[0].axes):
            return place if place.keys() >= set(reader.axes) else None
    return None


def _count(axes: Iterable[Symbol]) -> Int:
    return extent_of(x for x in axes if isinstance(x, Axis))


def is_elementwise(product: TiledProduct) -> bool:
    """Whether the epilogue has no reduction but sums over all rows, which a later launch ends."""
    part, totals = product.part, product.column_sums
    if any(
        x not in (*product.sums, *totals) for x in product.epilogue if isinstance(x, Reduce | Scan)
    ):
        return False
    late = scalar.dependents(part.nodes, totals)
    whole = {product.row, product.column, *product.batch}
    fits = (x.axes == ({product.column} if x in late else whole) for x in part.stores)
    is_flat = all(x.operands[0] not in late for x in totals)
    is_simple = not (totals and (product.batch or product.groups))
    return all(fits) and is_flat and is_simple and not any(x.combiner for x in part.stores)


def with_gather(product: Part, gather: Store) -> Part | None:
    """`product` with operands that come from where `gather` would have copied them."""
    values: dict[Scalar, Scalar] = {}
    for load in reads_of(product, {gather.buffer}):
        place = solved(gather.axes, gather.index, load.index)
        if place is None or load.operands != (TRUE,):
            return None
        values[load] = scalar.transform([gather.value], replacements=place)[gather.value]
    return product.rewritten(known=values)


def reads_of(part: Part, buffers: Container[Buffer]) -> list[Load]:
    return [load for load in part.find(Load) if load.buffer in buffers]
