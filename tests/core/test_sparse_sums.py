import pytest
import torch

from fusewright.ir.symbolic import hint
from fusewright.passes import sparse_sums

ROWS, WIDTH = 300, 24


@pytest.fixture(autouse=True)
def small_tables_count(monkeypatch):
    monkeypatch.setattr(sparse_sums, "FEWEST_ELEMENTS", 0)


def embedding_gradient(table, index, terms):
    return torch.ops.aten.embedding_dense_backward(terms, index, len(table), 7, False)


CASES = {
    "embedding": embedding_gradient,
    "tied": lambda table, index, terms: table + embedding_gradient(table, index, terms),
    "rows": lambda table, index, terms: table.index_add(0, index.flatten(), terms.flatten(0, 1)),
    "from_the_end": lambda table, index, terms: table.index_put([index - 9], terms, True),
    "columns": lambda table, index, terms: table.T.index_add(
        1, index.flatten(), terms.flatten(0, 1).T
    ),
}


def operands(target, largest_index=12):
    index = torch.randint(largest_index, (4, 10), device=target.device)
    table, terms = (
        target.randn(*shape, dtype=torch.bfloat16) for shape in ((ROWS, WIDTH), (4, 10, WIDTH))
    )
    return table, index, terms


def largest_float32_buffer(target):
    buffers = (x for runner in target.runners for x in runner.kernel.buffers)
    return max(hint(x.size) for x in buffers if x.dtype is torch.float32)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_few_rows_are_summed_without_a_wide_copy_of_the_table(name, dynamic, target):
    inputs = operands(target)
    target.check(CASES[name], *inputs, dynamic=dynamic)
    assert largest_float32_buffer(target) == inputs[2].numel()


def test_rows_that_get_no_term_keep_their_bits(target):
    table, index, terms = operands(target)
    table[100:] = -0.0
    result = target.compile(CASES["rows"])(table, index, terms)
    assert torch.equal(result[12:].view(torch.int16), table[12:].view(torch.int16))


def test_an_index_past_the_table_is_refused():
    table, terms = torch.zeros(ROWS, WIDTH).bfloat16(), torch.ones(4, 10, WIDTH).bfloat16()
    with pytest.raises(IndexError, match=str(ROWS)):
        torch.compile(CASES["rows"], backend="fusewright")(table, torch.full((4, 10), ROWS), terms)
