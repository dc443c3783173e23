"""Decides which products of many rows leave the library, and what fuses into them.

It looks at the kernels that the segmenter has made. A product joins the first kernel that reads it,
and takes its place in the order, if the model of their costs says that one launch beats two.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from fusewright import ops
from fusewright.fusion import epilogues
from fusewright.fusion.lowering import StatementBuilder
from fusewright.fusion.placement import LibraryNode, Placement, Statement
from fusewright.fusion.segmenter import Segment
from fusewright.ir.dtypes import HALVES
from fusewright.ir.scalar import TRUE, Buffer, Load
from fusewright.ir.symbolic import hint
from fusewright.ir.target import Targets
from fusewright.kernel.canonical import simplify_axes
from fusewright.kernel.form import Part
from fusewright.kernel.products import has_products
from fusewright.kernel.tile_costs import TileProblem, kernel_cycles
from fusewright.kernel.tiled_products import TiledProduct, has_tiles
from fusewright.ops.contraction import Tileable

Step = Segment | LibraryNode

MAX_DELAY = 8
"""A product moves past at most this many steps, since its operands must live until it runs."""
MAX_EPILOGUE_SCALARS = 400
SHORTEST_SIDE = 32


def generate_tiles(placement: Placement, steps: Sequence[Step], targets: Targets) -> list[Step]:
    calls = (x for x in steps if isinstance(x, LibraryNode))
    forms: dict[Step, Segment] = {
        x: form for x in calls if (form := _tile_form(x, placement, targets))
    }
    return _Tiler(placement, forms, steps).steps() if forms else list(steps)


def _tile_form(call: LibraryNode, placement: Placement, targets: Targets) -> Segment | None:
    node = call.node
    if not isinstance(node.op, Tileable) or call.is_fence:
        return None
    (result,), target = node.results, targets(node.results[0].device)
    sides = (*result.shape[-2:], node.operands[0].shape[-1])
    is_large = result.rank > 1 and min(map(hint, sides)) >= SHORTEST_SIDE
    if not (target.tile_blocks and result.dtype in HALVES and is_large) or 0 in result.shape:
        return None
    lowering = StatementBuilder(placement.windows, itertools.count(), target)
    index = lowering.new_axes(result.shape)
    if (value := node.op.lower_in_tiles(lowering.site(node, index))) is None:
        return None
    store = lowering.store(placement.windows[result], ops.Placed(index, index, value))
    part = Part(tuple(lowering.axes), (store,))
    form = _tiled(part, [Statement(part, (node,), result.device, target)])
    return form if TiledProduct.of(form.parts[0]) else None


@dataclass(frozen=True)
class _Choice:
    """Steps that would replace others, and the cycles that this saves."""

    replaced: dict[Step, list[Step]]
    saving: float


class _Tiler:
    def __init__(
        self, placement: Placement, forms: dict[Step, Segment], steps: Sequence[Step]
    ) -> None:
        self._placement, self._forms, self._steps = placement, forms, list(steps)
        self._blocks = next(iter(forms.values())).statements[0].target.tile_blocks
        results = (*placement.outputs, *placement.mutations.values())
        self._readers = Counter(placement.windows[value].buffer for value in results)
        self._readers.update(x for step in steps for x in self._reads(step))

    def steps(self) -> list[Step]:
        for segment in [x for x in self._steps if isinstance(x, Segment)]:
            products = self._first_read_by(segment)
            families = [*itertools.combinations(products, 1), *itertools.combinations(products, 2)]
            self._take_best(x for family in families for x in self._fusions(family, segment))
        for segment in [x for x in self._steps if isinstance(x, Segment)]:
            self._take_best(self._gathers(segment))
        for call in [x for x in self._steps if x in self._forms]:
            self._take_best(self._choices({call: [self._forms[call]]}))
        return self._steps

    def _take_best(self, choices: Iterable[_Choice]) -> None:
        best = max(choices, key=lambda choice: choice.saving, default=None)
        if best is not None and best.saving > 0:
            self._steps = [x for step in self._steps for x in best.replaced.get(step, [step])]
            for old, new in best.replaced.items():
                self._readers.subtract(self._reads(old))
                self._readers.update(x for step in new for x in self._reads(step))

    def _reads(self, step: Step) -> set[Buffer]:
        if isinstance(step, LibraryNode):
            return {self._placement.windows[value].buffer for value in step.operands}
        return {load.buffer for part in step.parts for load in part.find(Load)}

    def _first_read_by(self, segment: Segment) -> list[Step]:
        """The recent products whose results no step reads before `segment`.

        None is moved past a fence, which may wait for a transfer that the product should overlap.
        """
        place, wanted, found = self._steps.index(segment), self._reads(segment), list[Step]()
        for step in reversed(self._steps[max(place - MAX_DELAY, 0) : place]):
            if isinstance(step, LibraryNode) and step.is_fence:
                break
            if tiled := self._as_tiles(step):
                result, *others = tiled.parts[0].stores
                is_whole = not others and all(x.is_whole for x in tiled.statements)
                found += [step] if is_whole and result.buffer in wanted else []
            wanted -= self._reads(step)
        return found[::-1]

    def _fusions(self, family: Sequence[Step], segment: Segment) -> Iterator[_Choice]:
        forms = [form for step in family if (form := self._as_tiles(step))]
        first, *others = (form.parts[0] for form in forms)
        results = {part.stores[0].buffer for part in (first, *others)}
        readers = [x for x in segment.parts if epilogues.reads_of(x, results)]
        if any(map(has_products, readers)) or any(x.replaces for x in segment.statements):
            return
        both = (
            [epilogues.side_by_side(first, *others)]
            if others
            else [first, epilogues.in_halves(first)]
        )
        for products, (early, late) in itertools.product(both, epilogues.divisions(readers)):
            if not (products and (part := epilogues.with_epilogues(products, early))):
                continue
            left = [*(x for x in segment.parts if x not in readers), *late]
            still_read = {x.buffer for rest in left for x in rest.find(Load)}
            unneeded = {x for x in results if self._readers[x] == 1 and x not in still_read}
            part = Part(part.axes, tuple(x for x in part.stores if x.buffer not in unneeded))
            stored = {store.buffer for reader in early for store in reader.stores}
            statements = [x for form in forms for x in form.statements]
            fused = _tiled(part, [*statements, *_behind(segment.statements, stored, ())])
            gone: dict[Step, list[Step]] = {step: [] for step in family}
            yield from self._choices(gone | {segment: [fused, *_remainder(segment, left, stored)]})

    def _gathers(self, segment: Segment) -> Iterator[_Choice]:
        """A copy of chosen rows is dropped if all its readers can choose those rows themselves."""
        for gather in segment.parts:
            store, *others = gather.stores
            has_lookups = any(load.lookups for load in gather.find(Load))
            is_copy = not (others or gather.reductions) and store.operands[1:] == (TRUE,)
            statements = _behind(segment.statements, {store.buffer}, ())
            if not (has_lookups and is_copy and all(x.is_whole for x in statements)):
                continue
            left = [x for x in segment.parts if x is not gather]
            replaced: dict[Step, list[Step]] = {segment: _remainder(segment, left, ())}
            for reader in (x for x in self._steps if store.buffer in self._reads(x)):
                tiled = self._as_tiles(reader)
                if tiled and (part := epilogues.with_gather(tiled.parts[0], store)):
                    replaced[reader] = [_tiled(part, [*statements, *tiled.statements])]
            if len(replaced) - 1 == self._readers[store.buffer]:
                yield from self._choices(replaced)

    def _as_tiles(self, step: Step) -> Segment | None:
        return (
            step
            if isinstance(step, Segment) and has_tiles(step.parts[0])
            else self._forms.get(step)
        )

    def _choices(self, replaced: dict[Step, list[Step]]) -> Iterator[_Choice]:
        new = [x for steps in replaced.values() for x in steps]
        tiled = (x.parts[0] for x in new if isinstance(x, Segment) and has_tiles(x.parts[0]))
        if all(map(_can_be_tiled, tiled)):
            yield _Choice(replaced, sum(map(self._cycles, replaced)) - sum(map(self._cycles, new)))

    def _cycles(self, step: Step) -> float:
        part = (step if isinstance(step, Segment) else self._forms[step]).parts[0]
        if (product := TiledProduct.of(part)) is None:
            assert isinstance(step, Segment)
            return kernel_cycles(step.parts, self._blocks)
        problem = TileProblem.of(product, hint)
        is_ours = isinstance(step, Segment)
        return (problem.tile_cycles if is_ours else problem.library_cycles)(self._blocks)


def _tiled(part: Part, statements: Sequence[Statement]) -> Segment:
    """Columns come last among the result's axes, so that partial sums are stored row by row."""
    part = simplify_axes(part)
    if product := TiledProduct.of(part):
        last = product.row, product.column, product.depth
        part = Part((*(x for x in part.axes if x not in last), *last), part.stores)
    return Segment((part,), tuple(statements), ())


def _remainder(old: Segment, parts: Sequence[Part], stored: Collection[Buffer]) -> list[Step]:
    buffers = {store.buffer for part in parts for store in part.stores}
    statements = tuple(_behind(old.statements, buffers, stored))
    kept = tuple(x if x in old.parts else simplify_axes(x) for x in parts)
    return [replace(old, parts=kept, statements=statements)] if parts else []


def _can_be_tiled(part: Part) -> bool:
    product = TiledProduct.of(part)
    return (
        product is not None
        and len(product.epilogue) <= MAX_EPILOGUE_SCALARS
        and epilogues.is_elementwise(product)
        and product.lanes > 0
    )


def _behind(
    statements: Sequence[Statement], buffers: Collection[Buffer], given: Collection[Buffer]
) -> list[Statement]:
    """The statements that it takes to compute `buffers` from those that are `given`."""
    needed, found = set(buffers), []
    for statement in reversed(statements):
        if any(store.buffer in needed for store in statement.part.stores):
            found.append(statement)
            needed.update(x.buffer for x in statement.loads if x.buffer not in given)
    return found[::-1]
