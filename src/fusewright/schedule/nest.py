"""A loop nest: the loops that the steps of a schedule have made so far.

Every axis of the part is always an expression over the current loops, so no step can change
which elements are visited. A step that covers more than an extent adds a `Tail` that masks
the excess.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum

from fusewright.errors import ScheduleError
from fusewright.ir.scalar import Buffer, Load, Reduce, Scalar
from fusewright.ir.symbolic import (
    Axis,
    Int,
    Min,
    Symbol,
    at_most,
    axes_of,
    ceil_divide,
    extent_of,
    substitute,
    terms_of,
    total,
)
from fusewright.kernel.form import Part
from fusewright.kernel.ragged import Ragged
from fusewright.kernel.sizes import SizeClass

WARP = 32
WARPGROUP = 4 * WARP
WARP_ROWS = 16
"""Each warp of a warpgroup holds this many rows of its product."""


class Loop(Enum):
    GRID = "grid"
    """Blocks on a GPU, tasks on a CPU."""
    CLUSTER = "cluster"
    THREAD = "thread"
    SERIAL = "serial"
    UNROLL = "unroll"
    VECTOR = "vector"


PARALLEL = (Loop.GRID, Loop.CLUSTER, Loop.THREAD)


class Storage(Enum):
    REGISTERS = "registers"
    SCRATCH = "scratch"
    """Shared memory on a GPU, and a task's own memory on a CPU."""


@dataclass(frozen=True)
class Tail:
    """Work on the axes `roots` is valid only where `excess` is negative."""

    excess: Int
    roots: frozenset[Axis]


@dataclass(frozen=True)
class Traversal:
    """Each axis of the part as an expression over loops."""

    index: Mapping[Symbol, Int]
    tails: tuple[Tail, ...] = ()

    def substituted(self, loops: Mapping[Symbol, Int], *added: Tail) -> Traversal:
        tails = (*(Tail(substitute(t.excess, loops), t.roots) for t in self.tails), *added)
        return Traversal(
            {axis: substitute(value, loops) for axis, value in self.index.items()},
            tuple(tail for tail in dict.fromkeys(tails) if not at_most(tail.excess, -1)),
        )


@dataclass(frozen=True)
class Edge:
    """The elements that peeling leaves over. The first `count` vectors each take one."""

    traversal: Traversal
    vectors: Axis
    count: int
    roots: frozenset[Axis]


@dataclass(frozen=True)
class Fragments:
    """How the warps of a block compute one tile of a product. See the step `multiply`."""

    row: Axis | None
    column: Axis
    depth: Axis
    lanes: int
    warps: int
    unroll: int
    ahead: int


@dataclass(frozen=True)
class TilePipeline:
    """How persistent blocks compute the tiles of a product. See the step `pipeline`."""

    row: Axis
    column: Axis
    depth: Axis
    height: int
    width: int
    stages: int
    blocks: int
    in_turns: bool
    cluster_rows: int
    cluster_columns: int
    consumers: int


@dataclass(frozen=True)
class LoopNest:
    """A sweep is one pass along a row, and the `swept` axes are those that a row lies along.

    A row is swept once for each level of reductions along it. A reduction along the other axes
    is carried from row to row, and a later launch finishes it.
    """

    part: Part
    sizes: SizeClass
    swept: frozenset[Axis]
    loops: dict[Axis, Loop]
    """Outermost first. New loops are serial."""
    roots: dict[Axis, frozenset[Axis]]
    """The axes of the part that each loop was made from."""
    traversal: Traversal
    # The steps of the same names explain the other fields.
    edge: Edge | None = None
    partials: frozenset[Axis] = frozenset()
    unswitched: frozenset[Axis | None] = frozenset()
    staged: dict[Scalar, Storage] = field(default_factory=dict)
    prefetched: tuple[Axis, int] | None = None
    stopped: dict[Axis, tuple[Ragged, bool]] = field(default_factory=dict)
    realigned: dict[Load, Int] = field(default_factory=dict)
    widened: dict[Reduce, int] = field(default_factory=dict)
    warmed: tuple[tuple[Load, int], ...] = ()
    streamed: frozenset[Buffer] = frozenset()
    resident_blocks: int | None = None
    fragments: Fragments | None = None
    pipeline: TilePipeline | None = None
    spread: int = 1
    is_jammed: bool = False

    @staticmethod
    def of(part: Part, sizes: SizeClass, swept: Iterable[Axis] | None = None) -> LoopNest:
        """One serial loop for each axis."""
        return LoopNest(
            part,
            sizes,
            swept_axes(part) if swept is None else frozenset(swept),
            dict.fromkeys(part.axes, Loop.SERIAL),
            {axis: frozenset([axis]) for axis in part.axes},
            Traversal({axis: axis for axis in part.axes}),
        )

    def is_swept(self, loop: Axis) -> bool:
        return self.roots[loop] <= self.swept

    def bound(self, *kinds: Loop, swept: bool | None = None) -> list[Axis]:
        """The loops of these kinds in order, leaving out any that run only once."""
        return [
            loop
            for loop, kind in self.loops.items()
            if kind in kinds and loop.extent != 1 and swept in (None, self.is_swept(loop))
        ]

    def count(self, *loops: Axis) -> int:
        """The iterations of loops with static extents."""
        iterations = extent_of(loops)
        assert isinstance(iterations, int)
        return iterations

    @property
    def threads(self) -> int:
        if self.fragments is not None:
            return self.fragments.warps * WARP
        if self.pipeline is not None:
            return (1 + self.pipeline.consumers) * WARPGROUP
        return self.spread * self.count(*self.bound(Loop.THREAD))

    @property
    def cluster(self) -> int:
        if self.pipeline is not None:
            return self.pipeline.cluster_rows * self.pipeline.cluster_columns
        return self.count(*self.bound(Loop.CLUSTER))

    @property
    def grid(self) -> Int:
        return extent_of(self.bound(Loop.GRID, Loop.CLUSTER))

    @property
    def blocks(self) -> Int:
        return self.pipeline.blocks if self.pipeline else ceil_divide(self.grid, self.spread)

    def replacing(
        self, old: dict[Axis, Int], new: list[Axis], limited: Axis | None = None
    ) -> LoopNest:
        """`old` gives loops in terms of `new` ones, which may run past the end of `limited`."""
        self.require_free(*old)
        roots = frozenset().union(*(self.roots[loop] for loop in old))
        first = next(loop for loop in self.loops if loop in old)
        kept = {loop: kind for loop, kind in self.loops.items() if loop is first or loop not in old}
        values: dict[Symbol, Int] = dict(old.items())
        if (edge := self.edge) is not None and limited is edge.vectors:
            # Peeling's own tails are tighter, unless the loop's extent had made them needless.
            both = self.traversal, edge.traversal
            if all(any(limited in axes_of(t.excess) for t in x.tails) for x in both):
                limited = None
        tails = [] if limited is None else [Tail(old[limited] - limited.extent, roots)]
        return replace(
            self,
            loops={loop: kind for x, kind in kept.items() for loop in (new if x is first else [x])},
            roots=self.roots | dict.fromkeys(new, roots),
            traversal=self.traversal.substituted(values, *tails),
            edge=edge and replace(edge, traversal=edge.traversal.substituted(values, *tails)),
        )

    def require_known(self, *loops: Axis) -> None:
        for loop in loops:
            if loop not in self.loops:
                raise ScheduleError(f"{loop} is not one of the loops {list(self.loops)}")

    def require_free(self, *loops: Axis) -> None:
        self.require_known(*loops)
        for loop in loops:
            if self.loops[loop] is not Loop.SERIAL:
                raise ScheduleError(f"{loop} is already bound to {self.loops[loop].value}")
            if any(loop in axes_of(other.extent) for other in self.loops):
                raise ScheduleError(f"the extent of another loop depends on {loop}")


def swept_axes(part: Part) -> frozenset[Axis]:
    """The reduced axes. Of two sets of them, the one that holds the innermost axis."""
    kinds = [reduction.over for reduction in part.reductions]
    return (
        next((over for over in kinds if part.axes[-1] in over), kinds[0]) if kinds else frozenset()
    )


def upper_bound(extent: Int) -> Int:
    """An extent such as `min(tile, what is left)` without the side that varies."""

    def limit(atom: Int) -> Int:
        if isinstance(atom, Min) and axes_of(atom):
            return atom.right if axes_of(atom.left) else atom.left
        return atom

    return total(math.prod(map(limit, atoms), start=c) for atoms, c in terms_of(extent).items())
