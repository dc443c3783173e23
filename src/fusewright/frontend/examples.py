"""Arguments for a program that comes with none."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fusewright import ops
from fusewright.errors import InputError
from fusewright.export.bundle import label_of
from fusewright.frontend.program import Program, bundle_of
from fusewright.ir import dtypes
from fusewright.ir.graph import HOST, Value
from fusewright.ir.symbolic import Int, evaluate, symbols
from fusewright.ops.boundary import with_strides


def example_calls(
    program: Program, given: Mapping[str, Tensor] | None = None
) -> Iterator[tuple[list[Any], dict[str, Any]]]:
    """Arguments and keywords from `given`, by name; or else a few guesses, at the traced sizes.

    Floats are random. No integers suit every program, so ones are tried first and then zeros.
    """
    bundle = bundle_of(program)
    if given is not None:
        yield bundle.signature.unflatten([_taken(value, given) for value in bundle.arguments])
        return
    for whole in (1, 0):
        generator = torch.Generator().manual_seed(0)
        yield bundle.signature.unflatten([_made(x, whole, generator) for x in bundle.arguments])


def _taken(value: Value, given: Mapping[str, Tensor]) -> Any:
    name = label_of(value)
    if name not in given:
        raise InputError(
            f"the inputs have no tensor called {name!r}", hint=f"they have {list(given)}"
        )
    return given[name].item() if value.device == HOST else given[name].to(value.device)


def _typical(size: Int) -> int:
    return evaluate(size, {symbol: symbol.hint for symbol in symbols(size)})


def _made(value: Value, whole: int, generator: torch.Generator) -> Any:
    op = value.node.op
    assert isinstance(op, ops.Input)
    if value.device == HOST:
        number = whole if op.size is None else _typical(op.size)
        return complex(number) if value.dtype.is_complex else dtypes.convert(number, value.dtype)
    shape, is_float = (
        list(map(_typical, value.shape)),
        value.dtype.is_floating_point or value.dtype.is_complex,
    )
    data = torch.randn(shape, generator=generator) if is_float else torch.full(shape, whole)
    return with_strides(data.to(value.device, value.dtype), tuple(map(_typical, op.strides)))
