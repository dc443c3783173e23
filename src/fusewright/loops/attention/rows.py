"""The arithmetic of one thread on its two rows: from scores to weights, and from sums to results.

A fragment holds pairs of neighbouring columns, 8 apart, for each of the two rows. Each pair is an
instance, so score functions and masks are emitted as any other scalar is.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch

from fusewright.ir import scalar
from fusewright.ir.scalar import Scalar
from fusewright.ir.symbolic import Axis, Int, substitute
from fusewright.kernel.attention import TileRole, TileValue
from fusewright.kernel.form import Store
from fusewright.loops import form as loops
from fusewright.loops.attention.block import AttentionBlock, ColumnStep, Job, fills_tiles
from fusewright.loops.attention.schedule import padded_width
from fusewright.loops.form import Operand, Variable
from fusewright.loops.instances import Instance
from fusewright.loops.values import Values
from fusewright.loops.warpgroups import GROUP_ROWS, LINE, VECTOR, Transposer
from fusewright.ops.combiners import MAX, SUM
from fusewright.ops.tiled_attention import TILE
from fusewright.schedule.nest import WARP_ROWS

PAIR = Axis("pair", 2)
ROWS = 2
MEMBERS = 4
"""The threads that share a row."""


class ThreadRows:
    def __init__(self, block: AttentionBlock) -> None:
        self._block, self._builder, self._attention = block, block.builder, block.attention
        attention, lanes = block.attention, block.schedule.columns // 2
        sums, dtype = attention.find(TileRole.SUM), attention.held[0].dtype
        self.products = {x: self._zeros(lanes) for x in attention.find(TileRole.PRODUCT)}
        self.sums = {x: self._zeros(padded_width(attention, x.operands[0]) // 2) for x in sums}
        self.rounded = {x: self._zeros(lanes, dtype) for x in sums}
        """The weights of each sum, as its product takes them."""
        self._weights = {x: self._zeros(lanes) for x in sums}
        self._peak = next(iter(attention.find(TileRole.PEAK)), None)
        self._highest, self._total, self._decay = (self._zeros(ROWS) for _ in range(3))
        """The state of an online softmax. Each thread has its own share of the total."""
        self._term_sums = {x: self._zeros(ROWS) for x in attention.find(TileRole.TERM_SUM)}
        self._transposer = Transposer(block.groups, dtype)
        self._job = Job(0, 0, 0, 0)
        self._vectors: dict[tuple[Scalar, int], Operand] = {}

    def begin(self, job: Job) -> None:
        block, self._job = self._block, job
        for variable in (*self.sums.values(), *self._term_sums.values(), self._total):
            self._assign(variable, self._constant(0))
        self._assign(self._highest, self._constant(-math.inf))
        for row in range(ROWS):
            place = block.clamped(self._row(row), self._attention.row)
            instance = block.instance(job, job.head, {self._attention.row: place})
            for node in self._attention.row_vectors:
                self._vectors[node, row] = block.values().of(node.operands[0], instance)

    def weigh(self, step: ColumnStep, turn: Int) -> None:
        block, builder = self._block, self._builder
        scores = {x: builder.fetch(variable) for x, variable in self.products.items()}

        def arm(is_partial: bool) -> None:
            values = block.values(PAIR)
            fragment = partial(
                self._fragment, values, step, block.staged_at(turn), scores, is_partial
            )
            if self._peak is not None:
                self._softmax(values, fragment(self._peak.operands[is_partial]))
                return
            for node, variable in self._weights.items():
                self._assign(variable, self._joined(fragment(node.operands[1 + is_partial])))
            for node, variable in self._term_sums.items():
                terms = self._joined(fragment(node.operands[is_partial]))
                total = self._over_rows(values, SUM, terms)
                self._assign(variable, builder.compute("add", builder.fetch(variable), total))
            for store in self._attention.term_stores:
                self._store_terms(values, store, step, fragment(store.value.operands[is_partial]))

        lacking = block.schedule.columns - step.columns
        lacking += 0 if self._is_unmasked else 1 - step.is_full
        is_partial = block.compare("gt", block.from_first_lane(block.indices.value(lacking)), 0)
        builder.branch(is_partial, partial(arm, True), partial(arm, False))

    def round_weights(self) -> None:
        for node, variable in self.rounded.items():
            weights = self._builder.fetch(self._weights[node])
            self._assign(variable, self._builder.cast(weights, variable.dtype))

    def rescale_sums(self) -> None:
        builder = self._builder
        for variable in self.sums.values() if self._peak is not None else ():
            decay = self._by_row(builder.fetch(self._decay), variable.lanes)
            self._assign(variable, builder.compute("mul", builder.fetch(variable), decay))

    def store(self) -> None:
        block, builder, attention = self._block, self._builder, self._attention
        sums = {x: builder.fetch(variable) for x, variable in self.sums.items()}
        by_row, values = dict[Scalar, Operand](), block.values(PAIR)
        for node in attention.find(TileRole.TOTAL):
            (by_row[node],) = values.across_threads(SUM, (builder.fetch(self._total),), MEMBERS)
            by_row[node.operands[0]] = builder.fetch(self._highest)
        for node, variable in self._term_sums.items():
            (by_row[node],) = values.across_threads(SUM, (builder.fetch(variable),), MEMBERS)

        def at(pair: int) -> Instance:
            column, row = self._column(pair), self._row(pair % ROWS)
            place = {attention.row: row, attention.axes.width: column}
            instance = block.instance(
                self._job, self._job.head, {**place, attention.axes.value_width: column}
            )
            for node, value in by_row.items():
                values.define(node, instance, builder.lanes(value, pair % ROWS, 1))
            for node, value in sums.items():
                if 2 * pair < value.lanes:
                    values.define(node, instance, builder.lanes(value, 2 * pair, 2))
            return instance

        for store in attention.part.stores:
            if attention.width_of(store) in store.axes:
                pairs = range(padded_width(attention, store) // 4)
                self._store_matrix(
                    store, self._joined([values.of(store.value, at(x)) for x in pairs])
                )
                continue
            for row in range(0 if store in attention.term_stores else ROWS):
                excesses = self._row(row) - attention.row.extent, block.groups.member - 1
                values.write(store, at(row), 1, self._all_negative(values, excesses))

    @property
    def _is_unmasked(self) -> bool:
        """Whether partial tiles differ from full ones only in the columns that do not exist."""
        return not self._attention.find(TileRole.IS_FULL)

    def _store_matrix(self, store: Store, fragment: Operand) -> None:
        block, builder, attention = self._block, self._builder, self._attention
        lane, width = Axis("lane", VECTOR), attention.width_of(store)
        values, lanes = block.values(lane), LINE // 2
        for panel in range(fragment.lanes // lanes):
            block.groups.call("warp_barrier")
            self._transposer.store(builder.lanes(fragment, panel * lanes, lanes))
            block.groups.call("warp_barrier")
            for row, column in self._transposer.places():
                token, first = self._first_row + row, panel * LINE + column
                place = {attention.row: token, width: first + lane}
                instance = block.instance(self._job, self._job.head, place)
                excesses = token - attention.row.extent, first - width.extent
                index = substitute(store.index, instance.traversal.index)
                mask = self._all_negative(values, excesses)
                address = values.indices.address(store.buffer, index, VECTOR, mask)
                builder.append(loops.Write(address, self._transposer.read(row, column)))

    def _store_terms(
        self, values: Values, store: Store, step: ColumnStep, pairs: Sequence[Operand]
    ) -> None:
        attention = self._attention
        for pair, value in enumerate(pairs):
            row, column = self._row(pair % ROWS), self._column(pair)
            place = {attention.row: row, attention.column: step.first + column}
            instance = self._block.instance(self._job, self._job.head, place)
            mask = self._all_negative(values, (row - attention.row.extent, column - step.columns))
            index = substitute(store.index, instance.traversal.index)
            address = values.indices.address(store.buffer, index, 2, mask)
            self._builder.append(loops.Write(address, value))

    def _fragment(
        self,
        values: Values,
        step: ColumnStep,
        staged: Int,
        scores: dict[TileValue, Operand],
        is_partial: bool,
        root: Scalar,
    ) -> list[Operand]:
        """`root` for each pair, in the order of the lanes. `staged` is where the vectors lie."""
        block, builder, attention = self._block, self._builder, self._attention
        found, head = [], step.head if attention.is_transposed else self._job.head
        nodes = scalar.walk([root])
        needed = set(nodes)
        own = scalar.dependents(nodes, [*scores, *attention.find(TileRole.IS_IN_RANGE)])
        for pair in range(block.schedule.columns // 4):
            row, column = pair % ROWS, self._column(pair)
            position = step.first + column
            place = {
                attention.row: block.clamped(self._row(row), attention.row),
                attention.column: block.clamped(position, attention.column)
                if is_partial
                else position,
            }
            instance = block.instance(self._job, head, place)
            values.forget(own, instance)  # Clamping can give two pairs the same indices.
            for node, value in self._known(values, step, staged, pair, instance, needed):
                values.define(node, instance, value)
            for node, value in scores.items():
                values.define(node, instance, builder.lanes(value, 2 * pair, 2))
            found.append(values.of(root, instance))
        return found

    def _known(
        self,
        values: Values,
        step: ColumnStep,
        staged: Int,
        pair: int,
        instance: Instance,
        needed: set[Scalar],
    ) -> Iterator[tuple[Scalar, Operand]]:
        """What the loop knows of a pair, other than its products."""
        block, indices, column = self._block, values.indices, self._column(pair)
        # With no ragged tile, a step lacks all its columns or none, and no full one is masked.
        is_whole = fills_tiles(self._attention.column)
        for node in needed.intersection(self._attention.find(TileRole.IS_FULL)):
            yield node, indices.is_negative(0 if is_whole else -step.is_full)
        for node in needed.intersection(self._attention.find(TileRole.IS_IN_RANGE)):
            yield node, indices.is_negative((0 if is_whole else column) - step.columns)
        for node in self._attention.row_vectors:
            yield node, self._vectors[node, pair % ROWS]
        for node, buffer in block.staged.items():
            if node in needed and values.peek(node, instance) is None:
                yield node, self._builder.read(indices.address(buffer, staged + column, 2, None))

    def _softmax(self, values: Values, pairs: Sequence[Operand]) -> None:
        builder, compute = self._builder, self._builder.compute
        assert self._peak is not None and isinstance(self._peak.operands[2], scalar.Constant)
        rate, scores = self._constant(self._peak.operands[2].value), self._joined(pairs)

        # A fused multiply-add would save an instruction, but gives NaN for very large scores.
        def weigh(x: Operand, offset: Operand) -> Operand:
            return compute("approximate_exp2", compute("mul", compute("sub", x, offset), rate))

        before = builder.fetch(self._highest)
        (highest,) = values.across_threads(MAX, (self._over_rows(values, MAX, scores),), MEMBERS)
        highest = compute("maximum", before, highest)
        is_hidden = compute("eq", highest, self._constant(-math.inf), dtype=torch.bool)
        offset = builder.select(is_hidden, self._constant(0), highest)
        weights, decay = weigh(scores, self._by_row(offset, scores.lanes)), weigh(before, offset)
        total = compute(
            "fma", builder.fetch(self._total), decay, self._over_rows(values, SUM, weights)
        )
        (variable,) = self._weights.values()
        variables = variable, self._highest, self._total, self._decay
        for target, value in zip(variables, (weights, highest, total, decay), strict=True):
            self._assign(target, value)

    def _over_rows(self, values: Values, combiner: scalar.Combiner, fragment: Operand) -> Operand:
        """This thread's share of each of its rows."""
        builder = self._builder
        quads = [(builder.lanes(fragment, lane, 4),) for lane in range(0, fragment.lanes, 4)]
        (merged,) = values.merge_all(combiner, quads)
        even, odd = (builder.shuffle([merged], picks) for picks in ((0, 2), (1, 3)))
        return values.merge(combiner, (even,), (odd,))[0]

    @property
    def _first_row(self) -> Int:
        groups = self._block.groups
        return self._job.tile * TILE + groups.consumer * GROUP_ROWS + groups.warp * WARP_ROWS

    def _row(self, row: int) -> Int:
        return self._first_row + self._block.groups.quad + 8 * row

    def _column(self, pair: int) -> Int:
        return 8 * (pair // ROWS) + 2 * self._block.groups.member + PAIR

    def _by_row(self, x: Operand, lanes: int) -> Operand:
        return self._builder.shuffle([x], [lane // 2 % ROWS for lane in range(lanes)])

    def _joined(self, pairs: Sequence[Operand]) -> Operand:
        both = [self._builder.shuffle([x], (0, x.lanes - 1)) for x in pairs]
        return self._builder.shuffle(both, range(2 * len(both)))

    def _all_negative(self, values: Values, excesses: Sequence[Int]) -> Operand | None:
        return self._builder.all_of([values.indices.is_negative(x) for x in excesses])

    def _constant(self, value: float) -> Operand:
        return self._builder.constant(value, torch.float32)

    def _zeros(self, lanes: int, dtype: torch.dtype = torch.float32) -> Variable:
        return self._builder.variable(self._builder.constant(0, dtype), lanes)

    def _assign(self, variable: Variable, value: Operand) -> None:
        self._builder.append(loops.Assign(variable, value))
