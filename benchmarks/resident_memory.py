"""Resident memory of this process over many calls on the CPU, each with new sizes. Linux only."""

from __future__ import annotations

import argparse
import mmap
import random
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import accuracy
from benchmarks.options import positive

MOST_ROWS, MOST_COLUMNS = 400, 2000
READINGS = 10


def rows_and_columns(x: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    return F.gelu(x + bias).softmax(-1), x.sum(0)


def resident_mebibytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 2**20


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=positive, default=10_000)
    calls = parser.parse_args(arguments).calls
    compiled = torch.compile(rows_and_columns, backend="fusewright", dynamic=True)
    sizes, values = random.Random(0), torch.randn(MOST_ROWS * MOST_COLUMNS)
    print(f"{'calls':>8}{'MiB':>8}")
    for call in range(1, calls + 1):
        rows, columns = sizes.randint(2, MOST_ROWS), sizes.randint(2, MOST_COLUMNS)
        inputs = values[: rows * columns].view(rows, columns).detach(), values[:columns].detach()
        results = compiled(*inputs)
        if call % max(calls // READINGS, 1) == 0:
            print(f"{call:8}{resident_mebibytes():8.1f}")
    accuracy.check(rows_and_columns, inputs, results)
    return 0


if __name__ == "__main__":
    sys.exit(main())
