"""What the page calls the benchmarks' cases. Any other case appears under its own name."""

from __future__ import annotations

LABELS = {
    "bert": "BERT-base inference, 8 x 128 tokens",
    "vit": "ViT-base inference, 128 images",
    "gpt2": "GPT-2 training, 16 x 1,024 tokens",
    "llama": "Llama training, 8 layers, 4 x 2,048 tokens",
    "moe": "Qwen3 MoE training, 2 layers, 4 x 2,048 tokens",
    "minilm": "MiniLM inference, 8 x 128 tokens",
    "llama_1b": "Llama 1B, batch 1",
    "llama_1b_batch16": "Llama 1B, batch 16",
    "llama_1b_4bit": "Llama 1B, 4-bit layers",
    "llama_8b": "Llama 8B, batch 1",
    "qwen3_batch5": "Qwen3 1.7B, batch 5",
    "smollm2_float32": "SmolLM2 135M, float32",
    "smollm2_bfloat16": "SmolLM2 135M, bfloat16",
    "smollm2_4bit": "SmolLM2 135M, 4-bit layers",
    **{
        f"{name}_{mode}": f"{title} {mode}"
        for name, title in (
            ("resnet50", "ResNet-50"),
            ("convnext", "ConvNeXt-T"),
            ("mobilenet", "MobileNetV2"),
            ("unet", "U-Net"),
        )
        for mode in ("training", "inference")
    },
    "gpt2_mlp": "GPT-2's MLP, 16,384 tokens",
    "llama_mlp": "Llama 1B's MLP, 8,192 tokens",
    "experts": "128 experts of Qwen3 MoE, 8 for each of 8,192 tokens",
    "window": "Causal window",
    "capped_window": "The same, with scores capped by `tanh`",
    "alibi": "Causal, with ALiBi",
    "document": "Causal within documents",
    "prefix": "Causal after a prefix",
    "padded": "A tensor that is causal and padded",
    "static": "Static cache, one prompt",
    "dynamic": "Growing cache, one prompt",
    "static_padded_batch": "Static cache, three padded prompts",
    "dynamic_padded_batch": "Growing cache, three padded prompts",
    "trace": "A traced program",
    "fd.execute": "nvFuser's `fd.execute`",
    "compile/fusewright": "`torch.compile`",
    "compile/inductor": "`torch.compile` with Inductor",
}


def label(name: str) -> str:
    return LABELS.get(name, f"`{name}`")
