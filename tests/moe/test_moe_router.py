import pytest
import torch
from moe import moe_reference as reference

from fusewright import moe
from fusewright.moe import custom_ops


def expected_routing(logits, topk, pre_softmax, groups, kept, scale, function, bias):
    scores = {
        "softmax": logits.softmax(1) if pre_softmax else logits,
        "sigmoid": logits.sigmoid(),
        "sqrtsoftplus": torch.nn.functional.softplus(logits).sqrt(),
    }[function]
    choice = scores.detach() if bias is None else scores.detach() + bias
    if kept:
        grouped = choice.unflatten(1, (groups, -1))
        totals = grouped.topk(topk // kept).values.sum(2)
        best = totals.argsort(descending=True, stable=True)[:, :kept]
        loses = torch.ones_like(grouped[..., 0]).scatter(1, best, 0).bool()
        choice = grouped.masked_fill(loses[..., None], -torch.inf).flatten(1)
    ids = choice.topk(topk).indices
    chosen = scores.gather(1, ids)
    if function == "softmax":
        chosen = chosen if pre_softmax else chosen.softmax(1)
    elif topk > 1:
        chosen = chosen / (chosen.sum(1, keepdim=True) + 1e-20)
    zeros = torch.zeros_like(logits)
    return zeros.scatter(1, ids, chosen * (scale or 1)), zeros.scatter(1, ids, 1).bool()


def check(device, experts, *options, biased=False, dtype=torch.float32, tokens=37):
    bias = torch.randn(experts, device=device) * 0.2 - 1 if biased else None
    # Distinct in every dtype, since `topk` leaves ties open.
    logits = (torch.rand(tokens, experts, device=device).argsort() / experts * 4 - 2).to(dtype)
    reference.assert_same_with_gradients(
        lambda x: moe.fused_topk_with_score_function(x, *options, bias)[:1],
        lambda x: expected_routing(x, *options, bias)[:1],
        logits,
    )
    _, mask = moe.fused_topk_with_score_function(logits, *options, bias)
    assert torch.equal(mask, expected_routing(logits.double(), *options, bias)[1])


def test_deepseek_v3_in_one_launch(place, monkeypatch):
    used, plan_for = [], custom_ops.plan_for
    monkeypatch.setattr(custom_ops, "plan_for", lambda *a: used.append(plan_for(*a)) or used[-1])
    check(place, 256, 8, False, 8, 4, 2.5, "sigmoid", biased=True)
    assert len(set(used)) == 2  # Forward and backward.
    for plan in used:
        description = plan.describe_sizes({})
        assert [kernel.launches for kernel in description.kernels] == [1] and not description.calls


@pytest.mark.parametrize(
    ("experts", "options", "dtype"),
    [
        (12, (3, True, None, None, None, "softmax"), torch.float32),
        (64, (4, False, 4, 2, 2.0, "softmax"), torch.bfloat16),
        (7, (1, False, None, None, None, "sigmoid"), torch.float16),
        (20, (5, False, None, None, 1.5, "sqrtsoftplus"), torch.float32),
    ],
)
def test_score_functions(device, experts, options, dtype):
    check(device, experts, *options, dtype=dtype)


def test_ties_and_nans_still_choose_topk_experts(device):
    logits = torch.zeros(1, 3, 12, device=device)
    logits[0, 0, :2], logits[0, 1], logits[0, 2, 1:] = -0.0, torch.nan, -torch.inf
    probs, mask = moe.fused_topk_with_score_function(logits, 3)
    assert mask[0].tolist() == [[True] * 3 + [False] * 9] * 3
    assert probs[0, 2].tolist() == [1] + [0] * 11


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"topk": 9}, "topk: expected at most the 8 eligible"),
        ({"topk": 0}, "topk: expected a positive"),
        ({"topk": 3, "num_groups": 4, "group_topk": 1}, "topk: expected at most the 2 eligible"),
        ({"topk": 2, "num_groups": 3, "group_topk": 1}, "num_groups: expected a divisor"),
        ({"topk": 2, "group_topk": 1}, "num_groups: expected a number"),
        ({"topk": 2, "num_groups": 2, "group_topk": 3}, "group_topk: expected 1 to 2"),
        ({"topk": 2, "score_function": "tanh"}, "score_function: expected one of"),
        ({"topk": 2, "expert_bias": torch.ones(7)}, r"expert_bias: expected the shape \[8\]"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        moe.fused_topk_with_score_function(torch.ones(2, 8), **options)
