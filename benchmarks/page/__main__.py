"""Writes the tables and charts of docs/performance.md from the files in benchmarks/results.

To add a table, name its command in results.py and its columns in tables.py, put
`<!-- table NAME -->` and `<!-- end -->` on two lines of the page, and measure or keep its result.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import plot
from benchmarks.options import pattern, select
from benchmarks.page import results, text
from benchmarks.page.charts import CHARTS


def write_page() -> None:
    text.PAGE.write_text(text.filled(text.PAGE.read_text()))
    for name, chart in CHARTS.items():
        figure = chart.draw(*map(results.load, chart.sources))
        plot.save(figure, text.PAGE.with_name(name), chart.stamp)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--measure", type=pattern, metavar="REGEX", help="first run the commands with such names"
    )
    parser.add_argument(
        "--keep",
        type=Path,
        nargs="+",
        default=[],
        metavar="NAME.json",
        help="first take these files, which the commands' --json wrote, as the results so named",
    )
    parser.add_argument("--commit", help="that was measured (default: the last to change src)")
    options = parser.parse_args(arguments)
    if unknown := [path.name for path in options.keep if path.stem not in results.COMMANDS]:
        parser.error(f"{', '.join(unknown)}: a file's name is one of {', '.join(results.COMMANDS)}")
    names = select(parser, results.COMMANDS, options.measure) if options.measure else []
    files = {path.stem: path for path in options.keep}

    status = 0
    for name in (*names, *files):
        # One failure must not cost the measurements that follow it.
        try:
            commit = options.commit or results.source_commit()
            report = json.loads(files[name].read_text()) if name in files else results.measure(name)
            results.keep(name, report, commit)
        except (OSError, ValueError, subprocess.CalledProcessError) as error:
            print(f"{name} keeps its earlier result: {error}", file=sys.stderr)
            status = 1
    write_page()
    return status


if __name__ == "__main__":
    sys.exit(main())
