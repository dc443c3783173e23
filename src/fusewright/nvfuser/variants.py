"""A fusion compiled for one class of inputs."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch

from fusewright.debug.check import check_if_asked
from fusewright.ir.graph import Graph
from fusewright.ir.symbolic import symbols
from fusewright.nvfuser.translation import Translation
from fusewright.runtime.executable import Arguments, CallPolicy, Executable
from fusewright.runtime.instructions import CallLibrary
from fusewright.runtime.plan import Plan

Attempt: TypeAlias = Callable[..., list[Any] | None]
"""Runs on the inputs, or returns None with nothing launched if it is not made for them."""


class CompiledFusion:
    def __init__(
        self,
        translation: Translation,
        device: torch.device,
        compile: Callable[[Graph], Plan],
        arguments: Sequence[Any] | None = None,
    ) -> None:
        """Given `arguments`, it serves only calls whose products run as theirs do."""
        start = time.perf_counter()
        self.device = device
        graph = translation.graph
        policy = CallPolicy(Arguments.FIXED_LAYOUT, inspect=partial(check_if_asked, graph, None))
        self.executable = whole = Executable(graph, policy, compile)
        self._holds = holds = _conditions(translation)
        if arguments is not None and whole.has_size_classes:
            self.executable = chosen = whole.for_sizes(arguments)
            self._holds = lambda x: whole.for_sizes(x) is chosen and (holds is None or holds(x))
        self.plan = self.executable.plan(frozenset())
        self.compile_seconds = time.perf_counter() - start
        self.attempt = self._guarded()

    def _guarded(self) -> Attempt:
        """`plan.try_run`, wrapped only in what this variant needs: host time counts here."""
        attempt, holds = self.plan.try_run, self._holds
        if any(isinstance(step, CallLibrary) for step in self.plan.steps):
            attempt = _as_inference(attempt)
        return attempt if holds is None else lambda *x: attempt(*x) if holds(x) else None

    def fits(self, arguments: Sequence[Any]) -> bool:
        return (self._holds is None or self._holds(arguments)) and self.plan.fits(arguments)


def _conditions(translation: Translation) -> Callable[[Sequence[Any]], bool] | None:
    """A test of what the translation assumed. It is compiled, since every call runs it."""
    conditions, pinned = translation.conditions, translation.pinned
    if not conditions and not pinned:
        return None
    used = frozenset().union(*(symbols(c.left) | symbols(c.right) for c in conditions))
    tests = [f"{c.left} {'==' if c.exact else '<='} {c.right}" for c in conditions]
    tests += [f"repr(inputs[{position}]) == {repr(value)!r}" for position, value in pinned.items()]
    lines = [
        "def holds(inputs):",
        "    try:",
        *(f"        {size} = {translation.sources[size]}" for size in used),
        f"        return {' and '.join(tests)}",
        "    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError):",
        "        return False",
    ]
    defined: dict[str, Any] = {}
    exec("\n".join(lines), defined)
    holds: Callable[[Sequence[Any]], bool] = defined["holds"]
    return holds


def _as_inference(attempt: Attempt) -> Attempt:
    """Library calls must not record gradients."""

    def run(*inputs: Any) -> list[Any] | None:
        if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs):
            with torch.no_grad():
                return attempt(*inputs)
        return attempt(*inputs)

    return run
