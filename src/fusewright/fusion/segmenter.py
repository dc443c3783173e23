"""Groups statements into kernels by the bytes that it saves, and puts all the work in order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from fusewright.fusion.assembly import assemble
from fusewright.fusion.placement import LibraryNode, Placement, Statement
from fusewright.fusion.spaces import Refusal, Space, fuse
from fusewright.fusion.unify import Unifier
from fusewright.ir.graph import Node
from fusewright.ir.scalar import Buffer, Load, walk
from fusewright.ir.symbolic import extent_of, hint
from fusewright.kernel.form import Part, integers_in, typical_bytes
from fusewright.kernel.products import Product, has_products
from fusewright.ops import Update

MAX_CANDIDATES = 8
MAX_SIBLING_DISTANCE = 24
"""Fusing two readers makes one result early, which costs memory if they are far apart."""
MAX_SEARCH = 256
"""Groups visited to rule out a cycle. The limit keeps segmentation linear."""
MAX_WRITERS = 8
"""Readers of a buffer with more wait for one join, or a long cat would make quadratic edges."""
SMALL_ELEMENTS = 1 << 19
FEWEST_GATHERED = 8
MAX_PARTS = 24
MAX_PACKED_BUFFERS = 192


@dataclass(frozen=True, eq=False)
class Segment:
    """Parts that do not depend on each other and run in one launch."""

    parts: tuple[Part, ...]
    statements: tuple[Statement, ...]
    refusals: tuple[str, ...]
    """Why its neighbours were not fused into it."""

    @property
    def nodes(self) -> list[Node]:
        found = {node for statement in self.statements for node in statement.nodes}
        return sorted(found, key=lambda node: node.serial)


@dataclass(eq=False)
class _Group:
    work: Space | LibraryNode | None
    """None for a join, which only waits."""
    last: int
    """The position of its latest item."""
    depth: int = 0
    """More than the depth of anything that it waits for."""
    before: dict[_Group, None] = field(default_factory=dict)
    after: dict[_Group, None] = field(default_factory=dict)
    refusals: list[str] = field(default_factory=list)
    merged_into: _Group | None = None

    @property
    def current(self) -> _Group:
        group = self
        while group.merged_into is not None:
            group = group.merged_into
        return group


def segment(placement: Placement) -> list[Segment | LibraryNode]:
    """The kernels and library calls, in an order that they can run in."""
    return _Segmenter(placement).steps()


class _Segmenter:
    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._unifier = Unifier()
        self._groups: list[_Group] = []
        self._order: dict[Statement, int] = {}
        self._writers: dict[Buffer, list[_Group]] = defaultdict(list)
        self._readers: dict[Buffer, list[_Group]] = defaultdict(list)
        self._fence: list[_Group] = []
        for item in placement.items:
            if isinstance(item, LibraryNode):
                self._add_call(item)
            else:
                self._add_statement(item)
        self._gather_siblings()

    def steps(self) -> list[Segment | LibraryNode]:
        steps: list[Segment | LibraryNode] = []
        packed: dict[_Group, Part] = {}
        results = (*self._placement.outputs, *self._placement.mutations.values())
        returned = {self._placement.windows[value].buffer for value in results}
        for group in self._in_order():
            part = (
                self._part(group, group.work, returned) if isinstance(group.work, Space) else None
            )
            if part is not None and _is_base_copy(group) and packed.keys().isdisjoint(group.before):
                # It is likely to cost nothing, so it must not part the updates around it.
                steps += [_packed_segment({group: part})] if part.stores else []
                continue
            if packed and (part is None or not _can_pack(packed, group, part)):
                steps.append(_packed_segment(packed))
                packed = {}
            if isinstance(group.work, LibraryNode):
                steps.append(group.work)
            elif part is not None and part.stores:
                packed[group] = part
        return [*steps, _packed_segment(packed)] if packed else steps

    def _add(
        self,
        work: Space | LibraryNode,
        reads: Collection[Buffer],
        writes: Collection[Buffer],
        after: Iterable[_Group] = (),
    ) -> _Group:
        waits = [*self._fence, *after]
        for buffer in reads:
            if len(self._writers[buffer]) > MAX_WRITERS:
                self._writers[buffer] = [self._new_group(None, self._writers[buffer])]
            waits += self._writers[buffer]
        for buffer in writes:
            # An update waits for the copy of its base. The pieces of a concatenation do not.
            op = self._placement.allocations[buffer].value.node.op
            waits += self._writers[buffer][:1] if isinstance(op, Update) and op.has_base else []
        group = self._new_group(work, waits)
        for buffer in reads:
            self._readers[buffer].append(group)
        for buffer in writes:
            self._writers[buffer].append(group)
        return group

    def _new_group(self, work: Space | LibraryNode | None, waits: Iterable[_Group]) -> _Group:
        group = _Group(work, len(self._groups))
        for earlier in waits:
            group.before[earlier.current] = earlier.current.after[group] = None
        group.depth = 1 + max((earlier.depth for earlier in group.before), default=0)
        self._groups.append(group)
        return group

    def _add_call(self, call: LibraryNode) -> None:
        windows = self._placement.windows
        reads = [windows[value].buffer for value in call.operands]
        group = self._add(call, reads, [windows[value].buffer for value in call.node.results])
        if call.is_fence:
            self._fence = [group]

    def _add_statement(self, statement: Statement) -> None:
        self._order[statement] = len(self._order)
        # A product's depth stays one axis, since its threads divide it as a whole.
        for node in () if has_products(statement.part) else statement.part.nodes:
            for index in integers_in(node):
                self._unifier.refine(index)
        space = Space.of(statement)
        earlier = self._readers[statement.replaces][-MAX_CANDIDATES:] if statement.replaces else []
        group = self._add(space, space.loads, space.stores, earlier)
        for candidate in self._candidates(statement, group):
            if candidate.current is not group.current:
                self._try_to_merge(candidate.current, group.current)

    def _candidates(self, statement: Statement, group: _Group) -> list[_Group]:
        """Writers of what it reads, then other readers, each by the bytes that fusing saves."""
        saved: dict[_Group, tuple[bool, int]] = {}
        for load in statement.loads:
            found = [(writer, True) for writer in self._writers[load.buffer][-1:]]
            # A row that is scattered to several places is as much worth sharing as any.
            if load.axes == frozenset(statement.part.axes) or statement.part.stores[0].is_distinct:
                readers = self._readers[load.buffer][-5:-1]
                found += [
                    (r, False) for r in readers if group.last - r.last <= MAX_SIBLING_DISTANCE
                ]
            for other, writes in found:
                wrote, total = saved.get(other.current, (False, 0))
                saved[other.current] = (wrote or writes, total + typical_bytes(load))
        fusible = [other for other in saved if isinstance(other.work, Space)]
        return sorted(fusible, key=saved.__getitem__, reverse=True)[:MAX_CANDIDATES]

    def _try_to_merge(self, a: _Group, b: _Group) -> None:
        assert isinstance(a.work, Space) and isinstance(b.work, Space)
        try:
            if _has_detour(a, b) or _has_detour(b, a):
                raise Refusal("other work must run between them")
            a.work = fuse(a.work, b.work, self._unifier, self._order)
        except Refusal as refusal:
            b.refusals.append(f"{a.work.statements[-1].nodes[0].op.name}: {refusal}")
            return
        b.merged_into, a.last = a, max(a.last, b.last)
        a.refusals += b.refusals
        for earlier in b.before:
            del earlier.after[b]
            if earlier is not a:
                a.before[earlier] = earlier.after[a] = None
        for later in b.after:
            del later.before[b]
            if later is not a:
                a.after[later] = later.before[a] = None
        a.depth = max(a.depth, b.depth)
        _deepen_followers(a)

    def _gather_siblings(self) -> None:
        """Make products of the same rows ready at the same moment, so that they share a launch."""
        families: dict[frozenset[Buffer], list[_Group]] = defaultdict(list)
        for group in self._groups:
            if isinstance(group.work, Space) and (
                product := Product.of(group.work.statements[0].part)
            ):
                reads = frozenset(
                    x.buffer for x in walk(product.activations) if isinstance(x, Load)
                )
                family = families[reads]
                if not any(_waits_for(x, group) or _waits_for(group, x) for x in family):
                    family.append(group)
                    _wait_together(family)

    def _in_order(self) -> Iterator[_Group]:
        """As close to program order as the merges allow, which keeps the user's use of memory."""
        done: set[_Group] = set()
        live = [group for group in self._groups if group.merged_into is None]
        # Small work at either end of the graph, such as casts of weights, then shares launches.
        is_last = {x: not x.after for x in live if _is_small(x) and not (x.before and x.after)}
        is_last = is_last if len(is_last) >= FEWEST_GATHERED else {}
        live.sort(key=lambda x: (0 if x not in is_last else -1 if is_last[x] else 1, -x.last))
        pending = [(group, False) for group in live]
        while pending:
            group, is_ready = pending.pop()
            if is_ready and group not in done:
                done.add(group)
                yield group
            elif group not in done:
                waiting = sorted(set(group.before) - done, key=lambda earlier: -earlier.last)
                pending += [(group, True), *((earlier, False) for earlier in waiting)]

    def _part(self, group: _Group, space: Space, returned: set[Buffer]) -> Part:
        needed = {
            buffer
            for buffer in space.stores
            if buffer in returned or any(r.current is not group for r in self._readers[buffer])
        }
        return assemble(space, needed, self._unifier)


def _deepen_followers(first: _Group) -> None:
    pending = [first]
    while pending:
        group = pending.pop()
        for later in group.after:
            if later.depth <= group.depth:
                later.depth = group.depth + 1
                pending.append(later)


def _wait_together(groups: list[_Group]) -> None:
    before = {earlier: None for group in groups for earlier in group.before}
    for group in groups:
        group.before, group.last = dict(before), groups[0].last
        group.depth = max(other.depth for other in groups)
        for earlier in before:
            earlier.after[group] = None
        _deepen_followers(group)


def _waits_for(first: _Group, second: _Group) -> bool:
    return first in second.before or _has_detour(first, second)


def _has_detour(first: _Group, second: _Group) -> bool:
    """Whether `second` may wait for `first` by way of a third group."""
    pending = [group for group in second.before if group.depth > first.depth]
    seen = set(pending)
    while pending:
        group = pending.pop()
        if first in group.before or len(seen) > MAX_SEARCH:
            return True
        new = [g for g in group.before if g.depth > first.depth and g not in seen]
        seen.update(new)
        pending += new
    return False


def _is_small(group: _Group) -> bool:
    if not isinstance(group.work, Space) or group.work.reduces or _is_base_copy(group):
        return False
    return hint(extent_of(group.work.axes)) <= SMALL_ELEMENTS


def _is_base_copy(group: _Group) -> bool:
    return isinstance(group.work, Space) and all(s.replaces for s in group.work.statements)


def _can_pack(packed: dict[_Group, Part], group: _Group, part: Part) -> bool:
    first, parts = next(iter(packed)), [*packed.values(), part]
    assert isinstance(first.work, Space) and isinstance(group.work, Space)
    return (
        len(parts) <= MAX_PARTS
        and first.work.statements[0].device == group.work.statements[0].device
        and not any(other in group.before for other in packed)
        and _are_alike(parts)
        and sum(len(other.accesses) for other in parts) <= MAX_PACKED_BUFFERS
    )


def _are_alike(parts: list[Part]) -> bool:
    """Parts share a block shape and a register budget, so only like goes with like."""
    if any(map(has_products, parts)):
        return all(map(has_products, parts))
    kinds = {tuple(type(reduction) for reduction in part.reductions) for part in parts}
    is_simple = (max(x.levels.values(), default=0) <= 1 and len(x.reductions) <= 1 for x in parts)
    return len(kinds) == 1 and all(is_simple)


def _packed_segment(packed: dict[_Group, Part]) -> Segment:
    spaces = [group.work for group in packed if isinstance(group.work, Space)]
    return Segment(
        tuple(packed.values()),
        tuple(statement for space in spaces for statement in space.statements),
        tuple(dict.fromkeys(reason for group in packed for reason in group.refusals)),
    )
