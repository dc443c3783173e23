"""A fusion as Python that rebuilds it."""

from __future__ import annotations

import math
from typing import Any

from fusewright.nvfuser.enums import DataType
from fusewright.nvfuser.record.fusion import Fusion, Output
from fusewright.nvfuser.record.statements import Expr, Operand, Scalar
from fusewright.nvfuser.record.tensor_view import TensorView

_INLINED = (DataType.Bool, DataType.Int, DataType.Index, DataType.Double, DataType.ComplexDouble)


def translate_fusion(fusion: Fusion) -> str:
    """The source of a function `nvfuser_fusion(fd)`. It needs `FusionDefinition` and `DataType`."""
    lines = [_definition(value) for value in fusion.parameters]
    for step in fusion.steps():
        if isinstance(step, Expr):
            lines.append(_op(step))
        elif step.size_of is not None:
            tensor, dim = step.size_of
            lines.append(f"{step.name} = {_call('ops.size', tensor, dim=dim)}")
        elif step.data_type not in _INLINED:
            lines.append(_definition(step))
    lines += map(_output, fusion.results)
    body = "".join(f"    {line}\n" for line in lines or ["pass"])
    return f"def nvfuser_fusion(fd : FusionDefinition) -> None :\n{body}"


def _definition(value: Operand) -> str:
    if isinstance(value, Scalar):
        return f"{value.name} = {_call('define_scalar', value.value, dtype=value.data_type)}"
    assert isinstance(value, TensorView) and value.declaration is not None
    declared = value.declaration
    keywords = {
        "shape": declared.shape,
        "contiguity": declared.contiguity,
        "dtype": declared.data_type,
        "is_cpu": declared.is_cpu,
    }
    if declared.order != tuple(range(value.ndim)):
        keywords["stride_order"] = declared.stride_order
    return f"{value.name} = {_call('define_tensor', **keywords)}"


def _output(output: Output) -> str:
    if output.alias is not None:
        return _call("add_output", *output)
    if output.value.stride_order:
        return _call("add_output", output.value, stride_order=output.value.stride_order)
    return _call("add_output", output.value)


def _op(expr: Expr) -> str:
    results = ", ".join("_" if result is None else _text(result) for result in expr.results)
    if expr.name == "segment_set":
        (arg,) = expr.arguments
        return f"{results} = {_call('ops.cast', arg, dtype=arg.data_type)}"
    return f"{results} = {_call(f'ops.{expr.name}', *expr.arguments, **expr.keywords)}"


def _call(method: str, /, *arguments: Any, **keywords: Any) -> str:
    shown = [*map(_text, arguments), *(f"{name}={_text(x)}" for name, x in keywords.items())]
    return f"fd.{method}({', '.join(shown)})"


def _text(item: Any) -> str:
    if isinstance(item, Scalar) and item.value is not None and item.data_type in _INLINED:
        item = item.value
    if isinstance(item, Operand):
        return item.name
    if isinstance(item, list | tuple):
        return f"[{', '.join(map(_text, item))}]"
    if isinstance(item, complex):
        return _complex(item)
    return _float(item) if isinstance(item, float) else str(item)


def _float(value: float) -> str:
    if not math.isfinite(value):
        return f'float("{value}")'
    short = f"{value:#.6g}"
    return short if float(short) == value else repr(value)


def _complex(value: complex) -> str:
    real, imaginary = _float(value.real), _float(value.imag)
    # A sum would lose a negative zero, and there is no literal for a part that is not finite.
    parts = (value.real, value.imag)
    if all(math.isfinite(x) and (x != 0 or math.copysign(1, x) > 0) for x in parts):
        return f"{real}+{imaginary}j"
    return f"complex({real}, {imaginary})"
