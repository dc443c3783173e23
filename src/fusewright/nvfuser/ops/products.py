"""Matrix products: plain, grouped and scaled. None of them promotes."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

from fusewright.nvfuser.datatypes import FLOAT4, Category, category
from fusewright.nvfuser.enums import DataType
from fusewright.nvfuser.ops.building import (
    broadcast_axis,
    common_axis,
    given,
    materialized,
    new_tensor,
    op,
    record,
    sized_axis,
    tensor_op,
)
from fusewright.nvfuser.record.domains import IterType, LogicalAxis
from fusewright.nvfuser.record.signatures import incompatible
from fusewright.nvfuser.record.statements import refuse
from fusewright.nvfuser.record.tensor_view import TensorView
from fusewright.nvfuser.unsupported import blackwell_only

Scaled: TypeAlias = tuple[TensorView, TensorView | None, TensorView | None]
"""A product, its block scales and its gamma."""


class _OutputOptions(NamedTuple):
    dtype: DataType = DataType.BFloat16
    output_block_scale_size: int = 0
    output_block_scale_dtype: DataType = DataType.BFloat16
    output_gamma: bool = False


def _require_same_dtype(name: str, *operands: TensorView) -> None:
    if len({x.data_type for x in operands}) > 1:
        found = ", ".join(str(x.data_type) for x in operands)
        refuse(f"{name}: expected all operands to have the same dtype, got {found}")


def _require_contraction(name: str, a: LogicalAxis, b: LogicalAxis) -> None:
    if {a.kind, b.kind} == {IterType.BROADCAST, IterType.ITERATION}:
        refuse(
            f"{name}: K should be broadcast in both operands or in neither, "
            f"got the sizes {a.size} and {b.size}"
        )


def _contracted(arg: TensorView) -> list[LogicalAxis]:
    """A product's last loop runs over K, so that a schedule can split it among devices."""
    k = arg.axes[-1]
    return [] if k.is_broadcast else [LogicalAxis(IterType.REDUCTION, k.size)]


@op
def matmul(arg1: TensorView, arg2: TensorView) -> TensorView:
    """The matrix product, with the rules of `torch.matmul` for vectors and batches."""
    if not arg1.ndim or not arg2.ndim:
        refuse(f"matmul: expected inputs to be at least 1D, got {arg1.ndim}D and {arg2.ndim}D")
    _require_same_dtype("matmul", arg1, arg2)
    _require_contraction("matmul", arg1.axes[-1], arg2.axes[max(arg2.ndim - 2, 0)])
    rank = max(arg1.ndim, arg2.ndim, 2) - 2
    batches = [[broadcast_axis()] * (rank - len(x.axes[:-2])) + x.axes[:-2] for x in (arg1, arg2)]
    axes = [common_axis("matmul", pair, d) for d, pair in enumerate(zip(*batches, strict=True))]
    axes += arg1.axes[-2:-1] + (arg2.axes[-1:] if arg2.ndim > 1 else [])
    axes = [*map(materialized, axes), *_contracted(arg1)]
    return tensor_op("matmul", [arg1, arg2], axes, arg1.data_type)


@op
def linear(arg1: TensorView, arg2: TensorView, bias: TensorView | None = None) -> TensorView:
    """`arg1 @ arg2.T + bias`, where `arg2` is a weight of `[outputs, inputs]`."""
    if arg1.ndim < 1:
        refuse("linear: input A must be at least 1D, got 0D")
    if arg2.ndim < 2:
        refuse(f"linear: input B, the weight, must be at least 2D, got {arg2.ndim}D")
    # With no device axes the bias broadcasts against the result, as in PyTorch.
    lowest, highest = arg2.ndim - 1, arg1.ndim if arg2.ndim == 2 else arg2.ndim - 1
    if bias is not None and not lowest <= bias.ndim <= highest:
        most = f" and at most {highest}D" * (highest > lowest)
        refuse(f"linear: the bias must be at least {lowest}D{most}, got {bias.ndim}D")
    _require_same_dtype("linear", arg1, arg2, *([] if bias is None else [bias]))
    _require_contraction("linear", arg1.axes[-1], arg2.axes[-1])
    axes = [materialized(axis) for axis in (*arg2.axes[:-2], *arg1.axes[:-1], arg2.axes[-2])]
    axes += _contracted(arg1)
    return tensor_op("linear", [arg1, arg2], axes, arg1.data_type, **given(bias=bias))


def _grouped_axes(mat1: TensorView, mat2: TensorView, offsets: TensorView) -> list[LogicalAxis]:
    if offsets.ndim != 1 or offsets.category is not Category.INTEGER:
        refuse(f"grouped_mm: offsets must be a 1-d integer tensor, got {offsets}")
    if (mat1.ndim, mat2.ndim) not in ((2, 2), (2, 3), (3, 2)):
        refuse(
            "grouped_mm: expected two 2-d operands, or one 2-d and one 3-d, "
            f"got ranks {mat1.ndim} and {mat2.ndim}"
        )
    groups = offsets.axes if mat1.ndim == mat2.ndim else []
    return [materialized(axis) for axis in (*groups, mat1.axes[-2], mat2.axes[-1])]


@op
def grouped_mm(
    mat1: TensorView,
    mat2: TensorView,
    offsets: TensorView,
    scale1: TensorView | None = None,
    scale2: TensorView | None = None,
    alpha: TensorView | None = None,
    bias: TensorView | None = None,
    beta: TensorView | None = None,
    dtype: DataType = DataType.BFloat16,
    output_block_scale_size: int = 0,
    output_block_scale_dtype: DataType = DataType.BFloat16,
    output_gamma: bool = False,
) -> TensorView | Scaled:
    """One matrix product for each group. `offsets` holds where each group ends.

    Without scales it returns the product. With them it returns what `scaled_mm` does.
    """
    axes = _grouped_axes(mat1, mat2, offsets)
    addends = given(alpha=alpha, bias=bias, beta=beta)
    output = _OutputOptions(dtype, output_block_scale_size, output_block_scale_dtype, output_gamma)
    if scale1 is None or scale2 is None:
        if addends or output != _OutputOptions() or scale1 is not scale2:
            raise incompatible("grouped_mm", "The scaled form needs both scale1 and scale2")
        _require_same_dtype("grouped_mm", mat1, mat2)
        return tensor_op("grouped_mm", [mat1, mat2, offsets], axes, mat1.data_type)
    for scale, matrix in ((scale1, mat1), (scale2, mat2)):
        if scale.ndim != (rank := max(matrix.ndim, len(axes))):
            refuse(f"grouped_mm: the scale of {matrix} must have rank {rank}, got {scale}")
    return _scaled("grouped_mm", [mat1, mat2, offsets, scale1, scale2], axes, addends, output)


@op
def scaled_mm(
    mat1: TensorView,
    mat2: TensorView,
    scale1: TensorView,
    scale2: TensorView,
    alpha: TensorView | None = None,
    bias: TensorView | None = None,
    beta: TensorView | None = None,
    dtype: DataType = DataType.BFloat16,
    output_block_scale_size: int = 0,
    output_block_scale_dtype: DataType = DataType.BFloat16,
    output_gamma: bool = False,
) -> Scaled:
    """The product of `mat1 * scale1` and `mat2 * scale2`, times `alpha`, plus `bias`.

    It returns the product, its block scales and its gamma. Those not asked for are None.
    """
    if (mat1.ndim, mat2.ndim) != (2, 2):
        refuse(f"scaled_mm: expected 2-d operands, got ranks {mat1.ndim} and {mat2.ndim}")
    if any(scale.data_type is not DataType.Float for scale in (scale1, scale2)):
        blackwell_only("scaled_mm with block scales")()
    if beta is not None:
        refuse("scaled_mm: beta is not supported")
    axes = [materialized(mat1.axes[0]), materialized(mat2.axes[1])]
    output = _OutputOptions(dtype, output_block_scale_size, output_block_scale_dtype, output_gamma)
    addends = given(alpha=alpha, bias=bias)
    return _scaled("scaled_mm", [mat1, mat2, scale1, scale2], axes, addends, output)


def _scaled(
    name: str,
    operands: list[TensorView],
    axes: list[LogicalAxis],
    addends: dict[str, Any],
    output: _OutputOptions,
) -> Scaled:
    dtype, block, block_dtype, has_gamma = output
    for data_type in (operands[0].data_type, operands[1].data_type, dtype):
        if data_type in FLOAT4:
            blackwell_only(f"{name} with fp4")()
        if data_type is DataType.Null or category(data_type) is not Category.FLOAT:
            refuse(f"{name}: expected floating operands and result, got {data_type}")
    if block < 0:
        refuse(f"output_block_scale_size cannot be negative, got {block}")
    product, scales = new_tensor(axes, dtype), None
    if block:
        columns = axes[-1].static_size
        blocks = sized_axis(None if columns is None else -(-columns // block))
        scales = new_tensor([*axes[:-1], blocks], block_dtype)
    results = product, scales, new_tensor([], DataType.Float) if has_gamma else None
    printed = {k: x for k, x in output._asdict().items() if x != output._field_defaults[k]}
    record(name, operands, results, **addends, **printed)
    return results


cutlass_nvfp4_grouped_mm = op(blackwell_only("cutlass_nvfp4_grouped_mm"))
nv_block_quantize = op(blackwell_only("nv_block_quantize"))
nv_grouped_block_quantize = op(blackwell_only("nv_grouped_block_quantize"))
preprocess_grouped_matmul_input_sf = op(blackwell_only("preprocess_grouped_matmul_input_sf"))
