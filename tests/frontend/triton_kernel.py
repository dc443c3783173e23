import torch
import triton
import triton.language as tl


@triton.jit
def _add_one(source, target, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + places, tl.load(source + places, places < count) + 1, places < count)


def add_one(x):
    result = torch.empty_like(x)
    _add_one[(triton.cdiv(x.numel(), 128),)](x, result, x.numel(), BLOCK=128)
    return result
