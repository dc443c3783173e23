"""`fusewright.bisect`: the first op at which an optimised run goes wrong."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fusewright.debug.bisection import first_divergence
from fusewright.debug.subject import Divergence
from fusewright.frontend.program import Program, subject_of
from fusewright.frontend.trace import trace


def bisect(
    program: Program | Callable[..., Any], /, *inputs: Any, gradients: bool = False, **keywords: Any
) -> Divergence | None:
    """None if the optimised run is right to within rounding. A function is traced first.

    The inputs, the weights and the random generators are left as they were.
    """
    traced = program if isinstance(program, Program) else trace(program, *inputs, **keywords)
    return first_divergence(subject_of(traced, inputs, keywords), gradients=gradients)
