"""The measurements behind the page: the command of each, and the file that keeps its result."""

from __future__ import annotations

import itertools
import json
import os
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "benchmarks" / "results"
Row = dict[str, Any]

_HUGE_PAGES = "THP_MEM_ALLOC_ENABLE=1"
COMMANDS = {
    "models_gpu": "models --device cuda --together --backend eager inductor fusewright",
    "decode_gpu": "decode --device cuda --jobs 5",
    "vision_gpu": "vision --device cuda --only inductor fusewright",
    "programs_gpu": "programs --device cuda --only inductor fusewright",
    "products_gpu": "products --device cuda --jobs 14",
    "tiles_gpu": "tiles --device cuda --jobs 11",
    "tile_blocks_gpu": "tile_blocks --device cuda --only inductor fusewright",
    "flex_gpu": "flex --device cuda",
    "loss_gpu": "loss --device cuda",
    "cliffs_gpu": "cliffs --device cuda --jobs 6",
    "kernels_gpu": "kernels --device cuda --no-eager",
    "dynamic_gpu": "kernels --device cuda --no-eager --no-inductor --dynamic --jobs 12",
    "others_gpu": "kernels --device cuda --no-eager --no-inductor --others --jobs 12",
    "sweep_gpu": "sweep --device cuda --jobs 12",
    "few_rows_gpu": "few_rows --device cuda",
    "moe_gpu": "moe --device cuda",
    "startup_gpu": "startup --device cuda --jobs bert gpt2 --workers 6",
    "startup_decoding_gpu": "startup --device cuda --jobs smollm2 --layers 8 --workers 3",
    "host_time_gpu": "host_time --device cuda --no-inductor",
    "models_cpu": "models --device cpu",
    "decode_cpu": "decode --device cpu",
    "generation_cpu": "generation --device cpu",
    "embedding_cpu": "embedding --device cpu",
    "vision_cpu": "vision --device cpu",
    "flex_cpu": "OMP_NUM_THREADS=1 flex --device cpu",
    "cliffs_cpu": "cliffs --device cpu",
    "kernels_cpu": "kernels --device cpu --no-eager",
    "huge_pages_cpu": f"{_HUGE_PAGES} kernels --device cpu --no-eager",
    "no_reuse_cpu": f"{_HUGE_PAGES} FUSEWRIGHT_CPU_POOL_MB=0 kernels --device cpu --no-eager",
    "in_cache_cpu": "kernels --device cpu --no-eager --in-cache",
    "in_cache_bfloat16_cpu": "kernels --device cpu --no-eager --in-cache --dtype bfloat16",
    "startup_cpu": "OMP_NUM_THREADS=1 startup --device cpu",
    "host_time_cpu": "host_time --device cpu",
}
"""Environment variables, then a module of `benchmarks` and its arguments."""


@dataclass(frozen=True)
class Result:
    commit: str
    conditions: dict[str, Any]
    summary: dict[str, Row]
    rows: dict[str, Row]

    @property
    def mean(self) -> Row:
        return self.summary["geometric mean"]


def path_of(name: str) -> Path:
    return FOLDER / f"{name}.json"


def load(name: str) -> Result:
    kept = json.loads(path_of(name).read_text())
    rows = {row["name"]: row for row in kept["rows"]}
    return Result(kept["commit"], kept["conditions"], kept["summary"], rows)


def keep(name: str, report: dict[str, Any], commit: str) -> None:
    """Save what a benchmark's --json wrote, without profiles, and with one line for each case."""
    if failed := [row["name"] for row in report["rows"] if "error" in row]:
        raise ValueError(f"{name} is not kept, because these cases failed: {', '.join(failed)}")
    if ("CPU" in report["conditions"]["device"]) != name.endswith("_cpu"):
        raise ValueError(f"{name} cannot come from {report['conditions']['device']}")
    head = {"commit": commit, "conditions": report["conditions"], "summary": report["summary"]}
    lines = [f' "{key}": {json.dumps(_shortened(value))},' for key, value in head.items()]
    rows = (_shortened({"name": row["name"]} | row) for row in report["rows"])
    lines += [' "rows": [', ",\n".join(f"  {json.dumps(row)}" for row in rows), " ]"]
    path_of(name).write_text("\n".join(["{", *lines, "}\n"]))


def _shortened(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _shortened(x) for key, x in value.items() if not isinstance(x, list)}
    return float(f"{value:.5g}") if isinstance(value, float) else value


def measure(name: str) -> dict[str, Any]:
    words = shlex.split(COMMANDS[name])
    variables = dict(x.split("=") for x in itertools.takewhile(lambda x: "=" in x, words))
    module, *arguments = words[len(variables) :]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.json")
        command = [sys.executable, "-m", f"benchmarks.{module}", *arguments, "--json", str(path)]
        subprocess.run(command, cwd=ROOT, env=os.environ | variables, check=True)
        return json.loads(path.read_text())


def source_commit() -> str:
    """The last commit that changed the compiler, so that editing the page outdates no figure."""
    command = ["git", "log", "-1", "--format=%h", "--", "src"]
    return subprocess.check_output(command, cwd=ROOT, text=True).strip()
