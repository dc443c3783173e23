"""`ParallelType.stream`: products in chunks, with collectives that are started early."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import on_ranks
from sharded_checks import block, check_sharded, everyone, place

from fusewright.nvfuser import FusionDefinition, ParallelType, multidevice


def streamed(tensor, dim, chunks):
    tensor.outer_split(dim, chunks).axis(dim).parallelize(ParallelType.stream)
    return tensor


def order_of_issue(fd, shards):
    variant, arguments = fd.fec.prepare(shards, None)
    return [node.op.name for node in variant.plan.describe(arguments).calls]


@on_ranks(2, 3)
def test_each_chunk_is_reduced_while_the_next_is_multiplied(device="cpu"):
    x, weight, bias = (torch.randn(shape).to(device) for shape in ((36, 12), (10, 12), (10,)))

    def define(fd, x, weight, bias):
        streamed(x, 0, 3)
        return fd.ops.linear(x, weight, bias)

    fd = check_sharded(
        define, F.linear, [x, weight, bias], [1, 1, None], [None], ["all_reduce"] * 3
    )
    order = order_of_issue(fd, [block(x, 1), block(weight, 1), bias])
    assert order == ["linear", "all_reduce"] * 3 + ["wait"] * 3


@on_ranks(2)
def test_each_chunk_is_reduced_and_scattered():
    def define(fd, a, b):
        return streamed(place(fd.ops.matmul(a, b), everyone(), 0), 1, 3)

    a, b = torch.randn(24, 8), torch.randn(8, 5)
    fd = check_sharded(define, torch.matmul, [a, b], [1, 0], [0], ["reduce_scatter"] * 3)
    order = order_of_issue(fd, [block(a, 1), block(b, 0)])
    assert order == ["matmul", "reduce_scatter"] * 3 + ["wait"] * 3


@on_ranks(2)
def test_later_chunks_are_gathered_while_the_first_is_multiplied():
    def define(fd, a, b):
        streamed(a, 1, 3)
        return fd.ops.matmul(a, b)

    a, b = torch.randn(24, 8), torch.randn(8, 6)
    fd = check_sharded(define, torch.matmul, [a, b], [0, 1], [1], ["all_gather"] * 3)
    assert (
        order_of_issue(fd, [block(a, 0), block(b, 1)])
        == ["all_gather"] * 3 + ["wait", "matmul"] * 3
    )


@on_ranks(3)
def test_a_gather_into_a_stream_axis_is_a_broadcast_for_each_chunk():
    count = dist.get_world_size()
    x, weight = torch.randn(12, 8), torch.randn(6, 8)

    def define(fd, x, weight):
        return streamed(fd.ops.linear(x, weight), 0, count)

    fd = check_sharded(define, F.linear, [x, weight], [0, 0], [1], ["broadcast"] * count)
    shards = [block(x, 0), block(weight, 0)]
    assert order_of_issue(fd, shards) == ["broadcast"] * count + ["wait", "linear"] * count
    (again,) = multidevice.MultiDeviceExecutor(fd.fusion).run(shards)
    assert torch.equal(again, fd.execute(shards, _enable_options=["host_ir_lowering"])[0])


def test_streams_need_no_mesh_and_no_size_that_they_divide():
    with FusionDefinition() as fd:
        a, b = fd.define_tensor([-1, 4]), fd.define_tensor([4, 3])
        fd.add_output(streamed(fd.ops.matmul(a, b), 0, 4))
    for rows, products in ((8, 4), (7, 1), (16, 4)):
        operands = [torch.randn(rows, 4), torch.randn(4, 3)]
        torch.testing.assert_close(fd.execute(operands), [torch.matmul(*operands)])
        assert order_of_issue(fd, operands) == ["matmul"] * products
    assert fd.fec.get_output_shardings() == []
