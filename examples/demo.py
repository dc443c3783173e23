"""Compiles a transformer block, and prints its kernels, its error and its time beside eager's."""

import copy
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fusewright


class Block(nn.Module):
    """RMSNorm, rotary attention and SwiGLU, as in Llama."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, 1e-6), nn.RMSNorm(width, 1e-6)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.gate_up = nn.Linear(width, 6 * width, bias=False)
        self.down = nn.Linear(3 * width, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        projected = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        q, k, v = projected.permute(2, 0, 3, 1, 4)
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat((-high, low), -1) * sin


def milliseconds(call: Callable[[], Tensor], rounds: int) -> float:
    """The median time of a call, with the wait for the device."""
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        if call().is_cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


@torch.no_grad()
def main() -> None:
    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    batch, length, width, heads = (8, 1024, 1024, 8) if on_gpu else (4, 256, 256, 4)
    torch.manual_seed(0)
    block = Block(width, heads).to(device, dtype)
    angles = torch.arange(length)[:, None] * torch.logspace(0, -4, width // heads // 2).repeat(2)
    inputs = [
        x.to(device, dtype) for x in (torch.randn(batch, length, width), angles.cos(), angles.sin())
    ]
    print(f"A transformer block on {batch} x {length} x {width}, {dtype}, {device}\n")

    compiled = torch.compile(block, backend="fusewright", fullgraph=True)
    first_call = milliseconds(lambda: compiled(*inputs), rounds=1)
    print(fusewright.explain(block, *inputs))

    exact = copy.deepcopy(block).double()(*(x.double() for x in inputs))
    print(f"\n{'':12}{'error against float64':>22}{'time, ms':>12}")
    for name, module in (("eager", block), ("fusewright", compiled)):
        error = (module(*inputs) - exact).abs().max().item()
        elapsed = milliseconds(lambda module=module: module(*inputs), rounds=30)
        print(f"{name:12}{error:22.2e}{elapsed:12.2f}")
    print(f"\nThe first call, with tracing and compiling, took {first_call / 1e3:.1f} s.")


if __name__ == "__main__":
    main()
