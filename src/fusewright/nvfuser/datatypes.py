"""Facts about each `DataType`, and how two of them promote."""

from __future__ import annotations

from enum import IntEnum
from typing import TypeAlias

import torch

from fusewright.nvfuser.enums import DataType

Number: TypeAlias = bool | int | float | complex


class Category(IntEnum):
    BOOL = 0
    INTEGER = 1
    FLOAT = 2
    COMPLEX = 3


_FACTS = {
    DataType.Double: (torch.float64, "double"),
    DataType.Float: (torch.float32, "float"),
    DataType.Half: (torch.float16, "__half"),
    DataType.BFloat16: (torch.bfloat16, "__bfloat"),
    DataType.Index: (torch.int64, "nvfuser_index_t"),
    DataType.Int: (torch.int64, "int64_t"),
    DataType.Int32: (torch.int32, "int"),
    DataType.UInt64: (torch.uint64, "uint64_t"),
    DataType.Bool: (torch.bool, "bool"),
    DataType.ComplexDouble: (torch.complex128, "std::complex<double>"),
    DataType.ComplexFloat: (torch.complex64, "std::complex<float>"),
    DataType.Float8_e4m3fn: (torch.float8_e4m3fn, "__e4m3"),
    DataType.Float8_e5m2: (torch.float8_e5m2, "__e5m2"),
    DataType.Float8_e8m0fnu: (torch.float8_e8m0fnu, "__e8m0"),
    DataType.Float4_e2m1fn: (torch.float4_e2m1fn_x2, "e2m1"),
    DataType.Float4_e2m1fn_x2: (torch.float4_e2m1fn_x2, "e2m1_x2"),
}
TORCH_DTYPES = {data_type: facts[0] for data_type, facts in _FACTS.items()}
CPP_NAMES = {data_type: facts[1] for data_type, facts in _FACTS.items()}
FROM_TORCH = {dtype: data_type for data_type, dtype in TORCH_DTYPES.items()}
FROM_PYTHON: dict[type, DataType] = {
    bool: DataType.Bool,
    int: DataType.Int,
    float: DataType.Double,
    complex: DataType.ComplexDouble,
}

FLOAT8 = frozenset({DataType.Float8_e4m3fn, DataType.Float8_e5m2, DataType.Float8_e8m0fnu})
FLOAT4 = frozenset({DataType.Float4_e2m1fn, DataType.Float4_e2m1fn_x2})
MINIFLOATS = FLOAT8 | FLOAT4
NARROW_FLOATS = MINIFLOATS | {DataType.Half, DataType.BFloat16}


def category(data_type: DataType) -> Category:
    dtype = TORCH_DTYPES[data_type]
    if dtype.is_complex:
        return Category.COMPLEX
    if dtype.is_floating_point:
        return Category.FLOAT
    return Category.BOOL if dtype is torch.bool else Category.INTEGER


def is_complex(data_type: DataType) -> bool:
    return category(data_type) is Category.COMPLEX


def real_type(data_type: DataType) -> DataType:
    """The type of a complex number's parts. Any other type is its own."""
    parts = {DataType.ComplexDouble: DataType.Double, DataType.ComplexFloat: DataType.Float}
    return parts.get(data_type, data_type)


def complex_type(data_type: DataType) -> DataType:
    wide = real_type(data_type) is DataType.Double
    return DataType.ComplexDouble if wide else DataType.ComplexFloat


def widened(data_type: DataType) -> DataType:
    """The type in which arithmetic on `data_type` is done."""
    return DataType.Float if data_type in NARROW_FLOATS else data_type


def decoded(data_type: DataType) -> DataType:
    """Float for the floats of 8 and 4 bits. Unlike `widened`, it leaves 16 bits alone."""
    return DataType.Float if data_type in MINIFLOATS else data_type


def as_category(value: Number, kind: Category) -> Number:
    """`value` as the Python type that stands for `kind`."""
    if kind is Category.COMPLEX:
        return complex(value)
    if kind is Category.BOOL:
        return bool(value)
    return float(value.real) if kind is Category.FLOAT else int(value.real)


def promote_types(a: DataType, b: DataType) -> DataType:
    """The common type of two operands that rank equally."""
    if a is b:
        return a
    low, high = sorted((a, b), key=lambda t: (category(t), TORCH_DTYPES[t].itemsize))
    if is_complex(high):
        return DataType.ComplexDouble if low is DataType.Double else high
    if category(low) is not category(high):
        return high
    if DataType.Index in (a, b):
        return DataType.Index
    return widened(high)
