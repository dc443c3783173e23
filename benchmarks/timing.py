"""Timers. Each takes a call without arguments and returns the seconds that one call takes."""

from __future__ import annotations

import math
import statistics
import time
import timeit
from collections.abc import Callable

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.turns import own_turn

Call = Callable[[], object]

ROUNDS = 5
CALLS_PER_ROUND = 10
CALLS_PER_GRAPH = 20
PROFILES = 3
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


def fastest_seconds(call: Call) -> float:
    """The fastest of a few calls on the CPU. On one thread, waiting for a core does not count."""
    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
    call()
    return min(timeit.repeat(call, timer=clock, repeat=ROUNDS, number=1))


def device_seconds(call: Call, calls: int = CALLS_PER_ROUND, rounds: int = ROUNDS) -> float:
    """The median round between CUDA events, queued behind a device sleep to hide host time."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()
    times: list[float] = []
    cycles = FIRST_SLEEP_CYCLES
    while len(times) < rounds:
        torch.cuda._sleep(cycles)
        start.record()
        for _ in range(calls):
            call()
        end.record()
        woke_early = start.query()
        end.synchronize()
        if not woke_early:
            times.append(start.elapsed_time(end) / 1e3 / calls)
        elif (cycles := cycles * 2) > LONGEST_SLEEP_CYCLES:
            raise RuntimeError("host time cannot be hidden: the call waits for the device")
    return statistics.median(times)


def waits_for_device(call: Call) -> bool:
    """Such a call needs `busy_seconds`, since its host time cannot be hidden."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def replay_seconds(call: Call, calls: int = CALLS_PER_GRAPH) -> float:
    """Device time within a CUDA graph of many calls, among which the graph's launch is shared."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(calls):
            call()
    return device_seconds(graph.replay) / calls


def kernel_seconds(call: Call, device: str) -> float:
    return device_seconds(call) if device == "cuda" else wall_seconds(call)


def profile_kernels(call: Call, device: str) -> list[tuple[str, float]]:
    """The name and microseconds of each GPU kernel of a call, or of each library call on the CPU.

    Time in which two overlap counts for the earlier one, so the sum is the time that was busy.
    """
    on_gpu = device == "cuda"
    synchronize(device)
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as run:
        call()
        synchronize(device)
    events = [
        event
        for event in run.events()
        if (event.device_type == DeviceType.CUDA if on_gpu else "::" in event.name)
    ]
    kernels, busy_until = [], -math.inf
    for event in sorted(events, key=lambda event: event.time_range.start):
        start, end = max(event.time_range.start, busy_until), event.time_range.end
        if on_gpu or end > start:
            kernels.append((event.name, round(max(end - start, 0), 2)))
        busy_until = max(busy_until, end)
    return kernels


def busy_seconds(call: Call) -> float:
    """Device time by the profiler, for a call with too many launches to queue behind a sleep."""
    runs = (profile_kernels(call, "cuda") for _ in range(PROFILES))
    busy = statistics.median(sum(us for _, us in kernels) for kernels in runs)
    if not busy:
        raise RuntimeError("the profiler recorded no kernel")
    return busy / 1e6


def copy_rate(device: str) -> float:
    """Bytes read plus bytes written per second, by a copy far larger than the caches."""
    source = torch.ones(COPY_BYTES[device] // 4, device=device)
    target = torch.empty_like(source)
    with own_turn():
        return 2 * source.nbytes / kernel_seconds(lambda: target.copy_(source), device)
