"""Timers for pytest-benchmark: each call gives the running total of kernel time, in seconds."""

from __future__ import annotations

from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile


class Timer:
    def __init__(self) -> None:
        self.current_time = 0.0

    def cleanup(self) -> None:
        """Stop measuring."""


class TorchProfileTimer(Timer):
    """Counts the time of every GPU kernel between one call and the next, or of CPU ops."""

    def __init__(self) -> None:
        super().__init__()
        self._running: profile | None = None

    def __call__(self) -> float:
        has_gpu = torch.cuda.is_available()
        if self._running is None:
            activity = ProfilerActivity.CUDA if has_gpu else ProfilerActivity.CPU
            self._running = profile(activities=[activity])
            self._running.start()
            return self.current_time
        finished = self._running
        self.cleanup()
        events: Any = finished.key_averages()
        self.current_time += 1e-6 * sum(
            event.self_device_time_total if has_gpu else event.self_cpu_time_total
            for event in events
            if not has_gpu or event.device_type.name == "CUDA"
        )
        return self.current_time

    def cleanup(self) -> None:
        if self._running is not None:
            self._running.stop()
            self._running = None


CuptiTimer = TorchProfileTimer
"""PyTorch's profiler reads CUPTI."""


class FusionProfileTimer(Timer):
    """Counts the kernel time of a definition that is executed with `profile=True`."""

    def __init__(self) -> None:
        super().__init__()
        self.fd: Any = None
        self._is_running = False

    def set_fd(self, fd: Any) -> None:
        self.fd = fd

    def __call__(self) -> float:
        if self._is_running:
            self.current_time += self.fd.profile().kernel_time_ms / 1e3
        self._is_running = not self._is_running
        return self.current_time
