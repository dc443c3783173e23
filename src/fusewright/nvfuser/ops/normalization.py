"""The legacy package's `batch_norm`."""

from __future__ import annotations

from fusewright.nvfuser.datatypes import widened
from fusewright.nvfuser.ops.building import ScalarLike, as_tensor, converted, copy, insert_axes, op
from fusewright.nvfuser.ops.elementwise import add, div, lerp, mul, rsqrt, sub
from fusewright.nvfuser.ops.reductions import element_count, welford
from fusewright.nvfuser.record.statements import Operand, refuse
from fusewright.nvfuser.record.tensor_view import TensorView


@op
def batch_norm(
    arg: TensorView,
    weight: TensorView | None,
    bias: TensorView | None,
    running_mean: TensorView | None,
    running_var: TensorView | None,
    momentum: ScalarLike,
    eps: ScalarLike,
    training: bool,
    channels_last: bool = False,
) -> tuple[TensorView, TensorView, TensorView]:
    """The output, the mean and the reciprocal deviation. Training updates the running inputs."""
    if arg.ndim < 2:
        refuse(f"batch_norm: expected a tensor of rank 2 or more, got {arg}")
    if (running_mean is None) != (running_var is None):
        refuse("batch_norm: running_mean and running_var must be provided together")
    channel = arg.ndim - 1 if channels_last else 1
    others = [dim for dim in range(arg.ndim) if dim != channel]

    def per_channel(values: Operand) -> TensorView:
        return insert_axes(as_tensor(values), [dim != channel for dim in range(arg.ndim)])

    x = converted(arg, widened(arg.data_type))
    variance: Operand
    if training or running_mean is None or running_var is None:
        mean, squares, _ = welford(x, others)
        count = element_count(x, others)
        variance = div(squares, count)
        if running_mean is not None and running_var is not None:
            _update(running_mean, mean, momentum)
            _update(running_var, div(squares, sub(count, 1)), momentum)
    else:
        mean, variance = copy(running_mean), running_var
    scale = as_tensor(rsqrt(add(variance, eps)))
    result = mul(sub(x, per_channel(mean)), per_channel(scale))
    if weight is not None:
        result = mul(result, per_channel(weight))
    if bias is not None:
        result = add(result, per_channel(bias))
    return as_tensor(result), mean, scale


def _update(running: TensorView, latest: Operand, momentum: ScalarLike) -> None:
    target = running
    # A 16-bit statistic arrives through a cast, and the input behind that is the one to update.
    if running.producer is not None and running.producer.name == "cast":
        target = running.producer.arguments[0]
    updated = converted(lerp(running, latest, momentum), target.data_type)
    running.fusion.add_output(updated, target)
