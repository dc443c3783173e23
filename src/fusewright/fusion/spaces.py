"""Whether two groups of statements fit in one iteration space."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from fusewright.fusion.placement import Statement
from fusewright.fusion.unify import Unifier
from fusewright.ir.layout import position_of
from fusewright.ir.scalar import TRUE, Buffer, Load, Scan
from fusewright.ir.symbolic import Axis, hint
from fusewright.kernel.form import Access, Store, fastest_axis, typical_bytes
from fusewright.kernel.products import has_products

MAX_STATEMENTS = 48
MAX_SCALARS = 800


class Refusal(Exception):
    """Why two groups stay apart."""


@dataclass
class Space:
    """Statements that share an iteration space, with summaries that merge in linear time."""

    statements: list[Statement]
    axes: list[Axis]
    """The whole space, in terms that the unifier may since have refined."""
    stores: dict[Buffer, tuple[Statement, Store]] = field(default_factory=dict)
    loads: dict[Buffer, list[Load]] = field(default_factory=dict)
    size: int = 0

    @property
    def reduces(self) -> bool:
        return any(statement.part.reductions for statement in self.statements)

    @property
    def has_heavy_taps(self) -> bool:
        return any(statement.has_heavy_taps for statement in self.statements)

    @staticmethod
    def of(statement: Statement) -> Space:
        space = Space([statement], list(statement.part.axes), size=len(statement.part.nodes))
        space.stores = {store.buffer: (statement, store) for store in statement.part.stores}
        for load in statement.loads:
            space.loads.setdefault(load.buffer, []).append(load)
        return space


def fuse(a: Space, b: Space, unifier: Unifier, order: dict[Statement, int]) -> Space:
    """The two spaces as one, with the equations that this takes added to `unifier`."""
    if a.statements[0].device != b.statements[0].device:
        raise Refusal("they run on different devices")
    if len(a.statements) + len(b.statements) > MAX_STATEMENTS or a.size + b.size > MAX_SCALARS:
        raise Refusal("the kernel would be too large")
    if any(has_products(space.statements[0].part) for space in (a, b)):
        raise Refusal("a product would be computed twice, or its result is needed whole")
    if any(x.has_heavy_taps for x in (a, b)) and any(x.reduces for x in (a, b)):
        raise Refusal("a reduction could not share the reads of neighbouring windows")
    if a.stores.keys() & b.stores.keys():
        raise Refusal("one updates what the other wrote")
    trial = unifier.trial()
    linked = _link(a, b, trial) | _link(b, a, trial)
    if not _keeps_axes_apart(a, b, trial):
        raise Refusal("a result is read in two different orders")
    if not (_share_reads(a, b, trial) or linked):
        raise Refusal("they read the same tensor in different orders")
    axes = _join_axes(a, b, trial)
    statements = sorted([*a.statements, *b.statements], key=order.__getitem__)
    _check_structure(statements, frozenset(axes), trial)
    trial.commit()
    loads = {
        buffer: [*a.loads.get(buffer, ()), *b.loads.get(buffer, ())] for buffer in a.loads | b.loads
    }
    return Space(statements, axes, a.stores | b.stores, loads, a.size + b.size)


def _link(producer: Space, consumer: Space, trial: Unifier) -> bool:
    """Make each read of the producer's results meet the element that is being made."""
    linked = False
    for buffer, (statement, store) in producer.stores.items():
        for load in consumer.loads.get(buffer, ()):
            if not statement.is_whole:
                raise Refusal("the result must be complete before it is read")
            if load.lookups or load.mask is not TRUE or not trial.unify(load.index, store.index):
                raise Refusal("the result is read at other indices than it is made")
            linked = True
    return linked


def _keeps_axes_apart(a: Space, b: Space, trial: Unifier) -> bool:
    return all(len(axes := trial.factors(space.axes)) == len(set(axes)) for space in (a, b))


def _share_reads(a: Space, b: Space, trial: Unifier) -> bool:
    """Line up the axes along which both read one tensor, where that is possible."""
    shared = [
        (max(a.loads[buffer], key=typical_bytes), max(b.loads[buffer], key=typical_bytes))
        for buffer in a.loads
        if buffer in b.loads
    ]
    found = False
    for first, second in sorted(shared, key=lambda pair: -typical_bytes(pair[0])):
        attempt = trial.trial()
        if attempt.unify(first.index, second.index) and _keeps_axes_apart(a, b, attempt):
            attempt.commit()
            found = True
    return found


def _join_axes(a: Space, b: Space, trial: Unifier) -> list[Axis]:
    first, second = trial.factors(a.axes), trial.factors(b.axes)
    only_first = [axis for axis in first if axis not in second]
    only_second = [axis for axis in second if axis not in first]
    if only_first and only_second:
        positions = map(position_of, (only_first, only_second))
        if not (trial.unify(*positions) and _keeps_axes_apart(a, b, trial)):
            raise Refusal("their iteration spaces differ")
    return trial.factors(a.axes if only_first else b.axes)


def _check_structure(
    statements: Sequence[Statement], whole: frozenset[Axis], trial: Unifier
) -> None:
    """Allow reductions along rows, anything after them, and reductions along columns last."""
    domains = {s: frozenset(trial.factors(s.part.stores[0].axes)) for s in statements}
    swept = {
        s: frozenset(trial.factors(s.part.reductions[0].over))
        for s in statements
        if s.part.reductions
    }
    if any(domains[s] | over != whole for s, over in swept.items()):
        raise Refusal("a reduction runs over the result of another")
    kinds = set(swept.values())
    if not kinds:
        if any(domain != whole for domain in domains.values()):
            raise Refusal("a result is broadcast to a larger space")
        return
    scans = [isinstance(s.part.reductions[0], Scan) for s in swept]
    if any(scans) and (len(scans) > 1 or any(domain != whole for domain in domains.values())):
        raise Refusal("a scan shares its kernel only with elementwise work")
    adds = any(store.combiner for s in statements for store in s.part.stores)
    if any(scans) and adds and not statements[0].target.has_atomics:
        raise Refusal("a scatter adds its elements in order, and a scan takes them in its own")
    fastest = _fastest(max((x for s in swept for x in s.part.accesses), key=typical_bytes), trial)
    columns = next((over for over in kinds if fastest in over), next(iter(kinds)))
    rows = whole - columns
    if not kinds <= {columns, rows} or (len(kinds) == 2 and fastest not in columns):
        raise Refusal("they reduce different axes")
    scatters = any(x.lookups or x.combiner for s in statements for x in s.part.stores)
    if scatters and len(kinds) == 2 and not statements[0].target.has_atomics:
        raise Refusal("a scatter takes its rows in order, and column sums take them in blocks")
    late: set[Buffer] = set()
    for statement, domain in domains.items():
        over = swept.get(statement)
        follows = any(load.buffer in late for load in statement.loads)
        if follows and (over is not None or domain != columns):
            raise Refusal("a reduction along columns is not finished until the kernel ends")
        if follows or (over is not None and over != columns):
            late.update(store.buffer for store in statement.part.stores)
        elif domain not in (whole, rows):
            raise Refusal("their iteration spaces differ")
        elif domain == whole and not statement.part.stores[0].lookups:
            along = _fastest(statement.part.stores[0], trial)
            if fastest is not None and along not in (None, fastest) and hint(fastest.extent) >= 8:
                raise Refusal("a transposed store would slow the reduction")


def _fastest(access: Access, trial: Unifier) -> Axis | None:
    factors = trial.factors(access.axes)
    resolved = Load(access.buffer, trial.resolve(access.index), TRUE, ())
    axis = fastest_axis(resolved)
    return axis if axis in factors else None
