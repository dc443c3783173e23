"""A tensor fusion compiler for NVIDIA GPUs and CPUs.

Names are imported on first use, so `import fusewright` loads neither PyTorch, CUDA nor LLVM.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fusewright.errors import CompilerError as CompilerError
    from fusewright.errors import FusewrightError as FusewrightError
    from fusewright.errors import GraphError as GraphError
    from fusewright.errors import InputError as InputError
    from fusewright.errors import ScheduleError as ScheduleError
    from fusewright.frontend.explain import explain as explain
    from fusewright.nvfuser import DataType as DataType
    from fusewright.nvfuser import FusionDefinition as FusionDefinition

__version__ = "0.1.0"

_HOMES = {
    "CompilerError": "errors",
    "DataType": "nvfuser",
    "FusewrightError": "errors",
    "FusionDefinition": "nvfuser",
    "GraphError": "errors",
    "InputError": "errors",
    "ScheduleError": "errors",
    "explain": "frontend.explain",
}
"""The module that defines each public name."""

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fusewright' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"fusewright.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
