"""Writes out a product of few rows, which the warps of a block compute as fragments.

    read the first steps of the weights that are settled
    wait for the launch before
    for each level of the rows' statistics:
        for each step:     reduce this thread's share of a row
        merge the warps' shares
    for each step:         read a later step of the weights, and multiply this one
    merge the warps' sums in scratch
    for each result:       compute the epilogue, and store

A thread reads whole vectors of the weights as they lie in memory. That permutes the depth against
the order of the matrix instruction, which does no harm because the rows are read in the same order.
The order of a row's additions depends only on the lanes and the warps.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from fusewright.ir import scalar
from fusewright.ir.layout import unflatten
from fusewright.ir.rounding import ceil
from fusewright.ir.scalar import Buffer, Component, Load, Reduce, Scalar
from fusewright.ir.symbolic import Axis, Int, Symbol, ceil_divide, known_divisor, minimum
from fusewright.ir.target import Target
from fusewright.kernel.products import Product
from fusewright.loops import form as loops
from fusewright.loops.builder import InstructionBuilder
from fusewright.loops.form import Address, Operand, Variable
from fusewright.loops.indices import Indices
from fusewright.loops.instances import Instance
from fusewright.loops.multipliers import GROUPS, MEMBERS, Element, TensorCores, multiplier_for
from fusewright.loops.values import Operands, Values
from fusewright.schedule.nest import WARP, Loop, LoopNest, Tail, Traversal

PAIR = 2
Step: TypeAlias = tuple[Int, int]
"""A trip of the serial loop along the depth, and an unrolled step within it."""


@dataclass(frozen=True)
class _Slice:
    """One vector of an operand, and what must be negative for its lanes to count."""

    instance: Instance
    excesses: tuple[Int, ...]


class FragmentWriter:
    def __init__(
        self,
        nest: LoopNest,
        target: Target,
        builder: InstructionBuilder,
        block: Operand,
        settled: frozenset[Buffer],
    ) -> None:
        shape, product = nest.fragments, Product.of(nest.part)
        assert shape is not None and product is not None
        self._nest, self._shape, self._product = nest, shape, product
        self._target, self._builder, self._settled = target, builder, settled
        self._height = nest.count(shape.row) if shape.row is not None else 1
        self._width = nest.count(shape.column)
        self._trips = ceil_divide(shape.depth.extent, self._trip_length)
        self._thread, self._trip = Axis("thread", nest.threads), Axis("trip", self._trips)
        self._warp: Int = Axis("warp", shape.warps) if shape.warps > 1 else 0
        self._group, self._member = Axis("group", GROUPS), Axis("member", MEMBERS)
        self._lane = Axis("lane", shape.lanes)
        self._loops: dict[Axis, Operand] = {}
        self._results = self._new_values(None)
        self._bind_parallel_loops(block)
        self._is_transposed = product.runs_along_columns
        self._weight_lane = (
            Axis("lane", self._width // GROUPS) if self._is_transposed else self._lane
        )
        self._weights = self._new_values(self._weight_lane)
        self._ring: dict[tuple[Load, int, int], Variable] = {}
        self._shares: dict[Component, Buffer] = {}

    @property
    def _trip_length(self) -> int:
        return self._shape.warps * self._shape.unroll * MEMBERS * self._shape.lanes

    def emit(self) -> None:
        part, product = self._nest.part, self._product
        early = [load for load in product.weight_loads() if self._is_settled(load)]
        self._start_reads(early)
        self._warm_tables()
        self._builder.intrinsic("await_previous_kernel")
        self._start_reads([load for load in product.weight_loads() if load not in early])
        results = list(self._result_instances())
        # What the epilogue reads is on its way while the product runs.
        for node in scalar.walk(part.stores, lambda node: isinstance(node, Reduce)):
            if isinstance(node, Load) and not part.levels[node]:
                for instance, _, _ in results:
                    self._results.of(node, instance)
        last = part.levels[product.sums[0]]
        for level in range(1, last):
            self._sweep([r for r in product.statistics if part.levels[r] == level], None)
            self._builder.intrinsic("barrier")
        sums = self._multiply([r for r in product.statistics if part.levels[r] == last])
        self._builder.intrinsic("barrier")
        for instance, row, column in results:
            self._finish(instance, row, column, sums)

    def _new_values(self, lane: Axis | None) -> Values:
        indices = Indices(self._builder, lane, self._nest.sizes, self._target.alignment)
        indices.loops = self._loops
        return Values(self._builder, indices)

    def _bind_parallel_loops(self, block: Operand) -> None:
        nest, value, thread = self._nest, self._results.indices.value, self._thread
        number, grid = Axis("block", nest.blocks), nest.bound(Loop.GRID)
        self._loops[number] = block
        self._loops[thread] = self._builder.parameter("thread", self._builder.index_dtype)
        digits = unflatten(number, [loop.extent for loop in grid])
        self._loops.update(zip(grid, map(value, digits), strict=True))
        if isinstance(self._warp, Axis):
            self._loops[self._warp] = value(thread // WARP)
        self._loops[self._group] = value(thread // MEMBERS % GROUPS)
        self._loops[self._member] = value(thread % MEMBERS)

    def _traversal(self, row: Int, column: Int, depth: Int, *tails: Tail) -> Traversal:
        shape = self._shape
        place: dict[Symbol, Int] = {loop: 0 for loop in self._nest.loops if loop.extent == 1}
        place |= {shape.column: column, shape.depth: depth}
        place |= {} if shape.row is None else {shape.row: row}
        return self._nest.traversal.substituted(place, *tails)

    def _slice(self, row: Int, column: Int, step: Step, offset: Int) -> _Slice:
        """A vector that would pass the depth is moved back, and its first lanes do not count."""
        shape, depth, lanes = self._shape, self._product.depth, self._shape.lanes
        # Each warp takes a run of steps, which together read whole lines of the cache. Without
        # tensor cores the unrolling depends on the number of rows. The run must not, because it
        # sets the order of the additions.
        is_fixed = multiplier_for(self._product) is TensorCores
        run = shape.unroll if is_fixed else min(shape.unroll, PAIR)
        own = step[0] * shape.unroll + step[1]
        steps = (own // run * shape.warps + self._warp) * run + own % run
        start = (steps * MEMBERS + self._member) * lanes
        past_depth = Tail(start - shape.depth.extent, frozenset([depth]))
        past_rows = Tail(row - self._height, frozenset(self._product.rows))
        traversal = self._traversal(row, column, start, past_depth, past_rows)
        first, unit = traversal.index[depth], math.gcd(known_divisor(depth.extent), lanes)
        moved = first
        if unit < lanes:
            moved = unit * minimum(first // unit, (depth.extent - lanes) // unit)
        traversal = Traversal({**traversal.index, depth: moved + offset}, traversal.tails)
        instance = Instance(traversal, lanes, 0, 0, False)
        return _Slice(instance, (*instance.tails(frozenset([depth])), first - moved - offset - 1))

    def _weight_slices(self, step: Step) -> list[_Slice]:
        count = self._width // GROUPS
        first = self._group * count
        if self._is_transposed:
            column = first + self._weight_lane
            return [self._slice(0, column, step, lane) for lane in range(self._shape.lanes)]
        return [self._slice(0, first + column, step, self._lane) for column in range(count)]

    def _counts(self, values: Values, piece: _Slice) -> Operand | None:
        return self._builder.all_of([values.indices.is_negative(x) for x in piece.excesses])

    def _factor(self, values: Values, node: Scalar, piece: _Slice) -> Operand:
        zero = self._builder.constant(0, node.dtype)
        return self._builder.select(
            self._counts(values, piece), values.of(node, piece.instance), zero
        )

    def _is_settled(self, load: Load) -> bool:
        reads = (x for x in scalar.walk([load]) if isinstance(x, Load))
        return all(x.buffer in self._settled for x in reads)

    def _start_reads(self, loads: Sequence[Load]) -> None:
        for step in range(self._shape.ahead):
            self._read_ahead(loads, (0, step))

    def _read_ahead(self, loads: Sequence[Load], step: Step) -> None:
        """Each step has a slot in a ring of registers, which holds the elements as they came."""
        ordered = [node for node in scalar.walk(loads) if node in loads]
        for number, piece in enumerate(self._weight_slices(step)):
            for load in ordered:
                assert isinstance(load, Load)
                key, elements = (
                    (load, step[1] % self._shape.ahead, number),
                    self._weights.read(load, piece.instance),
                )
                self._weights.define(
                    load, piece.instance, self._weights.unpacked(load, piece.instance, elements)
                )
                if key in self._ring:
                    self._builder.append(loops.Assign(self._ring[key], elements))
                else:
                    self._ring[key] = self._builder.variable(elements)

    def _warm_tables(self) -> None:
        """Prefetch a norm's gains, which would otherwise miss the cache after its sums are done."""
        product, values = self._product, self._new_values(self._lane)
        for load in scalar.walk(product.activations):
            is_table = isinstance(load, Load) and load.axes == {product.depth}
            if isinstance(load, Load) and is_table and self._is_settled(load) and not load.lookups:
                for step in range(self._shape.unroll):
                    instance = self._slice(0, 0, (0, step), 0).instance
                    self._builder.intrinsic("warm", values.address(load, instance))

    def _sweep(
        self, statistics: Sequence[Reduce], multiply: Callable[[Values, Step], None] | None
    ) -> None:
        """One pass along the depth. Each group of threads reduces its own rows."""
        builder, values = self._builder, self._new_values(self._lane)
        rows = self._rows_of_groups()
        states = {
            (r, row): list(map(builder.variable, values.identity(r.combiner, r.operands)))
            for r in statistics
            for row in rows
        }
        self._prepare_rows(values, multiply is not None)

        def trip(number: Int) -> None:
            for step in ((number, n) for n in range(self._shape.unroll)):
                for (reduction, row), variables in states.items():
                    self._accumulate(
                        values, reduction, self._slice(row, 0, step, self._lane), variables
                    )
                if multiply is not None:
                    multiply(values, step)

        if self._trips == 1:
            trip(0)
        else:
            with builder.loop(values.indices.value(self._trips)) as counter:
                self._loops[self._trip] = counter
                trip(self._trip)
        for (reduction, row), variables in states.items():
            self._share(reduction, row, tuple(map(builder.fetch, variables)))

    def _rows_of_groups(self) -> list[Int]:
        if self._shape.row is None:
            return [0]
        return [start + self._group for start in range(0, self._height, GROUPS)]

    def _prepare_rows(self, values: Values, multiplies: bool) -> None:
        rows = self._rows_of_groups()
        rows += multiplier_for(self._product).rows(rows, self._height) if multiplies else []
        for row in dict.fromkeys(rows):
            self._define_statistics(values, self._slice(row, 0, (0, 0), 0).instance, row)

    def _accumulate(
        self, values: Values, reduction: Reduce, piece: _Slice, variables: Sequence[Variable]
    ) -> None:
        combiner = reduction.combiner
        state = tuple(values.of(operand, piece.instance) for operand in reduction.operands)
        state = values.masked(combiner, state, self._counts(values, piece))
        state = values.fold_lanes(combiner, state, self._shape.lanes)
        merged = values.merge(combiner, tuple(map(self._builder.fetch, variables)), state)
        for variable, value in zip(variables, merged, strict=True):
            self._builder.append(loops.Assign(variable, value))

    def _share(self, reduction: Reduce, row: Int, state: Operands) -> None:
        """Merge a group's threads, and leave the warp's share of the row in scratch."""
        builder, values, warps = self._builder, self._results, self._shape.warps
        state = values.across_threads(reduction.combiner, state, MEMBERS)
        for position, value in enumerate(state):
            if (component := Component(reduction, position)) not in self._shares:
                self._shares[component] = builder.new_scratch(value.dtype, self._height * warps)
            # With a single row, all groups have the same state.
            rank = self._member + (self._group if self._shape.row is None else 0)
            place = self._scratch(
                self._shares[component], row * warps + self._warp, row - self._height, rank - 1
            )
            builder.append(loops.Write(place, value))

    def _scratch(self, buffer: Buffer, index: Int, *excesses: Int) -> Address:
        indices = self._results.indices
        mask = self._builder.all_of([indices.is_negative(excess) for excess in excesses])
        return indices.address(buffer, index, 1, mask)

    def _merged(
        self, reduction: Reduce, buffers: Sequence[Buffer], places: Sequence[Int], *excesses: Int
    ) -> Operands:
        shares = [
            tuple(self._builder.read(self._scratch(buffer, place, *excesses)) for buffer in buffers)
            for place in places
        ]
        return self._results.merge_all(reduction.combiner, shares)

    def _define_statistics(self, values: Values, instance: Instance, row: Int) -> None:
        warps = self._shape.warps
        for reduction in self._product.statistics:
            components = [Component(reduction, n) for n in range(len(reduction.operands))]
            if components[0] in self._shares:
                buffers, places = (
                    [self._shares[x] for x in components],
                    [row * warps + n for n in range(warps)],
                )
                for component, value in zip(
                    components,
                    self._merged(reduction, buffers, places, row - self._height),
                    strict=True,
                ):
                    values.define(component, instance, value)

    def _multiply(self, statistics: Sequence[Reduce]) -> list[Buffer]:
        """Gives the scratch of each sum, with a tile for each warp."""
        builder, shape, product = self._builder, self._shape, self._product
        multiplier, count = multiplier_for(product), self._width // GROUPS
        rows = multiplier.rows(self._rows_of_groups(), self._height)
        tiles = [multiplier(builder, len(rows), count, shape.lanes) for _ in product.sums]

        def multiply(values: Values, step: Step) -> None:
            pieces, loads = self._weight_slices(step), product.weight_loads()
            for number, piece in enumerate(pieces):
                for load in loads:
                    elements = builder.fetch(self._ring[load, step[1] % shape.ahead, number])
                    self._weights.define(
                        load, piece.instance, self._weights.unpacked(load, piece.instance, elements)
                    )
            for tile, total in zip(tiles, product.sums, strict=True):
                a, b = multiplier.factors(total)
                activations = [
                    self._factor(values, a, self._slice(row, 0, step, self._lane)) for row in rows
                ]
                tile.add(
                    activations, self._elements([self._factor(self._weights, b, x) for x in pieces])
                )
            later, position = divmod(step[1] + shape.ahead, shape.unroll)
            if not later or self._trips != 1:
                self._read_ahead(loads, (step[0] + later, position))

        self._sweep(statistics, multiply)
        buffers = []
        for tile, total in zip(tiles, product.sums, strict=True):
            buffers.append(
                builder.new_scratch(total.dtype, shape.warps * self._height * self._width)
            )
            for row, column, value, excess in tile.sums(self._results, self._member):
                place = (
                    (self._warp * self._height + row) * self._width + self._group * count + column
                )
                address = self._scratch(buffers[-1], place, row - self._height, excess)
                builder.append(loops.Write(address, value))
        return buffers

    def _elements(self, vectors: Sequence[Operand]) -> Callable[[int, int], Element]:
        """Finds a weight among a thread's vectors, by its column and its lane of the depth."""
        if self._is_transposed:
            return lambda column, lane: (vectors[lane], column)
        return lambda column, lane: (vectors[column], lane)

    def _result_instances(self) -> Iterator[tuple[Instance, Int, Int]]:
        count, threads = self._height * self._width, self._nest.threads
        kept = frozenset(self._nest.part.axes) - {self._product.depth}
        for number in range(ceil(count, threads)):
            item = number * threads + self._thread
            row, column = 0 if self._shape.row is None else item // self._width, item % self._width
            yield (
                Instance(self._traversal(row, column, 0, Tail(item - count, kept)), 1, 0, 0, False),
                row,
                column,
            )

    def _finish(self, instance: Instance, row: Int, column: Int, sums: Sequence[Buffer]) -> None:
        values, tile = self._results, self._height * self._width
        self._define_statistics(values, instance, row)
        places = [warp * tile + row * self._width + column for warp in range(self._shape.warps)]
        for total, buffer in zip(self._product.sums, sums, strict=True):
            (value,) = self._merged(total, [buffer], places, row - self._height)
            values.define(Component(total, 0), instance, value)
        for store in self._nest.part.stores:
            values.write(store, instance, 1, None)
