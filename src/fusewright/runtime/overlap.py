"""Arguments that share memory, which a plan that writes must not be given."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.errors import InputError
from fusewright.ir.graph import HOST, Graph
from fusewright.ops.boundary import with_strides


def ready_for_writes(graph: Graph, arguments: Sequence[Any]) -> list[Any]:
    """The arguments, with a copy for each that shares memory with one that is written.

    Autograd is told of the writes, since it does not see kernels.
    """
    targets = {mutation.target for mutation in graph.mutations}
    given = list(zip(graph.inputs, arguments, strict=True))
    written = [argument for value, argument in given if value in targets]
    # Sorted, since an optimiser step writes too many tensors to try every pair.
    spans = sorted(_span(x) for x in written if x.numel())
    if any(later[0] < earlier[1] for earlier, later in itertools.pairwise(spans)):
        raise InputError("two arguments that are both written share memory")

    def is_written(x: Tensor) -> bool:
        start, end = _span(x)
        before = bisect.bisect_left(spans, (end,))
        return bool(x.numel() and before) and spans[before - 1][1] > start

    if any(
        n > 1 and step == 0 for x in written for n, step in zip(x.shape, x.stride(), strict=True)
    ):
        raise InputError("an argument that is written is expanded: its elements share memory")
    torch.autograd.graph.increment_version([x for x in written if not x.is_inference()])
    return [
        with_strides(x, x.stride(), copy=True)
        if value not in targets and value.device != HOST and is_written(x)
        else x
        for value, x in given
    ]


def overlap(a: Tensor, b: Tensor) -> bool:
    (a_start, a_end), (b_start, b_end) = _span(a), _span(b)
    return bool(a.numel() and b.numel()) and a_start < b_end and b_start < a_end


def _span(x: Tensor) -> tuple[int, int]:
    last = sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size()
