"""Recognises PyTorch's kernels for attention and grouped products as the ops that they compute."""

from __future__ import annotations

from fusewright import ops
from fusewright.aten.attention import KERNELS
from fusewright.ir.graph import Node, Value


def declared_results(node: Node) -> tuple[Value, ...]:
    """The results of a `TorchCall`, from an op that declares its meaning if there is one."""
    call = node.op
    assert isinstance(call, ops.TorchCall)
    if call.name == "aten._grouped_mm.default":
        return _grouped_product(node, call) or node.results
    if call.name.replace("_backward", "") in KERNELS:
        return _attention(node, call) or node.results
    return node.results


def _grouped_product(node: Node, call: ops.TorchCall) -> tuple[Value, ...] | None:
    given, op = call.named(node), ops.GroupedMatmul()
    operands = [given.self, given.mat2, given.offs]
    if given.offs is None or given.bias is not None:
        return None
    types = [x.type for x in operands]
    fits = op.fits(*types) and op.infer(*types) == node.results[0].type
    return op.declaring(node, operands) if fits else None


def _attention(node: Node, call: ops.TorchCall) -> tuple[Value, ...] | None:
    given, mask_name = vars(call.named(node)), KERNELS[call.name.replace("_backward", "")]
    scale, causal, dropout = given["scale"], given["is_causal"], given["dropout_p"]
    if not all(isinstance(x, int | float | None) for x in (scale, causal, dropout)):
        return None  # An option is only known at run time.
    operands = [given[x] for x in ("query", "key", "value", mask_name) if x and given[x]]
    # CUDA's flash kernel, the one that takes no mask, ends its diagonal at the bottom right.
    options = scale, bool(causal), bool(causal) and mask_name is None, dropout
    if "out" not in given:
        return ops.Attention(*options).declaring(node, operands)
    grad = given.get("grad_out") or given["grad_out_"]
    backward = ops.AttentionBackward(*options, masks=len(operands) - 3)
    return backward.declaring(node, [*operands, grad, given["out"], given["logsumexp"]])
