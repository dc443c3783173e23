"""Results as a table and as JSON, both written row by row so that an interrupted run keeps them."""

from __future__ import annotations

import argparse
import json
import os
import platform
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

Row = dict[str, Any]
"""A case's `name`, its figures by column key, and `error` if it failed."""

SUMMARIES = {"geometric mean": statistics.geometric_mean, "median": statistics.median, "min": min}


@dataclass(frozen=True)
class Column:
    key: str
    heading: tuple[str, str]
    format: str = ".1f"
    summarised: bool = True

    def pad(self, text: str) -> str:
        return text.rjust(max(7, *map(len, self.heading)))


def describe_machine(device: str) -> dict[str, Any]:
    if device == "cuda":
        return {"device": torch.cuda.get_device_name(), "torch": str(torch.__version__)}
    return {
        "device": f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()})",
        "threads": torch.get_num_threads(),
        "THP_MEM_ALLOC_ENABLE": os.environ.get("THP_MEM_ALLOC_ENABLE", "unset"),
        "torch": str(torch.__version__),
    }


class Report:
    def __init__(
        self,
        options: argparse.Namespace,
        conditions: dict[str, Any],
        columns: Sequence[Column],
        names: Sequence[str],
    ) -> None:
        self.options = options
        self.conditions = conditions
        self.columns = columns
        self.name_width = max(map(len, [*names, *SUMMARIES]))
        self.rows: list[Row] = []
        for key, value in conditions.items():
            print(f"{key}: {value:.1f}" if isinstance(value, float) else f"{key}: {value}")
        for line in zip(*(column.heading for column in columns), strict=True):
            self._print_line("", line)

    def add(self, row: Row) -> None:
        self.rows.append(row)
        self._print_row(row)
        if self.options.json:
            document = {
                "options": vars(self.options),
                "conditions": self.conditions,
                "rows": self.rows,
                "summary": self._summary(),
            }
            self.options.json.write_text(json.dumps(document, indent=1, default=str) + "\n")

    def finish(self) -> int:
        """Print the summary and return the exit status."""
        for name, figures in self._summary().items():
            if figures:
                self._print_row({"name": name, **figures})
        failed = [row["name"] for row in self.rows if "error" in row]
        if failed:
            print(f"{len(failed)} of {len(self.rows)} failed, and are not in the summary: ", end="")
            print(", ".join(failed))
        return 1 if failed else 0

    def _summary(self) -> dict[str, dict[str, float]]:
        passed = [row for row in self.rows if "error" not in row]
        figures = {
            column.key: [row[column.key] for row in passed if column.key in row]
            for column in self.columns
            if column.summarised
        }
        return {
            name: {key: summarise(values) for key, values in figures.items() if values}
            for name, summarise in SUMMARIES.items()
        }

    def _print_row(self, row: Row) -> None:
        cells = [format(row[c.key], c.format) if c.key in row else "-" for c in self.columns]
        self._print_line(row["name"], cells, f"  FAILED {row['error']}" if "error" in row else "")

    def _print_line(self, name: str, cells: Sequence[str], remark: str = "") -> None:
        padded = (column.pad(cell) for column, cell in zip(self.columns, cells, strict=True))
        print(name.ljust(self.name_width), " ".join(padded) + remark, flush=True)
