"""Fuses a generated product with the statements around it, by inlining one into the other.

A product moves into its readers, which become its epilogue. A reader may then take several of its
columns at once, as a gate or a rotary embedding does. Cheap work on the rows, and reductions along
them, move into the product as its prologue, which each block computes again for itself.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fusewright.fusion.placement import LibraryNode, Placement, Statement
from fusewright.fusion.unify import Unifier, solved
from fusewright.ir import scalar
from fusewright.ir.scalar import TRUE, Buffer, Load, Reduce, Scalar, Scan
from fusewright.ir.symbolic import Axis, Int, Symbol, at_most, extent_of, total
from fusewright.kernel.costs import cost
from fusewright.kernel.form import Part
from fusewright.kernel.products import Product, factors, has_products

MAX_SUMS = 4
"""In one part. Each takes its own accumulators."""
MAX_PROLOGUE_WORK = 48
MAX_PROLOGUE_READS = 2
"""For each element of a row: the instructions, and the reads that no other row shares."""


def fuse_products(placement: Placement) -> None:
    statements = [x for x in placement.items if isinstance(x, Statement)]
    if any(has_products(x.part) for x in statements):
        placement.items = _Inlining(placement, statements).items()


class _Inlining:
    def __init__(self, placement: Placement, statements: list[Statement]) -> None:
        self._placement, self._statements = placement, statements
        self._current = {x: x for x in statements}
        """What has become of each statement that is still needed."""
        self._readers: dict[Buffer, dict[Statement, None]] = defaultdict(dict)
        for statement in statements:
            self._note_reads(statement)
        calls = [x for x in placement.items if isinstance(x, LibraryNode)]
        values = [*placement.outputs, *placement.mutations.values()]
        values += [value for call in calls for value in call.operands]
        self._kept = {placement.windows[value].buffer for value in values}

    def items(self) -> list[Statement | LibraryNode]:
        for statement in self._statements:
            if has_products(self._current[statement].part):
                self._move_into_readers(statement, is_epilogue=True)
        for statement in reversed(self._statements):
            if statement in self._current and not has_products(self._current[statement].part):
                self._move_into_readers(statement, is_epilogue=False)
        return [
            x if isinstance(x, LibraryNode) else _with_shared_weights(self._current[x])
            for x in self._placement.items
            if isinstance(x, LibraryNode) or x in self._current
        ]

    def _move_into_readers(self, key: Statement, *, is_epilogue: bool) -> None:
        """Into all of them or none, since a result that is stored anyway is cheapest to read."""
        writer = self._current[key]
        stores = {store.buffer: store for store in writer.part.stores}
        keys = list({x: None for b in stores for x in self._readers[b] if x in self._current})
        if not (writer.is_whole and keys and self._kept.isdisjoint(stores)):
            return
        readers = [self._current[x].part for x in keys]
        parts = (_as_epilogues if is_epilogue else _with_prologue)(writer.part, readers)
        if parts is None:
            return
        del self._current[key]
        for reader, part in zip(keys, parts, strict=True):
            old = self._current[reader]
            is_whole = old.is_whole and len(part.stores) == len(old.part.stores)
            nodes = tuple(dict.fromkeys((*old.nodes, *writer.nodes)))
            self._current[reader] = replace(old, part=part, nodes=nodes, is_whole=is_whole)
            self._note_reads(reader)

    def _note_reads(self, key: Statement) -> None:
        for load in self._current[key].loads:
            self._readers[load.buffer][key] = None


def _as_epilogues(writer: Part, readers: Sequence[Part]) -> list[Part] | None:
    """Each reader with the sums in place of its reads, unless some would be computed twice."""
    if (product := Product.of(writer)) is None:
        return None
    parts, computed = [], list[Int]()
    for reader in readers:
        own = Product.of(reader)
        if (reader.reductions and own is None) or any(x.combiner for x in reader.stores):
            return None
        if own is not None and own.depth.extent != product.depth.extent:
            return None
        unmasked = (x for x in unrolled(reader) if all(map(_is_plain, _reads_of(writer, x))))
        if (plain := next(unmasked, None)) is None:
            return None
        reader = plain
        reads, depth = _reads_of(writer, reader), own.depth if own else product.depth
        if own is not None and not set(reads).isdisjoint(scalar.walk(own.sums)):
            return None
        computed.append(len(reads) * extent_of(x for x in reader.axes if x is not depth))
        axes = reader.axes if own else (*reader.axes, depth)
        part = _inlined(writer, Part(axes, reader.stores), depth)
        if part is None or not _is_regular(part, product):
            return None
        parts.append(part)
    return parts if at_most(total(computed), extent_of(writer.stores[0].axes)) else None


def _is_regular(part: Part, before: Product) -> bool:
    """Whether all sums have the same rows and columns, and no weight is read more often."""
    product = Product.of(part)
    return (
        product is not None
        and len(product.sums) <= MAX_SUMS
        and len({tuple(x.axes for x in factors(r)) for r in product.sums}) == 1
        and at_most(extent_of(product.batch), extent_of(before.batch))
        and at_most(extent_of(product.rows), extent_of(before.rows))
    )


def unrolled(part: Part) -> Iterator[Part]:
    """`part`, and then `part` with a store for each half, or each parity, of one of its axes."""
    yield part
    for axis in reversed(part.axes):
        if part.reductions or not isinstance(axis.extent, int) or axis.extent % 2:
            continue
        half = axis.extent // 2
        rest = [Axis(f"{axis}h", half)] if half > 1 else []
        axes = tuple(x for old in part.axes for x in (rest if old is axis else [old]))
        within = total(rest)
        for places in ((within, within + half), (2 * within, 2 * within + 1)):
            copies = (part.rewritten(replacements={axis: place}) for place in places)
            yield Part(axes, tuple(store for copy in copies for store in copy.stores))


def _with_prologue(writer: Part, readers: Sequence[Part]) -> list[Part] | None:
    """Each reader computing for itself what it reads from `writer`, if all are products."""
    over = [axis for reduction in writer.reductions for axis in reduction.over]
    if writer.find(Scan) or len(set(over)) > 1:
        return None
    parts = []
    for reader in readers:
        if (product := Product.of(reader)) is None:
            return None
        reads, in_weights = _reads_of(writer, reader), set(scalar.walk(product.weights))
        if any(x in in_weights or not _is_plain(x) or x.axes & set(product.columns) for x in reads):
            return None
        if over and (
            over[0].extent != product.depth.extent or any(product.depth in x.axes for x in reads)
        ):
            return None
        part = _inlined(writer, reader, product.depth)
        fused = None if part is None else Product.of(part)
        if part is None or fused is None or not _is_cheap(fused, part):
            return None
        parts.append(part)
    return parts


def _is_cheap(product: Product, part: Part) -> bool:
    rows = frozenset(product.rows + product.batch) & product.activations[0].axes
    prologue = scalar.walk([*product.activations, *product.statistics])
    repeated = [node for node in prologue if product.depth in node.axes]
    reads = [x for x in repeated if isinstance(x, Load) and rows and x.axes >= rows]
    is_early = all(part.levels[x] <= part.levels[product.sums[0]] for x in product.statistics)
    is_light = sum(map(cost, repeated)) <= MAX_PROLOGUE_WORK
    return is_early and is_light and len(reads) <= MAX_PROLOGUE_READS


def _reads_of(writer: Part, reader: Part) -> list[Load]:
    buffers = {store.buffer for store in writer.stores}
    return [load for load in reader.find(Load) if load.buffer in buffers]


def _is_plain(load: Load) -> bool:
    return load.operands == (TRUE,)


def _inlined(writer: Part, reader: Part, depth: Axis) -> Part | None:
    """`reader` with the writer's value for each read of it. Reductions then run over `depth`."""
    stores = {store.buffer: store for store in writer.stores}
    values: dict[Scalar, Scalar] = {}
    for load in _reads_of(writer, reader):
        store = stores[load.buffer]
        if (place := solved(store.axes, store.index, load.index)) is None:
            return None
        place |= {axis: depth for reduction in writer.find(Reduce) for axis in reduction.over}
        values[load] = scalar.transform([store.value], replacements=place)[store.value]
    return reader.rewritten(known=values)


def _with_shared_weights(statement: Statement) -> Statement:
    """Split the batch so that query heads with the same keys become rows of one product."""
    if (product := Product.of(statement.part)) is None or not product.batch:
        return statement
    unifier = Unifier()
    for load in product.weight_loads():
        unifier.refine(load.index)
    replacements: dict[Symbol, Int] = {axis: unifier.resolve(axis) for axis in product.batch}
    axes = (
        x for a in statement.part.axes for x in (unifier.factors([a]) if a in replacements else [a])
    )
    return replace(statement, part=statement.part.rewritten(axes=axes, replacements=replacements))
