"""Which ops belong in a library, and what running them there involves."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fusewright import torch_private
from fusewright.aten import storage, writers
from fusewright.aten.sources import name_of
from fusewright.aten.sparse import may_be_sparse
from fusewright.ops.resizing import KERNELS

LIBRARY_FAMILIES: dict[str, tuple[str, ...]] = {
    "Matrix products": (
        "addbmm", "addmm", "addmv", "baddbmm", "bmm", "mm", "_addmm_activation", "_grouped_mm",
        "_int_mm", "_scaled_grouped_mm", "_scaled_mm", "_trilinear", "dot", "mv", "vdot",
    ),
    "Convolution, except [small depthwise ones](pytorch.md#windows)": (
        "convolution", "convolution_backward", "_convolution",
    ),
    "Pooling, in [some forms](pytorch.md#windows)": (
        "_adaptive_avg_pool2d", "_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d",
        "_adaptive_avg_pool3d_backward", "adaptive_max_pool2d", "adaptive_max_pool2d_backward",
        "adaptive_max_pool3d", "adaptive_max_pool3d_backward", "avg_pool2d", "avg_pool2d_backward",
        "avg_pool3d", "avg_pool3d_backward", "max_pool2d_with_indices",
        "max_pool2d_with_indices_backward", "max_pool3d_with_indices",
        "max_pool3d_with_indices_backward",
    ),
    "Resizing, sampling and padding, in [some forms](pytorch.md#windows)": (
        *(name + way for name in KERNELS for way in ("", "_backward")),
        "grid_sampler_2d_backward", "grid_sampler_3d_backward",
        *(f"replication_pad{rank}d_backward" for rank in (1, 2, 3)),
    ),
    "Sorting": ("kthvalue", "median", "sort", "topk", "_unique2", "unique_consecutive"),
    "Attention": (
        "_efficient_attention_backward", "_efficient_attention_forward",
        "_flash_attention_backward", "_flash_attention_forward",
        "_scaled_dot_product_cudnn_attention", "_scaled_dot_product_cudnn_attention_backward",
        "_scaled_dot_product_efficient_attention",
        "_scaled_dot_product_efficient_attention_backward",
        "_scaled_dot_product_flash_attention", "_scaled_dot_product_flash_attention_backward",
        "_scaled_dot_product_flash_attention_for_cpu",
        "_scaled_dot_product_flash_attention_for_cpu_backward",
    ),
    "Sizes and numbers that depend on data": ("_local_scalar_dense", "masked_select", "nonzero"),
    "Run-time checks": ("_assert_async", "_assert_scalar"),
}  # fmt: skip

_LIBRARY_OPS = frozenset(name for names in LIBRARY_FAMILIES.values() for name in names)

_BY_OFFSET = ("as_strided", "view_as_complex")

CHECKED_WHILE_TRACING = frozenset(
    {
        "aten._assert_tensor_metadata.default",
        "aten.sym_constrain_range.default",
        "aten.sym_constrain_range_for_size.default",
    }
)
"""Ops with nothing left to do: a range that depends on data also has its `_assert_scalar`."""


def belongs_in_library(node: fx.Node) -> bool:
    """Whether PyTorch is the right place for the op, so that running it there is no fallback."""
    target = node.target
    if name_of(node).startswith("flex_attention"):
        return False  # PyTorch runs it unfused, with the whole score matrix in memory.
    if not torch_private.is_operator(target) or target.namespace not in ("aten", "prims"):
        return True
    return str(target).split(".")[1] in _LIBRARY_OPS


def sees_storage(node: fx.Node) -> bool:
    """Whether the op can tell where in their memory its operands lie."""
    name = name_of(node)
    if name.startswith("flex_attention"):
        return False
    if torch_private.is_operator(node.target) and name.startswith(("aten.", "prims.")):
        return torch_private.writes_arguments(node.target) or any(
            part in name for part in _BY_OFFSET
        )
    return _is_opaque(node)


def _is_opaque(node: fx.Node) -> bool:
    """Whether it is a higher-order op, other than the wrapper of a custom op that writes."""
    return torch_private.is_higher_order(node.target) and not writers.written_keywords(node)


def draws_random_numbers(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Attention is tagged as random, but is so only with dropout."""
    return (
        torch.Tag.nondeterministic_seeded in op.tags
        and torch_private.arguments_by_name(op, args, kwargs).get("dropout_p") != 0
    )


def _communicates(node: fx.Node) -> bool:
    return "c10d" in getattr(node.target, "namespace", "")


def is_in_flight(node: fx.Node) -> bool:
    """Whether the node is a collective's result, whose memory is not filled until its wait."""
    if node.target is operator.getitem:
        return is_in_flight(node.all_input_nodes[0])
    return _communicates(node) and "wait_tensor" not in name_of(node)


def has_effects(node: fx.Node) -> bool:
    """Whether the call must run once and in order, whatever becomes of its results."""
    target = node.target
    if not torch_private.is_operator(target):
        return torch_private.is_higher_order(target)
    return (
        node.meta.get("val") is None
        or torch_private.writes_arguments(target)
        or draws_random_numbers(target, node.args, node.kwargs)
        or _communicates(node)
        or node.is_impure(impure_random=False)
    )


def may_alias(node: fx.Node) -> bool:
    """Whether a result can share memory with an operand.

    A higher-order op promises nothing, and a collective reads its operand until it is waited for.
    """
    is_view = storage.viewed(node) is not None
    return is_view or _communicates(node) or _is_opaque(node) or may_be_sparse(node)
