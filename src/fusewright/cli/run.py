"""`fusewright run`: runs a script that imports nvFuser, such as a saved repro, on fusewright."""

from __future__ import annotations

import contextlib
import runpy
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fusewright import nvfuser
from fusewright.errors import InputError
from fusewright.export.saved.files import available_device
from fusewright.nvfuser.arguments import forced_device


def run_script(
    script: Path,
    device: str | None = None,
    arguments: Sequence[str] = (),
    run_name: str = "__main__",
) -> dict[str, Any]:
    """Run `script`, as `__main__` unless told otherwise, and return its variables.

    Given `device`, the tensors and fusions that the script puts on a GPU go there instead.
    """
    if not script.is_file():
        raise InputError(f"expected a Python script, but {script} is not a file")
    moved = contextlib.nullcontext() if device is None else _moved_to(available_device(device))
    nvfuser.install()
    saved = sys.argv, sys.path
    sys.argv, sys.path = [str(script), *arguments], [str(script.resolve().parent), *sys.path]
    try:
        with moved:
            return runpy.run_path(str(script), run_name=run_name)
    finally:
        sys.argv, sys.path = saved


@contextlib.contextmanager
def _moved_to(device: torch.device) -> Iterator[None]:
    token = forced_device.set(device)
    try:
        with _Redirect(device):
            yield
    finally:
        forced_device.reset(token)


class _Redirect(TorchFunctionMode):
    """Sends every request for a CUDA device to `device`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        keywords = dict(kwargs or {})
        if func is torch.Tensor.cuda:
            return args[0].to(self._device)
        if _is_cuda(keywords.get("device")):
            keywords["device"] = self._device
        if func is torch.Tensor.to and len(args) > 1 and _is_cuda(args[1]):
            args = (args[0], self._device, *args[2:])
        return func(*args, **keywords)


def _is_cuda(device: object) -> bool:
    is_named = isinstance(device, str | torch.device) and str(device).startswith("cuda")
    return is_named or type(device) is int
