"""Shards a Hugging Face DeepSeek-V3 layer, and checks it against the single-process layer.

    torchrun --nproc-per-node 2 examples/deepseek_v3_tensor_parallel.py

Needs `transformers`, and downloads nothing: the layer is small and has random weights.
"""

import argparse
import copy
import os
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    parallelize_module,
)
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3.modeling_deepseek_v3 import (
    DeepseekV3DecoderLayer,
    DeepseekV3RotaryEmbedding,
)

from fusewright.distributed import ExpertParallel, SharedOutput, parallelize

TOLERANCE = 1e-4
"""Of a tensor's largest error, relative to its largest value, in float32."""


def small_config(scale: int = 1) -> DeepseekV3Config:
    """Its heads and experts divide among 1, 2, 3 or 4 ranks."""
    return DeepseekV3Config(
        hidden_size=192 * scale,
        intermediate_size=384 * scale,
        moe_intermediate_size=96 * scale,
        num_attention_heads=12,
        num_key_value_heads=12,
        q_lora_rank=64 * scale,
        kv_lora_rank=32 * scale,
        qk_rope_head_dim=8 * scale,
        qk_nope_head_dim=16 * scale,
        v_head_dim=16 * scale,
        n_routed_experts=12,
        num_experts_per_tok=3,
        n_group=3,
        topk_group=2,
        first_k_dense_replace=1,
        attn_implementation="sdpa",
    )


def plan_for(layer: DeepseekV3DecoderLayer) -> dict[str, ParallelStyle]:
    has_experts = hasattr(layer.mlp, "experts")
    mlp = "mlp.shared_experts" if has_experts else "mlp"
    plan = {
        "self_attn.q_b_proj": ColwiseParallel(),
        "self_attn.kv_b_proj": ColwiseParallel(),
        "self_attn.o_proj": RowwiseParallel(),
        # Its last features are the rotary key, which goes straight into every rank's heads.
        "self_attn.kv_a_proj_with_mqa": SharedOutput(slice(layer.self_attn.kv_lora_rank, None)),
        f"{mlp}.gate_proj": ColwiseParallel(),
        f"{mlp}.up_proj": ColwiseParallel(),
        f"{mlp}.down_proj": RowwiseParallel(),
    }
    return plan | {"mlp.experts": ExpertParallel()} if has_experts else plan


def make_layer(config: DeepseekV3Config, device: torch.device, index: int = 1) -> nn.Module:
    """The same on every rank. Layer 0 has a dense MLP, and the others have routed experts."""
    torch.manual_seed(0)
    layer = DeepseekV3DecoderLayer(config, index)
    for parameter in layer.parameters():
        if parameter.ndim > 1:
            nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5)
    return layer.to(device)


def make_step(
    config: DeepseekV3Config, device: torch.device, tokens: int, dtype: torch.dtype = torch.float32
) -> Callable[[nn.Module], dict[str, Any]]:
    """A forward and a backward pass, which gives the output and every gradient by name."""
    torch.manual_seed(1)
    hidden, grad = torch.randn(2, 2, tokens, config.hidden_size).to(device, dtype)
    positions = torch.arange(tokens, device=device).expand(2, -1)
    rotations = DeepseekV3RotaryEmbedding(config).to(device)(hidden, positions)

    def step(layer: nn.Module) -> dict[str, Any]:
        layer.zero_grad()
        x = hidden.detach().requires_grad_()
        output = layer(x, position_embeddings=rotations)
        output.backward(grad)
        gradients = {name: parameter.grad for name, parameter in layer.named_parameters()}
        return {"output": output.detach(), "input": x.grad, **gradients}

    return step


def relative_errors(found: dict[str, Any], expected: dict[str, Tensor]) -> dict[str, float]:
    """A sharded gradient is compared with this rank's part of the whole one."""
    errors = {}
    for name, whole in expected.items():
        own, part = found[name], whole
        if isinstance(own, DTensor):
            (placement,), mesh = own.placements, own.device_mesh
            if placement.is_shard():
                part = whole.chunk(mesh.size(), placement.dim)[mesh.get_local_rank()]
            own = own.to_local()
        errors[name] = ((own - part).abs().max() / whole.abs().max()).nan_to_num(torch.inf).item()
    return errors


def count_collectives(run: Callable[[], object]) -> Counter[str]:
    """As PyTorch's profiler sees them, whoever issued them."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run()
    names = (event.name for event in profile.events() if event.name.startswith("c10d::"))
    return Counter(name.removeprefix("c10d::").strip("_") for name in names)


def start(device_type: str) -> tuple[DeviceMesh, torch.device]:
    """NCCL if each rank has a GPU of its own, and else Gloo."""
    device, backend = torch.device("cpu"), "gloo"
    if device_type == "cuda":
        gpus = torch.cuda.device_count()
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus)
        torch.cuda.set_device(device)
        backend = "nccl" if gpus >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)) else "gloo"
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    return DeviceMesh.from_group(dist.group.WORLD, device_type), device


def check(mesh: DeviceMesh, device: torch.device, index: int) -> bool:
    config = small_config()
    whole, step = make_layer(config, device, index), make_step(config, device, tokens=64)
    ours = parallelize(copy.deepcopy(whole), mesh, plan_for(whole))
    theirs = parallelize_module(copy.deepcopy(whole), mesh, plan_for(whole))
    errors = relative_errors(step(ours), step(whole))
    worst = max(errors, key=errors.__getitem__)
    issued, baseline = (count_collectives(lambda x=x: step(x)) for x in (ours, theirs))
    print(
        f"rank {dist.get_rank()}, layer {index}: the output and {len(errors) - 1} gradients are "
        f"within {errors[worst]:.1e} ({worst}); collectives {dict(issued)}, "
        f"PyTorch's {dict(baseline)}\n",
        end="",
    )
    return errors[worst] <= TOLERANCE and issued.total() <= baseline.total()


def main() -> int:
    parser = argparse.ArgumentParser(description="A tensor-parallel DeepSeek-V3 layer.")
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default)
    mesh, device = start(parser.parse_args().device)
    try:
        passed = [check(mesh, device, index) for index in (0, 1)]
    finally:
        dist.destroy_process_group()
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
