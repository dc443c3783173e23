"""Mixture-of-experts routing and token permutation, with Transformer Engine's interface."""

from fusewright.moe.chunks import moe_sort_chunks_by_index, moe_sort_chunks_by_index_with_probs
from fusewright.moe.layer import ExpertParallelMoE
from fusewright.moe.permutation import (
    make_row_id_map,
    moe_permute,
    moe_permute_and_pad_with_probs,
    moe_permute_with_probs,
    moe_unpermute,
)
from fusewright.moe.router import fused_topk_with_score_function

__all__ = [
    "ExpertParallelMoE",
    "fused_topk_with_score_function",
    "make_row_id_map",
    "moe_permute",
    "moe_permute_and_pad_with_probs",
    "moe_permute_with_probs",
    "moe_sort_chunks_by_index",
    "moe_sort_chunks_by_index_with_probs",
    "moe_unpermute",
]
