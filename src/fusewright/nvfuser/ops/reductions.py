"""Reductions, scans and sorting."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from fusewright.nvfuser.datatypes import NARROW_FLOATS, Category, real_type, widened
from fusewright.nvfuser.enums import DataType
from fusewright.nvfuser.ops import elementwise
from fusewright.nvfuser.ops.building import (
    ScalarLike,
    Size,
    as_integer,
    as_scalar,
    as_tensor,
    as_value,
    converted,
    copy,
    given,
    insert_axes,
    materialized,
    new_tensor,
    op,
    record,
    require_real,
    sized_axis,
    tensor_op,
)
from fusewright.nvfuser.ops.shapes import squeeze
from fusewright.nvfuser.record.domains import IterType, LogicalAxis
from fusewright.nvfuser.record.statements import Scalar, refuse, wrap_dim
from fusewright.nvfuser.record.tensor_view import TensorView


def _reduced_dims(arg: TensorView, dims: Sequence[int]) -> list[int]:
    """Sorted and not negative. A 0-d tensor takes the dims 0 and -1, and has nothing to reduce."""
    if not dims:
        refuse("No reduction axis specified")
    wrapped = sorted(wrap_dim(dim, arg.ndim or 1) for dim in dims)
    if len(set(wrapped)) != len(wrapped):
        refuse(f"Reduction axes are not unique: {list(dims)}")
    return wrapped if arg.ndim else []


def _marked(arg: TensorView, dims: Sequence[int]) -> list[LogicalAxis]:
    return [
        LogicalAxis(IterType.REDUCTION, x.size) if d in dims else x for d, x in enumerate(arg.axes)
    ]


def _reduce(name: str, arg: TensorView, dims: Sequence[int], **keywords: Any) -> TensorView:
    trivial = [dim for dim in dims if arg.axes[dim].kind is IterType.BROADCAST]
    kept = [dim for dim in range(arg.ndim) if dim not in trivial]
    remaining = [kept.index(dim) for dim in dims if dim not in trivial]
    if trivial:
        arg = squeeze(arg, trivial)
    if not remaining:
        return arg if trivial else copy(arg)
    axes = _marked(arg, remaining)
    return tensor_op(name, [arg], axes, arg.data_type, dims=remaining, **keywords)


def _reduction(name: str, meaning: str, accumulates: bool) -> Callable[..., TensorView]:
    def function(
        arg: TensorView,
        dims: int | Sequence[int] | DataType | None = None,
        keepdim: bool = False,
        dtype: DataType = DataType.Null,
    ) -> TensorView:
        if dims is None or isinstance(dims, DataType):
            dtype, dims = dims or dtype, range(arg.ndim)
        reduced = _reduced_dims(arg, [dims] if isinstance(dims, int) else dims)
        if accumulates:
            if dtype is DataType.Null:
                dtype = DataType.Int if arg.category < Category.FLOAT else arg.data_type
            result = _reduce(name, converted(arg, dtype), reduced, dtype=dtype)
        else:
            if dtype is not DataType.Null:
                refuse(f"A dtype other than Null is not supported for {name}, got {dtype}")
            require_real(name, arg.data_type)
            result = _reduce(name, arg, reduced)
        return insert_axes(result, [d in reduced for d in range(arg.ndim)]) if keepdim else result

    function.__doc__ = f"{meaning} over `dims`, by default all. `keepdim` leaves them with size 1."
    return op(function, name)


sum = _reduction("sum", "The sum", accumulates=True)
prod = _reduction("prod", "The product", accumulates=True)
max = _reduction("max", "The largest element", accumulates=False)
min = _reduction("min", "The smallest element", accumulates=False)


@op
def welford(arg: TensorView, dims: Sequence[int]) -> tuple[TensorView, TensorView, TensorView]:
    """The mean, the sum of squared deviations from it, and the count."""
    reduced = _reduced_dims(arg, dims)
    if arg.category < Category.FLOAT:
        arg = converted(arg, DataType.Float)
    if not reduced:
        arg, reduced = insert_axes(arg, [True]), [0]
    types = (arg.data_type, real_type(arg.data_type), DataType.Index)
    mean, squares, count = (new_tensor(_marked(arg, reduced), dtype) for dtype in types)
    record("welford", [arg], [mean, squares, count], dims=reduced)
    return mean, squares, count


def element_count(arg: TensorView, dims: Sequence[int]) -> Scalar:
    sizes = [arg.size(dim) for dim in dims] or [as_value(1)]
    return reduce(lambda a, b: as_scalar(elementwise.mul(a, b)), sizes)


def _moments(
    arg: TensorView, dims: Sequence[int], correction: float
) -> tuple[TensorView, TensorView, list[bool]]:
    if correction < 0:
        refuse(f"correction must be non-negative, got {correction}")
    reduced = _reduced_dims(arg, dims)
    mean, squares, _ = welford(arg, dims)
    divisor = elementwise.maximum(elementwise.sub(element_count(arg, reduced), correction), 0)
    variance = as_tensor(elementwise.div(squares, divisor))
    return variance, mean, [dim in reduced for dim in range(arg.ndim)]


@op
def var(
    arg: TensorView, dims: Sequence[int], correction: int | float = 1, keepdim: bool = False
) -> TensorView:
    """The variance over `dims`. The divisor is the number of elements less `correction`."""
    variance, _, is_reduced = _moments(converted(arg, widened(arg.data_type)), dims, correction)
    return insert_axes(variance, is_reduced) if keepdim else variance


@op
def var_mean(
    arg: TensorView, dims: Sequence[int], correction: int | float = 1, keepdim: bool = False
) -> tuple[TensorView, TensorView]:
    """The variance and the mean over `dims`. See `var` for `correction`."""
    if arg.data_type in NARROW_FLOATS:
        refuse(f"var_mean is not supported for {arg.data_type}, please upcast to float")
    variance, mean, is_reduced = _moments(arg, dims, correction)
    if keepdim:
        return insert_axes(variance, is_reduced), insert_axes(mean, is_reduced)
    return variance, mean


def _scan(name: str, meaning: str) -> Callable[..., TensorView]:
    def function(arg: TensorView, dim: int, init: ScalarLike | None = None) -> TensorView:
        dim = wrap_dim(dim, arg.ndim)
        if name in ("cummin", "cummax"):
            require_real(name, arg.data_type)
        axes = [materialized(axis) if d == dim else axis for d, axis in enumerate(arg.axes)]
        start = None if init is None else as_value(init)
        return tensor_op(name, [arg], axes, arg.data_type, dim=dim, **given(init=start))

    function.__doc__ = f"The running {meaning} along `dim`, starting from `init` if it is given."
    return op(function, name)


cumsum = _scan("cumsum", "sum")
cumprod = _scan("cumprod", "product")
cummin = _scan("cummin", "minimum")
cummax = _scan("cummax", "maximum")


@op
def topk(
    arg: TensorView, k: Size, dim: int = -1, largest: bool = True, sorted: bool = False
) -> tuple[TensorView, TensorView]:
    """The `k` largest elements along `dim`, or else the smallest, and their indices."""
    require_real("topk", arg.data_type)
    count = as_integer(k, "topk: k")
    along = wrap_dim(dim, arg.ndim or 1)
    length = arg.axes[along].static_size if arg.ndim else 1
    if count.integer is not None and count.integer < 0:
        refuse(f"Invalid resized domain extent {count}: k of topk cannot be negative")
    if count.integer is not None and length is not None and count.integer > length:
        refuse(f"topk: selected index k out of range: expected at most {length}, got {count}")
    axes = [
        sized_axis(count.integer) if d == along else materialized(x) for d, x in enumerate(arg.axes)
    ]
    values, indices = new_tensor(axes, arg.data_type), new_tensor(axes, DataType.Int)
    keywords: dict[str, Any] = {} if dim == -1 else {"dim": along}
    keywords |= {} if largest else {"largest": False}
    record("topk", [arg, count], [values, indices], **keywords, **given(sorted=sorted))
    return values, indices


@op
def argsort(
    arg: TensorView, dim: int, descending: bool = False, stable: bool = False
) -> TensorView:
    """The indices that would sort `arg` along `dim`."""
    require_real("argsort", arg.data_type)
    keywords = given(dim=wrap_dim(dim, arg.ndim or 1), descending=descending, stable=stable)
    return tensor_op(
        "argsort", [arg], [materialized(x) for x in arg.axes], DataType.Int, **keywords
    )
