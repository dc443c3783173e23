import pytest
import torch
import torch.nn.functional as F
from core.targets import Target

from fusewright import ops
from fusewright.passes import products


def gradients_of_a_projection(grad, x, weight):
    return grad @ weight, grad.t() @ x


CASES = {
    "result": (lambda x, weight, bias: F.linear(x, weight.t(), bias), [(24, 16), (16, 13), (13,)]),
    "contracted": (torch.matmul, [(3, 5, 13), (3, 13, 16)]),
    "transposed": (gradients_of_a_projection, [(5, 13), (5, 16), (13, 16)]),
}


@pytest.mark.parametrize(("long_row", "multiple"), [(4096, 8), (13, 64)])
@pytest.mark.parametrize("name", CASES)
def test_padding_aligns_every_row_and_keeps_the_result(
    name, long_row, multiple, device, monkeypatch
):
    monkeypatch.setattr(products, "LONG_ROW", long_row)
    monkeypatch.setattr(products, "FEWEST_OPERATIONS", 0)
    monkeypatch.setattr(products, "OPERATIONS_FOR_EACH_BYTE", 0)
    target, (fn, shapes) = Target("host-sm90" if device.type == "cpu" else "gpu"), CASES[name]
    target.check(fn, *(target.randn(*shape, dtype=torch.bfloat16) for shape in shapes))
    placement = target.plans[-1].fused.placement
    calls = [n for n in placement.graph.nodes if isinstance(n.op, ops.Contraction)]
    strides = {
        s for n in calls for x in (*n.operands, *n.results) for s in placement.windows[x].strides
    }
    assert calls and all(stride == 1 or stride % 8 == 0 for stride in strides)
    assert 13 + -13 % multiple in {size for n in calls for x in n.operands for size in x.shape}
    if name == "transposed":
        assert sum(isinstance(n.op, ops.Assemble) for n in placement.graph.nodes) == 2
