"""Puts back what a call that was only meant to be looked at has changed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor


class Gradients:
    """The `.grad` of each tensor that a backward pass may add into."""

    def __init__(self) -> None:
        self._kept: dict[int, tuple[Tensor, Tensor | None, Tensor | None]] = {}
        self._visited: set[Any] = set()

    def keep(self, values: Iterable[object]) -> None:
        """For these tensors, and for the leaves that they were computed from."""
        tensors = [x for x in values if isinstance(x, Tensor) and x.requires_grad]
        pending = [x.grad_fn for x in tensors]
        while pending:
            if (function := pending.pop()) is not None and function not in self._visited:
                self._visited.add(function)
                pending += (earlier for earlier, _ in function.next_functions)
                tensors += filter(torch.is_tensor, [getattr(function, "variable", None)])
        for x in tensors:
            if (x.is_leaf or x.retains_grad) and id(x) not in self._kept:
                self._kept[id(x)] = x, x.grad, None if x.grad is None else x.grad.detach().clone()

    def restore(self) -> None:
        for x, grad, contents in self._kept.values():
            if grad is not None and contents is not None:
                with torch.no_grad():
                    grad.copy_(contents)
            x.grad = grad


@contextlib.contextmanager
def restoring(tensors: Sequence[Tensor]) -> Iterator[Gradients]:
    """Restores the contents of `tensors`, the random generators, and the kept gradients."""
    # An expanded tensor cannot be written, so it cannot have changed.
    writable = [x for x in tensors if x.layout is torch.strided and 0 not in x.stride()]
    copies, gradients = [x.detach().clone() for x in writable], Gradients()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices):
            yield gradients
    finally:
        gradients.restore()
        for x, copy in zip(writable, copies, strict=True):
            if x.shape == copy.shape and not torch.equal(x, copy):
                with torch.inference_mode(x.is_inference()):
                    x.detach().copy_(copy)
