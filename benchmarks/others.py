"""Functions and sizes beyond the 24 workloads, to show what the schedulers do with any program."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import workloads as w
from benchmarks.workloads import Rand, Workload


def batch_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.batch_norm(x, None, None, weight, bias, training=True)


def channel_norm(x: Tensor, weight: Tensor) -> Tensor:
    variance, mean = torch.var_mean(x.float(), 1, correction=0, keepdim=True)
    return ((x - mean) * torch.rsqrt(variance + 1e-6) * weight[:, None, None]).to(x.dtype)


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.float().abs().amax(-1, keepdim=True) / 127
    return (x / scale).round().to(torch.int8), scale


def adam(weight: Tensor, grad: Tensor, first: Tensor, second: Tensor) -> tuple[Tensor, ...]:
    first, second = first.lerp(grad, 0.1), second.abs() * 0.99 + grad.square() * 0.01
    return weight - 1e-3 * first / (second.sqrt() + 1e-8), first, second


def geglu(x: Tensor) -> Tensor:
    value, gate = x.chunk(2, -1)
    return value * F.gelu(gate)


def gelu_backward(dy: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    dx = torch.ops.aten.gelu_backward(dy, x, approximate="tanh")
    return dx, dx.sum(0)


def _lookup(r: Rand, m: int, n: int) -> tuple[Tensor, ...]:
    table = r(m, n)
    return torch.randperm(m, device=table.device), table


def _images(side: int, vectors: int = 0) -> Callable[[Rand, int, int], tuple[Tensor, ...]]:
    return lambda r, m, n: (r(m, n, side, side), *(r(n) for _ in range(vectors)))


def _rows(tensors: int, vectors: int) -> Callable[[Rand, int, int], tuple[Tensor, ...]]:
    return lambda r, m, n: (*(r(m, n) for _ in range(tensors)), *(r(n) for _ in range(vectors)))


def _permuted(*order: int) -> Callable[[Tensor], Tensor]:
    return lambda x: x.permute(order).contiguous()


OTHERS = (
    Workload("adam", adam, _rows(4, 0), 8192, 8192),
    Workload("geglu", geglu, w._one, 16384, 10240),
    Workload("bias_gelu_odd", w.bias_gelu, _rows(1, 1), 40000, 3001),
    Workload("cat", lambda x, y: torch.cat([x, y * 2], -1), w._two, 40000, 1536),
    Workload("shift", lambda x: x[:, 1:] - x[:, :-1], w._one, 32768, 4096),
    Workload("pad", lambda x: F.pad(x, (1, 1, 1, 1)), _images(56), 256, 160),
    Workload("embedding", F.embedding, _lookup, 65536, 2048),
    Workload("split_heads", _permuted(0, 2, 1, 3), lambda r, m, n: (r(m, 2048, 16, n),), 64, 64),
    Workload("nhwc_to_nchw", _permuted(0, 3, 1, 2), lambda r, m, n: (r(m, 28, 28, n),), 640, 256),
    Workload("rgb_to_nhwc", _permuted(0, 2, 3, 1), _images(224), 896, 3),
    Workload("reverse_axes", _permuted(2, 1, 0), lambda r, m, n: (r(m, 500, n),), 1000, 264),
    Workload("small_matrices", _permuted(0, 1, 3, 2), _images(16), 2048, 256),
    Workload("pixel_shuffle", lambda x: F.pixel_shuffle(x, 2), _images(64), 128, 256),
    Workload("rmsnorm_5120", w.rmsnorm, _rows(1, 1), 24576, 5120),
    Workload("rmsnorm_heads", w.rmsnorm, _rows(1, 1), 1 << 20, 128),
    Workload("add_rmsnorm_2880", w.add_rmsnorm, _rows(2, 1), 32768, 2880),
    Workload("layernorm_1500", w.layernorm, _rows(1, 2), 90000, 1500),
    Workload("softmax_197", w.softmax, w._one, 680_000, 197),
    Workload("log_softmax_32000", lambda x: x.log_softmax(-1), w._one, 4096, 32000),
    Workload("softmax_backward_577", w.softmax_backward, w._two, 200_000, 577),
    Workload("cross_entropy_151936", w.cross_entropy_and_grad, w._logits, 1024, 151_936),
    Workload("normalize", lambda x: F.normalize(x, dim=-1), w._one, 350_000, 384),
    Workload("quantize", quantize, w._one, 32768, 4096),
    Workload("logsumexp", lambda x: x.logsumexp(-1), w._one, 4096, 32000),
    Workload("argmax", lambda x: x.argmax(-1), w._one, 4096, 50257),
    Workload("variance", lambda x: x.var(-1), w._one, 32768, 4096),
    Workload("global_pool", lambda x: x.mean((2, 3)), _images(7), 1400, 2048),
    Workload("channel_sum", lambda x: x.sum((0, 2, 3)), _images(28), 640, 256),
    Workload("column_variance", lambda x: x.var(0), w._one, 32768, 4096),
    Workload("column_argmax", lambda x: x.argmax(0), w._one, 32768, 4096),
    Workload("column_softmax", lambda x: x.softmax(0), w._one, 4096, 32768),
    Workload("middle_softmax", lambda x: x.softmax(1), _images(32), 512, 256),
    Workload("class_softmax", lambda x: x.softmax(1), _images(256), 96, 21),
    Workload("channel_norm", channel_norm, _images(56, 1), 224, 192),
    Workload("instance_norm", F.instance_norm, _images(128), 64, 128),
    Workload("batch_norm_56", batch_norm, _images(56, 2), 160, 256),
    Workload("batch_norm_7", batch_norm, _images(7, 2), 1280, 2048),
    Workload("batch_norm_rows", batch_norm, _rows(1, 2), 500_000, 256),
    Workload("gelu_backward", gelu_backward, w._two, 32768, 3072),
    Workload(
        "rmsnorm_backward_2k", w.rmsnorm_backward, lambda *x: w._norm_grads(*x)[:4], 65536, 2048
    ),
    Workload("cumsum", lambda x: x.cumsum(-1), w._one, 32768, 4096),
    Workload("column_cumsum", lambda x: x.cumsum(0), w._one, 4096, 32768),
)
