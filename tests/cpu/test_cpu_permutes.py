"""Reads of nearby elements that are made with permutes."""

import random

import pytest
import torch
import torch.nn.functional as F
from cpu_harness import assert_same, check, plan_of, runnable

from fusewright.ir import symbolic as sym
from fusewright.loops.permutes import reach

LANE, STEP = sym.Axis("lane", 8), sym.Axis("step", 9)


def draw_index(rng, depth):
    if depth == 0:
        return rng.randint(-3, 3) * LANE + rng.randint(-9, 9) * STEP + rng.randint(-20, 20)
    a, b = draw_index(rng, depth - 1), draw_index(rng, rng.randrange(depth))
    divisor = rng.randint(2, 11)
    return rng.choice([a // divisor, a % divisor, a - b, sym.minimum(a, b), sym.maximum(a, b)])


def test_every_lane_is_within_reach_of_the_first():
    rng = random.Random(0)
    for _ in range(200):
        index = draw_index(rng, rng.randint(1, 3))
        low, high = reach(index, LANE)
        for step in range(STEP.extent):
            first, *rest = (sym.evaluate(index, {STEP: step, LANE: n}) for n in range(8))
            assert all(low <= x - first <= high for x in rest), index


MOVES = {
    "reflect": lambda x: F.pad(x, (5, 3, 1, 2), "reflect"),
    "replicate": lambda x: F.pad(x, (9, 2, 0, 1), "replicate"),
    "masked": lambda x: F.pad(F.pad(x, (2, 2, 0, 0), "reflect"), (11, 6, 1, 1)),
}


@runnable("avx2")
@pytest.mark.parametrize("name", MOVES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_permuted_reads_move_each_element_unchanged(name, dtype, processor):
    for width in (7, 24, 203):
        x = (torch.randn(2, 3, width) * 999).to(dtype)
        x[0, 0, 0], x[-1, -1, -1], x[1, 0, 3] = torch.nan, -torch.inf, -0.0
        plan = plan_of(MOVES[name], [x], processor)
        assert_same(plan(x)[0], MOVES[name](x))
        (kernel,) = plan.describe([x]).kernels
        assert "permps" in kernel.source


@runnable("avx2")
@pytest.mark.parametrize("size", [37, 61, 203, 500])
def test_resizing_reads_whole_vectors(size, processor):
    def resized(x):
        return F.interpolate(x, size, mode="linear")

    (kernel,) = check(resized, torch.randn(2, 3, 101), processor=processor)
    assert "permps" in kernel.source and "gather" not in kernel.source
