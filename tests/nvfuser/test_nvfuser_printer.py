import math
import random

import pytest
import torch
import torch.nn.functional as F
from nvfuser_checks import assert_same, define, quick, rebuilt, run_both, sample

from fusewright.nvfuser import DataType, FusionDefinition, translate_fusion
from fusewright.nvfuser.validation import Replay

HEADER = "def nvfuser_fusion(fd : FusionDefinition) -> None :\n"


def body(fd):
    """The lines after the inputs."""
    return [line.strip() for line in repr(fd).splitlines()[1 + len(fd.fusion.inputs()) :]]


def test_the_lowered_graph_is_printed():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, 6], contiguity=True, dtype=DataType.Half)
        y = fd.define_tensor([6], contiguity=True)
        fd.add_output(fd.ops.max(fd.ops.mul(fd.ops.add(x, y), 0.25), -1, keepdim=True))
    lines = [
        "tv0 = fd.define_tensor(shape=[-1, 6], contiguity=[True, True], dtype=DataType.Half, "
        "is_cpu=False)",
        "tv1 = fd.define_tensor(shape=[6], contiguity=[True], dtype=DataType.Float, is_cpu=False)",
        "tv2 = fd.ops.cast(tv0, dtype=DataType.Float)",
        "tv3 = fd.ops.broadcast(tv1, is_broadcast_dim=[True, False])",
        "tv4 = fd.ops.add(tv2, tv3)",
        "tv5 = fd.ops.mul(tv4, 0.250000)",
        "tv6 = fd.ops.max(tv5, dims=[1])",
        "tv7 = fd.ops.broadcast(tv6, is_broadcast_dim=[False, True])",
        "fd.add_output(tv7)",
    ]
    expected = HEADER + "".join(f"    {line}\n" for line in lines)
    assert repr(fd) == translate_fusion(fd.fusion) == expected
    fd.execute([torch.ones(2, 6).half(), torch.ones(6)])
    assert repr(fd) == expected


def test_order_is_depth_first_and_dead_ops_keep_their_numbers():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        first, _, second = fd.ops.sin(x), fd.ops.tan(x), fd.ops.cos(x)
        late = fd.define_scalar(DataType.Float)
        fd.add_output(fd.ops.add(fd.ops.mul(second, late), first))
    assert "    c2 = fd.define_scalar(None, dtype=DataType.Float)\n" in repr(fd)
    assert body(fd) == [
        "tv3 = fd.ops.cos(tv0)",
        "tv4 = fd.ops.mul(tv3, c2)",
        "tv1 = fd.ops.sin(tv0)",
        "tv5 = fd.ops.add(tv4, tv1)",
        "fd.add_output(tv5)",
    ]


def test_an_extent_is_printed_ahead_of_its_use_even_from_a_dead_tensor():
    with FusionDefinition() as fd:
        flat = fd.ops.reshape(fd.define_tensor([-1, -1]), [-1])
        fd.add_output(fd.ops.iota(flat.size(0)))
    size = flat.size(0).name
    assert body(fd) == [
        "tv1 = fd.ops.reshape(tv0, new_shape=[-1])",
        f"{size} = fd.ops.size(tv1, dim=0)",
        f"tv2 = fd.ops.iota(length={size}, start=0, step=1)",
        "fd.add_output(tv2)",
    ]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (2.0, "2.00000"),
        (0.125, "0.125000"),
        (1e-5, "1.00000e-05"),
        (-0.0, "-0.00000"),
        (123456.0, "123456."),
        (1 / 3, "0.3333333333333333"),
        (math.inf, 'float("inf")'),
        (-math.inf, 'float("-inf")'),
        (math.nan, 'float("nan")'),
        (1.5 - 2j, "1.50000+-2.00000j"),
        (complex(math.inf, -0.0), 'complex(float("inf"), -0.00000)'),
        (True, "True"),
        (-(2**63), "-9223372036854775808"),
    ],
)
def test_constants(value, text):
    fd = define(lambda ops: ops.full([], value, DataType.ComplexDouble), [])
    assert f"fill_value={text}, " in repr(fd)
    assert rebuilt(fd).fusion == fd.fusion


KEYWORDS = [
    (lambda ops, x: ops.sum(x, -1), "sum(tv0, dims=[1], dtype=DataType.Float)"),
    (lambda ops, x: ops.welford(x, [0])[1], "tv1, tv2, tv3 = fd.ops.welford(tv0, dims=[0])"),
    (lambda ops, x: ops.permute(x, [-1, 0]), "permute(tv0, dims=[1, 0])"),
    (lambda ops, x: ops.sum(ops.broadcast(x, [True, False, False]), 0), "squeeze(tv1, dims=[0])"),
    (lambda ops, x: ops.broadcast_in_dim(x, [2, 4, 6], [1, 2]), "expand(tv1, shape=[2, 4, 6])"),
    (lambda ops, x: ops.reshape(x, [-1]), "reshape(tv0, new_shape=[24])"),
    (lambda ops, x: ops.stride_order(x, [0, 1]), "stride_order(tv0, stride_order=[0, 1])"),
    (
        lambda ops, x: ops.slice(x, [0, 1], [4, 9]),
        "slice(tv0, start_indices=[0, 1], end_indices=[4, 6], strides=[1, 1], "
        "manual_normalization=True)",
    ),
    (lambda ops, x: ops.pad(x, [1, 2]), "pad(tv0, pad_widths=[1, 2, 0, 0], value=0.00000)"),
    (lambda ops, x: ops.cat([x, x], -1), "cat([tv1, tv2], dim=1, manual_padding=True)"),
    (lambda ops, x: ops.slice(x, [0, 0], [4, 6]), "cast(tv0, dtype=DataType.Float)"),
    (lambda ops, x: ops.segment_set(x), "cast(tv0, dtype=DataType.Float)"),
    (lambda ops, x: ops.truediv(x, x), "div(tv0, tv0)"),
    (lambda ops, x: ops.cumsum(x, -1), "cumsum(tv0, dim=1)"),
    (lambda ops, x: ops.select(x, 2, 0), "select(tv0, 2, dim=0)"),
    (lambda ops, x: ops.rand_like(x), "uniform(0.00000, 1.00000, [4, 6])"),
    (lambda ops, x: ops.topk(x, 2), "topk(tv0, 2)"),
    (
        lambda ops, x: ops.topk(x, 2, 0, False, True),
        "topk(tv0, 2, dim=0, largest=False, sorted=True)",
    ),
    (lambda ops, x: ops.argsort(x, 0), "argsort(tv0, dim=0)"),
    (lambda ops, x: ops.linear(x, x), "linear(tv0, tv0)"),
    (
        lambda ops, x: ops.embedding_fwd(ops.iota(2), x),
        "embedding_fwd(tv1, tv0, norm_type=2.00000, scale_grad_by_freq=False, sparse=False)",
    ),
]


@pytest.mark.parametrize(("build", "text"), KEYWORDS)
def test_keywords(build, text):
    assert f"{text}\n" in repr(define(build, [torch.ones(4, 6)], static_sizes=True))


def test_layouts_aliases_and_typed_constants():
    with FusionDefinition() as fd:
        x = fd.define_tensor([2, 1, 3], [True, False, None], stride_order=[1, 0, 2])
        y = fd.ops.add(x, fd.define_scalar(3, DataType.Float))
        fd.add_output(y, x)
        fd.add_output(y)
    layout = "contiguity=[True, False, None], dtype=DataType.Float, is_cpu=False"
    assert f"{layout}, stride_order=[1, 0, 2])" in repr(fd)
    assert body(fd) == [
        "c4 = fd.define_scalar(3.00000, dtype=DataType.Float)",
        "tv1 = fd.ops.add(tv0, c4)",
        "fd.add_output(tv1, tv0)",
        "fd.add_output(tv1)",
    ]


def test_repro_script(device):
    x = torch.ones(3, 6, dtype=torch.float16, device=device)
    inputs = [x, x[:, ::2], x.bool().T, x[:0].long().T[::2], -math.inf, 3]
    fd = define(lambda ops, *xs: ops.neg(xs[1]), inputs)
    with pytest.raises(AssertionError, match="cannot provide a repro"):
        fd.last_repro_script()
    fd.execute(inputs, save_repro_inputs=True)
    script, place = fd.last_repro_script(), f"device='{device}'"
    assert script == fd.repro_script_for(inputs)
    assert script.startswith("# CUDA devices:\n")
    assert script.endswith(
        "import torch\nfrom nvfuser_direct import FusionDefinition, DataType\n"
        f"{fd!r}with FusionDefinition() as fd:\n    nvfuser_fusion(fd)\n\ninputs = [\n"
        f"    torch.testing.make_tensor((3, 6), dtype=torch.float16, {place}),\n"
        f"    torch.randn(17, dtype=torch.float16, {place}).as_strided((3, 3), (6, 2)),\n"
        f"    torch.randint(0, 2, (18,), dtype=torch.bool, {place}).as_strided((6, 3), (1, 6)),\n"
        f"    torch.testing.make_tensor((3, 0), dtype=torch.int64, {place}),\n"
        '    -float("inf"),\n    3,\n]\nfd.execute(inputs)\n'
    )
    assert script.startswith(fd.repro_script_for())


def random_step(rng, ops, x, twin):
    """An op on `x`, and the same in PyTorch on each of `twin`, its values at several sizes."""
    dim, other = rng.randrange(x.ndim), rng.randrange(x.ndim)
    order = rng.sample(range(x.ndim), x.ndim)
    before, after, number = rng.randint(0, 2), rng.randint(0, 2), rng.uniform(-2, 2)
    starts = [int(d == dim) for d in range(x.ndim)]
    ends = [size if size.is_symbolic() else 999 for size in x.shape()]
    steps = [
        (lambda: ops.tanh(ops.mul(x, number)), lambda t: (t * number).tanh()),
        (lambda: ops.add(x, x.size(dim)), lambda t: t + t.size(dim)),
        (lambda: ops.sub(x, ops.sum(x, [dim], True)), lambda t: t - t.sum(dim, True)),
        (lambda: ops.permute(x, order), lambda t: t.permute(order)),
        (lambda: ops.stride_order(x, order), lambda t: t),
        (lambda: ops.cumsum(x, dim), lambda t: t.cumsum(dim)),
        (
            lambda: ops.pad(x, [before, after], number),
            lambda t: F.pad(t, [before, after], value=number),
        ),
        (lambda: ops.cat([x, ops.neg(x)], dim), lambda t: torch.cat([t, -t], dim)),
        (
            lambda: ops.slice(x, starts, ends),
            lambda t: t[tuple(slice(s, None) for s in starts)],
        ),
        (lambda: ops.reshape(x, x.shape()[::-1]), lambda t: t.reshape(t.shape[::-1])),
        (
            lambda: ops.reshape(x, [ops.mul(x.size(0), 1), *x.shape()[1:], 1]),
            lambda t: t[..., None],
        ),
        (
            lambda: ops.expand(x, [x.size(other), *x.shape()]),
            lambda t: t.expand(t.size(other), *t.shape),
        ),
        (lambda: ops.sum(x, [dim], x.ndim == 1), lambda t: t.sum(dim, t.ndim == 1)),
        (lambda: ops.mul(x, ops.iota(x.size(-1))), lambda t: t * torch.arange(t.size(-1))),
    ]
    record, compute = rng.choice(steps[:10] if x.ndim > 3 else steps)
    return record(), [compute(t) for t in twin]


@pytest.mark.parametrize("seed", quick(range(200), *range(4)))
def test_random_graphs_survive_printing(device, seed):
    rng = random.Random(seed)
    rank = rng.randint(1, 3)
    shapes = [
        [rng.randint(low, high) for _ in range(rank)] for low, high in ((2, 6), (2, 9), (0, 2))
    ]
    inputs = [sample(shape, torch.float64, seed=seed) for shape in shapes]
    with FusionDefinition() as fd:
        known = [(fd.define_tensor([-1] * rank, True, DataType.Double), inputs)]
        for _ in range(rng.randint(3, 8)):
            known.append(random_step(rng, fd.ops, *rng.choice(known[-2:])))
        for tensor, _ in known[-3:]:
            fd.add_output(tensor)
    printed = rebuilt(fd)  # The first sizes choose the order of a sum, so both see the same ones.
    for number, x in enumerate(inputs):
        expected = [twin[number].to(device) for _, twin in known[-3:]]
        assert_same(run_both(fd, [x.to(device)], device, printed), expected)
        assert_same(Replay(fd.fusion, [x.to(device)]).outputs, expected)
