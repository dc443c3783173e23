"""Traces a few nodes of Dynamo's graph to ATen ahead of the rest, to learn what they compute."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import tracing
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import _sdpa_kernel

from fusewright.torch_private.operators import is_higher_order
from fusewright.torch_private.streams import example_of
from fusewright.torch_private.tensors import version_of


def is_checkpoint(node: fx.Node) -> bool:
    """Its arguments are a subgraph, and then the inputs of that."""
    return node.target is getattr(torch.ops.higher_order, "tag_activation_checkpoint", ...)


def restricts_attention(node: fx.Node) -> bool:
    """Whether it chooses attention kernels, or may take a derivative that the fused ones lack."""
    # The function that enters a level of forward-mode differentiation moves between releases.
    is_forward_mode = getattr(node.target, "__name__", None) == "_enter_dual_level"
    return is_forward_mode or node.target in (_sdpa_kernel, torch.autograd.grad)


def written_uncounted(node: fx.Node) -> list[fx.Node]:
    """The operands that `node` may write to without raising the versions of their examples."""
    target: Any = node.target
    if target is torch._C._autograd._get_data_attr:  # type: ignore[attr-defined]
        # What `.data` gives shares its memory with the operand, but has a version of its own.
        is_written = version_of(example_of(node)) != 0
    elif isinstance(target, torch._ops.OpOverloadPacket):
        is_written = any(schema.is_mutable for schema in target._schemas.values())
    elif isinstance(target, torch._ops.OpOverload):
        is_written = target._schema.is_mutable
    else:
        # Dynamo records an assignment to `.data` as `set_`, and runs no Triton kernel.
        is_triton = is_higher_order(node.target) and "triton" in target.__name__
        is_written = is_triton or target is torch.Tensor.set_
    return node.all_input_nodes if is_written else []


def run_on_examples(function: Callable[..., Any], examples: Sequence[Any], like: Any) -> Any:
    """`like` is any example of the graph."""
    # The mode of Dynamo's examples is not the one that it hands to a backend.
    with tracing(None), like.fake_mode, enable_python_dispatcher(), torch.no_grad():
        return function(*examples)


def trace_on_examples(
    function: Callable[..., Any], examples: Sequence[Any], like: Any
) -> fx.GraphModule:
    """The graph has no in-place op."""
    traced: fx.GraphModule = run_on_examples(
        make_fx(torch.func.functionalize(function)), examples, like
    )
    return traced
