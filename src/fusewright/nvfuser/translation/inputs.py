"""Checks a call's inputs against their declarations, and makes them the graph's inputs."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor

from fusewright import ops
from fusewright.errors import InputError
from fusewright.ir.graph import HOST, TensorType
from fusewright.ir.layout import Shape, dense_strides
from fusewright.ir.symbolic import Int
from fusewright.nvfuser.datatypes import (
    CPP_NAMES,
    FLOAT4,
    FROM_PYTHON,
    FROM_TORCH,
    TORCH_DTYPES,
    Category,
    Number,
    as_category,
)
from fusewright.nvfuser.record.fusion import Fusion
from fusewright.nvfuser.record.statements import Operand, Scalar
from fusewright.nvfuser.record.tensor_view import Declaration, TensorView
from fusewright.nvfuser.signatures import incompatible
from fusewright.nvfuser.translation import minifloats
from fusewright.nvfuser.translation.parts import Parts, call, convert, split
from fusewright.nvfuser.translation.translator import Translator
from fusewright.runtime.guards import is_plain

Device: TypeAlias = int | str | torch.device | None

forced_device: ContextVar[torch.device | None] = ContextVar("forced_device", default=None)
"""Overrides the device that `execute` is asked for, for a script that is moved to another."""


def _refuse(position: int, parameter: Operand, expectation: str) -> NoReturn:
    raise InputError(f"Expected input {position}, {parameter}, {expectation}")


def _type_name(dtype: torch.dtype) -> str:
    return CPP_NAMES[FROM_TORCH[dtype]] if dtype in FROM_TORCH else str(dtype)


def _shown(value: object) -> str:
    return f"({value.real:g},{value.imag:g})" if isinstance(value, complex) else str(value)


def flattened(inputs: Sequence[Any]) -> list[Any]:
    if not isinstance(inputs, list | tuple):
        raise incompatible("execute", f"Expected a list of inputs, got {type(inputs).__name__}")
    return [x for item in inputs for x in (item if isinstance(item, list | tuple) else [item])]


def plain_arguments(fusion: Fusion, inputs: Sequence[Any]) -> list[Any]:
    """The inputs as a flat list of tensors, and of numbers of exactly the declared kind."""
    flat = flattened(inputs)
    if len(flat) != len(fusion.parameters):
        raise InputError(f"Expected {len(fusion.parameters)} inputs, but got {len(flat)}")
    return [
        _plain_number(position, parameter, argument)
        if isinstance(parameter, Scalar)
        else _plain_tensor(position, parameter, argument)
        for position, (parameter, argument) in enumerate(zip(fusion.parameters, flat, strict=True))
    ]


def _plain_number(position: int, parameter: Scalar, argument: Any) -> Number:
    if isinstance(argument, Tensor):
        found = f"{_type_name(argument.dtype)} tensor of rank {argument.ndim}"
        _refuse(position, parameter, f"to be a scalar but got {found}")
    kinds = (bool, numbers.Integral, numbers.Real, numbers.Complex)
    if not isinstance(argument, numbers.Complex):
        _refuse(position, parameter, f"to be a scalar but got {type(argument).__name__}")
    number: Any = argument
    is_too_large = isinstance(number, int) and not -(2**63) <= number < 2**63
    if is_too_large or not isinstance(argument, kinds[parameter.category]):
        raise InputError(
            f"Scalar value {_shown(argument)} is not compatible with the expected data type: "
            f"{CPP_NAMES[parameter.data_type]}. It was given as input {position}, {parameter}."
        )
    return as_category(number, parameter.category)


def _plain_tensor(position: int, parameter: Operand, argument: Any) -> Tensor:
    assert isinstance(parameter, TensorView)
    if not isinstance(argument, Tensor):
        is_number = isinstance(argument, numbers.Complex)
        found = f"scalar {_shown(argument)}" if is_number else type(argument).__name__
        _refuse(position, parameter, f"to be an at::Tensor but got {found}")
    if argument.ndim != parameter.ndim:
        expected, found = (f"a tensor of rank {x.ndim}" for x in (parameter, argument))
        _refuse(position, parameter, f"to be bound to {expected}, but got {found}")
    if argument.dtype is not TORCH_DTYPES[parameter.data_type]:
        _refuse(
            position,
            parameter,
            f"to be bound to a tensor of dtype {CPP_NAMES[parameter.data_type]}, "
            f"but got a tensor of dtype {_type_name(argument.dtype)}",
        )
    tensor = argument.resolve_neg() if argument.is_neg() else argument
    if not is_plain(tensor):
        found = f"{type(tensor).__name__} ({tensor.layout})"
        _refuse(position, parameter, f"to be a plain strided tensor, but got {found}")
    return tensor


def is_cpu_scalar(parameter: Operand) -> bool:
    declared = parameter.declaration if isinstance(parameter, TensorView) else None
    return declared is not None and declared.is_cpu


def choose_device(fusion: Fusion, arguments: Sequence[Any], device: Device) -> torch.device:
    """`device` if it is given, else the inputs' device, else the first GPU, else the CPU."""
    tensors = [
        (position, parameter, argument.device)
        for position, (parameter, argument) in enumerate(
            zip(fusion.parameters, arguments, strict=True)
        )
        if isinstance(argument, Tensor)
    ]
    device = forced_device.get() or device
    placed = [found for _, parameter, found in tensors if not is_cpu_scalar(parameter)]
    if device is None:
        device = placed[0] if placed else 0 if torch.cuda.is_available() else "cpu"
    chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if chosen.type == "cpu":
        chosen = torch.device("cpu")
    elif chosen.type != "cuda" or (chosen.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"Expected the CPU or one of {torch.cuda.device_count()} CUDA devices, got {chosen}"
        )
    elif chosen.index is None:
        is_placed = placed and placed[0].type == "cuda"
        chosen = placed[0] if is_placed else torch.device("cuda", torch.cuda.current_device())
    for position, parameter, found in tensors:
        expected = torch.device("cpu") if is_cpu_scalar(parameter) else chosen
        if found != expected:
            _refuse(position, parameter, f"to be on device {expected}, but got a tensor on {found}")
    return chosen


def add_inputs(t: Translator) -> None:
    for position, parameter in enumerate(t.fusion.parameters):
        if isinstance(parameter, TensorView):
            _add_tensor(t, position, parameter)
        else:
            _add_scalar(t, position, parameter)


def _add_scalar(t: Translator, position: int, parameter: Operand) -> None:
    argument = t.arguments[position]
    if parameter in t.on_host and parameter.category is Category.INTEGER:
        size = t.sizes.measured(f"n{position}", argument, f"inputs[{position}]")
        t.inputs.append(ops.size_input(parameter.name, size))
        t.values[parameter] = size
        return
    passed = FROM_PYTHON[type(argument)]
    t.inputs.append(ops.number_input(parameter.name, TORCH_DTYPES[passed]))
    held: Parts = (t.inputs[-1],)
    if parameter.category is Category.COMPLEX:
        held = call(real_and_imaginary, held, [TensorType((), torch.float64, HOST)] * 2)
    parts = tuple(ops.host_scalar(number, t.device) for number in held)
    t.values[parameter] = convert(parts, passed, parameter.data_type)


def real_and_imaginary(number: complex) -> tuple[float, float]:
    return number.real, number.imag


def _add_tensor(t: Translator, position: int, parameter: TensorView) -> None:
    tensor, declared = t.arguments[position], parameter.declaration
    if declared is None:
        _refuse(position, parameter, "to have been made by define_tensor")
    shape: list[Int] = []
    for dim, (expected, size) in enumerate(zip(declared.shape, tensor.shape, strict=True)):
        if expected not in (-1, size):
            _refuse(
                position,
                parameter,
                f"to have size {expected} on axis {dim}, but got {size}: "
                "a conflict was found with 2 different sizes",
            )
        name, source = f"s{position}_{dim}", f"inputs[{position}].shape[{dim}]"
        shape.append(t.sizes.measured(name, size, source) if expected == -1 else size)
    _check_strides(position, parameter, declared, tensor)
    strides = _strides(t, position, declared, tensor, shape)
    value = ops.tensor_input(parameter.name, shape, tensor.dtype, tensor.device, strides)
    t.inputs.append(value)
    parts = split(value, parameter.data_type, strides)
    if declared.is_cpu:
        parts = tuple(ops.host_scalar(part, t.device) for part in parts)
    else:
        t.whole[parameter] = value
    if parameter.data_type in FLOAT4:
        parts = (minifloats.unpack_nibbles(parts[0], declared.order[-1]),)
    t.values[parameter] = parts
    t.orders[parameter] = declared.order


def _check_strides(
    position: int, parameter: TensorView, declared: Declaration, tensor: Tensor
) -> None:
    dense: int | None = 1
    for dim in reversed(declared.order if tensor.numel() else ()):
        size, stride, contiguity = tensor.size(dim), tensor.stride(dim), declared.contiguity_of(dim)
        if size == 1:
            # Its own stride places nothing. If it was free, so is that of the next axis out.
            dense = None if contiguity is False else dense
            continue
        expected = 0 if contiguity is None else dense if contiguity else None
        if expected not in (None, stride):
            _refuse(
                position,
                parameter,
                f"to have stride {expected} on axis {dim}, but got {stride}: stride mismatch with "
                f"contiguity info {list(declared.contiguity)}, for sizes {list(tensor.shape)} "
                f"and strides {list(tensor.stride())}",
            )
        dense = dense if contiguity is None else size * stride


def _strides(
    t: Translator, position: int, declared: Declaration, tensor: Tensor, shape: Sequence[Int]
) -> Shape:
    """Strides as expressions of the sizes wherever they are in fact dense, so kernels know it."""
    if -1 not in declared.shape:
        return tuple(tensor.stride())
    strides = list(dense_strides(shape, declared.order))
    if tensor.numel() == 0:
        return tuple(strides)
    dense: dict[int, Int] = {0: 0, 1: 1}
    for dim in sorted(
        range(tensor.ndim), key=lambda d: (tensor.stride(d), declared.stride_order[d])
    ):
        if tensor.size(dim) == 1:
            continue
        stride = tensor.stride(dim)
        name, source = f"t{position}_{dim}", f"inputs[{position}].stride({dim})"
        inner = _inner_axis(declared, tensor, dim)
        if declared.contiguity_of(dim) and inner is not None:
            strides[dim] = strides[inner] * shape[inner] if stride else 0
        else:
            strides[dim] = (
                dense[stride] if stride in dense else t.sizes.measured(name, stride, source)
            )
        dense.setdefault(stride * tensor.size(dim), strides[dim] * shape[dim])
    return tuple(strides)


def _inner_axis(declared: Declaration, tensor: Tensor, dim: int) -> int | None:
    """The axis that `dim`, if contiguous, follows in memory."""
    for inner in declared.order[declared.order.index(dim) + 1 :]:
        contiguity = declared.contiguity_of(inner)
        if tensor.size(inner) > 1 and contiguity is not None:
            return inner
        if contiguity is False:
            break
    return None
