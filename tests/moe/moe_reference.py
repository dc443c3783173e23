"""Token permutation by argsort and indexing, and the inputs that the tests share."""

import torch

TOLERANCES = {torch.float32: 1e-6, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def random_mask(tokens, experts, bits, device="cpu"):
    """`bits` cells at random, so that tokens differ in their number of experts."""
    mask = torch.zeros(tokens * experts, dtype=torch.bool, device=device)
    mask[torch.randperm(tokens * experts, device=device)[:bits]] = True
    return mask.view(tokens, experts)


def sorted_cells(mask):
    """The token and the expert of each row."""
    token, expert = mask.nonzero().unbind(1)
    order = expert.argsort(stable=True)
    return token[order], expert[order]


def row_id_map(mask):
    tokens = len(mask)
    token, expert = sorted_cells(mask)
    rows = torch.full(mask.shape, -1, device=mask.device)
    rows[token, expert] = torch.arange(len(token), device=mask.device)
    rows, columns = rows.sort(1, descending=True)
    counts = mask.sum(1).view(tokens, 1)
    return torch.cat([rows, columns.masked_fill(rows < 0, -1), counts], 1).int()


def padding(mask, align_size):
    counts = mask.sum(0)
    extra = -counts % align_size
    return counts + extra, extra.cumsum(0) - extra


def placed_cells(mask, rows, align_size=1):
    """The token, the expert and the row of each cell whose row is below `rows`."""
    token, expert = sorted_cells(mask)
    row = torch.arange(len(token), device=mask.device) + padding(mask, align_size)[1][expert]
    return token[row < rows], expert[row < rows], row[row < rows]


def permute(x, probs, mask, rows, align_size=1):
    token, expert, row = placed_cells(mask, rows, align_size)
    out = x.new_zeros(rows, x.shape[1]).index_put([row], x[token])
    return out, probs.new_zeros(rows).index_put([row], probs[token, expert])


def unpermute(x, probs, mask, align_size=1):
    token, expert, row = placed_cells(mask, len(x), align_size)
    terms = x[row] if probs is None else x[row] * probs[token, expert, None]
    return x.new_zeros(len(mask), x.shape[1]).index_add(0, token, terms)


def sort_chunks(x, sizes, order):
    *chunks, rest = x.split([*sizes, len(x) - sum(sizes)])
    return torch.cat([*(chunks[i] for i in order), rest])


def assert_close(actual, expected, dtype=None):
    """Within the contract's tolerance of the largest value: sums cancel."""
    assert actual.shape == expected.shape
    tolerance = TOLERANCES[dtype or actual.dtype]
    largest = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=tolerance * largest)


def assert_same_with_gradients(ours, reference, *inputs, exact=False):
    """Both take `inputs` and give a tuple. The reference runs in float64."""
    narrow = [x.detach().requires_grad_() for x in inputs]
    wide = [x.detach().double().requires_grad_() for x in inputs]
    actual, expected = ours(*narrow), reference(*wide)
    for found, wanted in zip(actual, expected, strict=True):
        if exact:
            assert torch.equal(found.double(), wanted)
        assert_close(found, wanted)
    grads = [torch.randn_like(x) for x in actual]
    of_wide = torch.autograd.grad(expected, wide, [grad.double() for grad in grads])
    for found, wanted, x in zip(
        torch.autograd.grad(actual, narrow, grads), of_wide, inputs, strict=True
    ):
        assert found.dtype is x.dtype
        assert_close(found, wanted)
