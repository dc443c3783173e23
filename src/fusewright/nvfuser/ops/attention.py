"""Scaled dot-product attention, forward and backward."""

from __future__ import annotations

from typing import Any

from fusewright.nvfuser.datatypes import Category, Number
from fusewright.nvfuser.enums import DataType
from fusewright.nvfuser.ops.building import (
    ScalarLike,
    as_value,
    given,
    materialized,
    new_tensor,
    op,
    record,
    sized_axis,
)
from fusewright.nvfuser.record.statements import Scalar, refuse
from fusewright.nvfuser.record.tensor_view import TensorView


def _require_alike(name: str, *operands: TensorView) -> None:
    ranks, types = [x.ndim for x in operands], [x.data_type for x in operands]
    if len(set(ranks)) > 1 or ranks[0] < 4:
        refuse(f"{name}: expected operands of one rank, 4 or more; got ranks {ranks}")
    if len(set(types)) > 1 or operands[0].category is not Category.FLOAT:
        found = ", ".join(map(str, types))
        refuse(f"{name}: expected floating operands of the same dtype, got {found}")


def sdpfa_fwd(*arguments: Any, **keywords: Any) -> tuple[TensorView, ...]:
    """`sdpfa_fwd(query, key, value, bias, mask, dropout_p, is_causal, scale)`.

    Scaled dot-product attention. It returns the output, each row's logsumexp, and the seed and
    offset of its dropout, all of which `sdpfa_bwd` takes.

    A scalar in the place of `bias` or `mask` marks the legacy form, which has neither.
    """
    if any(isinstance(x, Scalar | Number) for x in arguments[3:5]):
        arguments = (*arguments[:3], None, None, *arguments[3:])
    elif (
        len(arguments) == 6
        and not keywords
        and arguments[3] is arguments[4] is None is not arguments[5]
    ):
        refuse(
            "sdpfa_fwd: after two Nones, a last argument could be dropout_p or the legacy scale",
            hint="pass it by keyword",
        )
    return _sdpfa_fwd(*arguments, **keywords)


@op
def _sdpfa_fwd(
    query: TensorView,
    key: TensorView,
    value: TensorView,
    bias: TensorView | None = None,
    mask: TensorView | None = None,
    dropout_p: ScalarLike | None = None,
    is_causal: ScalarLike | None = None,
    scale: ScalarLike | None = None,
) -> tuple[TensorView, ...]:
    _require_alike("sdpfa_fwd", query, key, value)
    for role, extra, dtype in (("bias", bias, query.data_type), ("mask", mask, DataType.Bool)):
        if extra is not None and (extra.ndim != query.ndim or extra.data_type is not dtype):
            refuse(f"sdpfa_fwd: expected a {role} of {dtype} and rank {query.ndim}, got {extra}")
    rows = [materialized(axis) for axis in query.axes[:-1]]
    results = (
        new_tensor([*rows, materialized(value.axes[-1])], query.data_type),
        new_tensor(rows, DataType.Float),
        new_tensor([sized_axis(2)], DataType.UInt64),
        new_tensor([], DataType.UInt64),
    )
    keywords = given(
        bias=bias,
        mask=mask,
        dropout_p=as_value(0.0 if dropout_p is None else dropout_p),
        is_causal=as_value(False if is_causal is None else is_causal),
        scale=None if scale is None else as_value(scale),
    )
    record("sdpfa_fwd", [query, key, value], results, **keywords)
    return results


@op
def sdpfa_bwd(
    grad_output: TensorView,
    query: TensorView,
    key: TensorView,
    value: TensorView,
    output: TensorView,
    logsumexp: TensorView,
    dropout_p: ScalarLike | None,
    is_causal: ScalarLike | None,
    philox_seed: TensorView,
    philox_offset: TensorView,
    scale: ScalarLike | None,
) -> tuple[TensorView, ...]:
    """The gradients of the query, key and value, from the inputs and results of `sdpfa_fwd`."""
    _require_alike("sdpfa_bwd", grad_output, query, key, value, output)
    if logsumexp.ndim != query.ndim - 1 or logsumexp.data_type is not DataType.Float:
        refuse(f"sdpfa_bwd: expected a Float logsumexp of rank {query.ndim - 1}, got {logsumexp}")
    results = tuple(
        new_tensor([*map(materialized, x.axes)], x.data_type) for x in (query, key, value)
    )
    record(
        "sdpfa_bwd",
        [grad_output, query, key, value, output, logsumexp],
        results,
        dropout_p=as_value(0.0 if dropout_p is None else dropout_p),
        is_causal=as_value(False if is_causal is None else is_causal),
        philox_seed=philox_seed,
        philox_offset=philox_offset,
        scale=None if scale is None else as_value(scale),
    )
    return results
