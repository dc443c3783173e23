"""The page's charts."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

from matplotlib.figure import Figure

from benchmarks import plot
from benchmarks.page.labels import label
from benchmarks.page.results import Result, path_of


@dataclass(frozen=True)
class Chart:
    draw: Callable[..., Figure]
    sources: tuple[str, ...]
    """The results that `draw` is given."""

    @property
    def stamp(self) -> str:
        """Saved in the image, so that a test can tell a stale chart without drawing it."""
        data = "".join(path_of(name).read_text() for name in self.sources)
        return f"results {hashlib.sha256(data.encode()).hexdigest()[:16]}"


def overview(decoding: Result, models: Result, vision: Result) -> Figure:
    groups = {
        f"{title}, on an {result.conditions['device']}": _speedups(result, key)
        for title, result, key in (
            ("Decoding, one step", decoding, "speedup"),
            ("Transformers", models, "speedup_over_inductor"),
            ("Convolutional networks, device time", vision, "speedup_over_inductor"),
        )
    }
    counts = [len(bars) for bars in groups.values()]
    figure = Figure(figsize=(8, 0.21 * sum(counts) + 1.6), layout="constrained")
    panels = figure.subplots(len(groups), sharex=True, height_ratios=counts)
    for panel, (title, bars) in zip(panels, groups.items(), strict=True):
        drawn = panel.barh(list(bars), list(bars.values()), 0.72, color="tab:blue")
        panel.bar_label(drawn, fmt="%.2f", padding=3)
        inductor = panel.axvline(1, color="black", linestyle="--", linewidth=1)
        panel.set_title(title, loc="left", fontsize="medium", fontweight="bold")
        panel.set_ylim(len(bars) - 0.5, -0.5)
        panel.spines[:].set_visible(False)
        panel.tick_params(length=0)
    panels[-1].set_xlim(0, 1.1 * max(max(bars.values()) for bars in groups.values()))
    panels[-1].legend([inductor], ["Inductor"], loc="lower right", frameon=False)
    panels[-1].set_xlabel("Times the speed of Inductor")
    return figure


def _speedups(result: Result, key: str) -> dict[str, float]:
    found = {label(name.split("/")[0]): x[key] for name, x in result.rows.items() if key in x}
    return dict(sorted(found.items(), key=lambda item: -item[1]))


def shares(result: Result) -> Figure:
    report = {"conditions": result.conditions, "summary": result.summary}
    return plot.draw(report | {"rows": list(result.rows.values())}, "fusewright")


CHARTS = {
    "overview.svg": Chart(overview, ("decode_gpu", "models_gpu", "vision_gpu")),
    "workloads.svg": Chart(shares, ("kernels_gpu",)),
    "sweep.svg": Chart(shares, ("sweep_gpu",)),
}
