import pytest
import torch
import torch.nn.functional as F

from fusewright import InputError


def rows(table, index):
    return F.embedding(index, table, sparse=True)


CASES = {
    "once": lambda table, index: rows(table, index).sin(),
    "twice": lambda table, index: rows(table, index).sin() * rows(table, index + 1),
    "tied": lambda table, index: rows(table, index).sin() @ table.T,
    "scaled": lambda table, index: rows(table * 2, index).sin(),
    "bags": lambda table, index: F.embedding_bag(index[None], table, sparse=True).sin(),
    "gather": lambda table, index: table.gather(0, index[:, None], sparse_grad=True).sin(),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_a_sparse_gradient_is_eagers(name, dynamic, device):
    table = torch.randn(10, 4, device=device, requires_grad=True)
    index = torch.tensor([1, 2, 2], device=device)
    compiled = torch.compile(CASES[name], backend="fusewright", dynamic=dynamic, fullgraph=True)
    ours, eagers = (
        torch.autograd.grad(function(table, index).sum(), table)[0]
        for function in (compiled, CASES[name])
    )
    assert ours.layout == eagers.layout
    torch.testing.assert_close(ours.to_dense(), eagers.to_dense())


def test_batched_gradients_are_refused_by_name():
    x = torch.randn(4, requires_grad=True)
    y = torch.compile(lambda x: x.sin() * x, backend="fusewright")(x)
    with pytest.raises(InputError, match="is_grads_batched"):
        torch.autograd.grad(y, x, torch.eye(4), is_grads_batched=True)
