"""Ops that move elements: broadcasts, reshapes, slices, pads and concatenation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from fusewright.nvfuser.datatypes import as_category
from fusewright.nvfuser.enums import DataType
from fusewright.nvfuser.ops import elementwise
from fusewright.nvfuser.ops.building import (
    ScalarLike,
    Shape,
    Size,
    as_scalar,
    as_shape,
    as_size,
    as_value,
    common_axis,
    constant,
    copy,
    given,
    insert_axes,
    materialized,
    op,
    sized_axis,
    tensor_op,
    with_rank,
)
from fusewright.nvfuser.record.domains import IterType, LogicalAxis, TensorDomain
from fusewright.nvfuser.record.statements import Scalar, Vector, refuse, wrap_dim
from fusewright.nvfuser.record.tensor_view import TensorView


@op
def size(arg: TensorView, dim: int) -> Scalar:
    """The size of axis `dim`, as a scalar."""
    return arg.size(dim)


@op
def shape(arg: TensorView) -> Vector:
    """The sizes of all axes, as a vector of scalars."""
    return arg.shape()


@op
def tensor_sizes(arg: TensorView) -> Vector:
    """Another name for `shape`."""
    return arg.shape()


@op
def at(arg: Sequence[Scalar], index: int) -> Scalar:
    """The scalar at `index` of a vector. A negative index counts from the end."""
    return arg[wrap_dim(index, len(arg))]


@op
def broadcast(arg: TensorView, is_broadcast_dim: Sequence[bool]) -> TensorView:
    """`arg` with a new axis of size 1 wherever `is_broadcast_dim` is true."""
    kept = is_broadcast_dim.count(False)
    if kept != arg.ndim:
        refuse(
            "Invalid broadcast, number of false entries in is_broadcast_dim expected to be "
            f"{arg.ndim} but received {kept}"
        )
    return insert_axes(arg, is_broadcast_dim)


@op
def broadcast_in_dim(arg: TensorView, shape: Shape, broadcast_dims: Sequence[int]) -> TensorView:
    """`arg` stretched to `shape`. Its axis `i` becomes axis `broadcast_dims[i]` of the result."""
    sizes = as_shape(shape)
    if len(sizes) < arg.ndim:
        refuse(f"broadcast_in_dim: the shape {sizes} has fewer axes than the input's {arg.ndim}")
    if len(broadcast_dims) != arg.ndim:
        refuse(
            f"broadcast_in_dim: expected one of broadcast_dims for each of the input's {arg.ndim} "
            f"axes, got {broadcast_dims}"
        )
    dims = [wrap_dim(dim, len(sizes)) for dim in broadcast_dims]
    if dims != sorted(set(dims)):
        refuse(f"broadcast_in_dim: broadcast_dims must be distinct and rising, got {dims}")
    return expand(insert_axes(arg, [dim not in dims for dim in range(len(sizes))]), sizes)


@op
def expand(arg: TensorView, shape: Shape) -> TensorView:
    """`arg` with its axes of size 1 stretched to `shape`. A size of -1 keeps an axis as it is."""
    sizes = as_shape(shape)
    if len(sizes) < arg.ndim:
        refuse(f"Invalid expand size: {sizes} has fewer axes than the input's {arg.ndim}")
    arg = with_rank(arg, len(sizes))
    axes = [_expanded(axis, size) for axis, size in zip(arg.axes, sizes, strict=True)]
    if all(_keeps(axis, size) for axis, size in zip(arg.axes, sizes, strict=True)):
        return copy(arg)
    return tensor_op("expand", [arg], axes, arg.data_type, shape=sizes)


def _keeps(axis: LogicalAxis, size: Scalar) -> bool:
    return size is axis.size or (
        size.integer is not None and size.integer in (-1, axis.static_size)
    )


def _expanded(axis: LogicalAxis, size: Scalar) -> LogicalAxis:
    if _keeps(axis, size):
        return axis
    if size.integer is not None and axis.static_size not in (None, 1):
        refuse(f"Invalid expand size, {size}, for an axis of size {axis.static_size}")
    if axis.kind is IterType.ITERATION:
        return axis
    kind = IterType.EXPANDED if axis.is_broadcast else axis.kind
    return LogicalAxis(kind, None if size.integer is None else size)


def _without_original_shape(arguments: Sequence[Any], keywords: dict[str, Any], new: str) -> Any:
    """The arguments of a call from 2023, which passed the operand's own shape second."""
    keywords.pop("original_shape", None)
    is_old = len(arguments) > 1 and (
        new in keywords or (len(arguments) > 2 and isinstance(arguments[2], list | tuple))
    )
    return (arguments[0], *arguments[2:]) if is_old else arguments


def reshape(*arguments: Any, **keywords: Any) -> TensorView:
    """`reshape(arg, new_shape)`: the same elements in row-major order. One size may be -1."""
    return _reshape(*_without_original_shape(arguments, keywords, "new_shape"), **keywords)


def squeeze(*arguments: Any, **keywords: Any) -> TensorView:
    """`squeeze(arg, dims, squeeze_expanded=False)`: `arg` without these axes of size 1."""
    return _squeeze(*_without_original_shape(arguments, keywords, "dims"), **keywords)


@op
def _reshape(arg: TensorView, new_shape: Shape) -> TensorView:
    sizes = as_shape(new_shape)
    wanted = [size.integer for size in sizes]
    if wanted.count(-1) > 1:
        refuse(f"A maximum of one value of -1 can be provided to reshape, got {sizes}")
    old = [axis.static_size for axis in arg.axes]
    if None not in old and None not in wanted:
        known = _resolved([n or 0 for n in old], [n or 0 for n in wanted])
        if 0 not in known:
            return _static_reshape(arg, known)
        wanted = [*known]
    axes = [sized_axis(None if n == -1 else n) for n in wanted]
    return tensor_op("reshape", [arg], axes, arg.data_type, new_shape=sizes)


@op
def _squeeze(arg: TensorView, dims: Sequence[int], squeeze_expanded: bool = False) -> TensorView:
    if len(dims) > arg.ndim:
        refuse(
            "The dims to squeeze must be <= the number of dims of the input tensor. "
            f"Squeeze dims: {len(dims)} Input Tensor dims: {arg.ndim}"
        )
    problem = "Squeeze dim is outside of Tensor size! Got"
    dropped = sorted({wrap_dim(dim, arg.ndim, problem) for dim in dims})
    for dim in dropped:
        axis = arg.axes[dim]
        if axis.static_size not in (None, 1) and not (squeeze_expanded and axis.is_broadcast):
            refuse(f"Can not squeeze dim {dim}: expected size 1, got {axis.static_size}")
    if not dropped:
        return copy(arg)
    axes = [axis for dim, axis in enumerate(arg.axes) if dim not in dropped]
    keywords = given(dims=dropped, squeeze_expanded=squeeze_expanded)
    return tensor_op("squeeze", [arg], axes, arg.data_type, **keywords)


def _static_reshape(arg: TensorView, shape: Sequence[int]) -> TensorView:
    """A squeeze, then merges and splits that schedules can see, then a broadcast."""
    ones = [dim for dim, axis in enumerate(arg.axes) if axis.static_size == 1]
    result, sizes = squeeze(arg, ones) if ones else arg, [size for size in shape if size != 1]
    if [axis.static_size for axis in result.axes] != sizes:
        operand, axes = result, [sized_axis(size) for size in sizes]
        result = tensor_op("reshape", [operand], axes, arg.data_type, new_shape=as_shape(sizes))
        result.domains = TensorDomain.reshaped(arg.fusion, operand.shape(), sizes)
    result = insert_axes(result, [size == 1 for size in shape])
    return copy(arg) if result is arg else result


def _resolved(old: Sequence[int], new: Sequence[int]) -> list[int]:
    """`new` with its -1 worked out."""
    count, known = math.prod(old), math.prod(n for n in new if n != -1)
    sizes = [count // max(known, 1) if n == -1 else n for n in new]
    if math.prod(sizes) != count:
        refuse(
            "Total element counts across view operation must match: "
            f"{list(old)} has {count}, which does not fit {list(new)}"
        )
    return sizes


def _permutation(name: str, role: str, entries: Sequence[int], rank: int) -> list[int]:
    if len(entries) != rank:
        refuse(
            f"Operator {name} expects `{role}` argument to have the same length as input! "
            f"Expected {rank} entries, got {list(entries)}"
        )
    problem = f"{name}: `{role}` must be a permutation. Tried to access out of boundary index"
    wrapped = [wrap_dim(entry, rank, problem) for entry in entries]
    if len(set(wrapped)) != rank:
        refuse(
            f"Duplicate entries in `{role}` of {name}: expected a permutation of "
            f"{list(range(rank))}, got {list(entries)}"
        )
    return wrapped


@op
def permute(arg: TensorView, dims: Sequence[int]) -> TensorView:
    """`arg` with its axes reordered: axis `i` of the result is axis `dims[i]` of `arg`."""
    dims = _permutation("permute", "dims", dims, arg.ndim)
    if not dims:
        return copy(arg)
    return tensor_op("permute", [arg], [arg.axes[dim] for dim in dims], arg.data_type, dims=dims)


@op
def stride_order(arg: TensorView, stride_order: Sequence[int]) -> TensorView:
    """`arg` with a layout for when it is an output: the axis with entry 0 is the innermost."""
    if not stride_order:
        return copy(arg)
    ranks = _permutation("stride_order", "stride_order", stride_order, arg.ndim)
    return tensor_op("stride_order", [arg], arg.axes, arg.data_type, stride_order=ranks)


@op
def slice(
    arg: TensorView,
    start_indices: Shape,
    end_indices: Shape,
    strides: Shape | None = None,
    manual_normalization: bool = False,
) -> TensorView:
    """The elements from `start_indices` up to `end_indices` on each axis. Strides must be 1.

    Bounds are clamped, and negative ones count from the end, unless `manual_normalization` says
    that they are in range already.
    """
    if strides is not None and len(strides) != len(start_indices):
        refuse(
            "Slice start_indices and strides don't match! "
            f"Start Indices: {len(start_indices)} Strides: {len(strides)}"
        )
    if len(start_indices) != arg.ndim:
        refuse(
            "Number of tensor dimensions does not match slice dimensions! "
            f"Tensor-dims: {arg.ndim} Slice-dims: {len(start_indices)}"
        )
    if len(end_indices) != arg.ndim:
        refuse(
            "Slice indexing attribute dimensions don't match! "
            f"Start Indices: {len(start_indices)} End Indices: {len(end_indices)}"
        )
    starts, ends, axes = [], [], []
    for dim, axis in enumerate(arg.axes):
        start, end = (as_size(x[dim], "A slice bound") for x in (start_indices, end_indices))
        _require_slice(dim, start, end, 1 if strides is None else strides[dim])
        length = arg.size(dim)
        if not manual_normalization or length.integer is not None:
            start, end = _clamped(start, length), _clamped(end, length)
            if start.integer is None or (
                end.integer is None and _may_be_negative(end_indices[dim])
            ):
                end = as_scalar(elementwise.maximum(start, end))
        starts.append(start)
        ends.append(end)
        if start.integer == 0 and _keeps(axis, end) and end.integer != -1:
            axes.append(axis)
        elif start.integer is None or end.integer is None or length.integer is None:
            axes.append(sized_axis(None))
        else:
            axes.append(sized_axis(max(end.integer - start.integer, 0)))
    if all(new is old for new, old in zip(axes, arg.axes, strict=True)):
        return copy(arg)
    bounds = {"start_indices": starts, "end_indices": ends, "strides": [1] * arg.ndim}
    return tensor_op("slice", [arg], axes, arg.data_type, **bounds, manual_normalization=True)


def _require_slice(dim: int, start: Scalar, end: Scalar, stride: Size) -> None:
    found = f"Axis {dim} has start {start}, end {end} and stride {stride}"
    if start.integer is not None and start.integer < 0:
        refuse(f"Slice operation start_indices must be greater than or equal to 0. {found}")
    if start.integer is not None and end.integer is not None and end.integer < start.integer:
        refuse(
            f"Slice operation end_indices must be greater than or equal to start_indices. {found}"
        )
    if (stride.integer if isinstance(stride, Scalar) else stride) != 1:
        refuse(f"nvFuser Limitation: All slice operation strides must be of const size 1. {found}")


def _may_be_negative(bound: Size) -> bool:
    if isinstance(bound, int):
        return bound < 0
    return bound.size_of is None if bound.integer is None else bound.integer < 0


def _clamped(bound: Scalar, length: Scalar) -> Scalar:
    """A slice bound in `0..length`, by Python's rules."""
    if bound is length or bound.integer == 0:
        return bound
    if bound.integer is not None and length.integer is not None:
        wrapped = bound.integer + length.integer * (bound.integer < 0)
        return constant(min(max(wrapped, 0), length.integer))
    if _may_be_negative(bound):
        from_end = elementwise.maximum(elementwise.add(bound, length), 0)
        bound = as_scalar(elementwise.where(elementwise.lt(bound, 0), from_end, bound))
    return as_scalar(elementwise.minimum(bound, length))


@op
def pad(arg: TensorView, pad_widths: Shape, value: ScalarLike | None = None) -> TensorView:
    """`arg` with a border of `value`, by default 0. A negative width cuts elements off.

    `pad_widths` holds the widths before and after each axis, starting from the last axis.
    """
    if len(pad_widths) > 2 * arg.ndim:
        refuse(
            "Number of pad widths must be at most twice the input dimension: "
            f"expected at most {2 * arg.ndim}, got {len(pad_widths)}"
        )
    fill = as_value(as_category(0, arg.category) if value is None else value)
    if fill.category is not arg.category:
        refuse(
            "Tensor arg and pad value must have the same dtype: "
            f"got {arg.data_type} and {fill.data_type}"
        )
    if len(pad_widths) % 2:
        refuse(f"Invalid number of padding widths: {len(pad_widths)} is odd")
    widths = [as_size(w, "A pad width") for w in pad_widths]
    widths += [constant(0) for _ in range(2 * arg.ndim - len(widths))]
    if all(width.integer == 0 for width in widths):
        return copy(arg)
    pairs = zip(arg.axes, widths[-2::-2], widths[::-2], strict=True)
    axes = [_padded(axis, before.integer, after.integer) for axis, before, after in pairs]
    return tensor_op("pad", [arg], axes, arg.data_type, pad_widths=widths, value=fill)


def _padded(axis: LogicalAxis, before: int | None, after: int | None) -> LogicalAxis:
    if before == after == 0:
        return axis
    if axis.static_size is None or before is None or after is None:
        return sized_axis(None)
    size = before + axis.static_size + after
    if size < 0:
        refuse(
            f"Invalid resized domain extent {size}: "
            f"an axis of size {axis.static_size} is padded by ({before}, {after})"
        )
    return sized_axis(size)


@op
def cat(tensors: Sequence[TensorView], dim: int = 0, manual_padding: bool = False) -> TensorView:
    """The tensors joined along `dim`. With `manual_padding`, `pad` has given each the full size."""
    if not tensors:
        refuse("No input tensor given to cat")
    first = tensors[0]
    for tensor in tensors:
        if tensor.data_type is not first.data_type:
            refuse(f"Can't concatenate tensors with different data types: {first} and {tensor}")
        if tensor.ndim != first.ndim:
            refuse(f"Unexpected number of dimensions: {tensor}, expected: {first.ndim}")
    dim = wrap_dim(dim, first.ndim, "Invalid dimension to cat:")
    if len(tensors) == 1:
        return copy(first)
    pieces = list(tensors) if manual_padding else _padded_to_whole(tensors, dim)
    axes = [common_axis("cat", [x.axes[d] for x in pieces], d) for d in range(first.ndim)]
    axes[dim] = materialized(axes[dim])
    return tensor_op("cat", [pieces], axes, first.data_type, dim=dim, manual_padding=True)


def _padded_to_whole(tensors: Sequence[TensorView], dim: int) -> list[TensorView]:
    def plus(a: Scalar, b: Scalar) -> Scalar:
        if a.integer is not None and b.integer is not None:
            return constant(a.integer + b.integer)
        return b if a.integer == 0 else as_scalar(elementwise.add(a, b))

    lengths = [tensor.size(dim) for tensor in tensors]
    zero = constant(0, DataType.Index)
    befores = accumulate(lengths[:-1], plus, initial=zero)
    afters = list(accumulate(lengths[:0:-1], plus, initial=zero))[::-1]
    inner = [zero] * (2 * (tensors[0].ndim - 1 - dim))
    return [pad(x, [*inner, a, b]) for x, a, b in zip(tensors, befores, afters, strict=True)]
