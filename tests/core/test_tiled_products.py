"""Products of many rows on tensor cores, with what fuses into them."""

import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from core.targets import GPU, Target

from fusewright.kernel.tile_costs import TileProblem, TileShape
from fusewright.kernel.tiled_products import has_tiles

BF16 = torch.bfloat16
SMALL_GPU = pytest.param("gpu-small", marks=pytest.mark.gpu)


@pytest.fixture(params=["host-sm90", GPU, SMALL_GPU])
def hopper(request):
    """A target on which the library seems slow, so that all products that can be tiled are."""
    if request.param != "host-sm90" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("tiles need sm_90")
    with mock.patch.object(TileProblem, "library_cycles", lambda *_: 1e12):
        yield Target(request.param)


def with_shape(shape):
    return mock.patch.object(TileProblem, "best", lambda *_: shape)


def tiled(target, plan=-1):
    """For each step, whether it is a tiled product."""
    steps = target.plans[plan].steps
    return [hasattr(x, "runner") and has_tiles(x.runner.kernel.parts[0]) for x in steps]


def matrix(target, *shape, transposed=False, dtype=BF16):
    x = target.randn(*shape, dtype=dtype) * shape[-1] ** -0.25
    return x.mT.contiguous().mT if transposed else x


@pytest.mark.parametrize(
    ("shape", "transposes"),
    [
        (TileShape(128, 256, False, cluster_rows=2), (False, True)),
        (TileShape(128, 128, True, cluster_columns=2), (True, False)),
        (TileShape(128, 192, True), (False, False)),
        (TileShape(256, 128, False, cluster_rows=2, splits=2), (True, True)),
    ],
)
def test_shapes_and_layouts_with_ragged_edges(hopper, shape, transposes):
    a = matrix(hopper, 392, 328, transposed=transposes[0])
    b = matrix(hopper, 328, 264, transposed=transposes[1])
    with with_shape(shape):
        hopper.check(lambda a, b: (a @ b).relu(), a, b)
    assert tiled(hopper) == [True]


def gated(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def halves(x, weight, bias=None):
    gate, up = F.linear(x, weight, bias).chunk(2, -1)
    return F.silu(gate) * up


def test_a_gate_over_two_weights_is_one_launch(hopper):
    hopper.check(gated, matrix(hopper, 2, 70, 72), *(matrix(hopper, 136, 72) for _ in "gu"))
    assert tiled(hopper) == [True]


def test_a_gate_over_the_halves_of_one_weight_is_one_launch(hopper):
    hopper.check(halves, matrix(hopper, 140, 72), matrix(hopper, 272, 72), matrix(hopper, 272))
    assert tiled(hopper) == [True]


def test_several_results_broadcasts_and_a_new_layout(hopper):
    def block(x, weight, bias, scale, residual):
        y = F.linear(x, weight, bias)
        heads = (y * scale + residual).view(2, 75, 2, 64).transpose(1, 2).contiguous()
        return y, heads, y > 0

    shapes = (150, 96), (128, 96), (128,), (150, 1)
    inputs = (matrix(hopper, *shape, dtype=torch.float16) for shape in shapes)
    hopper.check(block, *inputs, hopper.randn(150, 128))
    assert tiled(hopper) == [True]


def test_a_norm_leaves_its_residual_to_the_product(hopper):
    def block(x, weight, residual):
        total = residual + F.linear(x, weight)
        return total, F.layer_norm(total, total.shape[-1:])

    hopper.check(block, matrix(hopper, 130, 64), matrix(hopper, 72, 64), matrix(hopper, 130, 72))
    assert tiled(hopper) == [True, False]
    assert len(hopper.runners[1].kernel.buffers) == 2


def test_batches_with_a_shared_operand(hopper):
    a, b = matrix(hopper, 3, 70, 40), matrix(hopper, 40, 72).expand(3, 40, 72)
    hopper.check(lambda a, b, c: torch.bmm(a, b) * c, a, b, matrix(hopper, 3, 1, 72))
    assert tiled(hopper) == [True]


def with_gradients(function, count):
    def step(*inputs):
        *inputs, weights = inputs
        leaves = [x.detach().requires_grad_() for x in inputs[:count]]
        result = function(*leaves, *inputs[count:])
        return result, *torch.autograd.grad(result, leaves, weights)

    return step


def check_training(target, function, count, *inputs):
    """The last input is the gradient of the result."""
    torch._dynamo.reset()
    with target.recording():
        compiled = torch.compile(function, backend="fusewright", dynamic=False, fullgraph=True)
        actual = with_gradients(compiled, count)(*inputs)
    target.check_result(with_gradients(function, count), inputs, actual)


def test_an_activation_and_its_gradient_are_epilogues(hopper):
    def block(x, up, bias, down):
        return F.linear(F.gelu(F.linear(x, up, bias), approximate="tanh"), down)

    shapes = (136, 64), (200, 64), (200,), (64, 200), (136, 64)
    check_training(hopper, block, 4, *(matrix(hopper, *shape) for shape in shapes))
    assert tiled(hopper, 0) == [True, True]
    # A large GPU gains nothing by summing so few rows in an epilogue.
    assert sum(tiled(hopper, 1)) == 4 and (hopper.name == "gpu" or all(tiled(hopper, 1)))


def test_dropout_draws_as_it_does_without_tiles(hopper):
    def block(x, weight):
        return F.dropout(F.linear(x, weight), 0.5)

    inputs, results = (matrix(hopper, 130, 64), matrix(hopper, 72, 64)), []
    for cycles in (1e12, -1e12):
        with mock.patch.object(TileProblem, "library_cycles", lambda *_, cycles=cycles: cycles):
            torch.manual_seed(1)
            results.append(hopper.compile(block)(*inputs))
        assert any(tiled(hopper)) == (cycles > 0)
    assert torch.equal(results[0] == 0, results[1] == 0)
    torch.testing.assert_close(*results)


def test_symbolic_rows_misaligned_operands_and_repeated_bits(hopper):
    def block(x, weight):
        return F.linear(x, weight).relu()

    weight = matrix(hopper, 72, 64)
    torch._dynamo.mark_static(weight)
    compiled = hopper.compile(block, dynamic=True)
    for rows, skew in ((100, 0), (33, 0), (300, 0), (100, 3)):
        x = matrix(hopper, rows * 64 + skew)[skew:].view(rows, 64).detach()
        result = compiled(x, weight)
        hopper.check_result(block, (x, weight), result)
        assert torch.equal(result, compiled(x, weight))
        assert tiled(hopper) == [True]


def test_an_argument_is_updated_in_place(hopper):
    a, b, total = matrix(hopper, 72, 64), matrix(hopper, 64, 72), matrix(hopper, 72, 72)
    expected = total + a @ b
    hopper.compile(lambda a, b, total: total.add_(a @ b))(a, b, total)
    torch.testing.assert_close(total, expected, atol=0.02, rtol=0.02)
    assert tiled(hopper) == [True] and len(hopper.runners[0].kernel.buffers) == 3


@pytest.mark.parametrize("name", ["host-sm80", "host-sm90"])
def test_other_gpus_and_unfit_operands_keep_the_library(name):
    target, depth = Target(name), 64 if name == "host-sm80" else 68
    with mock.patch.object(TileProblem, "library_cycles", lambda *_: 1e12):
        target.check(gated, *(matrix(target, 136, depth) for _ in "xgu"))
    assert tiled(target) == [False] * 3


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


@pytest.mark.parametrize("ends", [(80, 40), (-1, 40), (40, 129)])
def test_ends_that_do_not_rise_within_the_rows_are_refused(ends):
    target = Target("host-sm90")
    x, weights = matrix(target, 128, 64), matrix(target, 2, 64, 64)
    with (
        mock.patch.object(TileProblem, "library_cycles", lambda *_: 1e12),
        pytest.raises(IndexError),
    ):
        target.compile(grouped)(x, weights, torch.tensor(ends, dtype=torch.int32))


EPILOGUES = [
    lambda y, rows, columns, whole: y,
    lambda y, rows, columns, whole: F.gelu(y + columns),
    lambda y, rows, columns, whole: (y * rows + whole, y),
    lambda y, rows, columns, whole: (y.float() * whole).tanh(),
    lambda y, rows, columns, whole: torch.where(whole > 0, y, columns).sum(-1),
    lambda y, rows, columns, whole: F.glu(y),
    lambda y, rows, columns, whole: torch.cat([y * whole, y - rows], -1),
    lambda y, rows, columns, whole: (y + whole).flip(-2),
]


def _seeds(count):
    quick = [("host-sm90", seed) for seed in range(3)]
    slow = [pytest.param("host-sm90", x, marks=pytest.mark.slow) for x in range(3, count)]
    on_gpu = [(name, seed) for name in ("gpu", "gpu-small") for seed in range(count)]
    return [*quick, *slow, *(pytest.param(*x, marks=pytest.mark.gpu) for x in on_gpu)]


@pytest.mark.parametrize(("hopper", "seed"), _seeds(40), indirect=["hopper"])
def test_random_sizes_layouts_and_epilogues(hopper, seed):
    draw, most = random.Random(seed), 40 if hopper.device == "cpu" else 200
    m, n, k = (8 * draw.randint(5, most) for _ in range(3))
    transposes, batch = [draw.random() < 0.5 for _ in "ab"], draw.choice([(), (), (2,), (3,)])
    m += 0 if transposes[0] else draw.randrange(8)
    k += draw.randrange(8) if transposes == [True, False] else 0
    n, dtype = n + n % 16, draw.choice([BF16, torch.float16])
    a = matrix(hopper, *batch, m, k, transposed=transposes[0], dtype=dtype)
    b = matrix(hopper, *batch, k, n, transposed=transposes[1], dtype=dtype)
    others = [matrix(hopper, *shape, dtype=dtype) for shape in ((m, 1), (n,), (*batch, m, n))]
    epilogue, choices = draw.choice(EPILOGUES), {}

    def any_shape(problem, blocks):
        return choices.setdefault(problem, draw.choice(list(problem.shapes())))

    with mock.patch.object(TileProblem, "best", any_shape):
        hopper.check(lambda a, b, *rest: epilogue(a @ b, *rest), a, b, *others)
    assert tiled(hopper)[0]
