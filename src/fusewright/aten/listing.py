"""Prints the page that lists what is lowered: `python -m fusewright.aten.listing`."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable

from fusewright.aten import random
from fusewright.aten.decompositions import FOR_TRAINING
from fusewright.aten.library import LIBRARY_FAMILIES
from fusewright.aten.lowerings import LOWERINGS, products

_OPENING = """\
# Lowered ops

What `torch.compile(..., backend="fusewright")` does with each ATen op. PyTorch first expands its
composite ops, such as `linear`, `cross_entropy` and `interpolate`, and makes in-place ops
functional. An op that is not on this page is a [fallback](pytorch.md#library-calls-and-fallbacks).

This page is written by `python -m fusewright.aten.listing > docs/lowered-ops.md`.
"""


def page() -> str:
    fused = [
        name
        for name, lowering in LOWERINGS.items()
        if name.startswith("aten.") and lowering.function.__module__ != products.__name__
    ]
    sections = {
        "Computed in kernels": _listed(name for name in fused if "_foreach_" not in name),
        "`foreach` ops, packed into few launches": _listed(n for n in fused if "_foreach_" in n),
        "Random ops, drawn in kernels": _listed(map(str, random.DECOMPOSITIONS)),
        "Expanded before training graphs are split": _listed(map(str, FOR_TRAINING)),
        "Library calls": "\n".join(
            ["| Family | Ops |", "|---|---|"]
            + [
                f"| {family} | {', '.join(f'`{name}`' for name in names)} |"
                for family, names in LIBRARY_FAMILIES.items()
            ]
        ),
    }
    return _OPENING + "".join(f"\n## {title}\n\n{text}\n" for title, text in sections.items())


def _listed(names: Iterable[str]) -> str:
    """Each op once, with its overloads unless it has only the default."""
    overloads: dict[str, list[str]] = {}
    for _, operator, overload in sorted(name.split(".") for name in names):
        overloads.setdefault(operator, []).append(overload)
    entries = [
        f"`{operator}`" + ("" if found == ["default"] else f" ({', '.join(found)})")
        for operator, found in overloads.items()
    ]
    return textwrap.fill(", ".join(entries), 100, break_long_words=False)


if __name__ == "__main__":
    print(page(), end="")
