"""`fusewright doctor`: what is installed, and whether each device can run a kernel."""

from __future__ import annotations

import platform
from importlib import metadata
from typing import Any

import torch

import fusewright
from fusewright.cli.storage import cache_facts, describe_cache

_PACKAGES = ("torch", "llvmlite", "safetensors", "cuda-bindings", "jax")


def diagnose() -> dict[str, Any]:
    versions = {"fusewright": fusewright.__version__, "python": platform.python_version()}
    names = {"cpu": f"{platform.machine()}, {torch.get_num_threads()} threads"}
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        major, minor = torch.cuda.get_device_capability(index)
        names[f"cuda:{index}"] = f"{torch.cuda.get_device_name(index)}, sm_{major}{minor}"
    return {
        "versions": versions | {name: _version(name) for name in _PACKAGES},
        "nvrtc": _nvrtc(),
        "devices": [
            {"device": d, "name": name, "problem": _problem(d)} for d, name in names.items()
        ],
        "cache": cache_facts(),
    }


def describe(facts: dict[str, Any]) -> str:
    rows = [(name, version or "not installed") for name, version in facts["versions"].items()]
    nvrtc = facts["nvrtc"]
    rows.append(("NVRTC", nvrtc["version"] or f"not found; only a GPU needs it. {nvrtc['advice']}"))
    for entry in facts["devices"]:
        rows.append(
            (entry["device"], f"{entry['name']}: {entry['problem'] or 'a test kernel ran'}")
        )
    rows.append(("cache", describe_cache(facts["cache"])))
    return "\n".join(f"{name:<14}{value}" for name, value in rows)


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _nvrtc() -> dict[str, str | None]:
    from fusewright.cuda import nvrtc

    try:
        return {"version": nvrtc.version(), "advice": None}
    except fusewright.FusewrightError:
        advice = "Install a CUDA build of PyTorch, or: pip install cuda-bindings nvidia-cuda-nvrtc"
        return {"version": None, "advice": advice}


def _problem(device: str) -> str | None:
    try:
        x = torch.arange(64.0, device=device)
        total = fusewright.trace(lambda x: (x * x + 1).sum(), x)(x)
        return None if total == (x * x + 1).sum() else "a test kernel gave a wrong result"
    except Exception as error:  # Whatever stops a kernel is the diagnosis.
        return f"{type(error).__name__}: {error}"
