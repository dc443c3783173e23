"""Which ops belong in a library, and what running them there involves."""

from __future__ import annotations

import torch
from torch import fx

from fusewright.aten import storage, torch_private

LIBRARY_FAMILIES: dict[str, tuple[str, ...]] = {
    "Matrix products": (
        "addbmm", "addmm", "addmv", "baddbmm", "bmm", "mm", "_addmm_activation", "_grouped_mm",
        "_int_mm", "_scaled_grouped_mm", "_scaled_mm", "_trilinear", "dot", "mv", "vdot",
    ),
    "Convolution": ("convolution", "convolution_backward", "_convolution"),
    "Pooling": (
        "_adaptive_avg_pool2d", "_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d",
        "_adaptive_avg_pool3d_backward", "adaptive_max_pool2d", "adaptive_max_pool2d_backward",
        "adaptive_max_pool3d", "adaptive_max_pool3d_backward", "avg_pool2d", "avg_pool2d_backward",
        "avg_pool3d", "avg_pool3d_backward", "max_pool2d_with_indices",
        "max_pool2d_with_indices_backward", "max_pool3d_with_indices",
        "max_pool3d_with_indices_backward",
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
    if not isinstance(target, torch_private.OpOverload) or target.namespace not in (
        "aten",
        "prims",
    ):
        return True
    return str(target).split(".")[1] in _LIBRARY_OPS


def draws_random_numbers(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def has_effects(node: fx.Node) -> bool:
    """Whether the call must run once and in order, whatever becomes of its results."""
    target = node.target
    if isinstance(target, torch_private.OpOverload):
        returns_nothing = node.meta.get("val") is None
        return returns_nothing or torch_private.writes_arguments(target) or node.is_impure()
    return torch_private.is_higher_order(target)


def may_alias(node: fx.Node) -> bool:
    """Whether a result can share memory with an operand. A higher-order op promises nothing."""
    return storage.viewed(node) is not None or torch_private.is_higher_order(node.target)
