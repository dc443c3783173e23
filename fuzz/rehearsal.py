"""Runs a program's steps in eager, and refuses those whose results a right compiler could change.

A value is *rounded* if two right implementations may differ in its last bits. No step may turn
such a difference into a jump: a comparison, an index, a floor, or the gradient at a kink.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fuzz.arguments import FLEX_PRELUDE, PRELUDE, argument_source
from fuzz.program import Kind, Step

MAX_ELEMENTS = 1 << 20
MAX_RANK = 6
MAX_MAGNITUDE = 1 << 22
_REFUSALS = (ArithmeticError, AssertionError, IndexError, RuntimeError, TypeError, ValueError)
_WHOLE_UP_TO = {torch.bfloat16: 1 << 8, torch.float16: 1 << 11}


class Unfit(Exception):
    """A step that eager refuses, or that has no one right result."""


class Rehearsal:
    def __init__(self, sizes: Sequence[int], *, backward: bool) -> None:
        self.values: dict[str, Tensor] = {}
        self.arguments: dict[str, str] = {}
        """The source of each argument."""
        self._backward = backward
        self._names: dict[str, Any] = {"N": sizes, "device": "cpu"}
        exec(PRELUDE + FLEX_PRELUDE, self._names)
        self._rounded: set[int] = set()
        self._read_only: set[int] = set()

    def is_rounded(self, name: str) -> bool:
        return _memory(self.values[name]) in self._rounded

    def shares_memory(self, first: str, second: str) -> bool:
        return _memory(self.values[first]) == _memory(self.values[second])

    def run(self, step: Step) -> None:
        """Raises `Unfit`, having changed nothing."""
        try:
            value = self._argument(step) if step.feed else self._computed(step)
        except _REFUSALS as refusal:
            raise Unfit(f"{step.text}: {refusal}") from refusal
        self.values[step.name] = value

    def _evaluate(self, text: str, **replaced: Tensor) -> Any:
        # The values are globals, since a lambda does not see the locals of `eval`.
        return eval(text, self._names | self.values | replaced)

    def _argument(self, step: Step) -> Tensor:
        assert step.feed is not None
        like, bound = self._evaluate(step.text), self._evaluate(step.feed.bound)
        _require(like.numel() <= MAX_ELEMENTS, "too large")
        source = argument_source(step.feed, like.shape, like.dtype, bound)
        value: Tensor = self._evaluate(source)
        self.arguments[step.name] = source
        if not step.feed.is_data or _overlaps_itself(value):
            self._read_only.add(_memory(value))
        return value

    def _computed(self, step: Step) -> Tensor:
        def on_copies(change: Callable[[Tensor], Tensor]) -> Tensor:
            copies = {name: change(self.values[name]) for name in step.operands}
            result: Tensor = self._evaluate(step.text, **copies)
            return result

        if step.writes:
            self._check_write(step)
        result = on_copies(torch.clone if step.writes else lambda x: x)
        _require(result.numel() <= MAX_ELEMENTS and result.ndim <= MAX_RANK, "too large")
        rounded = any(map(self.is_rounded, step.operands))
        jumps = step.kind is Kind.JUMPS or (step.kind is Kind.KINKS and self._backward)
        _require(not rounded or (result.is_floating_point() and not jumps), "a jump after rounding")
        if result.is_floating_point():
            wide = on_copies(_widened).double()
            limit = min(MAX_MAGNITUDE, torch.finfo(result.dtype).max / 2)
            _require(_largest(wide) <= limit, "near overflow")
            _require(not (result.isinf() & wide.isfinite()).any(), "eager overflows on the way")
            rounded |= step.kind is Kind.ROUNDS or not _same(result.double(), wide)
            if step.kind in (Kind.SUMS, Kind.ACCUMULATES):
                # Whole numbers add up alike in any order, as long as every partial sum fits.
                narrow = step.kind is Kind.ACCUMULATES and result.dtype in _WHOLE_UP_TO
                fits = _WHOLE_UP_TO[result.dtype] if narrow else MAX_MAGNITUDE
                whole = all(_is_whole(self.values[name]) for name in step.operands)
                rounded |= not whole or _largest(on_copies(_magnitudes)) > fits
                _require(not (narrow and rounded), "partial sums are rounded to 16 bits")
        if step.writes:
            result = self._evaluate(step.text)
        if rounded:
            self._rounded.add(_memory(result))
        return result

    def _check_write(self, step: Step) -> None:
        target, *sources = step.operands
        _require(_memory(self.values[target]) not in self._read_only, "read-only")
        _require(not _overlaps_itself(self.values[target]), "elements share memory")
        _require(not any(self.shares_memory(target, x) for x in sources), "reads what it writes")


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise Unfit(problem)


def _memory(x: Tensor) -> int:
    return int(x.untyped_storage()._cdata)


def _overlaps_itself(x: Tensor) -> bool:
    reach = 0
    for step, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and step <= reach:
            return True
        reach += max(size - 1, 0) * step
    return False


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.float64 if x.is_floating_point() else x.dtype, copy=True)


def _magnitudes(x: Tensor) -> Tensor:
    return _finite(x).double().abs() if x.is_floating_point() else x


def _finite(x: Tensor) -> Tensor:
    return x.nan_to_num(0, 0, 0)


def _largest(x: Tensor) -> float:
    return float(_finite(x).abs().max()) if x.numel() else 0


def _is_whole(x: Tensor) -> bool:
    return not x.is_floating_point() or _same(x, x.round())


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())
