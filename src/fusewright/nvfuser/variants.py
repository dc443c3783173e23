"""A fusion compiled for one class of inputs."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from fusewright.debug.check import check_if_asked
from fusewright.ir.graph import Graph
from fusewright.ir.symbolic import symbols
from fusewright.nvfuser.translation import Translation
from fusewright.runtime.plan import Plan
from fusewright.runtime.routes import Routes
from fusewright.runtime.steps import LibraryStep

Attempt: TypeAlias = Callable[..., list[Any] | None]
"""Runs on the inputs, or returns None with nothing launched if it is not made for them."""


class Variant:
    def __init__(
        self, translation: Translation, device: torch.device, compile: Callable[[Graph], Plan]
    ) -> None:
        start = time.perf_counter()
        self.device = device
        self.plan = compile(translation.graph)
        self.compile_seconds = time.perf_counter() - start
        self._holds = _conditions(translation)
        self.attempt = self.guarded(self.plan)
        self._routes, self._checked = Routes(translation.graph, self.plan), set[Plan]()

    def checked_plan(self, arguments: Sequence[Any]) -> Plan:
        """The plan under the overrides in force, once `FUSEWRIGHT_CHECK` has seen it."""
        plan = self._routes.current()
        if plan not in self._checked:
            check_if_asked(self._routes.graph, None, plan, arguments)
            self._checked.add(plan)
        return plan

    def guarded(self, plan: Plan) -> Attempt:
        """`plan.try_run`, wrapped only in what this variant needs: host time counts here."""
        attempt, holds = plan.try_run, self._holds
        if any(isinstance(step, LibraryStep) for step in plan.recipe.steps):
            attempt = _as_inference(attempt, self.device)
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


def _as_inference(attempt: Attempt, device: torch.device) -> Attempt:
    """Library calls must neither record gradients nor let autocast change their dtypes."""

    def run(*inputs: Any) -> list[Any] | None:
        if torch.is_autocast_enabled(device.type):
            with torch.autocast(device.type, enabled=False):
                return run(*inputs)
        if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs):
            with torch.no_grad():
                return attempt(*inputs)
        return attempt(*inputs)

    return run
