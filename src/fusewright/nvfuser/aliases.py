"""Makes `import nvfuser_direct` and `import nvfuser` give this package."""

from __future__ import annotations

import importlib
import sys

from fusewright.errors import FusewrightError

_PACKAGE = "fusewright.nvfuser"
_SUBMODULES = {
    **{
        name: f"{_PACKAGE}.{name}"
        for name in (
            "benchmark_utils",
            "idm",
            "multidevice",
            "nvf_cutlass",
            "nvfuser_direct_version",
            "ops",
            "pytorch_utils",
            "schedule",
        )
    },
    "nvfuser_version": f"{_PACKAGE}.nvfuser_direct_version",
    "_C": _PACKAGE,
    "_C_DIRECT": _PACKAGE,
}


def install() -> None:
    """Call it before anything that imports nvFuser, such as Thunder. It lasts for the process."""
    package, names = sys.modules[_PACKAGE], ("nvfuser_direct", "nvfuser")
    for name in names:
        if sys.modules.get(name, package) is not package:
            raise FusewrightError(
                f"another {name} is already imported: {sys.modules[name]}",
                hint="call fusewright.nvfuser.install() before importing it",
            )
    sys.modules.update(dict.fromkeys(names, package))
    for submodule, home in _SUBMODULES.items():
        module = importlib.import_module(home)
        setattr(package, submodule, module)
        sys.modules.update({f"{name}.{submodule}": module for name in names})
