"""Measuring in child processes, so that a crash or a ruined CUDA context costs only one case."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import queue
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import Any, Self, TypeVar

from benchmarks import turns
from benchmarks.report import Row
from benchmarks.timing import synchronize

T = TypeVar("T")

SPAWN = multiprocessing.get_context("spawn")


class Worker:
    """One child process, started when first needed and replaced when it can go no further."""

    def __init__(self, device: str, environment: Mapping[str, str] | None = None) -> None:
        self.device = device
        self._environment = environment or {}
        self._pool: ProcessPoolExecutor | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        self._pool = self._pool or ProcessPoolExecutor(1, SPAWN, _set_up, (self._environment,))
        return self._pool.submit(function, *arguments).result()

    def measure(
        self, name: str, function: Callable[..., Row], *arguments: Any, pause: bool = True
    ) -> Row:
        """The row that `function` returns, or one that says how it failed.

        Without `pause`, this process goes on working while another has its turn on the device.
        """
        try:
            row = self.call(_row_or_error, pause, function, *arguments)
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


@contextlib.contextmanager
def workers_for(device: str, jobs: int) -> Iterator[list[Worker]]:
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Worker(device)) for _ in range(jobs)]


def measure_all(
    device: str, jobs: int, cases: Mapping[str, Callable[[], Row]], pause: bool = True
) -> Iterator[Row]:
    with workers_for(device, jobs) as workers:
        yield from measure_with(workers, cases, pause)


def measure_with(
    workers: Sequence[Worker],
    cases: Mapping[str, Callable[[], Row]],
    pause: bool = True,
    in_order: bool = True,
) -> Iterator[Row]:
    """A row for each case. Workers compile side by side, and take turns on the device."""
    with contextlib.ExitStack() as stack:
        idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in workers:
            idle.put(worker)

        def measure(name: str) -> Row:
            worker = idle.get()
            try:
                return worker.measure(name, cases[name], pause=pause)
            finally:
                idle.put(worker)

        threads = ThreadPoolExecutor(len(workers))
        stack.callback(threads.shutdown, cancel_futures=True)
        futures = [threads.submit(measure, name) for name in cases]
        for future in futures if in_order else as_completed(futures):
            yield future.result()


def describe_error(error: Exception) -> str:
    """One line for the table. Anything but a failed check also prints its traceback."""
    lines = str(error).strip().splitlines()
    if not isinstance(error, AssertionError) or not lines:
        traceback.print_exception(error, limit=-6)
    return f"{type(error).__name__}: {' '.join(lines[:2])}"[:300]


def _set_up(environment: Mapping[str, str]) -> None:
    os.environ.update(environment)
    tempfile.tempdir = None


def _row_or_error(pause: bool, function: Callable[..., Row], *arguments: Any) -> Row:
    if pause:
        turns.join_others()
    try:
        return function(*arguments)
    except Exception as error:
        return {"error": describe_error(error)}
    finally:
        turns.leave()
