"""StableHLO operations as nodes, so that an export rule can mix them with any other op."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch

from fusewright.errors import ExportError
from fusewright.ir import dtypes
from fusewright.ir.dtypes import Number
from fusewright.ir.graph import Graph, Op, TensorType, Value
from fusewright.ir.symbolic import Int

_ELEMENTS = {
    torch.bool: "i1",
    torch.uint8: "ui8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}
FULL_PRECISION = "[#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]"
"""By default an accelerator may round the operands of a product to fewer bits."""


@dataclass(frozen=True, eq=False)
class Operation(Op):
    spelling: str
    types: tuple[TensorType, ...]
    attributes: tuple[tuple[str, str], ...] = ()
    body: Graph | None = None

    def infer(self, *_: TensorType) -> tuple[TensorType, ...]:
        return self.types


def apply(
    name: str,
    operands: Sequence[Value],
    result: TensorType,
    body: Graph | None = None,
    **attributes: str,
) -> Value:
    """`name` is in the StableHLO dialect unless it names another."""
    spelling = name if "." in name else f"stablehlo.{name}"
    return Operation(spelling, (result,), tuple(attributes.items()), body)(*operands)


def region(function: Callable[..., Value], *likes: Value) -> Graph:
    """`function` of one element of each of `likes`."""
    arguments = tuple(Operation("argument", (x.type.with_shape(()),))() for x in likes)
    return Graph(arguments, (function(*arguments),))


def constant(value: Number, result: TensorType) -> Value:
    number = dtypes.convert(value, result.dtype)
    if not isinstance(number, float):
        text = str(number).lower()
    elif math.isfinite(number):
        text = f"{number:.17e}"
    else:
        width = result.dtype.itemsize
        bits = int(torch.tensor(number, dtype=result.dtype).view(dtypes.of_bits(result.dtype)))
        text = f"0x{bits % (1 << 8 * width):X}"
    return apply("constant", (), result, value=f"dense<{text}> : {type_text(result)}")


def array(values: Iterable[Int]) -> str:
    text = ", ".join(map(str, values))
    return f"array<i64: {text}>" if text else "array<i64>"


def integer(value: Int) -> str:
    return f"{value} : i64"


def pairs(values: Sequence[tuple[Int, Int]]) -> str:
    return f"dense<{[list(pair) for pair in values]}> : tensor<{len(values)}x2xi64>"


def type_text(tensor: TensorType) -> str:
    if tensor.dtype not in _ELEMENTS:
        raise ExportError(f"cannot export tensors of {dtypes.name(tensor.dtype)} to StableHLO")
    return f"tensor<{''.join(f'{size}x' for size in tensor.shape)}{_ELEMENTS[tensor.dtype]}>"
