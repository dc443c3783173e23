"""Checks tensors from outside, and makes them right. The quick tests are in the host code."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from fusewright import torch_private
from fusewright.errors import FusewrightError, InputError
from fusewright.ir.graph import HOST, Graph, TensorType
from fusewright.ir.symbolic import Symbol, evaluate
from fusewright.ops import Input
from fusewright.ops.binding import bindings, measures
from fusewright.ops.boundary import with_strides
from fusewright.runtime.instructions import Guard

_PLAIN = "a plain strided tensor with its own values in memory"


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
        return _PLAIN, _kind_of(argument)
    pairs = (
        (f"rank {expected.rank}", f"rank {argument.ndim}"),
        (expected.dtype, argument.dtype),
        (f"a tensor on {expected.device}", f"a tensor on {argument.device}"),
    )
    return next((pair for pair in pairs if pair[0] != pair[1]), None)


def conformed(x: Any, guard: Guard, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    """`x`, or a copy of it, as the plan expects it. Raises if no copy could be."""
    like = guard.type
    if x is None and not guard.in_kernels:
        return x  # A library may leave out what was not asked for, as cuDNN's attention does.
    # A saved-tensor hook may return an argument in another dtype or on another device. In a
    # library's result, the same difference is an error.
    # Attention's kernels keep their integer seeds on the host, whatever tracing says.
    needs_device = guard.in_kernels or (guard.is_argument and like.dtype.is_floating_point)
    differs = isinstance(x, Tensor) and (
        x.dtype is not like.dtype or (needs_device and x.device != like.device)
    )
    if not isinstance(x, Tensor) or x.shape != shape or (differs and not guard.is_argument):
        found = f"{x.dtype}{list(x.shape)} on {x.device}" if isinstance(x, Tensor) else x
        _refuse(guard, found, f"{like.dtype}{list(shape)} on {like.device}")
    if guard.in_kernels and not is_plain(x):
        _refuse(guard, _kind_of(x), _PLAIN)
    if differs:
        x = x.detach().to(like.device, like.dtype)
    if guard.in_kernels and is_lazy(x):
        return with_strides(x.detach(), strides, copy=True)
    return with_strides(x, strides)


def _kind_of(x: Tensor) -> str:
    if type(x) is Tensor and x.layout is torch.strided and not x.is_nested:
        return "a tensor without memory, such as those of vmap and is_grads_batched"
    return f"{type(x).__name__} ({x.layout})"


def _refuse(guard: Guard, found: object, expected: str) -> NoReturn:
    if isinstance(guard.source, Input):
        raise InputError(f"{guard.source.label}: expected {expected}, got {found}")
    raise FusewrightError(
        f"{guard.source.name} returned {found}, expected {expected}",
        hint="its fake (meta) function must describe what it really returns",
    )


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's values are in memory of its own. Fake and freed tensors have none."""
    wraps = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if wraps or tensor.layout is not torch.strided or tensor.is_nested:
        return False
    if tensor.is_meta or not tensor.numel() or torch_private.is_zero_tensor(tensor):
        return True
    try:
        return tensor.untyped_storage().data_ptr() != 0
    except RuntimeError:  # The wrappers of torch.func have no storage at all.
        return False


def is_lazy(tensor: Tensor) -> bool:
    """Whether a flag, which kernels do not see, makes its values differ from its memory."""
    return tensor.is_neg() or tensor.is_conj() or torch_private.is_zero_tensor(tensor)
