"""A schedule as a value, and the builder with which schedulers make one, step by step."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Concatenate, ParamSpec, cast

from fusewright.errors import ScheduleError
from fusewright.ir.symbolic import Axis
from fusewright.kernel.form import Part
from fusewright.kernel.sizes import SizeClass
from fusewright.schedule import approximations, directives, integers, rewrites, text, transforms
from fusewright.schedule.legality import check_nests
from fusewright.schedule.nest import LoopNest
from fusewright.schedule.steps import LoopStep, Made, Phase, Rewrite, Step

P = ParamSpec("P")


@dataclass(frozen=True)
class Schedule:
    """It prints as Python, which `apply_text` applies again."""

    part: Part
    steps: tuple[Step[Any], ...]
    nests: tuple[LoopNest, ...] = field(compare=False)
    """What the steps make of the part: one loop nest for each phase."""
    history: tuple[tuple[Part, list[Axis]], ...] = field(compare=False, repr=False)
    """For each step, the part that it was applied to and the loops that it made."""

    def __str__(self) -> str:
        pairs = zip(self.steps, self.history, strict=True)
        lines = (text.line(part, step, tuple(made)) for step, (part, made) in pairs)
        return "\n".join([text.heading(self.part), *lines])


def apply_text(source: str, part: Part, sizes: SizeClass) -> Schedule:
    """The schedule that was printed as `source`. It is run as Python, so it must be trusted."""
    schedule = ScheduleBuilder(part, sizes)
    exec(source, text.namespace(part, lambda: schedule.part, schedule.apply))
    return schedule.finish()


def _method(kind: Callable[P, Step[Made]]) -> Callable[Concatenate[ScheduleBuilder, P], Made]:
    return lambda self, /, *arguments, **keywords: self.apply(kind(*arguments, **keywords))


class ScheduleBuilder:
    def __init__(self, part: Part, sizes: SizeClass) -> None:
        self.part, self.sizes = part, sizes
        """The part as the rewrites so far have left it, and the size class that may be asked."""
        self._given = part
        self._steps: list[Step[Any]] = []
        self._nests: list[LoopNest] = []
        self._history: list[tuple[Part, list[Axis]]] = []

    @property
    def nest(self) -> LoopNest:
        """The loops of the current phase."""
        return self._nests[-1] if self._nests else LoopNest.of(self.part, self.sizes)

    def apply(self, step: Step[Made]) -> Made:
        given, made = self.part, list[Axis]()
        if isinstance(step, LoopStep):
            before = self.nest
            self._nests[-1:] = [step.apply(before)]
            made = [loop for loop in self.nest.loops if loop not in before.loops]
        elif isinstance(step, Phase):
            self._nests.append(step.apply(self.part, self.sizes))
        elif self._nests:
            raise ScheduleError("cannot rewrite a part that has loops already")
        elif (part := cast(Rewrite, step).apply(self.part, self.sizes)) == self.part:
            return cast(Made, None)
        else:
            self.part = part
        self._steps.append(step)
        self._history.append((given, made))
        return cast(Made, tuple(made) if len(made) > 1 else next(iter(made), None))

    def finish(self) -> Schedule:
        nests = tuple(self._nests or [self.nest])
        check_nests(self.part, nests)
        return Schedule(self._given, tuple(self._steps), nests, tuple(self._history))

    def two_pass(self, axes: Iterable[Axis]) -> None:
        self.apply(rewrites.TwoPass(tuple(sorted(axes, key=str))))

    def pad(self, loop: Axis, extent: int) -> Axis:
        return loop if loop.extent == extent else self.apply(transforms.PadLoop(loop, extent))

    def reorder(self, *loops: Axis) -> None:
        if list(loops) != [loop for loop in self.nest.loops if loop in loops]:
            self.apply(transforms.ReorderLoops(loops))

    narrow = _method(rewrites.Narrow)
    shorten_functions = _method(approximations.ShortenFunctions)
    keep_integers = _method(integers.KeepIntegers)
    cache_read = _method(rewrites.CacheRead)
    cache_write = _method(rewrites.CacheWrite)
    phase = _method(Phase)
    split = _method(transforms.SplitLoop)
    tile = _method(transforms.TileLoop)
    overlap = _method(transforms.OverlapLoop)
    jam = _method(directives.Jam)
    spread = _method(transforms.Spread)
    merge = _method(transforms.MergeLoops)
    peel = _method(transforms.PeelLoop)
    rotate = _method(transforms.RotateLoop)
    bind = _method(transforms.BindLoop)
    rfactor = _method(transforms.Rfactor)
    unswitch = _method(directives.Unswitch)
    stage = _method(directives.Stage)
    prefetch = _method(directives.Prefetch)
    stop = _method(directives.Stop)
    realign = _method(directives.Realign)
    widen = _method(directives.Widen)
    warm = _method(directives.Warm)
    stream = _method(directives.Stream)
    occupy = _method(directives.Occupy)
    multiply = _method(directives.Multiply)
    pipeline = _method(directives.Pipeline)
