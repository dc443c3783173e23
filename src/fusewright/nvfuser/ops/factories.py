"""Tensors made from scalars: fills, ranges and random numbers."""

from __future__ import annotations

import cmath
from typing import TypeAlias

from fusewright.nvfuser.datatypes import FLOAT4, Category, as_category, category
from fusewright.nvfuser.enums import DataType
from fusewright.nvfuser.ops.building import (
    ScalarLike,
    Shape,
    as_integer,
    as_shape,
    as_value,
    given,
    op,
    sized_axis,
    tensor_op,
)
from fusewright.nvfuser.record.domains import LogicalAxis
from fusewright.nvfuser.record.statements import Operand, Scalar, refuse
from fusewright.nvfuser.record.tensor_view import TensorView
from fusewright.nvfuser.unsupported import blackwell_only

Seed: TypeAlias = Operand | int | None


def _axes(name: str, sizes: list[Scalar]) -> list[LogicalAxis]:
    if any(size.integer is not None and size.integer < 0 for size in sizes):
        refuse(f"{name}: sizes cannot be negative, got {sizes}")
    return [sized_axis(size.integer) for size in sizes]


def _require_type(name: str, dtype: DataType) -> None:
    if dtype is DataType.Null:
        refuse(f"{name}: expected a data type, got DataType.Null")
    if dtype in FLOAT4:
        blackwell_only(f"{name} of {dtype}")()


@op
def full(shape: Shape, fill_value: ScalarLike, dtype: DataType) -> TensorView:
    """A tensor of `shape` in which every element is `fill_value`."""
    _require_type("full", dtype)
    sizes, value = as_shape(shape), as_value(fill_value)
    axes = _axes("full", sizes)
    return tensor_op("full", [], axes, dtype, shape=sizes, fill_value=value, dtype=dtype)


@op
def iota(
    length: ScalarLike,
    start: ScalarLike | None = None,
    step: ScalarLike | None = None,
    dtype: DataType = DataType.Int,
) -> TensorView:
    """The 1-d tensor `start + step * i`, for each `i` below `length`. By default 0, 1, 2..."""
    _require_type("iota", dtype)
    kind, count = category(dtype), as_integer(length, "iota: length")
    first = as_value(as_category(0, kind) if start is None else start)
    stride = as_value(as_category(1, kind) if step is None else step)
    for role, value in (("start", first), ("step", stride)):
        if value.category is not kind:
            refuse(
                f"iota: {role} dtype does not match specified dtype argument, "
                f"should be {dtype} but got {value.data_type}"
            )
    if any(x.value is not None and not cmath.isfinite(x.value) for x in (first, stride)):
        refuse(f"iota: length, start, step must be finite numbers, got {first} and {stride}")
    if stride.value == 0:
        refuse("iota: step value must not equal zero.")
    keywords = given(
        length=count, start=first, step=stride, dtype=dtype is not DataType.Int and dtype
    )
    return tensor_op("iota", [], _axes("iota", [count]), dtype, **keywords)


def _random(
    name: str, a: ScalarLike, b: ScalarLike, shape: Shape, seed: Seed, offset: Seed, dtype: DataType
) -> TensorView:
    _require_type(name, dtype)
    if category(dtype) is not Category.FLOAT:
        refuse(f"Random distributions only create floating point types! Got {dtype}")
    if (seed is None) != (offset is None):
        refuse("rng_seed and rng_offset must be provided together!")
    key, counter = (None if x is None else as_value(x) for x in (seed, offset))
    for x in (key, counter):
        has_axes = isinstance(x, TensorView) and x.ndim > 0
        if x is not None and (x.category is not Category.INTEGER or has_axes):
            refuse(f"rng_seed and rng_offset must be single integers, got {x}")
    arguments = [as_value(a), as_value(b), sizes := as_shape(shape)]
    keywords = given(rng_seed=key, rng_offset=counter, dtype=dtype is not DataType.Float and dtype)
    return tensor_op(name, arguments, _axes(name, sizes), dtype, **keywords)


@op
def uniform(
    minval: ScalarLike,
    maxval: ScalarLike,
    shape: Shape,
    *,
    rng_seed: Seed = None,
    rng_offset: Seed = None,
    dtype: DataType = DataType.Float,
) -> TensorView:
    """Random numbers between `minval` and `maxval`. A seed and an offset make them repeatable."""
    return _random("uniform", minval, maxval, shape, rng_seed, rng_offset, dtype)


@op
def normal(
    mean: ScalarLike,
    std: ScalarLike,
    shape: Shape,
    *,
    rng_seed: Seed = None,
    rng_offset: Seed = None,
    dtype: DataType = DataType.Float,
) -> TensorView:
    """Normally distributed random numbers. A seed and an offset make them repeatable."""
    return _random("normal", mean, std, shape, rng_seed, rng_offset, dtype)


@op
def rand_like(arg: TensorView, rng_seed: Seed = None, rng_offset: Seed = None) -> TensorView:
    """Uniform random numbers in [0, 1), with the shape and dtype of `arg`."""
    return _random("uniform", 0.0, 1.0, arg.shape(), rng_seed, rng_offset, arg.data_type)


@op
def randn_like(arg: TensorView, rng_seed: Seed = None, rng_offset: Seed = None) -> TensorView:
    """Standard normal random numbers, with the shape and dtype of `arg`."""
    return _random("normal", 0.0, 1.0, arg.shape(), rng_seed, rng_offset, arg.data_type)
