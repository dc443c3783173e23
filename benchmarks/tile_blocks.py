"""Whole MLP and expert blocks of Hugging Face models, forward and backward, beside Inductor.

They run in bfloat16, on the tokens of one training step. Gradients are checked against eager's,
with a float32 run as the reference, since no grouped product takes float64.
"""

from __future__ import annotations

import argparse
import copy
import sys
from collections.abc import Sequence

import torch
import transformers
from torch import Tensor, nn
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP
from transformers.models.llama.modeling_llama import LlamaMLP
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from benchmarks import accuracy, sides

EXPERTS, COPIES = 128, 8


def _gpt2(tokens: int) -> tuple[nn.Module, list[Tensor]]:
    config = transformers.GPT2Config(resid_pdrop=0)
    return GPT2MLP(3072, config), [torch.randn(2 * tokens, 768)]


def _llama(tokens: int) -> tuple[nn.Module, list[Tensor]]:
    config = transformers.LlamaConfig(hidden_size=2048, intermediate_size=8192)
    return LlamaMLP(config), [torch.randn(tokens, 2048)]


def _experts(tokens: int) -> tuple[nn.Module, list[Tensor]]:
    """The routes are given, since a tie that rounding breaks would change a token's expert."""
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": EXPERTS}
    module = Qwen3MoeExperts(
        transformers.Qwen3MoeConfig(**sizes, experts_implementation="grouped_mm")
    )
    for weight in module.parameters():
        nn.init.normal_(weight, std=0.02)
    weights, chosen = torch.randn(tokens, EXPERTS).softmax(-1).topk(COPIES)
    return module, [torch.randn(tokens, 2048), chosen, weights]


BLOCKS = {"gpt2_mlp": _gpt2, "llama_mlp": _llama, "experts": _experts}


def build(name: str, options: argparse.Namespace) -> sides.Case:
    with torch.device(options.device):
        module, inputs = BLOCKS[name](8192 // options.shrink)
    module, grad = module.bfloat16(), torch.randn_like(inputs[0]).bfloat16()
    inputs = [x.bfloat16() if x.is_floating_point() else x for x in inputs]

    def step(runner: nn.Module, dtype: torch.dtype = torch.bfloat16) -> list[Tensor]:
        given = [
            x.to(dtype).detach().requires_grad_() if x.is_floating_point() else x for x in inputs
        ]
        result, leaves = runner(*given), [x for x in given if x.requires_grad]
        return [
            result,
            *torch.autograd.grad(result, [*leaves, *runner.parameters()], grad.to(dtype)),
        ]

    def check(actual: list[Tensor]) -> None:
        accuracy.assert_accurate(
            actual, step(module), step(copy.deepcopy(module).float(), torch.float32)
        )

    return sides.Case(module, step, check, many_launches=name == "experts")


def main(arguments: Sequence[str] | None = None) -> int:
    return sides.main(__doc__, lambda device: list(BLOCKS), build, arguments)


if __name__ == "__main__":
    sys.exit(main())
