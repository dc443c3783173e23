"""Stand-ins that raise `NotImplementedError` for the parts of nvFuser's API that we lack."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn


def unsupported(name: str, reason: str = "") -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise NotImplementedError(f"{name} is not implemented{f': {reason}' if reason else ''}")

    refuse.__name__ = name.rpartition(".")[2]
    refuse.__doc__ = f"Raises `NotImplementedError`{f': {reason}' if reason else ''}."
    return refuse


def blackwell_only(name: str) -> Callable[..., NoReturn]:
    return unsupported(name, "in nvFuser it needs a Blackwell GPU")


def matmul_scheduling(name: str) -> Callable[..., NoReturn]:
    return unsupported(name, "products are library calls")
