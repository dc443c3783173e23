"""Choosing each token's experts."""

from __future__ import annotations

from torch import Tensor

from fusewright.moe import operators
from fusewright.moe.checks import FLOATS, require, require_positive
from fusewright.moe.graphs.scores import SCORE_FUNCTIONS


def fused_topk_with_score_function(
    logits: Tensor,
    topk: int,
    use_pre_softmax: bool = False,
    num_groups: int | None = None,
    group_topk: int | None = None,
    scaling_factor: float | None = None,
    score_function: str = "softmax",
    expert_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Probabilities, zero for experts not chosen, and the mask. Both are shaped like `logits`.

    Softmax is taken over the chosen logits, or over all with `use_pre_softmax`. Other scores are
    divided by their sum if `topk > 1`. `expert_bias` counts for the choice alone. With groups, only
    the best `group_topk` are chosen from, each scoring the sum of its best `topk // group_topk`.
    """
    if score_function not in SCORE_FUNCTIONS:
        raise ValueError(
            f"score_function: expected one of {SCORE_FUNCTIONS}, got {score_function!r}"
        )
    groups, kept = (1, 1) if group_topk is None or group_topk <= 0 else (num_groups, group_topk)
    if groups is None:
        raise ValueError("num_groups: expected a number, since group_topk is given")
    normalize = not use_pre_softmax if score_function == "softmax" else topk > 1
    scale = 1.0 if scaling_factor is None else scaling_factor
    probs, mask = route(
        logits.flatten(0, -2) if logits.ndim > 2 else logits,
        expert_bias,
        score_function,
        normalize=normalize,
        scale=scale,
        topk=topk,
        groups=groups,
        kept_groups=kept,
        summed_in_group=max(topk // kept, 1),
    )
    return probs.view(logits.shape), mask.view(logits.shape)


def route(
    logits: Tensor,
    bias: Tensor | None,
    function: str,
    *,
    normalize: bool,
    scale: float,
    topk: int,
    groups: int,
    kept_groups: int,
    summed_in_group: int,
) -> tuple[Tensor, Tensor]:
    require("logits", logits, ["tokens", "experts"], FLOATS)
    experts = logits.shape[1]
    if bias is not None:
        require("expert_bias", bias, [experts], FLOATS, logits.device)
    require_positive("topk", topk)
    require_positive("num_groups", groups)
    if experts % groups:
        raise ValueError(f"num_groups: expected a divisor of the {experts} experts, got {groups}")
    if not 0 < kept_groups <= groups:
        raise ValueError(f"group_topk: expected 1 to {groups}, got {kept_groups}")
    if topk > (eligible := experts // groups * kept_groups):
        raise ValueError(f"topk: expected at most the {eligible} eligible experts, got {topk}")
    summed = min(summed_in_group, experts // groups)
    results: tuple[Tensor, Tensor] = operators.route(
        logits, bias, function, normalize, float(scale), topk, groups, kept_groups, summed
    )
    return results
