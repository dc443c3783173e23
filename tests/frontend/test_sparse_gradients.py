import pytest
import torch
import torch.nn.functional as F

import fusewright
from fusewright import InputError, TraceError


def rows(table, index):
    return F.embedding(index, table, sparse=True)


def weighted_bags(table, index, **options):
    offsets, weights = index.new_tensor([0, 0, 1, 3]), index + 0.5
    options |= {"mode": "sum", "sparse": True, "per_sample_weights": weights}
    return F.embedding_bag(index, table, offsets, **options).sin()


CASES = {
    "once": lambda table, index: rows(table, index).sin(),
    "twice": lambda table, index: rows(table, index).sin() * rows(table, index + 1),
    "tied": lambda table, index: rows(table, index).sin() @ table.T,
    "scaled": lambda table, index: rows(table * 2, index).sin(),
    "bags": lambda table, index: F.embedding_bag(index[None], table, sparse=True).sin(),
    "weighted bags": weighted_bags,
    "padded bags": lambda *x: weighted_bags(*x, padding_idx=1, include_last_offset=True),
    "gather": lambda table, index: table.gather(0, index[:, None], sparse_grad=True).sin(),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_a_sparse_gradient_is_eagers(name, dynamic, device):
    table = torch.randn(10, 4, device=device, requires_grad=True)
    index = torch.tensor([1, 2, 2], device=device)
    is_whole = "padded" not in name  # How many rows padding leaves out depends on the data.
    compiled = torch.compile(CASES[name], backend="fusewright", dynamic=dynamic, fullgraph=is_whole)
    ours, eagers = (
        torch.autograd.grad(function(table, index).sum(), table)[0]
        for function in (compiled, CASES[name])
    )
    assert ours.layout == eagers.layout
    torch.testing.assert_close(ours.to_dense(), eagers.to_dense())


class AddsUpItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x, total):
        context.total = total
        return x * 2

    @staticmethod
    def backward(context, grad):
        context.total.add_(grad.sum())
        return grad * 2, None


def test_what_follows_from_a_sparse_gradient_can_update_an_argument():
    def tied(table, total):
        return CASES["tied"](AddsUpItsGradient.apply(table, total), torch.tensor([1, 2, 2]))

    table, totals = torch.randn(5, 4, requires_grad=True), [torch.zeros(()), torch.zeros(())]
    for function, total in zip(
        (torch.compile(tied, backend="fusewright"), tied), totals, strict=True
    ):
        function(table, total).sum().backward()
    torch.testing.assert_close(*totals)


def test_checking_every_call_accepts_sparse_gradients(monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CHECK", "1")
    table, index = torch.randn(10, 4, requires_grad=True), torch.tensor([1, 2, 2])
    torch.compile(CASES["once"], backend="fusewright")(table, index).sum().backward()
    assert table.grad.is_sparse
    assert fusewright.bisect(CASES["once"], table, index, gradients=True) is None


def test_a_trace_refuses_sparse_tensors():
    matrix = torch.eye(3).to_sparse()
    for function in (lambda x: x.to_sparse().to_dense().sin(), lambda x: matrix @ x):
        with pytest.raises(TraceError, match="sparse"):
            fusewright.trace(function, torch.randn(3, 3))


def test_batched_gradients_are_refused_by_name():
    x = torch.randn(4, requires_grad=True)
    y = torch.compile(lambda x: x.sin() * x, backend="fusewright")(x)
    with pytest.raises(InputError, match="is_grads_batched"):
        torch.autograd.grad(y, x, torch.eye(4), is_grads_batched=True)
