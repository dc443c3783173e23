"""What every command shares: progress, output and exit statuses."""

from __future__ import annotations

import contextlib
import json
import math
import traceback
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any

import typer
from rich.console import Console
from rich.text import Text

from fusewright.errors import CompilerError, DivergenceError, FusewrightError


class Status(IntEnum):
    OK = 0
    FOUND = 1
    """The command worked, and found something wrong."""
    BAD_INPUT = 2
    INTERNAL = 3


@contextlib.contextmanager
def working(as_json: bool) -> Iterator[Callable[[str], None]]:
    """Gives a function that shows progress on standard error, and turns errors into statuses."""
    console = Console(stderr=True)
    try:
        with console.status("") if console.is_terminal else contextlib.nullcontext() as spinner:
            yield lambda step: spinner.update(Text(step)) if spinner else typer.echo(step, err=True)
    except typer.Exit:
        raise
    except Exception as error:
        status = _status_of(error)
        if status is Status.INTERNAL:
            traceback.print_exc()
        typer.echo(printable(f"error: {error}"), err=True)
        if as_json:
            typer.echo(json.dumps({"error": str(error), "kind": type(error).__name__}))
        raise typer.Exit(status) from None


def _status_of(error: Exception) -> Status:
    if isinstance(error, DivergenceError):
        return Status.FOUND
    is_ours = isinstance(error, CompilerError) or not isinstance(
        error, FusewrightError | OSError | IndexError
    )
    return Status.INTERNAL if is_ours else Status.BAD_INPUT


def finish(as_json: bool, facts: dict[str, Any], text: str, status: Status = Status.OK) -> None:
    typer.echo(json.dumps(_strict(facts), indent=2) if as_json else printable(text))
    raise typer.Exit(status)


def printable(text: str) -> str:
    """Names come from files, and must not reach the terminal as control sequences."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def _strict(data: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(data, dict):
        return {key: _strict(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return list(map(_strict, data))
    return None if isinstance(data, float) and not math.isfinite(data) else data
