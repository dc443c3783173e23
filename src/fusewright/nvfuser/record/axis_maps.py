"""Which axis of an operand each axis of an op's result runs along."""

from __future__ import annotations

from fusewright.nvfuser.record.statements import Expr
from fusewright.nvfuser.record.tensor_view import TensorView

_UNRELATED = frozenset(
    {
        "reshape",
        "matmul",
        "linear",
        "grouped_mm",
        "scaled_mm",
        "sdpfa_fwd",
        "sdpfa_bwd",
        "embedding_fwd",
        "index_select",
        "gather",
        "take_along_axis",
        "index_put_accumulate",
    }
)


def source_dims(expr: Expr, operand: TensorView) -> list[int | None] | None:
    """For each axis of the result, reduced ones included, the dim of `operand`.

    An entry is None for a new axis, and the whole is None where the op has no such map.
    """
    dims = range(operand.ndim)
    match expr.name:
        case "broadcast":
            old = iter(dims)
            return [None if is_new else next(old) for is_new in expr.keywords["is_broadcast_dim"]]
        case "permute":
            return list(expr.keywords["dims"])
        case "squeeze":
            return [dim for dim in dims if dim not in expr.keywords["dims"]]
        case "select":
            return [dim for dim in dims if dim != expr.keywords["dim"]]
    result = expr.results[0]
    if expr.name in _UNRELATED or not isinstance(result, TensorView):
        return None
    return list(dims) if len(result.is_reduced) == operand.ndim else None
