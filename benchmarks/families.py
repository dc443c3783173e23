"""Functions that take rows of any length, and a check of their results on a sample."""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from benchmarks import accuracy, workloads
from benchmarks.compare import Function
from benchmarks.workloads import Rand, Workload

SAMPLE_ENDS = 16
SAMPLE_BETWEEN = 96


@dataclass(frozen=True)
class Cut:
    """Slices of these outputs along `dim` depend only on the same slices of the inputs.

    `input_dims` has each input's matching dim, or None where the whole input is needed.
    """

    outputs: tuple[int, ...]
    dim: int
    input_dims: tuple[int | None, ...]


@dataclass(frozen=True)
class Family:
    fn: Function
    inputs: Function
    cuts: tuple[Cut, ...]

    def build(self, rows: int, length: int, device: str, dtype: torch.dtype) -> tuple[Tensor, ...]:
        torch.manual_seed(0)
        return Workload(self.fn.__name__, self.fn, self.inputs, rows, length).build(device, dtype)

    def check_sample(self, fn: Function, inputs: Sequence[Tensor], actual: Any) -> None:
        """`accuracy.check` on both ends of each cut, where the tails are, and at random between."""
        outputs = tree_leaves(actual)
        for cut in self.cuts:
            extent = inputs[0].shape[cut.input_dims[0]]
            if any(outputs[i].shape[cut.dim] != extent for i in cut.outputs):
                raise AssertionError(f"outputs {cut.outputs} need {extent} along dim {cut.dim}")
            index = torch.tensor(_sample(extent), device=inputs[0].device)
            sampled = [
                tensor if dim is None else tensor.index_select(dim, index)
                for tensor, dim in zip(inputs, cut.input_dims, strict=True)
            ]
            accuracy.check(
                functools.partial(_some_outputs, fn, cut.outputs),
                sampled,
                [outputs[i].index_select(cut.dim, index) for i in cut.outputs],
            )


def _sample(extent: int) -> list[int]:
    if extent <= 2 * SAMPLE_ENDS + SAMPLE_BETWEEN:
        return list(range(extent))
    between = random.Random(0).sample(range(SAMPLE_ENDS, extent - SAMPLE_ENDS), SAMPLE_BETWEEN)
    return [*range(SAMPLE_ENDS), *between, *range(extent - SAMPLE_ENDS, extent)]


def _some_outputs(fn: Function, positions: Sequence[int], *inputs: Tensor) -> list[Tensor]:
    outputs = tree_leaves(fn(*inputs))
    return [outputs[i] for i in positions]


def sum_outer(x: Tensor) -> Tensor:
    return x.sum(0)


def sum_middle(x: Tensor) -> Tensor:
    return x.sum(1)


def sum_inner(x: Tensor) -> Tensor:
    return x.sum(-1)


def transpose(x: Tensor) -> Tensor:
    return x.t().contiguous()


def _cube(r: Rand, rows: int, length: int) -> tuple[Tensor, ...]:
    outer = math.isqrt(rows)
    return (r(outer, math.ceil(rows / outer), length),)


FAMILIES = {
    "softmax": Family(workloads.softmax, workloads._one, (Cut((0,), 0, (0,)),)),
    "layernorm": Family(
        workloads.layernorm,
        lambda r, m, n: (r(m, n), r(n), r(n)),
        (Cut((0,), 0, (0, None, None)),),
    ),
    "layernorm_backward": Family(
        workloads.layernorm_backward,
        workloads._norm_grads,
        (Cut((0,), 0, (0, 0, None, 0, 0)), Cut((1, 2), 0, (1, 1, 0, None, None))),
    ),
    "sum_outer": Family(sum_outer, _cube, (Cut((0,), 0, (1,)),)),
    "sum_middle": Family(sum_middle, _cube, (Cut((0,), 0, (0,)),)),
    "sum_inner": Family(sum_inner, _cube, (Cut((0,), 0, (0,)),)),
    "transpose_from": Family(transpose, workloads._one, (Cut((0,), 1, (0,)),)),
    "transpose_to": Family(transpose, lambda r, m, n: (r(n, m),), (Cut((0,), 0, (1,)),)),
}
