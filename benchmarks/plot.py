"""Draw the shares of the copy rate in the JSON of `benchmarks.sweep` or `benchmarks.kernels`."""

from __future__ import annotations

import argparse
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

PANELS_ACROSS = 4
LINE_STYLES = {"bfloat16": "-", "float32": "--", "float16": ":"}


def draw(results: dict[str, Any], tested: str) -> Figure:
    is_sweep = any("length" in row for row in results["rows"])
    figure = (_draw_sweep if is_sweep else _draw_workloads)(results, tested)
    conditions = results["conditions"]
    figure.suptitle(f"{conditions['device']}, copy rate {conditions['copy GB/s']:,.0f} GB/s")
    figure.supylabel("% of the copy rate")
    return figure


def save(figure: Figure, path: Path, description: str | None = None) -> None:
    # With fixed ids and no date, the same figures give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "sweep", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Description": description})


def _colours(tested: str) -> dict[str, str]:
    return {"inductor": "tab:gray", tested: "tab:blue"}


def _draw_workloads(results: dict[str, Any], tested: str) -> Figure:
    rows, means = results["rows"], results["summary"]["geometric mean"]
    colours = _colours(tested)
    backends = [backend for backend in colours if f"{backend}_share" in means]
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    panel, width = figure.subplots(), 0.8 / max(len(backends), 1)
    for n, backend in enumerate(backends):
        key, shift = f"{backend}_share", (n - (len(backends) - 1) / 2) * width
        panel.bar(
            [position + shift for position in range(len(rows))],
            [100 * row.get(key, math.nan) for row in rows],
            width,
            color=colours[backend],
            label=f"{backend}, geometric mean {means[key]:.0%}",
        )
    panel.set_xticks(range(len(rows)), [row["name"] for row in rows], rotation=45, ha="right")
    panel.margins(x=0.01)
    panel.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def _draw_sweep(sweep: dict[str, Any], tested: str) -> Figure:
    functions = list(dict.fromkeys(row["function"] for row in sweep["rows"]))
    across = min(PANELS_ACROSS, len(functions))
    down = math.ceil(len(functions) / across)
    figure = Figure(figsize=(max(3.2 * across, 8), 2.6 * down + 0.9), layout="constrained")
    panels = list(figure.subplots(down, across, sharey=True, squeeze=False).flat)
    for unused in panels[len(functions) :]:
        unused.remove()
    legend: dict[str, Any] = {}
    for function, panel in zip(functions, panels, strict=False):
        rows = [row for row in sweep["rows"] if row["function"] == function]
        _draw_panel(panel, sorted(rows, key=lambda row: row["length"]), tested)
        panel.set_title(function)
        handles, labels = panel.get_legend_handles_labels()
        legend.update(zip(labels, handles, strict=True))
    panels[0].set_ylim(bottom=0)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=5, frameon=False)
    return figure


def _draw_panel(panel: Axes, rows: list[dict[str, Any]], tested: str) -> None:
    for backend, colour in _colours(tested).items():
        for dtype, style in LINE_STYLES.items():
            key = f"{backend}_share"
            line = [row for row in rows if row["dtype"] == dtype]
            if any(key in row for row in line):
                panel.plot(
                    [row["length"] for row in line],
                    [100 * row.get(key, math.nan) for row in line],
                    f".{style}",
                    color=colour,
                    label=f"{backend}, {dtype}",
                )
    if failed := [row["length"] for row in rows if "error" in row]:
        panel.plot(failed, [0] * len(failed), "rx", clip_on=False, label="failed")
    panel.set_xscale("log", base=2)
    panel.set_xlabel("row length")
    panel.grid(alpha=0.3)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="written by their --json")
    parser.add_argument("image", type=Path, help="the file to write, such as sweep.svg")
    options = parser.parse_args(arguments)
    try:
        results = json.loads(options.json.read_text())
        figure = draw(results, results["options"]["backend"])
    except OSError as error:
        parser.error(str(error))
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        parser.error(f"{options.json} holds no shares of the copy rate: {error!r}")
    save(figure, options.image)
    return 0


if __name__ == "__main__":
    sys.exit(main())
