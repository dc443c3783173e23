"""Measuring in a child process, so that a crash or a ruined CUDA context costs only one case."""

from __future__ import annotations

import multiprocessing
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, Self, TypeVar

from benchmarks.report import Row
from benchmarks.timing import synchronize

T = TypeVar("T")

SPAWN = multiprocessing.get_context("spawn")


class Worker:
    """One child process, started when first needed and replaced when it can go no further."""

    def __init__(self, device: str) -> None:
        self.device = device
        self._pool: ProcessPoolExecutor | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        self._pool = self._pool or ProcessPoolExecutor(1, SPAWN)
        return self._pool.submit(function, *arguments).result()

    def measure(self, name: str, function: Callable[..., Row], *arguments: Any) -> Row:
        """The row that `function` returns, or one that says how it failed."""
        try:
            row = self.call(_row_or_error, function, *arguments)
        except BrokenProcessPool:
            row = {"error": "the process died"}
        if "error" in row:
            try:
                self.call(synchronize, self.device)
            except RuntimeError:
                self._stop()
        return {"name": name, **row}

    def _stop(self) -> None:
        if self._pool:
            self._pool.shutdown()
        self._pool = None


def describe_error(error: Exception) -> str:
    """One line for the table. Anything but a failed check also prints its traceback."""
    lines = str(error).strip().splitlines()
    if not isinstance(error, AssertionError) or not lines:
        traceback.print_exception(error, limit=-6)
    return f"{type(error).__name__}: {' '.join(lines[:2])}"[:300]


def _row_or_error(function: Callable[..., Row], *arguments: Any) -> Row:
    try:
        return function(*arguments)
    except Exception as error:
        return {"error": describe_error(error)}
