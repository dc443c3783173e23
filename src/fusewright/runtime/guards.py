"""Explains why arguments do not fit a graph's inputs. The quick test is in the host code."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.errors import InputError
from fusewright.ir.graph import HOST, Graph, TensorType
from fusewright.ir.symbolic import Symbol, evaluate
from fusewright.ops import Input
from fusewright.ops.binding import bindings, measures


def number_types(dtype: torch.dtype) -> tuple[type, ...]:
    if dtype is torch.bool:
        return (bool,)
    if dtype.is_complex:
        return (complex, float, int, bool)
    return (float, int, bool) if dtype.is_floating_point else (int, bool)


def check_arguments(graph: Graph, arguments: Sequence[Any]) -> dict[Symbol, int]:
    """The symbols that the arguments bind. Raises `InputError` for the first that does not fit."""
    if len(arguments) != len(graph.inputs):
        raise InputError(f"expected {len(graph.inputs)} arguments, got {len(arguments)}")
    given = dict(zip(graph.inputs, arguments, strict=True))
    labels = {v: v.node.op.label for v in graph.inputs if isinstance(v.node.op, Input)}
    for value, argument in given.items():
        if (problem := _mismatch(value.type, argument)) is not None:
            raise InputError(f"{labels[value]}: expected {problem[0]}, got {problem[1]}")
    nodes = [value.node for value in graph.inputs]
    sizes: dict[Symbol, int] = {}
    for binding in bindings(nodes):
        measure, symbol = binding.measure, binding.symbol
        actual = measure.read(given[measure.value])
        sizes[symbol] = (actual - evaluate(binding.offset, sizes)) // binding.scale
        if not symbol.bounds[0] <= sizes[symbol] <= symbol.bounds[1]:
            raise InputError(
                f"{labels[measure.value]}: expected {measure} to be {measure.expression} with "
                f"{symbol.bounds[0]} <= {symbol} <= {symbol.bounds[1]}, got {actual}"
            )
    for measure in measures(nodes):
        argument = given[measure.value]
        if measure.kind == "stride" and (argument.shape[measure.dim] == 1 or not argument.numel()):
            continue
        expected, actual = evaluate(measure.expression, sizes), measure.read(argument)
        if expected != actual:
            raise InputError(
                f"{labels[measure.value]}: expected {measure} to be {expected}, got {actual}"
            )
    return sizes


def _mismatch(expected: TensorType, argument: object) -> tuple[object, object] | None:
    found = type(argument).__name__
    if expected.device == HOST:
        accepted = number_types(expected.dtype)
        return None if isinstance(argument, accepted) else (f"a {accepted[0].__name__}", found)
    if not isinstance(argument, Tensor):
        return "a tensor", found
    if not is_plain(argument):
        return (
            "a plain strided tensor with its own values in memory",
            f"{found} ({argument.layout})",
        )
    pairs = (
        (f"rank {expected.rank}", f"rank {argument.ndim}"),
        (expected.dtype, argument.dtype),
        (f"a tensor on {expected.device}", f"a tensor on {argument.device}"),
    )
    return next((pair for pair in pairs if pair[0] != pair[1]), None)


def is_plain(tensor: Tensor) -> bool:
    """Whether kernels can read it: subclasses that redefine ops, and lazy negation, rule it out."""
    wraps = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return (
        not wraps and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_neg())
    )
