"""What the segmenter fuses, what it keeps apart, and the reason that it gives."""

import pytest
import torch
import torch.nn.functional as F
from robustness.graphs import plan_of

from benchmarks import accuracy
from fusewright.fusion import segmenter


def whole(*shape):
    return torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(sum(shape))).float()


def kernels_of(fn, *inputs):
    """Checks the results and the arguments on the way."""
    plan, ours = plan_of(fn, *inputs), [x.clone() for x in inputs]
    accuracy.check(lambda *given: [fn(*given), given], inputs, [plan(*ours), ours])
    description = plan.describe(inputs)
    assert description.calls == []
    homes = {
        plan.fused.buffer_of(x) == plan.fused.buffer_of(y)
        for x, y in plan.fused.placement.mutations.items()
    }
    assert homes <= {True}, "a mutation is computed elsewhere and copied in"
    return description.kernels


def test_group_norm_and_its_activation_are_one_kernel():
    def fn(x, weight, bias):
        return F.silu(F.group_norm(x, 4, weight, bias))

    x = whole(2, 16, 5, 7)
    (kernel,) = kernels_of(fn, x, whole(16), whole(16))
    assert kernel.bytes_moved == 2 * x.nbytes + 2 * 16 * 4


def test_a_rotary_cat_runs_inside_the_norm_that_reads_it():
    def fn(x, cos, sin, weight):
        first, second = x.chunk(2, -1)
        return F.rms_norm(x * cos + torch.cat([-second, first], -1) * sin, [32], weight)

    x, cos, weight = whole(3, 5, 32), whole(5, 32), whole(32)
    (kernel,) = kernels_of(fn, x, cos, -cos, weight)
    assert kernel.bytes_moved == 2 * x.nbytes + 2 * cos.nbytes + weight.nbytes


@pytest.mark.parametrize(("reduction", "count"), [("none", 1), ("mean", 2)])
def test_cross_entropy_never_stores_its_log_probabilities(reduction, count):
    x, target = whole(40, 1000), torch.arange(40) * 7
    kernels = kernels_of(lambda x, t: F.cross_entropy(x, t, reduction=reduction), x, target)
    assert len(kernels) == count
    assert sum(kernel.bytes_moved for kernel in kernels) < 1.02 * x.nbytes


def test_a_slice_of_a_kv_cache_moves_only_the_new_bytes():
    def fn(cache, new):
        cache[:, :, 7:9] = new * 2
        return []

    new = whole(2, 4, 2, 16)
    (kernel,) = kernels_of(fn, whole(2, 4, 500, 16), new)
    assert kernel.bytes_moved == 2 * new.nbytes


def test_slices_of_keys_and_values_are_written_in_one_launch():
    def fn(keys, values, new_keys, new_values):
        keys[:, :, 7:9] = new_keys
        values[:, :, 7:9] = new_values
        return []

    cache, new = whole(2, 4, 500, 16), whole(2, 4, 2, 16)
    (kernel,) = kernels_of(fn, cache, -cache, new, -new)
    assert (kernel.launches, kernel.bytes_moved) == (1, 4 * new.nbytes)


def test_keys_and_values_at_loaded_positions_move_only_the_new_bytes():
    def fn(keys, values, positions, new):
        keys[:, :, positions] = new
        values[:, :, positions] = -new
        return []

    cache, new, positions = whole(2, 4, 500, 16), whole(2, 4, 2, 16), torch.tensor([499, 3])
    (kernel,) = kernels_of(fn, cache, -cache, positions, new)
    assert kernel.bytes_moved == 3 * new.nbytes + positions.nbytes


def add_to_a_row(cache, row):
    cache[7] += row
    return []


def shift_rows(cache, row):
    for i in range(1, 4):
        cache[i] = cache[i - 1] + row
    return []


def add_at_loaded_positions(cache, row):
    cache[row[:3].long().abs() * 0 + torch.arange(3)] *= row
    return []


def exchange_a_row(cache, row):
    old = cache[7] * 2
    cache[7] = row
    return [old]


@pytest.mark.parametrize("fn", [add_to_a_row, shift_rows, add_at_loaded_positions, exchange_a_row])
def test_an_update_that_reads_its_own_base_does_not_copy_it(fn):
    cache = whole(1000, 8)
    kernels = kernels_of(fn, cache, whole(8))
    assert 0 < sum(kernel.bytes_moved for kernel in kernels) < cache.nbytes / 20


def test_a_foreach_step_is_packed_into_few_launches():
    def fn(*tensors):
        return torch._foreach_add(tensors[::2], torch._foreach_mul(tensors[1::2], 2))

    tensors = [whole(3 + i // 2, 5) * i for i in range(2 * segmenter.MAX_PARTS + 2)]
    kernels = kernels_of(fn, *tensors)
    assert [kernel.launches for kernel in kernels] == [1, 1]


def test_a_long_cat_writes_each_piece_once():
    pieces = [whole(1 + i, 8) for i in range(12)]
    (kernel,) = kernels_of(lambda *xs: torch.cat([x * 2 for x in xs]), *pieces)
    assert kernel.bytes_moved == 2 * sum(x.nbytes for x in pieces)


def test_row_and_column_sums_share_one_read():
    x = whole(40, 64)
    (kernel,) = kernels_of(lambda x: (x - x.amax(1, keepdim=True), x.sum(0)), x)
    assert kernel.bytes_moved == 2 * x.nbytes + 64 * 4


REFUSALS = {
    "a reduction runs over the result of another": lambda x: x.amax(1).sum(),
    "the result is read at other indices than it is made": lambda x: x.sum(1).flip(0) + 1,
    "a scan shares its kernel only with elementwise work": lambda x: x.cumsum(1).amax(1),
    "the result must be complete before it is read": lambda x: torch.cat([x] * 5).sum(1),
    "a reduction along columns is not finished until the kernel ends": (
        lambda x: (x - x.amax(1, keepdim=True)) - x.sum(0)
    ),
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_a_refusal_gives_its_reason(reason):
    kernels = kernels_of(REFUSALS[reason], whole(40, 64))
    assert len(kernels) == 2
    assert any(reason in refusal for kernel in kernels for refusal in kernel.refusals)


@pytest.mark.parametrize(("copies", "count"), [(2, 1), (40, 2)])
def test_a_row_of_lookups_is_not_gathered_again_for_many_copies(copies, count):
    table, ids = whole(9), whole(30_000).long() + 4
    kernels = kernels_of(lambda x, t, i: x * t[i], whole(copies, 30_000), table, ids)
    assert len(kernels) == count
