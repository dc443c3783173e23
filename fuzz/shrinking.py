"""Makes a failing program as small as it can be while it fails in the same way."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from fuzz.program import Feed, Program, Step


def shrink(program: Program, still_fails: Callable[[Program], bool], seconds: float) -> Program:
    """`still_fails` must refuse a candidate that is not a valid program."""
    deadline, tried = time.monotonic() + seconds, {program}
    improved = True
    while improved:
        improved = False
        for simplify in (_simpler_modes, _fewer_results, _fewer_steps, _plainer, _smaller_sizes):
            position = 0
            while position < len(candidates := list(simplify(program))):
                if time.monotonic() > deadline:
                    return program
                candidate = candidates[position]
                candidate = replace(candidate, steps=candidate.live_steps(with_shapes=True))
                if candidate not in tried and still_fails(candidate):
                    program, improved = candidate, True
                else:
                    position += 1
                tried.add(candidate)
    return program


def _simpler_modes(program: Program) -> Iterator[Program]:
    yield replace(program, dynamo=False)
    for sizes in program.calls:
        yield replace(program, calls=(sizes,), dynamic=False)
        yield replace(program, calls=(sizes,))
    yield replace(program, backward=False)


def _fewer_results(program: Program) -> Iterator[Program]:
    for name in program.outputs:
        yield replace(program, outputs=tuple(x for x in program.outputs if x != name))
    for step in program.steps:
        if step.name in program.outputs:
            others = [x for x in program.outputs if x != step.name]
            yield replace(program, outputs=tuple(dict.fromkeys([*others, *step.operands])))


def _fewer_steps(program: Program) -> Iterator[Program]:
    for step in reversed(program.live_steps(with_shapes=False)):
        if not step.feed:
            if not step.writes:
                yield _with_step(program, replace(step, feed=Feed("whole", "dense", 0)))
            yield from (_bypassed(program, step.name, operand) for operand in step.operands)


def _plainer(program: Program) -> Iterator[Program]:
    for step in program.live_steps(with_shapes=False):
        if step.feed:
            values = "whole" if step.feed.is_data else step.feed.values
            yield _with_step(program, replace(step, feed=replace(step.feed, layout="dense")))
            yield _with_step(program, replace(step, feed=replace(step.feed, values=values)))


def _smaller_sizes(program: Program) -> Iterator[Program]:
    if len(program.calls) == 1:
        (sizes,) = program.calls
        for old in sorted(set(sizes), reverse=True):
            for new in (n for n in (2, 4, old // 8, old // 2) if 0 < n < old):
                yield replace(program, calls=(tuple(new if n == old else n for n in sizes),))


def _with_step(program: Program, new: Step) -> Program:
    return replace(program, steps=tuple(new if s.name == new.name else s for s in program.steps))


def _bypassed(program: Program, name: str, operand: str) -> Program:
    def renamed(text: str) -> str:
        return re.sub(rf"\b{name}\b", operand, text)

    steps = tuple(
        replace(
            s, text=renamed(s.text), feed=s.feed and replace(s.feed, bound=renamed(s.feed.bound))
        )
        for s in program.steps
        if s.name != name
    )
    return replace(program, steps=steps, outputs=tuple(map(renamed, program.outputs)))
