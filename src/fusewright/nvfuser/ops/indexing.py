"""Reading and writing at indices."""

from __future__ import annotations

from fusewright.nvfuser.datatypes import Category, as_category
from fusewright.nvfuser.enums import DataType
from fusewright.nvfuser.ops import elementwise
from fusewright.nvfuser.ops.building import (
    OperandLike,
    ScalarLike,
    Size,
    as_integer,
    as_tensor,
    as_value,
    broadcast_axis,
    common_axis,
    converted,
    given,
    insert_axes,
    materialized,
    op,
    tensor_op,
)
from fusewright.nvfuser.ops.factories import iota
from fusewright.nvfuser.record.statements import refuse, wrap_dim
from fusewright.nvfuser.record.tensor_view import TensorView


def _require_indices(name: str, index: TensorView) -> None:
    if index.category is not Category.INTEGER:
        refuse(f"{name}: index tensor can only be int or long dtype, got {index.data_type}")


def _along(name: str, arg: TensorView, index: TensorView, dim: int) -> int:
    """Check the operands of an op that pairs each index with an element, and wrap its dim."""
    if arg.ndim != index.ndim:
        refuse(f"{name}: Tensor arguments have different dimensions {arg.ndim} and {index.ndim}")
    if not -arg.ndim <= dim < arg.ndim:
        refuse(
            f"{name}: Tensor arguments have dimension {arg.ndim}, so dim must be in "
            f"[{-arg.ndim}, {arg.ndim}), got {dim}"
        )
    return dim % arg.ndim


@op
def index_select(arg: TensorView, index: TensorView, dim: int) -> TensorView:
    """The slices of `arg` along `dim` that `index` names, in its order."""
    _require_indices("index_select", index)
    dim = wrap_dim(dim, arg.ndim)
    if index.ndim > 1 and (
        index.ndim != arg.ndim
        or not all(axis.is_broadcast for d, axis in enumerate(index.axes) if d != dim)
    ):
        refuse(f"index_select: the index must be 1-d, or broadcast outside dim {dim}; got {index}")
    chosen = index.axes[dim if index.ndim > 1 else 0] if index.ndim else broadcast_axis()
    axes = [materialized(chosen if d == dim else axis) for d, axis in enumerate(arg.axes)]
    return tensor_op("index_select", [arg, index], axes, arg.data_type, dim=dim)


@op
def select(arg: TensorView, index: Size, dim: int) -> TensorView:
    """The slice of `arg` at `index` along `dim`, without that axis."""
    dim = wrap_dim(dim, arg.ndim)
    axes = [axis for d, axis in enumerate(arg.axes) if d != dim]
    arguments = [arg, as_integer(index, "select: the index")]
    return tensor_op("select", arguments, axes, arg.data_type, dim=dim)


@op
def gather(arg: TensorView, index: TensorView, dim: int) -> TensorView:
    """For each element of `index`, the element of `arg` at that place along `dim`."""
    dim = _along("gather", arg, index, dim)
    _require_indices("gather", index)
    axes = [materialized(axis) for axis in index.axes]
    return tensor_op("gather", [arg, index], axes, arg.data_type, dim=dim)


@op
def take_along_axis(arg: TensorView, index: TensorView, dim: int) -> TensorView:
    """As `gather`, but `arg` and `index` broadcast against each other outside `dim`."""
    dim = _along("take_along_axis", arg, index, dim)
    # Thunder's cross-entropy passes targets that `where` has promoted to a float type.
    if index.data_type in (DataType.Float, DataType.Double):
        index = converted(index, DataType.Int)
    _require_indices("take_along_axis", index)
    axes = [
        materialized(own if d == dim else common_axis("take_along_axis", [other, own], d))
        for d, (other, own) in enumerate(zip(arg.axes, index.axes, strict=True))
    ]
    return tensor_op("take_along_axis", [arg, index], axes, arg.data_type, dim=dim)


@op
def scatter(arg: TensorView, index: TensorView, src: OperandLike, dim: int) -> TensorView:
    """A copy of `arg`, with `src` written at the places along `dim` that `index` names."""
    values = as_value(src)
    dim = _along("scatter", arg, index, dim)
    _require_indices("scatter", index)
    if isinstance(values, TensorView):
        _along("scatter", arg, values, dim)
        values = converted(values, arg.data_type)
    axes = [materialized(axis) for axis in arg.axes]
    return tensor_op("scatter", [arg, index, values], axes, arg.data_type, dim=dim)


@op
def index_put_accumulate(acc: TensorView, index: TensorView, value: TensorView) -> TensorView:
    """`acc` with each row of `value` added to the row that `index` names."""
    _require_indices("index_put_accumulate", index)
    if not acc.ndim or value.ndim != index.ndim + acc.ndim - 1:
        refuse(f"index_put_accumulate: expected a row of {acc} for each of {index}, got {value}")
    arguments = [acc, index, converted(value, acc.data_type)]
    return tensor_op(
        "index_put_accumulate", arguments, [*map(materialized, acc.axes)], acc.data_type
    )


@op
def embedding_fwd(
    input: TensorView,
    weight: TensorView,
    padding_idx: ScalarLike | None = None,
    max_norm: ScalarLike | None = None,
    norm_type: ScalarLike | None = None,
    scale_grad_by_freq: ScalarLike | None = None,
    sparse: ScalarLike | None = None,
) -> TensorView:
    """The row of `weight` for each index in `input`. With `max_norm`, long rows are scaled down."""
    _require_indices("embedding_fwd", input)
    if input.ndim < 1 or weight.ndim != 2:
        refuse(
            "embedding_fwd: expected an input of rank 1 or more and a 2-d weight, "
            f"got ranks {input.ndim} and {weight.ndim}"
        )
    options = {
        "padding_idx": padding_idx,
        "max_norm": max_norm,
        "norm_type": 2.0 if norm_type is None else norm_type,
        "scale_grad_by_freq": False if scale_grad_by_freq is None else scale_grad_by_freq,
        "sparse": False if sparse is None else sparse,
    }
    keywords = given(**{k: None if v is None else as_value(v) for k, v in options.items()})
    axes = [materialized(axis) for axis in (*input.axes, weight.axes[1])]
    return tensor_op("embedding_fwd", [input, weight], axes, weight.data_type, **keywords)


@op
def triu(arg: TensorView, diagonal: Size = 0) -> TensorView:
    """`arg` with zeros below the `diagonal` of its last two axes. 0 is the main diagonal."""
    if arg.ndim < 2:
        refuse(f"input tensor for triu must have 2 or more dims, but got {arg.ndim} dims")
    first = as_integer(diagonal, "triu: the diagonal")
    rows = insert_axes(iota(arg.size(-2), first, 1, DataType.Index), [False, True])
    columns = insert_axes(iota(arg.size(-1), 0, 1, DataType.Index), [True, False])
    zero = as_category(0, arg.category)
    return as_tensor(elementwise.where(elementwise.le(rows, columns), arg, zero))
