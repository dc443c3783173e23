"""A report as tables for a terminal, and the wording that its page shares."""

from __future__ import annotations

import io
from collections.abc import Iterable, Mapping, Sequence

from fusewright.debug.steps import StepReport
from fusewright.ir.graph import Source

_WIDTH = 140
_NUMBERS = ("Runs", "Bytes", "Time", "Share")


def as_text(summary: str, tables: Mapping[tuple[str, ...], Sequence[Sequence[str]]]) -> str:
    """`tables` gives the rows under each set of headings. One with no rows is left out."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    text = io.StringIO()
    console = Console(
        file=text, width=_WIDTH, color_system=None, markup=False, emoji=False, force_jupyter=False
    )
    console.print(summary)
    for headings, rows in tables.items():
        table = Table(box=box.ASCII2)
        for heading in headings:
            is_number = heading in _NUMBERS
            justify = "right" if is_number else "left"
            table.add_column(heading, justify=justify, overflow="fold", no_wrap=is_number)  # type: ignore[arg-type]
        for row in rows:
            table.add_row(*row)
        if rows:
            console.print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().rstrip().splitlines())


def step_cells(step: StepReport) -> dict[str, str]:
    """By their headings."""
    cells = {
        "Step": step.name if step.kind == "kernel" else f"{step.name} ({step.kind})",
        "Runs": f"{step.runs}",
    }
    if step.seconds is not None:
        cells |= {"Time": duration(step.seconds), "Share": f"{step.time_share:.1%}"}
        cells["Of its limit"] = f"{step.limit_share:.0%} {step.limit}" if step.limit else ""
    where = [*abridged(step.modules), places(step.locations)]
    return cells | {"Bytes": f"{step.bytes_moved:,}", "From": "\n".join(filter(None, where))}


def abridged(names: Sequence[str], most: int = 2) -> list[str]:
    return [*names[:most], f"and {len(names) - most} more"] if len(names) > most else [*names]


def places(locations: Iterable[Source | None]) -> str:
    """The lines in each file, such as `model.py:12-19`."""
    lines: dict[str, list[int]] = {}
    for location in locations:
        if location is not None and location.line:
            file = location.file.replace("\\", "/").rpartition("/")[2]
            lines.setdefault(file, []).append(location.line)
    spans = {file: sorted({min(found), max(found)}) for file, found in lines.items()}
    return " ".join(f"{file}:{'-'.join(map(str, span))}" for file, span in spans.items())


def counted(count: int, noun: str, plural: str = "s") -> str:
    return f"{count} {noun}{plural * (count != 1)}"


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:,.2f} ms"
