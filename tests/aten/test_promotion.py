"""Dtypes and rounding points: these results have eager's very bits."""

import itertools

import pytest
import torch
from frontend.checking import compiled, normal

DTYPES = [
    torch.bool,
    torch.uint8,
    torch.int32,
    torch.int64,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
]


def assert_same_bits(function, *inputs):
    ours, report = compiled(function)
    torch.testing.assert_close(ours(*inputs), function(*inputs), rtol=0, atol=0, equal_nan=True)
    assert not report.fallbacks


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_pair_of_dtypes(dtype, device):
    def mix(x, others):
        operands = [*others, *(other[3] for other in others), True, 3, 2.5]
        return [(x * y, x < y, torch.where(x > 1, x, y)) for y in operands]

    values = torch.arange(12, device=device) * 7 % 13
    assert_same_bits(mix, values.to(dtype), [values.flip(0).to(other) for other in DTYPES])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_each_16_bit_op_rounds_once(dtype, device):
    def chain(x, y):
        return (
            (x * y + x) / y - x,
            x * 0.1,
            x / 0.3,
            (x * x).float(),
            x > 0.1,
            x.pow(2),
            x.clamp(-0.3, 0.7),
        )

    x, y = (normal(500, device=device, dtype=dtype, seed=seed) for seed in range(2))
    x[0] = 0.1
    assert_same_bits(chain, x, y)


def test_a_scalar_too_large_for_16_bits_is_not_rounded_first(device):
    x = torch.full((8,), 2**-10, dtype=torch.float16, device=device)
    assert_same_bits(lambda x: (x * 1e6, x * 2**20), x)


def test_integers_keep_their_precision_and_wrap(device):
    def arithmetic(big, small):
        return (
            big + 1,
            big // -7,
            big % -7,
            big * 3,
            small + 200,
            small**5,
            -small,
            small.sum(),
            (small * 0.5).cumsum(0),
        )

    big = torch.tensor([2**62 + 1, -(2**53) - 1, 2**31], device=device)
    assert_same_bits(arithmetic, big, torch.arange(0, 250, 7, dtype=torch.uint8, device=device))


def test_special_values(device):
    special = [float("nan"), float("inf"), float("-inf"), 0.0, -0.0, 1.0, -2.0]
    x, y = torch.tensor(list(itertools.product(special, special)), device=device).unbind(1)

    def functions(x, y):
        results = [
            x.maximum(y),
            x.fmin(y),
            x.clamp(y, y + 1),
            x.relu(),
            x.nan_to_num(),
            x.xlogy(y.abs().clamp(max=1)),
        ]
        return [*results, x.pow(0), x.pow(-1), x.pow(0.5), x % y, x // y, x.lerp(y, 0.5), x.sign()]

    assert_same_bits(functions, x, y)
