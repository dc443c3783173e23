"""What generated host code asks of PyTorch. Tests are source text, since a call would cost more."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import torch
from torch.autograd import profiler
from torch.utils import _python_dispatch

Namer: TypeAlias = Callable[[object], str]
"""Gives the name by which the code can reach an object."""

profiler_event: Callable[[str], AbstractContextManager[Any]] = (
    torch._C._profiler._RecordFunctionFast
)
"""Shows its block as an op of this name."""


def is_profiling_source(name: Namer) -> str:
    return f"{name(profiler)}._is_profiler_enabled"


def may_be_recording_source(name: Namer) -> str:
    """As `may_be_recording()`."""
    return f"{name(_python_dispatch)}._is_in_torch_dispatch_mode or {name(torch._C._is_tracing)}()"
