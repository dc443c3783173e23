import pytest
import torch

from fusewright import ops
from fusewright.ir.graph import Graph
from fusewright.ir.symbolic import symbol
from fusewright.runtime.driver import compile_graph


@pytest.mark.parametrize("rows", [0, symbol("rows")])
def test_an_empty_result_of_stride_zero_is_not_written(device, rows):
    x = ops.tensor_input("x", [64], torch.float32, device)
    count = ops.size_input("count", rows)
    result = ops.materialize(ops.expand(-x, [rows, 64]), [0, 1], private=True)
    plan = compile_graph(Graph((x, count), (result,)))
    line = torch.ones(64, device=device)
    for size in (0,) if rows == 0 else (0, 3):
        torch.testing.assert_close(plan(line, size)[0], -line.expand(size, 64))


def test_a_lookup_of_a_lookup_keeps_the_mask_of_its_piece(target):
    def pieces(table, columns, rows):
        found = table[:, columns].gather(0, rows)
        return torch.cat([found, found, found], 2)

    columns = torch.tensor([[-1, 0, -1], [0, -1, -1]], device=target.device)
    target.check(pieces, target.randn(1, 1), columns, torch.zeros_like(columns)[None])
