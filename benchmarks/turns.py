"""Keeps other benchmark processes off the device while one times. One that dies lets go."""

from __future__ import annotations

import contextlib
import fcntl
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

QUEUE = Path(__file__).with_name("__init__.py")
"""Held by all that wait to time, so that no further work starts until they have."""


def join_others() -> None:
    """Use the device beside other processes, until the next `own_turn` or `leave`."""
    with QUEUE.open() as queue:
        fcntl.flock(queue, fcntl.LOCK_EX)
        fcntl.flock(_device_lock(), fcntl.LOCK_SH)


def leave() -> None:
    fcntl.flock(_device_lock(), fcntl.LOCK_UN)


@contextlib.contextmanager
def own_turn() -> Iterator[None]:
    leave()
    with QUEUE.open() as queue:
        fcntl.flock(queue, fcntl.LOCK_SH)
        fcntl.flock(_device_lock(), fcntl.LOCK_EX)
        try:
            yield
        finally:
            leave()


@functools.cache
def _device_lock() -> TextIO:
    return Path(__file__).open()
