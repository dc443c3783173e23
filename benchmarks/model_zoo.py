"""Hugging Face models built from their configurations, with random weights and no dropout."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Model:
    class_name: str
    config: dict[str, Any]
    batch: int
    length: int
    """The number of tokens, or the side of an image."""
    training: bool = False

    def build(self, device: str, dtype: torch.dtype) -> tuple[nn.Module, Tensor]:
        """The module and a batch of tokens or images."""
        import transformers

        model_class = getattr(transformers, self.class_name)
        config = model_class.config_class(**self.config, use_cache=False)
        takes_images = model_class.main_input_name == "pixel_values"
        if takes_images:
            config.image_size = self.length
        torch.manual_seed(0)
        with torch.device(device):
            module = model_class(config).to(dtype).train(self.training)
            if takes_images:
                sizes = self.batch, config.num_channels, self.length, self.length
                return module, torch.randn(sizes, dtype=dtype)
            return module, torch.randint(config.vocab_size, (self.batch, self.length))

    def step(self, module: nn.Module, batch: Tensor) -> list[Tensor]:
        """The last hidden state, or in training the gradients of the loss. No optimiser runs."""
        if not self.training:
            with torch.no_grad():
                return [module(batch).last_hidden_state]
        module.zero_grad()
        module(batch, labels=batch).loss.backward()
        return [parameter.grad for parameter in module.parameters()]


MODELS = {
    "bert": Model("BertModel", {}, batch=8, length=128),
    "vit": Model("ViTModel", {}, batch=128, length=224),
    "gpt2": Model(
        "GPT2LMHeadModel",
        {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
        batch=16,
        length=1024,
        training=True,
    ),
    "llama": Model(
        "LlamaForCausalLM",
        {
            "num_hidden_layers": 8,
            "hidden_size": 2048,
            "intermediate_size": 8192,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "vocab_size": 128256,
        },
        batch=4,
        length=2048,
        training=True,
    ),
    "moe": Model(
        "Qwen3MoeForCausalLM",
        {
            "num_hidden_layers": 2,
            "hidden_size": 2048,
            "num_experts": 128,
            "moe_intermediate_size": 768,
            "num_experts_per_tok": 8,
            "num_attention_heads": 32,
            "num_key_value_heads": 4,
            "vocab_size": 32000,
            "experts_implementation": "grouped_mm",
        },
        batch=4,
        length=2048,
        training=True,
    ),
    "minilm": Model(
        "BertModel",
        {"num_hidden_layers": 6, "hidden_size": 384, "intermediate_size": 1536},
        batch=8,
        length=128,
    ),
}
