"""Turns a consumer's sums into the results of a tile.

The sums lie in fragments, in which a thread has two columns of each eight. They get their bias
there, and are rounded. A warp then passes them through scratch, 16 rows and 64 columns at a
time, so that the rest of the epilogue works on whole vectors, as any elementwise kernel does.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from fusewright.ir import scalar
from fusewright.ir.scalar import Component, Load, Memory, Reduce, Scalar
from fusewright.ir.symbolic import Axis, Int
from fusewright.loops import form as loops
from fusewright.loops.form import Operand, Variable
from fusewright.loops.instances import Instance
from fusewright.loops.tiles.context import TileContext
from fusewright.loops.tiles.walk import Tile
from fusewright.loops.values import Values
from fusewright.loops.warpgroups import GROUP_ROWS, LINE, VECTOR, Transposer
from fusewright.schedule.nest import WARP, WARP_ROWS

AHEAD_BYTES = 8
"""For each result, the most that is held in registers from one chunk to the next."""
CACHE_LINE_BYTES = 128
ROOMY_SUMS = 288
"""With more sums than this in one thread of each consumer, there are no registers to spare."""


class Epilogue:
    def __init__(self, context: TileContext) -> None:
        self._context, self._product, self._builder = context, context.product, context.builder
        self._lanes = max(context.product.lanes, 1)
        self._pair, self._lane = Axis("pair", 2), Axis("lane", self._lanes)
        self._fragments = context.new_values(self._pair)
        self._transposers = [Transposer(context.groups, x.dtype) for x in self._product.rounded]
        self._across = context.shape.width // LINE
        self._chunks = context.slabs * self._across
        self._ahead = self._loads_to_read_ahead() if self._lanes > 1 else []

    def _loads_to_read_ahead(self) -> list[Load]:
        product, chosen = self._product, list[Load]()
        nodes = scalar.walk(product.part.stores, {*product.rounded, *product.sums}.__contains__)
        for load in (x for x in nodes if isinstance(x, Load) and x.buffer.memory is Memory.GLOBAL):
            large = [x for x in (*chosen, load) if {product.row, product.column} <= x.axes]
            fits = sum(x.dtype.itemsize for x in large) <= AHEAD_BYTES
            is_known = not product.part.levels[load]
            chosen += (
                [load] if fits and is_known and load.axes & {product.row, product.column} else []
            )
        return chosen

    def warm(self, tile: Tile) -> None:
        """Ask for the tile's other inputs now, so that they wait in L2 when the products end."""
        context, product, thread = self._context, self._product, self._context.groups.thread
        values = context.new_values(None)
        for load in self._ahead:
            if load.lookups or not {product.row, product.column} <= load.axes:
                continue
            length = CACHE_LINE_BYTES // load.dtype.itemsize
            for slab in range(context.slabs):
                for column in range(0, context.shape.width, 2 * length):
                    row = context.first_row + slab * GROUP_ROWS + thread // 2
                    instance = tile.instance(row, column + thread % 2 * length, 0, 1)
                    self._builder.intrinsic("warm", values.address(load, instance))

    def read_biases(self, tile: Tile) -> None:
        context, product = self._context, self._product
        sums = context.slabs * context.shape.width * len(product.sums) // 2
        if sums * context.shape.consumers <= ROOMY_SUMS:
            nodes = scalar.walk(product.rounded, product.sums.__contains__)
            for load in (x for x in nodes if isinstance(x, Load)):
                for instance in self._pairs(tile, 0):
                    self._fragments.of(load, instance)

    def write(self, tile: Tile, sums: Sequence[Operand]) -> None:
        """`sums` has the lanes of all sums, one after another, for each slab."""
        product, values, chunks = self._product, self._fragments, []
        for slab, lanes in enumerate(sums):
            pairs = list(self._pairs(tile, slab))
            for number, total in enumerate(product.sums):
                for position, instance in enumerate(pairs, number * len(pairs)):
                    pair = self._builder.lanes(lanes, 2 * position, 2)
                    values.define(Component(total, 0), instance, pair)
            # Four threads hold 32 adjacent bytes of float32 partial sums, so those skip scratch.
            if not product.rounded:
                for instance in pairs:
                    for store in product.part.stores:
                        values.write(store, instance, 2, None)
                continue
            for start in range(0, len(pairs), LINE // 4):
                chunk = pairs[start : start + LINE // 4]
                chunks.append([self._joined(x, chunk) for x in product.rounded])
        if chunks:
            self._write_chunks(tile, chunks)

    def _pairs(self, tile: Tile, slab: int) -> Iterator[Instance]:
        """This thread's pairs of columns, in the order in which its registers hold their sums."""
        context, groups = self._context, self._context.groups
        row = context.first_row + slab * GROUP_ROWS + groups.warp * WARP_ROWS + groups.quad
        for column in range(0, context.shape.width, 8):
            for lower in (0, 8):
                yield tile.instance(row + lower, column + 2 * groups.member + self._pair, 0, 2)

    def _joined(self, node: Scalar, pairs: Sequence[Instance]) -> Operand:
        values = [self._fragments.of(node, instance) for instance in pairs]
        return self._builder.shuffle(values, range(2 * len(values)))

    def _write_chunks(self, tile: Tile, chunks: Sequence[Sequence[Operand]]) -> None:
        """A loop keeps the code small. Each trip reads what the next will need."""
        context, builder, values = (
            self._context,
            self._builder,
            self._context.new_values(self._lane),
        )
        held = [builder.variable(x) for x in self._read(values, self._vectors(tile, 0))]
        with builder.loop(context.indices.value(self._chunks)) as counter:
            chunk = context.indices.named(counter, self._chunks)
            vectors, values = self._vectors(tile, chunk), context.new_values(self._lane)
            for (load, instance), variable in zip(self._reads(vectors), held, strict=True):
                values.define(load, instance, builder.fetch(variable))
            builder.intrinsic("warp_barrier")
            self._store_chunk(chunk, chunks, 0)
            builder.intrinsic("warp_barrier")
            for node, transposer in zip(self._product.rounded, self._transposers, strict=True):
                for instance, place in zip(vectors, transposer.places(self._lanes), strict=True):
                    values.define(node, instance, transposer.read(*place, self._lanes))
            self._read_next(tile, chunk + 1, held)
            self._write_vectors(values, vectors)

    def _write_vectors(self, values: Values, vectors: Sequence[Instance]) -> None:
        product, stores = self._product, self._product.part.stores
        totals: dict[Scalar, Reduce] = {Component(total, 0): total for total in product.column_sums}
        for instance in vectors:
            for store in (x for x in stores if x.value not in totals):
                values.write(store, instance, self._lanes, None)
        is_top_row = values.indices.is_negative(self._context.groups.thread % WARP - LINE // VECTOR)
        for store in (x for x in stores if x.value in totals):
            values.define(
                store.value, vectors[0], self._column_sum(values, totals[store.value], vectors)
            )
            values.write(store, vectors[0], VECTOR, is_top_row)

    def _column_sum(self, values: Values, total: Reduce, vectors: Sequence[Instance]) -> Operand:
        """Over the rows of this warp. Threads that are 8 apart hold the same columns."""
        add, rows = total.combiner, frozenset([self._product.row])
        terms = [
            values.masked(add, (values.of(total.operands[0], x),), values.in_range(rows, x))
            for x in vectors
        ]
        state = values.merge_all(add, terms)
        return values.across_threads(add, state, WARP * VECTOR // LINE, stride=LINE // VECTOR)[0]

    def _store_chunk(self, chunk: Int, chunks: Sequence[Sequence[Operand]], first: int) -> None:
        """Registers cannot be indexed, so branches pick those of the chunk."""
        if len(chunks) == 1:
            for transposer, fragment in zip(self._transposers, chunks[0], strict=True):
                transposer.store(fragment)
            return
        half = len(chunks) // 2
        self._builder.branch(
            self._context.indices.is_negative(chunk - first - half),
            partial(self._store_chunk, chunk, chunks[:half], first),
            partial(self._store_chunk, chunk, chunks[half:], first + half),
        )

    def _read_next(self, tile: Tile, chunk: Int, held: Sequence[Variable]) -> None:
        def read() -> None:
            values = self._context.new_values(self._lane)
            following = self._vectors(tile, self._context.named(chunk, self._chunks))
            for variable, value in zip(held, self._read(values, following), strict=True):
                self._builder.append(loops.Assign(variable, value))

        if held and self._chunks > 1:
            self._builder.branch(self._context.indices.is_negative(chunk - self._chunks), read)

    def _vectors(self, tile: Tile, chunk: Int) -> list[Instance]:
        context, slab = self._context, chunk // self._across
        top = context.first_row + slab * GROUP_ROWS + context.groups.warp * WARP_ROWS
        left = chunk % self._across * LINE + (self._lane if self._lanes > 1 else 0)
        places = self._transposers[0].places(self._lanes)
        return [tile.instance(top + row, left + column, 0, self._lanes) for row, column in places]

    def _reads(self, vectors: Sequence[Instance]) -> list[tuple[Load, Instance]]:
        """What does not vary with the row is read once for several of a thread's vectors."""
        distinct = {(x, v.view(x.axes)): (x, v) for x in self._ahead for v in vectors}
        return list(distinct.values())

    def _read(self, values: Values, vectors: Sequence[Instance]) -> list[Operand]:
        return [values.of(load, instance) for load, instance in self._reads(vectors)]
