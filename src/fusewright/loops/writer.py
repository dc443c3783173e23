"""Writes out one loop nest as instructions.

for each row:                        the serial loops over axes that are not swept
    for each level of reductions:
        for each column:             the serial loops over swept axes
            compute and accumulate   once for each instance; the last sweep also stores
        merge lanes, then threads
    store what the row reduced to
store what was carried across rows
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TypeAlias

import torch

from fusewright.ir.layout import position_of, unflatten
from fusewright.ir.scalar import (
    Checked,
    Component,
    Load,
    Memory,
    Reduce,
    Scalar,
    Scan,
    dependents,
    walk,
)
from fusewright.ir.symbolic import Axis, Int, Symbol, substitute, terms_of
from fusewright.kernel.form import Store
from fusewright.kernel.products import factors, is_dot
from fusewright.loops import form as loops
from fusewright.loops.builder import InstructionBuilder
from fusewright.loops.carried import Carried
from fusewright.loops.form import Operand
from fusewright.loops.generator import Generator, ThreadGroup
from fusewright.loops.indices import Indices
from fusewright.loops.instances import Instance, unroll
from fusewright.loops.scans import Scanner
from fusewright.loops.sharing import SharingValues
from fusewright.loops.staging import Staging, ThreadScratch
from fusewright.loops.values import Operands, Values
from fusewright.loops.widening import Widening
from fusewright.schedule.nest import PARALLEL, Loop, LoopNest, Tail

States: TypeAlias = dict[tuple[Reduce, int], Operands]
"""The state of each reduction in each unrolled row."""


class NestWriter:
    def __init__(
        self, nest: LoopNest, generator: Generator, builder: InstructionBuilder, block: Operand
    ) -> None:
        self._nest, self._part = nest, nest.part
        self._builder, self._target = builder, generator.target
        lane = next(iter(nest.bound(Loop.VECTOR)), None)
        self._lanes_are_swept = lane is not None and nest.is_swept(lane)
        self._indices = Indices(builder, lane, nest.sizes, self._target.alignment)
        permuted = lane if lane is not None and lane.extent == self._target.permuted_lanes else None
        kind = SharingValues if nest.is_jammed else Values
        self._values = kind(builder, self._indices, permuted)
        self._instances = unroll(nest)
        self._rows = {instance.row: instance for instance in reversed(self._instances)}
        group = self._bind_parallel_loops(block)
        scratch = ThreadScratch(nest, self._values, group.thread if nest.threads > 1 else 0)
        self._staging = Staging(
            nest,
            self._values,
            scratch,
            self._instances,
            self._along_row,
            self._target.has_async_copies,
        )
        self._widening = Widening(nest, self._values)
        self._carried = Carried(
            nest, self._values, scratch, self._widening, self._instances, self._along_row
        )
        shares = self._target.has_threads and group.count * group.blocks > 1
        self._reducer = generator.reducer(self._values, group) if shares else None
        self._scanner = Scanner(nest, self._values, self._reducer)
        self._warmed: list[Load] = []
        self._after_scans = dependents(self._part.nodes, self._part.find(Scan))

    def emit(self) -> None:
        nest, part = self._nest, self._part
        late = [s for s in part.stores if self._carried.feeds(s)]
        stores = [s for s in part.stores if s not in late]
        reductions = [r for r in part.find(Reduce) if r.over == nest.swept]
        per_row = [s for s in stores if reductions and not s.axes & nest.swept]
        per_element = [s for s in stores if s not in per_row]
        needs = [part.levels[s] for s in per_element]
        needs += [part.levels[r] - 1 for r in (*reductions, *self._carried.reductions)]
        self._carried.start()
        self._staging.before_rows()
        # A phase that fills scratch has the loops of the others, and may have no use for some.
        used = frozenset(part.keeping(part.stores).axes)
        rows = [x for x in nest.bound(Loop.SERIAL, swept=False) if nest.roots[x] & used]
        if rows and self._reducer is not None:
            self._reducer.await_start()
        with self._opened(rows):
            self._staging.before_sweeps()
            for level in range(max(needs, default=-1) + 1):
                self._warmed = [load for load, sweep in nest.warmed if sweep == level]
                if level > 0:
                    self._staging.between_sweeps()
                due = [r for r in reductions if part.levels[r] == level + 1]
                # Stores wait for the last sweep, so that one can overwrite what the others read.
                self._sweep(due, per_element if level == max(needs) else None)
            for row in sorted(self._rows):
                for store in per_row:
                    self._write(store, self._rows[row])
        self._carried.finish(late, self._write)

    def _bind_parallel_loops(self, block: Operand) -> ThreadGroup:
        nest, indices = self._nest, self._indices
        blocks = nest.bound(Loop.GRID) + nest.bound(Loop.CLUSTER)
        threads = nest.bound(Loop.THREAD)
        number, thread = Axis("block", nest.grid), Axis("thread", nest.threads)
        indices.loops[number] = block
        if threads:
            indices.loops[thread] = self._builder.parameter("thread", self._builder.index_dtype)
        for position, bound in ((number, blocks), (thread, threads)):
            digits = unflatten(position, [loop.extent for loop in bound])
            indices.loops.update(zip(bound, map(indices.value, digits), strict=True))
        if not any(reduction.over == nest.swept for reduction in self._part.reductions):
            return ThreadGroup(thread, 1, 1, 1, 0)
        sharing = nest.bound(Loop.THREAD, swept=True)
        stride = nest.count(*threads[threads.index(sharing[-1]) + 1 if sharing else 0 :])
        cluster = nest.bound(Loop.CLUSTER)
        rank = position_of(cluster)
        return ThreadGroup(thread, stride, nest.count(*sharing), nest.cluster, rank)

    @contextmanager
    def _opened(self, serial: Sequence[Axis]) -> Iterator[None]:
        with ExitStack() as stack:
            for loop in serial:
                counter = stack.enter_context(self._builder.loop(self._trips(loop)))
                self._indices.loops[loop] = counter
            yield

    def _trips(self, loop: Axis) -> Operand:
        builder, indices, first = self._builder, self._indices, self._instances[0]
        extent = indices.value(loop.extent)
        if loop not in self._nest.stopped:
            return extent
        ragged, at_least_once = self._nest.stopped[loop]
        # The lowest element of a step decides. Too long a length only costs masked steps.
        lowest: dict[Symbol, Int] = dict.fromkeys(self._nest.bound(Loop.VECTOR), 0)
        index = substitute(first.traversal.index[ragged.axis], lowest)
        start = substitute(index, {loop: 0})
        step = substitute(index, {loop: 1}) - start
        whole = builder.cast(indices.value(ragged.axis.extent), torch.int64)
        length = builder.compute("minimum", self._values.of(ragged.length, first), whole)
        length = builder.compute("maximum", length, builder.constant(0, torch.int64))
        reach = builder.compute(
            "index_add", builder.cast(length, extent.dtype), indices.value(step - 1 - start)
        )
        trips = builder.compute("index_div", reach, indices.value(step))
        return builder.compute("maximum", trips, indices.value(1)) if at_least_once else trips

    def _along_row(self, body: Callable[[], None]) -> None:
        with self._opened(self._nest.bound(Loop.SERIAL, swept=True)):
            body()

    def _sweep(self, reductions: Sequence[Reduce], stores: Sequence[Store] | None) -> None:
        """One pass along each row. `stores` is None unless it is the last."""
        values, edge = self._values, self._nest.edge
        apart = edge is not None and edge.roots <= self._nest.swept
        edges = [instance for instance in self._instances if apart and instance.is_edge]
        looped = [instance for instance in self._instances if instance not in edges]
        serial = self._nest.bound(Loop.SERIAL, swept=True)
        roots: list[Scalar] = [*reductions, *(stores or ())]
        roots += self._carried.reductions if stores is not None else ()
        wanted = [operand for root in roots for operand in root.operands]
        nodes = walk(wanted, lambda node: isinstance(node, Component))
        unswitched = None in self._nest.unswitched and not serial
        self._start_reads(wanted, edges if serial or unswitched else self._instances)
        self._prepare_rows(nodes)
        self._scanner.start(nodes, self._rows.values())

        def body(instances: Sequence[Instance]) -> States:
            return self._body(wanted, reductions, stores, instances)

        if unswitched:
            tails = (tail for instance in looped for tail in instance.traversal.tails)
            cutting = [tail for tail in tails if self._indices.differs_by_lane(tail.excess)]
            self._unswitch(cutting, (), looped, body)
        states = {} if unswitched else self._accumulate(serial, reductions, looped, body)
        if self._lanes_are_swept and self._target.has_simd_lanes:
            for (r, row), state in states.items():
                lanes = self._widening.lanes(r, looped[0].lanes)
                states[r, row] = values.fold_lanes(r.combiner, state, lanes)
        for key, state in body(edges).items():
            states[key] = values.merge(key[0].combiner, states[key], state)
        merged = list(states.values())
        if states and self._reducer is not None:
            merged = self._reducer.combine([(r.combiner, s) for (r, _), s in states.items()])
        for (reduction, row), state in zip(states, merged, strict=True):
            for position, value in enumerate(self._widening.result(reduction, state)):
                values.define(Component(reduction, position), self._rows[row], value)

    def _prepare_rows(self, nodes: Sequence[Scalar]) -> None:
        """Emit what is the same all along a row, ahead of the loops along it."""
        swept = self._nest.swept
        for node in nodes:
            if swept and not node.axes & swept:
                for row in sorted(self._rows):
                    self._values.of(node, self._rows[row])

    def _start_reads(self, roots: Sequence[Scalar], instances: Sequence[Instance]) -> None:
        """Issue every large read before the first use of any, so that they overlap."""
        if self._nest.is_jammed:
            for node, instance in itertools.product(walk(roots), instances):
                self._values.of(node, instance)
        if not self._target.needs_early_reads or not instances:
            return
        whole = frozenset(self._part.axes)

        def is_held(node: Scalar) -> bool:
            return self._staging.holds(node, instances[0]) or isinstance(node, Component)

        loads = [n for n in walk(roots, is_held) if isinstance(n, Load) and not is_held(n)]
        # A scan has no value until its instance is reached, so what it steers cannot start yet.
        large = [x for x in loads if x.axes == whole and x not in self._after_scans]
        # Indices first: the reads that they steer can then follow one another without a wait.
        for nodes in ([x for load in large for x in load.lookups if isinstance(x, Checked)], large):
            for instance in instances:
                for node in nodes:
                    self._values.of(
                        node.operands[0] if isinstance(node, Checked) else node, instance
                    )

    def _accumulate(
        self,
        serial: Sequence[Axis],
        reductions: Sequence[Reduce],
        instances: Sequence[Instance],
        body: Callable[[Sequence[Instance]], States],
    ) -> States:
        """Each serial loop has accumulators of its own, so nested loops sum in blocks."""
        if not serial:
            return body(instances)
        builder, values, (loop, *inner) = self._builder, self._values, serial
        variables = {
            (r, row): [
                builder.variable(x, self._widening.lanes(r, lanes) if has_lanes else 1)
                for x, has_lanes in zip(self._widening.identity(r), self._has_lanes(r), strict=True)
            ]
            for row, lanes in {instance.row: instance.lanes for instance in instances}.items()
            for r in reductions
        }

        def step(instances: Sequence[Instance]) -> None:
            if not inner and self._multiplies(reductions):
                return self._multiply_add(reductions, variables, instances)
            for key, state in self._accumulate(inner, reductions, instances, body).items():
                so_far = tuple(map(builder.fetch, variables[key]))
                for variable, value in zip(
                    variables[key], values.merge(key[0].combiner, so_far, state), strict=True
                ):
                    builder.append(loops.Assign(variable, value))

        with self._opened([loop]):
            tails = [tail for instance in instances for tail in instance.traversal.tails]
            self._unswitch(tails if loop in self._nest.unswitched else [], inner, instances, step)
        return {key: tuple(map(builder.fetch, state)) for key, state in variables.items()}

    def _multiplies(self, reductions: Sequence[Reduce]) -> bool:
        """Whether a sweep is only the sums of a product, with an accumulator for each lane."""
        is_alone = all(not store.axes & self._nest.swept for store in self._part.stores)
        is_product = bool(reductions) and all(map(is_dot, reductions))
        return is_alone and is_product and self._target.has_simd_lanes and not self._nest.widened

    def _multiply_add(
        self,
        reductions: Sequence[Reduce],
        variables: Mapping[tuple[Reduce, int], Sequence[loops.Variable]],
        instances: Sequence[Instance],
    ) -> None:
        builder, values = self._builder, self._values
        for instance in sorted(instances, key=lambda instance: instance.column):
            for load in self._warmed if instance.column == 0 else ():
                builder.intrinsic("warm", values.address(load, instance))
            for total in reductions:
                (variable,), mask = (
                    variables[total, instance.row],
                    values.in_range(total.over, instance),
                )
                zero = builder.constant(0, total.dtype)
                terms = (builder.select(mask, values.of(x, instance), zero) for x in factors(total))
                builder.append(
                    loops.Assign(variable, builder.compute("fma", *terms, builder.fetch(variable)))
                )

    def _has_lanes(self, reduction: Reduce) -> list[bool]:
        """Whether each component of an accumulator keeps a value for each lane."""
        nest, state = self._nest, reduction.operands
        if self._lanes_are_swept:
            return [self._target.has_simd_lanes] * len(state)
        roots = frozenset().union(*(nest.roots[loop] for loop in nest.bound(Loop.VECTOR)))
        return self._values.spreads(
            reduction.combiner, state, [bool(x.axes & roots) for x in state]
        )

    def _unswitch(
        self,
        tails: Sequence[Tail],
        inner: Sequence[Axis],
        instances: Sequence[Instance],
        body: Callable[[Sequence[Instance]], object],
    ) -> None:
        """Run `body` without `tails` if they mask nothing. A tail only grows with a loop."""
        last: dict[Symbol, Int] = {
            x: x.extent - 1 for x in (*inner, *self._nest.bound(Loop.VECTOR))
        }
        furthest: dict[Int, int] = {}
        for excess in (substitute(tail.excess, last) for tail in tails):
            shift = terms_of(excess).get((), 0)
            furthest[excess - shift] = max(shift, furthest.get(excess - shift, shift))
        inside = self._builder.all_of(
            [self._indices.is_negative(x + n) for x, n in furthest.items()]
        )
        unmasked = [instance.without(set(tails)) for instance in instances]
        if inside is None:
            body(instances)
        else:
            self._rename_row_values(instances, unmasked)
            self._builder.branch(inside, lambda: body(unmasked), lambda: body(instances))

    def _rename_row_values(
        self, instances: Sequence[Instance], unmasked: Sequence[Instance]
    ) -> None:
        """What is known of a row holds too in its instances that have no tails."""
        for old, new in {
            old.row: (old, new) for old, new in zip(instances, unmasked, strict=True)
        }.values():
            for node in self._part.nodes:
                # An instance that never had tails may have the same view, and its value is safer.
                value = self._values.peek(node, new) or self._values.peek(node, old)
                if value is not None:
                    self._values.define(node, new, value)

    def _body(
        self,
        wanted: Sequence[Scalar],
        reductions: Sequence[Reduce],
        stores: Sequence[Store] | None,
        instances: Sequence[Instance],
    ) -> States:
        values, writes_last = self._values, self._target.needs_early_reads
        self._start_reads(wanted, instances)
        states: dict[tuple[Reduce, int], list[Operands]] = {}
        for instance in instances:
            for load in self._warmed:
                self._builder.intrinsic("warm", values.address(load, instance))
            self._scanner.advance(instance)
            for reduction in reductions:
                states.setdefault((reduction, instance.row), []).append(
                    self._contribution(reduction, instance)
                )
            if stores is not None:
                self._carried.add(instance)
                for operand in (operand for store in stores for operand in store.operands):
                    values.of(operand, instance)  # Before any write, which may be in place.
                for store in () if writes_last else stores:
                    self._write(store, instance)
        # No read may pass a write, and a GPU needs the later instances' reads under way early.
        for instance in instances if writes_last else ():
            for store in stores or ():
                self._write(store, instance)
        return {
            key: self._widening.merged(key[0], terms, instances[0].lanes)
            for key, terms in states.items()
        }

    def _contribution(self, reduction: Reduce, instance: Instance) -> Operands:
        values, combiner = self._values, reduction.combiner
        state = tuple(values.of(operand, instance) for operand in reduction.operands)
        mask = values.in_range(reduction.over, instance)
        if not self._lanes_are_swept or self._target.has_simd_lanes:
            return values.masked(combiner, state, mask)
        if mask is not None and mask.lanes > 1:
            state, mask = values.masked(combiner, state, mask), None
        return values.masked(combiner, values.fold_lanes(combiner, state, instance.lanes), mask)

    def _write(self, store: Store, instance: Instance) -> None:
        """Of the threads that hold the same value, the first one stores it."""
        nest = self._nest

        def varies_with(loop: Axis) -> bool:
            return loop in store.axes or bool(nest.roots[loop] & store.axes)

        sharing = (Loop.THREAD,) if store.buffer.memory is Memory.SHARED else PARALLEL
        idle = [loop for loop in nest.bound(*sharing) if not varies_with(loop)]
        leads = self._builder.all_of([self._indices.is_negative(loop - 1) for loop in idle])
        lanes = instance.lanes if any(map(varies_with, nest.bound(Loop.VECTOR))) else 1
        self._values.write(store, instance, lanes, leads)
