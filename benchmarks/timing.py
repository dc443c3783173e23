"""Timers. Each takes a call without arguments and returns the seconds that one call takes."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable

import torch

from benchmarks.turns import own_turn

Call = Callable[[], object]

ROUNDS = 5
CALLS_PER_ROUND = 10
CALLS_PER_GRAPH = 20
SHORTEST_WALL_ROUND = 0.04
FIRST_SLEEP_CYCLES = 4_000_000
LONGEST_SLEEP_CYCLES = 1_100_000_000
COPY_BYTES = {"cuda": 1 << 30, "cpu": 1 << 28}


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def elapsed_seconds(call: Call, device: str) -> float:
    """One call by the wall clock, until the device has finished it."""
    synchronize(device)
    start = time.perf_counter()
    call()
    synchronize(device)
    return time.perf_counter() - start


def wall_seconds(call: Call) -> float:
    """The median round by the wall clock. It does not wait for a GPU, so there it is host time."""

    def time_round(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        return (time.perf_counter() - start) / calls

    call()
    calls = math.ceil(SHORTEST_WALL_ROUND / time_round(2))
    return statistics.median(time_round(calls) for _ in range(ROUNDS))


def device_seconds(call: Call) -> float:
    """The median round between CUDA events, queued behind a device sleep to hide host time."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()
    rounds: list[float] = []
    cycles = FIRST_SLEEP_CYCLES
    while len(rounds) < ROUNDS:
        torch.cuda._sleep(cycles)
        start.record()
        for _ in range(CALLS_PER_ROUND):
            call()
        end.record()
        woke_early = start.query()
        end.synchronize()
        if not woke_early:
            rounds.append(start.elapsed_time(end) / 1e3 / CALLS_PER_ROUND)
        elif (cycles := cycles * 2) > LONGEST_SLEEP_CYCLES:
            raise RuntimeError("host time cannot be hidden: the call waits for the device")
    return statistics.median(rounds)


def replay_seconds(call: Call) -> float:
    """Device time within a CUDA graph of many calls, among which the graph's launch is shared."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(CALLS_PER_GRAPH):
            call()
    return device_seconds(graph.replay) / CALLS_PER_GRAPH


def kernel_seconds(call: Call, device: str) -> float:
    return device_seconds(call) if device == "cuda" else wall_seconds(call)


def copy_rate(device: str) -> float:
    """Bytes read plus bytes written per second, by a copy far larger than the caches."""
    source = torch.ones(COPY_BYTES[device] // 4, device=device)
    target = torch.empty_like(source)
    with own_turn():
        return 2 * source.nbytes / kernel_seconds(lambda: target.copy_(source), device)
