"""The workloads at sizes that stay in a CPU's cache."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from benchmarks.workloads import Workload

LIMIT_BYTES = 1 << 20
FEWEST_ROWS = 4

# These have further dims, too large to fit however few the rows are.
_SMALLER_DIMS: dict[str, dict[str, Any]] = {
    "masked_softmax": {"cols": 128},
    "nchw_to_nhwc": {"inputs": lambda r, m, n: (r(m, n, 14, 14),)},
    "rope": {"inputs": lambda r, m, n: (r(1, m, 8, n), r(m, n), r(m, n)), "rows": 4096},
    "groupnorm_silu": {"inputs": lambda r, m, n: (r(m, n, 8, 8), r(n), r(n))},
}


def fit_in_cache(workload: Workload, dtype: torch.dtype) -> Workload:
    """Halve the rows, then their length, until inputs and outputs together fit the limit."""
    workload = replace(workload, **_SMALLER_DIMS.get(workload.name, {}))
    while workload.floor_bytes(workload.build("meta", dtype)) > LIMIT_BYTES:
        if workload.rows >= 2 * FEWEST_ROWS:
            workload = replace(workload, rows=workload.rows // 2)
        else:
            # An odd length is what makes a workload hard, so it stays odd.
            workload = replace(workload, cols=workload.cols // 2 | workload.cols % 2)
    return workload
