"""Grouped products on tensor cores, and the dispatch of tokens around them."""

import pytest
import torch
import torch.nn.functional as F
from core.targets import Target
from core.tiling import BF16, check_training, library_taking, matrix, tiled

from fusewright import ops
from fusewright.moe import ExpertParallelMoE
from fusewright.nvfuser import FusionDefinition


def grouped(x, weights, ends):
    """The float64 reference has no grouped kernel."""
    if x.dtype is BF16:
        return F.grouped_mm(x, weights.mT, offs=ends)
    groups = torch.bucketize(torch.arange(len(x), device=x.device), ends, right=True)
    return sum((groups == n)[:, None] * (x @ weight.T) for n, weight in enumerate(weights))


def experts(x, up, down, tokens, ends):
    gate, other = grouped(x[tokens], up, ends).chunk(2, -1)
    return grouped(F.silu(gate) * other, down, ends)


@pytest.mark.parametrize("ends", [(0, 131, 131, 200, 300), (0, 0, 300, 300, 300)])
def test_experts_gather_their_tokens(hopper, ends):
    shapes = (90, 72), (5, 128, 72), (5, 72, 64)
    tokens = torch.randint(90, (300,), device=hopper.device)
    ends = torch.tensor(ends, dtype=torch.int32, device=hopper.device)
    inputs = *(matrix(hopper, *shape) for shape in shapes), tokens, ends
    hopper.check(experts, *inputs)
    assert tiled(hopper) == [True, True]
    check_training(hopper, experts, 3, *inputs, matrix(hopper, 300, 72))
    assert tiled(hopper, -2) == [True, True] and sum(tiled(hopper)) == 4


def test_an_infinity_stays_in_its_group_and_the_last_rows_get_their_epilogue(hopper):
    def gradients(x, grad, weights, ends):
        is_used = torch.arange(len(x), device=x.device)[:, None] < ends[-1]
        rows = torch.where(is_used, F.grouped_mm(grad, weights, offs=ends), 7)
        return rows, F.grouped_mm(grad.T, x, offs=ends)

    x, grad, weights = matrix(hopper, 200, 64), matrix(hopper, 200, 64), matrix(hopper, 2, 64, 64)
    ends = torch.tensor([70, 150], dtype=torch.int32, device=hopper.device)
    x[70] = grad[150] = torch.inf
    rows, products = hopper.compile(gradients)(x, grad, weights, ends)
    assert all(tiled(hopper)) and (rows[150:] == 7).all() and rows.isfinite().all()
    torch.testing.assert_close(products[0], grad[:70].T @ x[:70], atol=0.02, rtol=0.02)


def test_a_single_group_stops_at_its_end(hopper):
    a, b = matrix(hopper, 128, 64), matrix(hopper, 128, 64)
    ends = torch.tensor([72], dtype=torch.int32, device=hopper.device)
    (result,) = hopper.compile(lambda a, b, ends: F.grouped_mm(a.T, b, offs=ends))(a, b, ends)
    torch.testing.assert_close(result, a[:72].T @ b[:72], atol=0.02, rtol=0.02)


def test_products_of_the_same_rows_keep_their_own_groups(hopper):
    def both(x, first, second, ends, other_ends):
        return grouped(x, first, ends) * grouped(x, second, other_ends)

    weights = (matrix(hopper, 2, 64, 64) for _ in "12")
    ends = (torch.tensor([n, 128], dtype=torch.int32, device=hopper.device) for n in (40, 90))
    hopper.check(both, matrix(hopper, 128, 64), *weights, *ends)
    assert all(tiled(hopper))


@pytest.mark.parametrize("ends", [(80, 40), (-1, 40), (40, 129)])
def test_ends_that_do_not_rise_within_the_rows_are_refused(ends):
    target = Target("host-sm90")
    x, weights = matrix(target, 128, 64), matrix(target, 2, 64, 64)
    with (
        library_taking(1e12),
        pytest.raises(IndexError),
    ):
        target.compile(grouped)(x, weights, torch.tensor(ends, dtype=torch.int32))


def test_a_definition_gets_tiles_too(everywhere):
    x, weights = matrix(everywhere, 200, 64), matrix(everywhere, 3, 72, 64)
    ends = torch.tensor([70, 70, 200], dtype=torch.int32, device=everywhere.device)
    inputs = [x, weights.mT, ends]
    with FusionDefinition() as fd:
        given = (fd.from_pytorch(t, static_sizes=True) for t in inputs)
        fd.add_output(fd.ops.grouped_mm(*given))
    (result,) = fd.execute(inputs)
    torch.testing.assert_close(result, grouped(x, weights, ends), atol=0.02, rtol=0.02)
    assert "multiply_tiles" in fd.last_cuda_code()


def test_float16_rows_past_the_last_end_are_zero(everywhere):
    x, weights = (matrix(everywhere, *x, dtype=torch.float16) for x in ((200, 64), (2, 72, 64)))
    ends = torch.tensor([70, 150], dtype=torch.int32, device=everywhere.device)
    inputs = [x, weights.mT, ends]
    with FusionDefinition() as fd:
        given = (fd.from_pytorch(t, static_sizes=True) for t in inputs)
        fd.add_output(fd.ops.grouped_mm(*given))
    (result,) = fd.execute(inputs)
    torch.testing.assert_close(result, grouped(x, weights, ends), atol=0.005, rtol=0.005)
    assert not result[150:].any() and "multiply_tiles" in fd.last_cuda_code()


@pytest.mark.gpu
@pytest.mark.parametrize("hopper", ["gpu"], indirect=True)
def test_the_expert_parallel_layer_gets_tiles_too(hopper):
    with torch.device("cuda"):
        layer, x = ExpertParallelMoE(128, 64, 8, 2).bfloat16(), matrix(hopper, 300, 128)
    with torch.no_grad():
        torch.testing.assert_close(hopper.compile(layer)(x), layer(x), atol=1e-3, rtol=0.02)
    assert sum(tiled(hopper)) >= 2


def sorted_dispatch(x, scores):
    order = scores.flatten().argsort(stable=True)
    rows = x[order // scores.shape[1]].sin()
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(len(order), device=x.device)
    return rows.index_select(0, inverse).cumsum(0)


def scatters(target):
    """The updates of the last graph that add."""
    nodes = target.plans[-1].fused.placement.graph.nodes
    return sum(isinstance(x.op, ops.Update) and x.op.combiner is not None for x in nodes)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_gradient_of_a_sorted_dispatch_gathers(dynamic):
    target = Target("cpu")
    scores = torch.randint(4, (7, 3))
    torch._dynamo.mark_static(scores, 1)
    inputs = target.randn(7, 5), scores, target.randn(21, 5)
    check_training(target, sorted_dispatch, 1, *inputs, dynamic=dynamic)
    assert scatters(target) == 0


@pytest.mark.parametrize(
    "index",
    [
        lambda scores: scores.sort().values,
        lambda scores: scores.argsort() // 4,
        lambda scores: scores.argsort() % 2,
        lambda scores: scores.view(2, 3).argsort().flatten(),
        lambda scores: torch.zeros_like(scores).index_put((scores,), torch.arange(6) // 6),
    ],
)
def test_an_index_that_only_resembles_a_permutation_still_adds(index):
    target = Target("cpu")
    inputs = target.randn(6, 5), torch.tensor([3, 0, 3, 1, 0, 5]), target.randn(6, 5)
    check_training(target, lambda x, scores: x[index(scores)], 1, *inputs)
    assert scatters(target) == 1
