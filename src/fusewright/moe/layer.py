"""DeepSeek-V3's mixture of experts, with the experts divided among the ranks of a group."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from fusewright.library.grouped import grouped_product
from fusewright.moe.chunks import moe_sort_chunks_by_index
from fusewright.moe.permutation import moe_permute, moe_unpermute
from fusewright.moe.router import route
from fusewright.runtime import world

SUMMED_IN_GROUP = 2
_INITIAL_SPREAD = 0.02


class ExpertParallelMoE(nn.Module):
    """Route, permute, all-to-all, grouped products, and back. Each rank brings its own tokens.

    Rank `r` holds the r-th run of experts, whose gradients cover every rank's tokens. The router
    and the shared expert are replicated, and their gradients cover this rank's tokens alone.
    Parameters are named as in Hugging Face's `DeepseekV3MoE`. With no `group` and no default one,
    this process holds every expert.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        topk: int,
        *,
        num_groups: int = 1,
        group_topk: int = 1,
        scaling_factor: float = 1.0,
        normalize: bool = True,
        num_shared_experts: int = 0,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__()
        is_alone = group is None and not (dist.is_available() and dist.is_initialized())
        self.group = group
        self.rank, self.ranks = (
            (0, 1) if is_alone else (dist.get_rank(group), dist.get_world_size(group))
        )
        if num_experts % self.ranks:
            raise ValueError(
                f"num_experts: expected a multiple of the {self.ranks} ranks, got {num_experts}"
            )
        self.topk, self.num_groups, self.group_topk = topk, num_groups, group_topk
        self.scaling_factor, self.normalize = scaling_factor, normalize
        self.gate = _Gate(hidden_size, num_experts)
        self.experts = _Experts(hidden_size, intermediate_size, num_experts // self.ranks)
        shared_size = intermediate_size * num_shared_experts
        self.shared_experts = _SharedExpert(hidden_size, shared_size) if shared_size else None

    def load_full_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Load the state of a whole layer, keeping this rank's experts."""
        self.load_state_dict(
            {
                name: value.chunk(self.ranks)[self.rank] if name.startswith("experts.") else value
                for name, value in state.items()
            }
        )

    def forward(self, hidden_states: Tensor) -> Tensor:
        hidden, shape = self.gate.weight.shape[1], list(hidden_states.shape)
        if shape[-1:] != [hidden]:
            raise ValueError(f"hidden_states: expected the shape [..., {hidden}], got {shape}")
        tokens = hidden_states.reshape(-1, hidden)
        probs, mask = route(
            functional.linear(tokens.float(), self.gate.weight.float()),
            self.gate.e_score_correction_bias,
            "sigmoid",
            normalize=self.normalize,
            scale=self.scaling_factor,
            topk=self.topk,
            groups=self.num_groups,
            kept_groups=self.group_topk,
            summed_in_group=SUMMED_IN_GROUP,
        )
        rows, row_id_map = moe_permute(tokens, mask, tokens.shape[0] * self.topk)
        rows = self._through_experts(rows, mask.sum(0))
        out = moe_unpermute(rows, row_id_map, probs).view(hidden_states.shape)
        return out if self.shared_experts is None else out + self.shared_experts(hidden_states)

    def _through_experts(self, rows: Tensor, counts: Tensor) -> Tensor:
        if self.ranks == 1:
            local: Tensor = self.experts(rows, counts)
            return local
        evenly = [len(counts) // self.ranks] * self.ranks
        arriving = _all_to_all(counts, evenly, evenly, self.group)
        # The one synchronisation: both are `[rank, local expert]`.
        leaving, incoming = torch.stack([counts, arriving]).view(2, self.ranks, -1).cpu()
        sent, received = leaving.sum(1).tolist(), incoming.sum(1).tolist()
        by_expert = torch.arange(counts.numel(), device=rows.device).view(self.ranks, -1).t()
        by_expert = by_expert.flatten()
        rows = _all_to_all(rows, sent, received, self.group)
        rows = moe_sort_chunks_by_index(rows, arriving, by_expert)
        rows = self.experts(rows, incoming.sum(0))
        rows = moe_sort_chunks_by_index(rows, arriving[by_expert], by_expert.argsort())
        return _all_to_all(rows, received, sent, self.group)


def _all_to_all(
    rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup | None
) -> Tensor:
    arrived: Tensor = _AllToAll.apply(rows, sent, received, group)  # type: ignore[no-untyped-call]
    return arrived


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup
    ) -> Tensor:
        ctx.way_back = received, sent, group
        # As in every other collective of ours, Gloo is given host memory alone.
        staged = rows.cpu() if world.is_gloo(group, rows.device) else rows
        out = staged.new_empty((sum(received), *rows.shape[1:]))
        dist.all_to_all_single(out, staged.contiguous(), received, sent, group=group)
        return out.to(rows.device)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return _all_to_all(grads[0], *ctx.way_back), None, None, None


def _parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) * _INITIAL_SPREAD)


class _Gate(nn.Module):
    e_score_correction_bias: Tensor

    def __init__(self, hidden_size: int, experts: int) -> None:
        super().__init__()
        self.weight = _parameter(experts, hidden_size)
        self.register_buffer("e_score_correction_bias", torch.zeros(experts))


class _Experts(nn.Module):
    def __init__(self, hidden_size: int, intermediate_size: int, experts: int) -> None:
        super().__init__()
        self.gate_up_proj = _parameter(experts, 2 * intermediate_size, hidden_size)
        self.down_proj = _parameter(experts, hidden_size, intermediate_size)

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        ends = counts.cumsum(0, dtype=torch.int32)
        gate, up = grouped_product(rows, self.gate_up_proj.mT, ends).chunk(2, -1)
        return grouped_product(functional.silu(gate) * up, self.down_proj.mT, ends)


class _SharedExpert(nn.Module):
    def __init__(self, hidden_size: int, intermediate_size: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.up_proj = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))
        return out
