"""A program inside another one. Its ops are recorded as the caller's own, so they fuse with them.

The graph is run as plain PyTorch on the recorder's fake tensors, which also gives it gradients.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusewright import ops, torch_private
from fusewright.errors import ExportError, GradientError, InputError, TraceError
from fusewright.export.bundle import Bundle, label_of, without_held_tensors
from fusewright.export.python import to_python
from fusewright.export.structure import Signature
from fusewright.ir.graph import HOST, Graph, Node, Value
from fusewright.ir.layout import is_dense, memory_order
from fusewright.ir.rewrite import rewrite
from fusewright.ops import elementwise
from fusewright.ops.parts import view_as
from fusewright.ops.python_text import literal
from fusewright.passes.gradients import varying_with


@dataclass(frozen=True, eq=False)
class _PythonCall(ops.TorchCall):
    """Printed as a call of an item of the list `calls`."""

    number: int = 0

    def python(self, node: Node, *operands: str) -> str:
        arguments = (
            operands[x.position] if isinstance(x, ops.Slot) else literal(x) for x in self.arguments
        )
        return f"calls[{self.number}]({', '.join(arguments)})"


class PlainGraph:
    """Takes the graph's inputs, of which the last are `weights`, and then the tensors it holds."""

    def __init__(self, graph: Graph, *, weights: int = 0, fixed_layout: bool = False) -> None:
        self._given = len(graph.inputs) - weights
        self._calls: list[Callable[..., Any]] = []
        with torch_private.real_tensors():
            self._graph, _ = without_held_tensors(graph)
            names = [f"x{number}" for number in range(len(self._graph.inputs))]
            signature = Signature.flat(names, len(graph.outputs))
            try:
                source = to_python(Bundle(rewrite(self._graph, self._prepared), signature, {}))
            except ExportError as error:
                raise TraceError(
                    f"this program cannot become part of another: {error}",
                    hint="call it outside the traced or compiled function",
                ) from None
        defined: dict[str, Any] = {"calls": self._calls}
        exec(compile(source, "<string>", "exec", optimize=0), defined)
        self._function, self._fixed_layout = defined["program"], fixed_layout
        self._refusals = {node: why for node in self._graph.nodes if (why := _refusal(node))}

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        given = dict(zip(self._graph.inputs, arguments, strict=True))
        for value, argument in given.items():
            self._check(value, argument)
        if torch.is_grad_enabled():
            self._check_gradients([x for x in given if getattr(given[x], "requires_grad", False)])
        try:
            with torch_private.without_autocast():
                outputs = self._function(*arguments)
        except AssertionError:
            expected = ", ".join(f"{label_of(x)}: {list(x.shape)}" for x in given)
            found = [list(getattr(x, "shape", ())) for x in arguments]
            raise InputError(
                f"the program was made for the sizes {expected}, got {found}"
            ) from None
        outputs = list(map(_laid_out, self._graph.outputs, outputs))
        return list(map(_refusing_gradient, outputs)) if self._refusals else outputs

    def _prepared(self, node: Node) -> Value | Sequence[Value] | None:
        if (call := _python_call(node) or _filling(node)) is None:
            return _keep_checks(node)
        self._calls.append(call.function)
        given = {field.name: getattr(call, field.name) for field in fields(call)}
        return _PythonCall(**given, number=len(self._calls) - 1).results(*node.operands)

    def _check(self, value: Value, x: Any) -> None:
        if value.device == HOST:
            fits = not isinstance(x, Tensor)
        else:
            like = value.rank, value.dtype, value.device
            fits = isinstance(x, Tensor) and (x.ndim, x.dtype, x.device) == like
        if not fits:
            found = f"{x.dtype}{list(x.shape)} on {x.device}" if isinstance(x, Tensor) else x
            raise InputError(f"{label_of(value)}: expected {value.type}, got {found}")
        strides = getattr(value.node.op, "strides", ())
        if self._fixed_layout and strides:
            is_static = all(isinstance(n, int) for n in (*strides, *value.shape))
            order = memory_order(strides)
            if is_static:
                fits = all(
                    n == 1 or a == b for n, a, b in zip(x.shape, x.stride(), strides, strict=True)
                )
            else:
                fits = is_dense(value.shape, strides) and x.permute(order).is_contiguous()
            if not fits:
                raise InputError(
                    f"{label_of(value)}: expected the strides {strides}, got {x.stride()}"
                )

    def _check_gradients(self, sources: Sequence[Value]) -> None:
        varying = varying_with(self._graph.nodes, sources)
        for node, refusal in self._refusals.items():
            if not varying.isdisjoint(node.operands):
                raise GradientError(f"cannot differentiate {refusal}", at=node.source)
        arguments = self._graph.inputs[: self._given]
        for write in self._graph.mutations:
            # No gradient is expected through a buffer, such as a batch norm's running mean.
            is_seen = write.target in arguments or write.value in self._graph.outputs
            if write.target in varying or (is_seen and write.value in varying):
                label = label_of(write.target)
                raise GradientError(
                    f"the program writes into {label}, which autograd cannot follow"
                )


def _python_call(node: Node) -> ops.TorchCall | None:
    """A call of a Python function that reads no data, and so runs on fake tensors."""
    op = ops.as_run(node.op)
    if not isinstance(op, ops.TorchCall) or torch_private.is_operator(op.unverified().function):
        return None
    is_attention = isinstance(node.op, ops.Attention) and op.is_pure
    return op if is_attention or op.function is view_as else None


def _filling(node: Node) -> ops.TorchCall | None:
    """`as_tensor` would be recorded as a copy from the host, and `full` fuses."""
    op = node.op
    if not isinstance(op, ops.HostScalar) or node.operands[0].device != HOST:
        return None
    fill = partial(torch.full, (), dtype=op.dtype, device=op.device)
    return ops.TorchCall(
        fill, (ops.Slot(0),), (), (ops.Result(()),), (node.results[0].type,), ((),)
    )


def _refusal(node: Node) -> str | None:
    """What no gradient may pass through, just as when the program runs on its own."""
    if (call := _python_call(node)) is not None:
        return call.function.__name__
    return node.op.refusal if isinstance(node.op, ops.StopGradient) else None


def _keep_checks(node: Node) -> Value | None:
    """Python's indexing counts from the end, so an index that may not is moved out of range."""
    op = node.op
    if not isinstance(op, ops.Gather | ops.Scatter) or op.wrap:
        return None
    leading, indices = node.operands[: -len(op.dims)], node.operands[-len(op.dims) :]
    wide = zip((ops.cast(x, torch.int64) for x in indices), op.dims, strict=True)
    moved = (ops.where(elementwise.lt(x, 0), x - leading[0].shape[dim], x) for x, dim in wide)
    return op(*leading, *moved)


def _laid_out(value: Value, x: Any) -> Any:
    """The caller may take a view that needs the strides that the program gives on its own."""
    op = value.node.op
    if not isinstance(op, ops.Materialize) or not is_dense(value.shape, op.strides):
        return x
    order = list(memory_order(op.strides))
    if order == sorted(order):
        return x.contiguous()
    return x.permute(order).contiguous().permute([order.index(dim) for dim in range(value.rank)])


def _refusing_gradient(x: Any) -> Any:
    """No tensor needs a gradient while `trace` runs, but it will not pass one through this."""
    is_inexact = isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())
    is_hidden = is_inexact and torch.is_grad_enabled() and not x.requires_grad
    return ProgramWithoutGradient.apply(x) if is_hidden else x  # type: ignore[no-untyped-call]


class ProgramWithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone()
