"""Compiles a function of ops once for each kind of arguments."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import torch

from fusewright import ops
from fusewright.ir.graph import Graph, Value
from fusewright.ir.symbolic import Int, symbol
from fusewright.runtime.driver import compile_graph
from fusewright.runtime.plan import Plan

Build: TypeAlias = Callable[..., Value | Sequence[Value]]


class Varying(NamedTuple):
    """A positive size that the plan reads from its arguments."""

    name: str
    hint: int
    most: float = math.inf


class TensorKind(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    shape: tuple[int | Varying, ...]


@lru_cache(maxsize=512)
def plan_for(build: Build, kinds: tuple[Hashable, ...]) -> Plan:
    return compile_graph(graph_for(build, kinds))


def graph_for(build: Build, kinds: tuple[Hashable, ...]) -> Graph:
    """The graph takes the dense tensors and the varying sizes. Other arguments are built in.

    Each result is dense, and has memory of its own.
    """
    arguments: list[Any] = []
    inputs: list[Value] = []
    for label, kind in zip(inspect.signature(build).parameters, kinds, strict=True):
        if isinstance(kind, TensorKind):
            shape = [_size(size) for size in kind.shape]
            inputs.append(ops.tensor_input(label, shape, kind.dtype, kind.device))
            arguments.append(inputs[-1])
        elif isinstance(kind, Varying):
            arguments.append(_size(kind))
            inputs.append(ops.size_input(label, arguments[-1]))
        else:
            arguments.append(kind)
    results = build(*arguments)
    listed = [results] if isinstance(results, Value) else results
    outputs = tuple(ops.materialize(x, private=True) for x in listed)
    return Graph(tuple(inputs), outputs)


def _size(size: int | Varying) -> Int:
    return size if isinstance(size, int) else symbol(size.name, 1, size.most, size.hint)
