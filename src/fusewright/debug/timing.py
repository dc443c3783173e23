"""Times of calls and of a plan's steps, and the rates that they are held against."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch

from fusewright import torch_private
from fusewright.debug.oracle import same_draws
from fusewright.debug.stepping import spared
from fusewright.export.bundle import main_device
from fusewright.runtime.plan import Plan
from fusewright.torch_private.modes import global_modes

_ROUNDS = 7
_COPY_BYTES = {"cpu": 128 << 20, "cuda": 512 << 20}
"""Far more than the caches hold."""
_CYCLES_PER_STEP = 100_000
PRODUCT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_PRODUCT_SIZES = (256, 512, 1024, 2048, 4096, 8192)
_LONG_PRODUCT_SECONDS = 2e-3


class Stopwatch:
    """Marks on the device's own clock."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._marks: list[Any] = []

    def mark(self) -> None:
        if self._stream is None:
            self._marks.append(time.perf_counter())
        else:
            event = torch.cuda.Event(enable_timing=True)
            self._marks.append(self._stream.record_event(event))

    def laps(self) -> list[float]:
        """The seconds from each mark to the next. The marks are then forgotten."""
        pairs, self._marks = itertools.pairwise(self._marks), []
        if self._stream is None:
            return [end - start for start, end in pairs]
        self._stream.synchronize()
        return [start.elapsed_time(end) / 1e3 for start, end in pairs]


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def call_seconds(call: Callable[[], object], device: torch.device, budget: float = 0.2) -> float:
    """The median time of a call by the wall clock, over rounds that take about `budget` in all."""

    def round_of(count: int) -> float:
        _synchronize(device)
        start = time.perf_counter()
        for _ in range(count):
            call()
        _synchronize(device)
        return (time.perf_counter() - start) / count

    call()
    count = max(1, int(budget / _ROUNDS / max(round_of(2), 1e-7)))
    return statistics.median(round_of(count) for _ in range(_ROUNDS))


def _best_seconds(call: Callable[[], object], device: torch.device) -> float:
    """A limit is what the device can do, so calls that other work has slowed do not count."""
    watch = Stopwatch(device)
    watch.mark()
    for _ in range(_ROUNDS + 1):
        call()
        watch.mark()
    return max(min(watch.laps()), 1e-9)


@cache
def copy_rate(device: torch.device) -> float:
    """Bytes read plus bytes written per second."""
    source = torch.ones(_COPY_BYTES[device.type], dtype=torch.uint8, device=device).view(
        torch.int32
    )
    target = torch.empty_like(source)
    return 2 * source.nbytes / _best_seconds(lambda: target.copy_(source), device)


def product_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Multiplications plus additions per second, in PyTorch's product of square matrices."""
    return _product_rate(device, dtype, repr(global_modes()))


@cache
def _product_rate(device: torch.device, dtype: torch.dtype, modes: str) -> float:
    """`modes` is only part of the key: threads and TF32 change the rate."""
    best, generator = 0.0, torch.Generator(device)
    for size in _PRODUCT_SIZES:
        # A GPU draws less power on constant data, and would run at a clock that no model sees.
        x = torch.randn(size, size, dtype=dtype, device=device, generator=generator)
        with torch_private.without_autocast():
            seconds = _best_seconds(partial(torch.nn.functional.linear, x, x), device)
        best = max(best, 2 * size**3 / seconds)
        if seconds > _LONG_PRODUCT_SECONDS:
            break
    return best


def step_seconds(plan: Plan, arguments: Sequence[Any]) -> list[float]:
    """The median time of each step within whole runs. The arguments are left as they are."""
    device = main_device(plan.graph)
    watch = Stopwatch(device)
    marked = plan.timed(watch.mark)

    def run(ready: list[Any]) -> list[Any]:
        if device.type == "cuda":
            # The steps queue up behind this, so that the events time the device and not the host.
            torch_private.keep_device_busy(_CYCLES_PER_STEP * (len(plan.steps) + 10))
        watch.mark()
        return marked.run_boxed(ready)

    def laps() -> list[float]:
        plan.run_repaired(spared(plan.graph, arguments), run)
        return watch.laps()

    with torch.no_grad(), same_draws():
        rounds = [laps() for _ in range(_ROUNDS + 1)][1:]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]
