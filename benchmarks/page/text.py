"""Fills the page between each `<!-- table NAME -->` and the `<!-- end -->` after it."""

from __future__ import annotations

import re

from benchmarks.page import results
from benchmarks.page.tables import SUMMARIES, TABLES

PAGE = results.ROOT / "docs" / "performance.md"
BLOCK = re.compile(r"<!-- table (\w+) -->\n.*?<!-- end -->", re.S)


def filled(page: str) -> str:
    if (names := sorted(BLOCK.findall(page))) != sorted(TABLES):
        wrong = sorted(x for x in {*names, *TABLES} if names.count(x) != 1 or x not in TABLES)
        raise ValueError(f"a table must be in TABLES, and once on the page: {', '.join(wrong)}")
    return BLOCK.sub(lambda match: _block(match[1]), page)


def _block(name: str) -> str:
    used: dict[str, results.Result] = {}
    parts = [TABLES[name](lambda source: used.setdefault(source, results.load(source)))]
    if name not in SUMMARIES:
        parts.append("<br>\n".join(f"<sub>{_origin(*item)}</sub>" for item in used.items()))
    return "\n\n".join([f"<!-- table {name} -->", *parts, "<!-- end -->"])


def _origin(name: str, result: results.Result) -> str:
    conditions = result.conditions
    version = ".".join(conditions["torch"].split(".")[:2])
    rates = "".join(f", {x:,.0f} GB/s" for key, x in conditions.items() if key.endswith("GB/s"))
    machine = f"{conditions['device']}{rates}, PyTorch {version}"
    return f"`{results.COMMANDS[name]}`: {machine}, commit {result.commit}"
