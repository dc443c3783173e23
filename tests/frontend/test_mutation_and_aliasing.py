import pytest
import torch
import torch.nn.functional as F
from frontend.checking import (
    assert_same_as_eager,
    check,
    check_gradients,
    compiled,
    copies,
    normal,
)
from torch.utils._pytree import tree_leaves

import fusewright
from fusewright import ops
from fusewright.ir.graph import Graph, Mutation
from fusewright.runtime.driver import compile_graph


def returns_its_input(x, y):
    return x, x + y


def returns_views_of_an_input(x, y):
    return x[1:, ::2], x.t(), y[2].unsqueeze(0), x.diagonal(1), y.unfold(1, 3, 2), x * y


def returns_views_of_one_result(x, y):
    z = x * y
    return z, z.t(), z[2:], z.view(-1)[3:9], z.diagonal()


def returns_only_views_of_a_result(x, y):
    z = (x * y).t()
    return z[1], z[:, 2], z[None].expand(3, -1, -1), *z.split(2)


def returns_equal_results_apart(x, y):
    z = x + y
    return (
        z,
        x + y,
        z.clone(),
        x.clone(),
        x * 1,
        x.to(torch.float32, copy=True),
        x @ y.t(),
        x @ y.t(),
    )


def returns_constants_apart(x, y):
    return torch.zeros_like(x), torch.zeros_like(x), torch.tensor([1.0, 2.0], device=x.device)


def returns_a_reinterpreted_view(x, y):
    z = x.abs()
    return z, z.view(torch.int32).view(torch.float32), (y.view(torch.int32) & 1).bool()


def reads_memory_by_strides(x, y):
    z = (x + y).t()
    return z.as_strided((3, 3), (2, 1), 4) * 2, x.as_strided((2, 2), (1, 3)) + 1


def updates_and_returns_an_input(x, y):
    return x.add_(y)


def updates_and_returns_a_copy(x, y):
    z = x * y
    x.copy_(z)
    return z, x.clone()


def updates_and_returns_a_view(x, y):
    x.mul_(2)
    return x[1:3, 2:], y.t()


def reads_before_an_update(x, y):
    before = x.sum(0)
    old = x.clone()
    x.zero_()
    return before, old, x + 1


def swaps_its_inputs(x, y):
    kept = x.clone()
    x.copy_(y)
    y.copy_(kept)
    return y


def copies_one_input_to_the_other(x, y):
    x.copy_(y)
    return y, x


def updates_through_views(x, y):
    x[1].add_(y[0])
    x.t()[2:4].mul_(3)
    y[:, ::2][1:] = 5
    y.diagonal().neg_()
    return x.sum()


def updates_from_its_own_transpose(x, y):
    x[:, :6].copy_(x[:, :6].t().clone())
    y.copy_(y.flip(0) + y.roll(1, 1))


def updates_by_index(x, y):
    rows = torch.arange(0, 6, 2, device=x.device)
    x[rows] = x[rows + 1] + y[:3]
    y.index_add_(0, rows // 4, y[3:].clone())
    x[x > 1] = 0
    return x[rows]


def scatters_into_views(x, y):
    index = torch.arange(2, device=x.device) * 2
    x[1][index] = y[0, :2]
    x[1::2].index_copy_(1, index, y[:3, :2].clone())
    y[:, 2:5].index_add_(0, index // 4, x[:2, :3])
    y[2:][index - 1] = 3.0
    x.view(2, 3, 8)[1][:, index] = 7.0


def updates_a_result_after_viewing_it(x, y):
    z = x + y
    row = z[2]
    z.mul_(2)
    row.sub_(1)
    return row, z


def returns_a_result_and_the_input_it_was_copied_to(x, y):
    z = x + y
    return z, x.copy_(z), z[1]


def copies_one_result_to_both_inputs(x, y):
    z = x * y
    return x.copy_(z), y.copy_(z), z


PROGRAMS = [
    returns_its_input,
    returns_views_of_an_input,
    returns_views_of_one_result,
    returns_only_views_of_a_result,
    returns_equal_results_apart,
    returns_constants_apart,
    returns_a_reinterpreted_view,
    reads_memory_by_strides,
    updates_and_returns_an_input,
    updates_and_returns_a_copy,
    updates_and_returns_a_view,
    reads_before_an_update,
    swaps_its_inputs,
    copies_one_input_to_the_other,
    updates_through_views,
    updates_from_its_own_transpose,
    updates_by_index,
    scatters_into_views,
    updates_a_result_after_viewing_it,
    returns_a_result_and_the_input_it_was_copied_to,
    copies_one_result_to_both_inputs,
]


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("program", PROGRAMS)
def test_memory_is_shared_and_updated_as_in_eager(program, dynamic, device):
    x, y = normal(6, 8, device=device), normal(8, 17, device=device)[1:7, 1::2]
    check(program, x, y, dynamic=dynamic)


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_traced_program_shares_no_memory_that_eager_keeps_apart(program, device):
    def shared_after(function):
        inputs = [torch.arange(48.0, device=device).view(6, 8) * scale for scale in (1, -2)]
        tensors = [x for x in tree_leaves((inputs, function(*inputs))) if x is not None]
        homes = [x.untyped_storage().data_ptr() for x in tensors]
        return tensors, {(i, j) for i, a in enumerate(homes) for j, b in enumerate(homes) if a == b}

    ours, our_pairs = shared_after(lambda *inputs: fusewright.trace(program, *inputs)(*inputs))
    theirs, their_pairs = shared_after(program)
    torch.testing.assert_close(ours, theirs)
    assert our_pairs <= their_pairs


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.chunk(2, 2)[-1].unsqueeze(1),
        lambda x: x.unfold(0, 3, 2)[1:, :, ::2],
        lambda x: x[1:].view(x.shape[2], -1).t().t().view(x.shape[1], -1, x.shape[2])[1:],
        lambda x: x[1:].reshape(8, -1).unflatten(1, (-1, 4))[2:],
        lambda x: x[1:].reshape(x.shape[2], -1, x.shape[1]).split(2, 1)[1],
    ],
)
@pytest.mark.parametrize("of_input", [True, False])
def test_a_view_with_awkward_symbolic_sizes_is_no_copy(view, of_input, device):
    def program(x):
        base = x if of_input else x * 2
        return view(base), base

    check(program, normal(12, 8, 32, device=device), dynamic=True)


def test_an_update_through_a_view_of_an_empty_expanded_input(device):
    x = torch.ones(2, device=device).as_strided([0, 2], [0, 1])
    ours, _ = compiled(lambda x, y: x[1:, -1].mul_(y), dynamic=True)
    assert ours(x, x.new_ones(0)).shape == (0,)


def test_reshapes_of_an_empty_result(device):
    def program(x):
        return (x * x).permute(2, 0, 1).flatten(0, 1).half().flatten().relu()

    check(program, normal(0, 4, 2, device=device))


@pytest.mark.parametrize(
    "update",
    [
        lambda x, w: x.copy_(x.flip(0)),
        lambda x, w: x.copy_(x @ w.detach()),
        lambda x, w: x[1].add_(1),
    ],
)
@pytest.mark.parametrize("is_saved", [False, True])
def test_a_view_of_an_updated_input_keeps_its_offset(update, is_saved, device):
    def program(x, w):
        update(x, w)
        return x.view(x.shape[1], -1)[1:], x * w[0]

    w = normal(8, 8, device=device).requires_grad_(is_saved)
    check(program, normal(9, 8, device=device)[3:], w, dynamic=True)


def test_a_traced_view_of_an_updated_input_looks_at_it(device):
    def program(x):
        return x.copy_(x.flip(0))[2:]

    x = normal(9, 8, device=device)[3:]
    assert fusewright.trace(program, x)(x).data_ptr() == x[2:].data_ptr()


def test_a_view_of_an_expanded_input_gets_eagers_gradient(device):
    def program(x):
        return x.unflatten(1, (3, -1)), x * 2

    check_gradients(program, normal(3, 2, device=device).expand(3, 3, 2), dynamic=True)


def reads_by_offset_after_an_update(x):
    x[1].add_(1)
    return x.as_strided((2, 4), (8, 1), 300) * 2


@pytest.mark.parametrize(
    "program",
    [
        lambda x: x[1:].view(torch.int32).as_strided((2, 4), (8, 1), 0) + 1,
        lambda x: (x * 2)[:, :4].view(torch.int32).as_strided((2, 200), (256, 1)) + 1,
        lambda x: x[1:].reshape(8, -1).unflatten(1, (-1, 4))[2:].as_strided((4, 4), (4, 1), 0) * 2,
        reads_by_offset_after_an_update,
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_as_strided_counts_in_the_memory_that_eager_has(program, dynamic, device):
    ours, theirs = (normal(13, 8, 32, device=device)[1:] for _ in range(2))
    actual = compiled(program, dynamic=dynamic)[0](ours)
    torch.testing.assert_close((actual, ours), (program(theirs), theirs), rtol=0, atol=0)


def reads_then_writes(low, high):
    return high.copy_(low * 2)


def writes_then_reads(low, high):
    low.add_(1)
    return high * 2


def writes_both(low, high):
    return low.add_(1).sum() + high.mul_(2)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("program", [reads_then_writes, writes_then_reads, writes_both])
def test_arguments_that_overlap_only_in_a_later_call(program, dynamic, device, caplog):
    ours, _ = compiled(program, dynamic=dynamic)
    x = torch.arange(200.0, device=device)
    for high in (x[:99].clone(), x[99:198]):
        assert_same_as_eager(ours, program, (x[:99], high))
    assert "runs in PyTorch" not in caplog.text
    for start in (1, 98):
        assert_same_as_eager(ours, program, (x[:99], x[start : start + 99]))
    assert caplog.text.count("runs in PyTorch") == 1


def test_gradients_when_arguments_overlap_only_in_a_later_call(device):
    def program(low, high):
        low.mul_(3)
        return high * 2

    ours, _ = compiled(program)
    weight = torch.ones(5, device=device, requires_grad=True)
    ours(weight.clone()[:4], weight.clone()[1:])
    x = weight.clone()
    result = ours(x[:4], x[1:])
    assert result.tolist() == [6, 6, 6, 2]
    assert torch.autograd.grad(result.sum(), weight)[0].tolist() == [0, 6, 6, 6, 2]


def test_columns_side_by_side_do_not_overlap(device, caplog):
    x = normal(6, 8, device=device)
    assert check(writes_both, x[:, :4], x[:, 4:]).kernels
    assert "runs in PyTorch" not in caplog.text


def test_arguments_that_overlap(device):
    x = normal(20, device=device)
    for pair in [(x[:12], x[8:]), (x, x)]:
        check(writes_then_reads, *pair, fallbacks=["aten.as_strided_scatter.default"])


def test_an_op_that_reads_offsets_sees_a_copy_where_eager_has_one(device):
    def program(x):
        patched = torch.as_strided_scatter(x[3:].clone(), x[:2], (2,), (3,), 1)
        return patched, torch.view_as_complex(x[1:9].clone().view(4, 2)).abs()

    x = normal(12, device=device)
    torch.testing.assert_close(compiled(program)[0](x), program(x))


def test_a_literal_is_new_in_every_call():
    ours, _ = compiled(lambda x: (torch.tensor([1.0, 2.0]), x + 1))
    ours(torch.ones(2))[0].zero_()
    assert ours(torch.ones(2))[0].tolist() == [1.0, 2.0]


def test_an_update_raises_the_version(device):
    x = normal(5, device=device)
    version = x._version
    compiled(lambda x: x.add_(1))[0](x)
    assert x._version > version


def test_results_keep_channels_last(device):
    def block(x, weight):
        y = F.conv2d(x, weight, padding=1)
        return y.relu(), F.max_pool2d(y, 2) + 1, torch.cat([x, y], 1), y.contiguous()

    x = normal(2, 4, 6, 6, device=device).contiguous(memory_format=torch.channels_last)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        check(block, x, normal(8, 4, 3, 3, device=device))


@pytest.mark.parametrize(
    "op",
    [lambda x: 2**x, F.logsigmoid, lambda x: F.batch_norm(x, None, None, training=True)],
    ids=["power", "logsigmoid", "batch_norm"],
)
def test_strides_read_while_tracing_describe_our_memory(op):
    """Eager lays these out otherwise than the tracer, whose strides Dynamo makes constants of."""

    def program(x):
        y = op(x)
        return y.as_strided(y.shape, y.stride()).contiguous()

    x = normal(2, 5, 8).transpose(1, 2)
    torch.testing.assert_close(compiled(program)[0](x), program(x))


def test_a_lazily_negated_input(device):
    x = torch.complex(normal(9, device=device), normal(9, device=device, seed=1)).conj().imag
    assert x.is_neg()
    torch.testing.assert_close(compiled(lambda x: x * 2 + 1)[0](x), x * 2 + 1)


def test_inference_mode(device):
    with torch.inference_mode():
        check(updates_by_index, normal(6, 8, device=device), normal(6, 8, device=device, seed=1))


def update_by_index(cache, step, position):
    cache.index_copy_(2, position, step * 2)
    return cache


def update_by_slice(cache, step, position):
    cache[:, :, 3:4] = step * 2
    return cache


def update_by_subscript(cache, step, position):
    cache[:, :, position] = step * 2
    return cache[:, :, :5]


def update_one_layer(cache, step, position):
    cache[1, :, 3:4] = step[0] * 2
    cache[0].index_copy_(1, position, step[1])


def update_some_heads(cache, step, position):
    cache[1][1:3, position] = step[0, :2]


@pytest.mark.parametrize(
    "update",
    [update_by_index, update_by_slice, update_by_subscript, update_one_layer, update_some_heads],
)
def test_a_cache_update_moves_the_same_bytes_at_any_length(update, device):
    step, position = normal(2, 4, 1, 16, device=device), torch.tensor([3], device=device)
    moved = []
    for length in (32, 512):
        report = check(update, normal(2, 4, length, 16, device=device), step, position)
        moved.append(sum(kernel.bytes_moved for kernel in report.kernels))
        assert not report.library_calls
    assert moved[0] == moved[1] > 0


def test_a_saved_activation_survives_an_update_of_its_source(device):
    def step(weight, state):
        loss = (weight * state.t().clone()).sum()
        state.mul_(3)
        return loss

    inputs = normal(4, 5, device=device).requires_grad_(), normal(5, 4, device=device, seed=1)
    weight, state = copies(inputs)
    compiled(step)[0](weight, state).backward()
    torch.testing.assert_close((weight.grad, state), (inputs[1].t(), inputs[1] * 3))


def test_an_old_view_of_an_updated_input_keeps_its_strides(device):
    x = ops.tensor_input("x", (4, 6), torch.float32, device)
    turned = ops.materialize(ops.permute(x, [1, 0]), (1, 6))
    data = normal(4, 6, device=device)
    expected = data.clone().t()
    (old,) = compile_graph(Graph((x,), (turned,), (Mutation(x, x + 1),))).run(data)
    torch.testing.assert_close(old, expected, check_stride=True)


def test_a_result_that_needs_a_gradient_can_be_updated_in_place(device):
    x = normal(4, 6, device=device).requires_grad_()
    y = compiled(lambda x: (x @ x.t()).view(2, 8) + 1)[0](x)
    y.mul_(2).sum().backward()
    torch.testing.assert_close(x.grad, 4 * x.detach().sum(0).expand(4, 6))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_scatter_into_an_expanded_base_gets_dense_memory(dynamic, device):
    def scatters(column, patch):
        base = column.expand(4, 4)
        return (
            base.slice_scatter(patch[:, :2], 1, 1, 3),
            base.select_scatter(patch[0], 1, 2),
            base.diagonal_scatter(patch[0]),
            base.t().select_scatter(patch[0], 0, 2) @ patch,
        )

    inputs = normal(4, 1, device=device), normal(4, 4, device=device)
    check(scatters, *inputs, dynamic=dynamic)
    program = fusewright.trace(scatters, *inputs, dynamic=dynamic)
    torch.testing.assert_close(program(*inputs), scatters(*inputs))
