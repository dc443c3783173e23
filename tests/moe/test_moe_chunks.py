import pytest
import torch
from moe import moe_reference as reference

from fusewright import moe


def check(device, chunks, rows, hidden, dtype, index_dtype=torch.int32):
    cuts = torch.randint(max(rows - 3, 1), (chunks,)).sort().values
    sizes = cuts.diff(prepend=cuts.new_zeros(1)).to(index_dtype)
    order = torch.randperm(chunks).to(device, index_dtype)
    reference.assert_same_with_gradients(
        lambda x, probs: moe.moe_sort_chunks_by_index_with_probs(x, probs, sizes, order),
        lambda *both: [reference.sort_chunks(x, sizes.tolist(), order.tolist()) for x in both],
        torch.randn(rows, hidden, device=device).to(dtype),
        torch.rand(rows, device=device),
        exact=True,
    )


def test_the_contracts_example(device):
    x = torch.arange(7.0, device=device).view(7, 1)
    out = moe.moe_sort_chunks_by_index(x, torch.tensor([2, 1, 3]), torch.tensor([2, 0, 1]))
    assert out.flatten().argsort().tolist() == [3, 4, 5, 0, 1, 2, 6]


def test_many_chunks_some_of_them_empty(place):
    check(place, 150, 300, 24, torch.bfloat16)


@pytest.mark.parametrize(("chunks", "rows"), [(1, 5), (4, 0)])
def test_one_chunk_and_no_rows(device, chunks, rows):
    check(device, chunks, rows, 3, torch.float32, torch.int64)


@pytest.mark.gpu
@pytest.mark.parametrize(("chunks", "hidden"), [(8, 1280), (64, 4096), (256, 9216)])
def test_the_contracts_shapes(chunks, hidden):
    check("cuda", chunks, 4096, hidden, torch.bfloat16)


@pytest.mark.parametrize(
    ("sizes", "order"),
    [
        ([2, 1, 5], [2, 0, 1]),
        ([4, -1, 3], [2, 0, 1]),
        ([2, 1, 3], [2, 0, 0]),
        ([2, 1, 3], [3, 0, 1]),
        ([2**62, 2**62, 2**62], [2, 0, 1]),
    ],
)
def test_bad_chunks_are_refused(sizes, order):
    with pytest.raises(RuntimeError, match=r"expected split sizes that .* name each chunk once"):
        moe.moe_sort_chunks_by_index(torch.ones(7, 1), torch.tensor(sizes), torch.tensor(order))
