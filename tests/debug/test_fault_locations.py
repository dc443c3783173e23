"""A fault in the data names the op, the user's line and, on the CPU, the index."""

import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from core.targets import Target
from torch import nn

import fusewright


def loss(x, labels):
    return F.cross_entropy(x, labels)


def two_tables(x, indices):
    first = x[indices[:, None] - 6]
    return first + F.embedding(indices[:, None] // 2, x[:3])


def scattered(x, indices):
    return x.index_add(0, indices, x[:2])


def line_of(function, offset=1):
    return f"{__file__}:{function.__code__.co_firstlineno + offset}"


@pytest.mark.parametrize(
    ("function", "indices", "message", "offset"),
    [
        (two_tables, [1, -3], "getitem got the index -9 for a dimension of size 5", 1),
        (two_tables, [1, 8], "embedding got the index 4 for a dimension of size 3", 2),
        (scattered, [0, 5], "index_add got the index 5 for a dimension of size 5", 1),
    ],
)
def test_the_guilty_op_of_a_kernel_is_named_with_its_index(function, indices, message, offset):
    inputs = torch.randn(5, 4), torch.tensor(indices)
    with pytest.raises(IndexError) as caught:
        fusewright.trace(function, *inputs)(*inputs)
    assert str(caught.value) == f"index out of range: {message}\n  at {line_of(function, offset)}"


def test_a_bad_label_is_given_at_any_size():
    ours = torch.compile(loss, backend="fusewright", dynamic=True)
    ours(torch.randn(3, 9), torch.tensor([1, 7, -100]))
    with pytest.raises(IndexError, match=r"cross_entropy got the index 7 .* size 5") as caught:
        ours(torch.randn(4, 5), torch.tensor([-100, 1, 7, 0]))
    assert line_of(loss) in str(caught.value)


def test_a_division_by_zero_names_its_line():
    def divide(x, y):
        return x // y + 1

    inputs = torch.tensor([4, 5]), torch.tensor([2, 0])
    with pytest.raises(RuntimeError, match=r"ZeroDivisionError.*in floordiv") as caught:
        fusewright.trace(divide, *inputs)(*inputs)
    assert line_of(divide) in str(caught.value)


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        ("x[i]", "index 4 .*"),
        ("x.to(torch.complex64).index_select(0, i)", "out of .*"),
    ],
)
def test_a_cached_graph_gives_the_line_that_the_code_has_now(
    call, problem, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("FUSEWRIGHT_GRAPH_CACHE", "1")
    caplog.set_level("INFO", "fusewright")
    for line in (1, 20):
        function = eval(compile("\n" * (line - 1) + f"lambda x, i: {call}", "model.py", "eval"))
        with pytest.raises((IndexError, RuntimeError), match=f"{problem}\n  at model.py:{line}$"):
            torch.compile(function, backend="fusewright")(torch.ones(3), torch.tensor([4, 0]))
    assert caplog.text.count("in the cache") == 1


def test_a_cuda_kernel_asserts_with_the_op_and_the_line():
    target = Target("host-sm90")
    target.check(scattered, target.randn(5, 4), torch.tensor([0, 4]))
    place = line_of(scattered).rpartition("/")[2]
    source = "".join(x.source for r in target.runners for x in r.variants[0].variant.launches)
    assert f'fail("index out of range in index_add at {place}")' in source


@pytest.mark.gpu
def test_the_device_prints_the_op_and_the_line(tmp_path):
    """In a process of its own, since the assertion ends the CUDA context."""
    script = tmp_path / "bad.py"
    script.write_text(
        "import torch, torch.nn.functional as F\n"
        "ours = torch.compile(lambda i, x: F.embedding(i, x), backend='fusewright')\n"
        "ours(torch.tensor([1, 7]).cuda(), torch.ones(5, 8).cuda()).cpu()\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    assert done.returncode and "out of range in embedding at bad.py:2" in done.stderr + done.stdout


def test_bisect_points_at_a_file_and_a_module_for_pytorchs_own_layers():
    model = nn.Sequential(nn.Identity(), nn.Tanh())
    with fusewright.override("tanh", torch.sin):
        found = fusewright.bisect(model, torch.randn(4))
    assert (found.source.file, found.source.module) == (__file__, "1")
    assert re.search(r"at .*locations.py:\d+ .*, in 1$", str(found))


def test_a_program_inside_another_gives_the_line_that_called_it():
    x, indices = torch.randn(5), torch.tensor([0, 4])
    program = fusewright.trace(lambda x, indices: x[indices], x, indices)

    def outer(x, indices):
        return program(x, indices) + 1

    with pytest.raises(IndexError, match=re.escape(line_of(outer))):
        torch.compile(outer, backend="fusewright", fullgraph=True)(x, indices + 1)
