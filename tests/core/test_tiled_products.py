"""Products of many rows on tensor cores, with what fuses into them."""

import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from core.targets import Target
from core.tiling import BF16, check_training, library_taking, matrix, tiled

import fusewright
from fusewright import ops
from fusewright.ir import scalar
from fusewright.kernel.tile_costs import MEMORY_RATE, TileProblem, TileShape
from fusewright.schedule.builder import apply_text


def with_shape(shape):
    return mock.patch.object(TileProblem, "best", lambda *_: shape)


@pytest.mark.parametrize(
    ("shape", "transposes"),
    [
        (TileShape(128, 256, False, cluster_rows=2), (False, True)),
        (TileShape(128, 128, True, cluster_columns=2), (True, False)),
        (TileShape(128, 192, True), (False, False)),
        (TileShape(128, 128, True, consumers=3), (False, True)),
        (TileShape(192, 192, False, consumers=3, cluster_columns=2), (True, False)),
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


@pytest.mark.parametrize("fill", [0.0, 1.0])
@pytest.mark.parametrize("is_negated", [False, True])
def test_gathered_rows_keep_the_fill_of_their_mask(hopper, fill, is_negated):
    def function(table, rows, weight):
        x, is_even = table[rows], rows[:, None] % 2 == 0
        x = torch.where(is_even, fill, x) if is_negated else torch.where(is_even, x, fill)
        return F.linear(x, weight)

    rows = torch.randint(90, (40,), device=hopper.device)
    hopper.check(function, matrix(hopper, 90, 32), rows, matrix(hopper, 48, 32))
    assert fill or tiled(hopper) == [True]


def test_rows_of_odd_length(hopper):
    def block(x, weight, bias, residual):
        return F.linear(x, weight, bias) + residual

    hopper.check(block, *(matrix(hopper, *x) for x in ((133, 64), (157, 64), (157,), (133, 157))))
    assert tiled(hopper) == [True]


def test_batches_with_a_shared_operand(hopper):
    a, b = matrix(hopper, 3, 70, 40), matrix(hopper, 40, 72).expand(3, 40, 72)
    hopper.check(lambda a, b, c: torch.bmm(a, b) * c, a, b, matrix(hopper, 3, 1, 72))
    assert tiled(hopper) == [True]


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
        with library_taking(cycles):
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


def doubles_its_residual(a, b, residual):
    total = a @ b + residual
    residual.mul_(2)
    return total


def replaces_its_residual(a, b, residual):
    product, old = a @ b, residual * 1
    residual.copy_(product)
    return old.float() + product


@pytest.mark.parametrize(
    ("function", "columns", "splits"),
    [(doubles_its_residual, 72, 2), (replaces_its_residual, 77, 1)],
)
def test_an_epilogue_reads_an_argument_before_it_is_overwritten(hopper, function, columns, splits):
    a, b = matrix(hopper, 72, 136), matrix(hopper, 136, columns, transposed=True)
    residual = matrix(hopper, 72, columns)
    updated = residual.clone()
    with with_shape(TileShape(128, 128, False, splits=splits)):
        result = hopper.compile(function)(a, b, updated)
    hopper.check_result(lambda *x: (function(*x), x[2]), (a, b, residual), (result, updated))
    assert tiled(hopper)[0]


@pytest.mark.parametrize("name", ["host-sm80", "host-sm90"])
def test_other_gpus_and_unfit_operands_keep_the_library(name):
    target, depth = Target(name), 64 if name == "host-sm80" else 68
    with library_taking(1e12):
        target.check(gated, *(matrix(target, 136, depth) for _ in "xgu"))
    assert tiled(target) == [False] * 3


def test_the_model_fuses_an_activation_and_leaves_a_deep_plain_product():
    wide = TileProblem(1, 25216, 3072, 768, instructions=15)
    separate = 4 * 25216 * 3072 / (MEMORY_RATE * 132)
    assert wide.tile_cycles(132) < wide.library_cycles(132) + separate
    for plain in (TileProblem(1, 768, 768, 25216), TileProblem(1, 64, 64, 4096)):
        assert plain.tile_cycles(132) > plain.library_cycles(132)


def activated(x, weight):
    return F.gelu(F.linear(x, weight))


def test_explain_bisect_and_saved_programs(everywhere, tmp_path, monkeypatch):
    inputs = matrix(everywhere, 130, 64), matrix(everywhere, 72, 64)
    program = fusewright.trace(activated, *inputs)
    program.save(tmp_path / "program.safetensors")
    loaded = fusewright.load(tmp_path / "program.safetensors")
    assert torch.equal(loaded(*inputs), program(*inputs))
    report = fusewright.explain(program, *inputs)
    (kernel,) = report.kernels
    assert not report.library_calls and "linear" in kernel.ops and "pipeline(" in kernel.schedule
    assert fusewright.bisect(program, *inputs) is None
    right = ops.Contraction.lower_in_tiles
    monkeypatch.setattr(ops.Contraction, "lower_in_tiles", lambda *x: doubled(right(*x)))
    found = fusewright.bisect(fusewright.trace(activated, *inputs), *inputs)
    assert (found.stage, found.op) == ("kernel", "linear")


def doubled(rounded):
    return scalar.cast(rounded.operands[0] * 2, rounded.dtype)


def test_a_printed_schedule_gives_the_same_tiles(hopper):
    hopper.check(activated, matrix(hopper, 130, 64), matrix(hopper, 72, 64))
    ((schedule,),) = (x.schedules for x in hopper.runners[0].variants[-1].variant.launches)
    again = apply_text(str(schedule), schedule.part, schedule.nests[0].sizes)
    assert again == schedule and again.nests[0].pipeline is not None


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
    n += n % 16 + (2 * draw.randrange(4) if transposes[1] else 0)
    dtype = draw.choice([BF16, torch.float16])
    a = matrix(hopper, *batch, m, k, transposed=transposes[0], dtype=dtype)
    b = matrix(hopper, *batch, k, n, transposed=transposes[1], dtype=dtype)
    others = [matrix(hopper, *shape, dtype=dtype) for shape in ((m, 1), (n,), (*batch, m, n))]
    epilogue, choices = draw.choice(EPILOGUES), {}

    def any_shape(problem, blocks):
        return choices.setdefault(problem, draw.choice(list(problem.shapes())))

    with mock.patch.object(TileProblem, "best", any_shape):
        hopper.check(lambda a, b, *rest: epilogue(a @ b, *rest), a, b, *others)
    assert any(tiled(hopper))  # A kernel may pad an operand first.
