"""Reading JSON that cannot be trusted: each value is checked as it is taken."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import torch

from fusewright.errors import ExportError, FormatError
from fusewright.export.saved.limits import MAX_MAGNITUDE, MAX_NAME, MAX_NODES
from fusewright.ir.dtypes import Number

T = TypeVar("T")

_DTYPE_NAMES = (
    "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128 "
    "float8_e4m3fn float8_e5m2"
)
DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in _DTYPE_NAMES.split()}
_NOT_FINITE = ("inf", "-inf", "nan")


def refuse(expected: str, found: object) -> NoReturn:
    shown = f"a {type(found).__name__}" if isinstance(found, list | dict) else f"{found!r:.60}"
    raise FormatError(f"expected {expected}, got {shown}")


def entries(data: Any, required: Collection[str], optional: Collection[str] = ()) -> dict[str, Any]:
    """An unknown key may change the meaning of the rest, so it is refused and not skipped."""
    if not isinstance(data, dict):
        refuse("an object", data)
    if missing := [key for key in required if key not in data]:
        raise FormatError(f"{missing[0]!r} is missing")
    if unknown := [key for key in data if key not in required and key not in optional]:
        raise FormatError(f"{unknown[0]!r:.60} is not a known key")
    return data


def items(data: Any, limit: int = MAX_NODES) -> list[Any]:
    if not isinstance(data, list):
        refuse("a list", data)
    if len(data) > limit:
        raise FormatError(f"a list of {len(data):,} items is over the limit of {limit:,}")
    return data


def integer(data: Any, low: int = -MAX_MAGNITUDE, high: int = MAX_MAGNITUDE) -> int:
    if type(data) is not int or not low <= data <= high:
        refuse(f"an integer from {low} to {high}", data)
    return data


def flag(data: Any) -> bool:
    if type(data) is not bool:
        refuse("true or false", data)
    return data


def text(data: Any) -> str:
    is_text = type(data) is str and len(data) <= MAX_NAME
    if not is_text or any("\ud800" <= character <= "\udfff" for character in data):
        refuse(f"text of at most {MAX_NAME} characters", data)
    return str(data)


def choice(data: Any, choices: Mapping[str, T]) -> T:
    if type(data) is not str or data not in choices:
        refuse(f"one of {', '.join(choices)}", data)
    return choices[data]


def element(data: Any, of: Sequence[T]) -> T:
    """The item at a position that the file gives."""
    return of[integer(data, 0, len(of) - 1)]


def number(data: Any) -> Number:
    if isinstance(data, dict) and (name := entries(data, ["float"])["float"]) in _NOT_FINITE:
        return float(name)
    if type(data) is bool or type(data) is float:
        return data
    return integer(data, -(2**63), 2**64 - 1)


def write_number(value: Number) -> Any:
    return {"float": str(value)} if type(value) is float and not math.isfinite(value) else value


def name_in(choices: Mapping[str, T], value: T) -> str:
    for name, candidate in choices.items():
        if candidate == value:
            return name
    raise ExportError(f"the saved format has no name for {value}")
