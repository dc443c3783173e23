"""Small graphs that between them use every op, with arguments to run them on."""

import math
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

import fusewright
from fusewright import ops
from fusewright.ir import dtypes
from fusewright.ir.graph import Graph, Mutation
from fusewright.ops import elementwise as ew
from fusewright.ops.interpolation import Scaled
from fusewright.ops.separable import Border
from fusewright.ops.windows import Sliding


@dataclass(frozen=True)
class Case:
    """`build` maps values to values. In `data` a shape stands for random floats."""

    build: object
    data: tuple
    smooth: bool = True
    """Whether finite differences can check its gradient."""
    is_pytorch: bool = False
    """Whether `build` is PyTorch code, which is traced."""

    def make(self, dtype, device):
        generator = torch.Generator().manual_seed(0)

        def argument(item):
            if isinstance(item, tuple):
                item = torch.randn(item, generator=generator, dtype=torch.float64)
            if not isinstance(item, torch.Tensor):
                return item
            return item.to(device, dtype if item.is_floating_point() else item.dtype, copy=True)

        arguments = list(map(argument, self.data))
        if self.is_pytorch:
            return fusewright.trace(lambda *x: _listed(self.build(*x)), *arguments), arguments
        inputs = tuple(
            ops.tensor_input(f"x{i}", x.shape, x.dtype, x.device)
            if isinstance(x, torch.Tensor)
            else ops.number_input(f"x{i}", torch.float64)
            for i, x in enumerate(arguments)
        )
        built = self.build(*inputs)
        graph = built if isinstance(built, Graph) else Graph(inputs, tuple(_listed(built)))
        return fusewright.Program(graph), arguments


def _listed(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def case(build, *data, smooth=True):
    return Case(build, data, smooth)


def traced(function, *data):
    return Case(function, data, is_pytorch=True)


def t(*values, dtype=None):
    return torch.tensor(values, dtype=dtype)


def floats(*values):
    return t(*values, dtype=torch.float64)


ANYWHERE = floats(-2.7, -1.3, -0.4, 0.3, 0.8, 1.6, 3.2)
OTHERS = floats(1.1, -0.9, 2.3, -1.7, 0.6, -2.4, 0.7)
DOMAINS = {
    **dict.fromkeys(["sqrt", "rsqrt", "log", "log2", "log10", "log1p", "pow"], ANYWHERE.abs()),
    **dict.fromkeys(["asin", "acos", "atanh", "erfinv"], ANYWHERE / 4),
    "acosh": ANYWHERE.abs() + 1.1,
    "approximate_exp": -ANYWHERE.abs(),
    "softmax_exp": -ANYWHERE.abs(),
}
WHOLE = [
    (-7, 12, 0, 5, 100, -1, 1),
    (2, 3, 5, -3, 7, -1, 1),
    (0, 1, 2, 3, 4, 5, 6),
    (3, 2, 1, 0, 7, 6, 5),
]
EXACT_DTYPES = (torch.int64, torch.int8, torch.uint8, torch.bool)


def _on_floats(function):
    data = [DOMAINS.get(function.name, ANYWHERE), OTHERS, ANYWHERE.flip(0)]
    return case(function, *data[: function.arity])


def _on_integers(function):
    kinds = [dtype for dtype in EXACT_DTYPES if dtype in function.accepts]
    data = [t(*row).to(dtype) for dtype in kinds for row in WHOLE[: function.arity]]
    n = function.arity
    return case(lambda *x: [function(*x[i : i + n]) for i in range(0, len(x), n)], *data)


def _mutating(x, y):
    value = ops.Overwrite((1, 0), (1, 2))(x, y)
    return Graph((x, y), (x * 2, value), (Mutation(x, value),))


def _checked(x):
    check = ops.Require(x.shape[0], 9, False, 'too "many" rows')()
    return Graph((x,), (x + 1, ops.Size(x.shape[0] * 2)()), (), (check.node,))


def _reductions(kind, x):
    return [ops.reduce(kind, x, dims) for dims in ([2], [0, 2], [0, 1, 2])]


def _attention(*operands, scale=None, causal=False):
    return ops.Attention(scale, causal)(*operands)


def _unpooled(x, grad):
    largest = ops.MaxPool(WINDOWS).results(x)[0]
    kinds = (ops.MaxPosition(WINDOWS, dtype)(x, largest) for dtype in (torch.uint8, torch.int64))
    return [ops.MaxPoolGradient(WINDOWS)(grad, positions) for positions in kinds]


def _depthwise_gradients(grad, x, weight):
    of_weight = ops.DepthwiseWeightGradient(WINDOWS, 2)
    of_x = ops.DepthwiseInputGradient(WINDOWS, 2)(grad, weight)
    return [of_x, of_weight(grad, x), *ops.TapSums(of_weight).results(grad, x)]


WINDOWS = Sliding(5, 3, 3, 2, 1), Sliding(6, 5, 2)
LARGE_WINDOWS = Sliding(7, 3, 9, 3, 4), Sliding(6, 2, 9, 3, 4)
CUBIC, BORDER = Scaled(4, 7, "cubic"), Border(4, 7, 2, reflects=True)
ROWS, COLUMNS = t([0, 2], [-1, 2]), t([3, 1], [0, -2], dtype=torch.int32)
LIVE, SLOTS = t(True, False, True, True), t(1, 1, 7, 0)
WITH_ZEROS = floats([0.5, 0, 2, -1], [0, 3, 0, 1.5], [1.2, -0.7, 2, 0.4])
MASK = floats([0, -math.inf, 0.5], [-math.inf] * 3, [0.2, 0, -math.inf])
ENDS = torch.tensor([2, 2, 5], dtype=torch.int32)
HEADS = (2, 2, 3, 4)
IMAGES = (2, 4, 5, 6)

CASES = {
    **{name: _on_floats(f) for name, f in ops.FUNCTIONS.items() if f.accepts >= dtypes.FLOATS},
    **{
        f"{name}-integers": _on_integers(f)
        for name, f in ops.FUNCTIONS.items()
        if torch.int64 in f.accepts
    },
    "full": case(
        lambda x: [x + 0.1, *(ops.full_like(x, v) for v in (-0.0, math.inf, math.nan))], (3,)
    ),
    "iota": case(lambda x: x * ops.cast(ops.iota(x.shape, 1, x.device, 5, -2), x.dtype), (2, 3)),
    "cast": case(
        lambda x: [ops.cast(x, d) for d in (torch.float64, torch.int32, torch.bool)], ANYWHERE
    ),
    "bitcast": case(
        lambda x: ops.bitcast(x, getattr(torch, f"int{8 * x.dtype.itemsize}")), (5,), smooth=False
    ),
    "where": case(lambda a, b: ops.where(ew.gt(a, b), a, b * 2), ANYWHERE, OTHERS),
    "reshape": case(lambda x: ops.reshape(x, (4, 1, 3)), (2, 6)),
    "permute-tokens-and-heads": case(lambda x: ops.permute(x, [1, 0, 2]), (5, 3, 4)),
    "permute-equal-sizes": case(lambda x: ops.permute(x, [1, 0, 2]), (3, 3, 3)),
    "permute-cycle": case(lambda x: ops.permute(x, [1, 2, 0]), (3, 3, 3)),
    "expand": case(lambda x: ops.expand(x, (2, 3, 4)), (3, 1)),
    "slice": case(
        lambda x: [ops.Slice((1, 5), (2, 3), (2, -2))(x), ops.narrow(x, 0, 4, 0), ops.flip(x, [0])],
        (4, 6),
    ),
    "strided": case(ops.Strided((3, 4), (2, 1), 1), (10,)),
    "pad": case(lambda x, fill: ops.pad(x, (1, -1), (2, 3), fill), (2, 4), ()),
    "concatenate": case(lambda a, b: ops.concatenate([a, b, a], 1), (2, 3), (2, 1)),
    "assemble": case(lambda a, b: ops.Assemble(0)(a, b, a), (2, 3), (1, 3)),
    "slice_update": case(ops.SliceUpdate((1, 0), (1, 2)), (4, 5), (2, 3)),
    "update_view": case(
        ops.UpdateView((ops.Permute((1, 0)), ops.Reshape((12,))), ops.Overwrite((2,), (2,))),
        (3, 4),
        (4,),
    ),
    "overwrite": case(ops.Overwrite((1, 0), (1, 2)), (4, 5), (2, 3)),
    "mutation": case(_mutating, (4, 5), (2, 3), smooth=False),
    "gather": case(lambda x, *at: ops.gather(x, at, [2, 0], wrap=True), (4, 2, 3), ROWS, COLUMNS),
    "gather-one": case(lambda x, at: ops.gather(x, [at], [1]), (2, 3), torch.tensor(2)),
    "scatter-set": case(
        lambda x, y, *at: ops.scatter(x, y, at, [2, 0], wrap=True),
        (4, 2, 3),
        (2, 2, 2),
        ROWS,
        COLUMNS,
    ),
    **{
        f"scatter-{mode}": case(ops.Scatter((1,), False, mode), (2, 3), (3, 2), t(0, 2, 0))
        for mode in ("mul", "max")
    },
    **{
        f"scatter_reduce-{kind}-{rows}": case(
            ops.ScatterReduce((1,), True, kind, kind == "prod"), (2, rows), (3, 2), t(0, -1, 0)
        )
        for kind, rows in (("mean", 3), ("mean", 50), ("prod", 3), ("amin", 3))
    },
    "scatter-add": case(
        lambda x, y, at: ops.scatter(x, y, [at], [1], mode="add"), (2, 3), (3, 2), t(0, 2, 0)
    ),
    **{
        f"reduce-{kind}": case(partial(_reductions, kind), (2, 3, 2))
        for kind in ("sum", "prod", "max", "min")
    },
    **{
        f"reduce-{kind}-empty": case(partial(_reductions, kind), (2, 3, 0), smooth=False)
        for kind in ("sum", "max")
    },
    "masked_gather": case(lambda x, *slots: ops.MaskedGather()(x, *slots), (3, 2), LIVE, SLOTS),
    "masked_scatter": case(ops.MaskedScatter(), (3, 2), (4, 2), LIVE, SLOTS),
    "deposit": case(ops.Deposit((2, 2), 1), (4, 2), LIVE, SLOTS),
    "largest_distinct": case(lambda x: ops.largest_distinct(x, 3), t([4, 9, 4, 1], [2, 2, 2, 7])),
    "reduce-prod-zeros": case(lambda x: ops.reduce("prod", x, [1]), WITH_ZEROS),
    "reduce-integers": case(
        lambda x: [ops.reduce("sum", x, [0]), ops.reduce("min", ew.gt(x, 0), [0])],
        t(*WHOLE).to(torch.int8),
    ),
    "arg_reduce": case(
        lambda x: [*ops.arg_reduce("max", x, [0, 2]), *ops.arg_reduce("min", x, [1])], (2, 3, 4)
    ),
    "arg_reduce-ties": case(
        lambda x: ops.arg_reduce("max", x, [1]),
        floats([1, 3, 3], [2, math.nan, math.nan]),
        smooth=False,
    ),
    "exponential_sum": case(
        lambda x: ops.exponential_sum(ops.widen(x), [0, 2], ew.softmax_exp), (2, 3, 4)
    ),
    "welford": case(lambda x: ops.welford(ops.widen(x), [0, 2]), (2, 3, 4)),
    **{
        f"cumulative-{kind}": case(partial(ops.cumulative, kind, dim=1), (2, 5, 2))
        for kind in ("sum", "prod", "max", "min", "logsumexp")
    },
    "cumulative-prod-zeros": case(lambda x: ops.cumulative("prod", x, 1), WITH_ZEROS),
    "softmax": case(lambda x: ops.softmax(x, 1), (2, 5, 3)),
    "log_softmax": case(lambda x: ops.log_softmax(x, 1), (2, 5)),
    "layer_norm": case(
        lambda x, w, b: ops.layer_norm(x, 2, w, b, 1e-5)[0], (3, 2, 4), (2, 4), (2, 4)
    ),
    "layer_norm-statistics": case(lambda x, b: ops.layer_norm(x, 1, None, b, 1e-5), (3, 4), (4,)),
    "matmul": case(ops.matmul, (2, 3, 4), (2, 4, 3)),
    "linear": case(
        lambda x, w, b: [ops.linear(x, w, b), ops.linear(x, w)], (2, 3, 4), (5, 4), (5,)
    ),
    "attention": case(partial(_attention, causal=True), HEADS, HEADS, HEADS),
    "attention-masked": case(partial(_attention, scale=0.3), HEADS, HEADS, HEADS, MASK),
    "attention-grouped": case(_attention, (1, 4, 2, 4), (1, 2, 3, 4), (1, 2, 3, 4)),
    "grouped-rows": case(ops.GroupedMatmul(), (5, 3), (3, 3, 2), ENDS),
    "grouped-columns": case(ops.GroupedMatmul(), (3, 2, 3), (3, 5), ENDS),
    "grouped-terms": case(ops.GroupedMatmul(), (2, 5), (5, 3), ENDS),
    "random_bits": case(
        ops.RandomBits((3, 5)), torch.tensor(-(2**62) - 7), torch.tensor(2**40 + 1)
    ),
    "materialize": case(lambda x: ops.materialize(x, (1, 2), private=True), (2, 3)),
    "boundary": case(lambda x: ops.Boundary()(x * 2) + 1, (4,)),
    "stop_gradient": case(lambda x: ops.StopGradient()(x) * x, (4,), smooth=False),
    "weight": case(lambda x: x * ops.Weight("w", OTHERS.to(x.device, x.dtype))(), ANYWHERE),
    "item": case(lambda x: ops.host_scalar(ops.Item()(x), x.device), (), smooth=False),
    "host_scalar": case(
        lambda x, n: x * ops.cast(ops.host_scalar(n, x.device), x.dtype), (3,), 0.75
    ),
    "require-and-size": case(_checked, (4,)),
    "convolution": traced(
        lambda x, w, b: F.conv2d(x, w, b, (2, 1), (1, 0), (1, 2), 2), IMAGES, (6, 2, 2, 3), (6,)
    ),
    "convolution-transposed": traced(
        lambda x, w: F.conv_transpose1d(x, w, None, 3, 1, 2, 2, 2), (2, 4, 3), (4, 3, 2)
    ),
    "max_pool2d": traced(
        lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True), (1, 2, 5, 6)
    ),
    "max_pool3d": traced(lambda x: F.max_pool3d(x, 2, 1, dilation=(1, 1, 2)), (1, 2, 3, 4)),
    "avg_pool2d": traced(
        lambda x: [F.avg_pool2d(x, 3, 2, 1, True, counts) for counts in (True, False)], (1, 2, 5, 6)
    ),
    "avg_pool3d": traced(
        lambda x: F.avg_pool3d(x.double(), 2, divisor_override=3).to(x.dtype), (1, 2, 4, 4)
    ),
    "adaptive_pool2d": traced(
        lambda x: [F.adaptive_avg_pool2d(x, (3, 4)), F.adaptive_max_pool2d(x, (2, 4))], (1, 2, 5, 6)
    ),
    "adaptive_pool3d": traced(
        lambda x: [F.adaptive_avg_pool3d(x, (2, 2, 3)), F.adaptive_max_pool3d(x, 2)], (1, 3, 3, 4)
    ),
    "max_pool-global": traced(lambda x: F.adaptive_max_pool2d(x, 1, True), (2, 3, 4)),
    "max_pool-looped": case(lambda x: ops.MaxPool(LARGE_WINDOWS).results(x)[:2], (1, 7, 6)),
    "max_pool-gradient": case(_unpooled, (2, 5, 6), (2, 3, 5)),
    "average_pool-gradient": case(ops.AveragePoolGradient(WINDOWS, False), (2, 3, 5)),
    "stencils": case(
        lambda x: [
            k(ops.AveragePool(WINDOWS))(x) for k in (ops.UnrolledStencil, ops.LoopedStencil)
        ],
        (2, 5, 6),
    ),
    "depthwise": traced(
        lambda x, w, b: F.conv2d(x, w, b, (2, 1), (1, 2), (1, 2), 2),
        (2, 2, 5, 4),
        (4, 1, 3, 2),
        (4,),
    ),
    "depthwise-gradients": case(_depthwise_gradients, (2, 4, 3, 5), (2, 2, 5, 6), (4, 1, 3, 2)),
    "resize-nearest": traced(lambda x: F.interpolate(x, (82, 6)), (1, 1, 2, 3)),
    "resize-linear": traced(lambda x: F.interpolate(x, (7, 6), mode="bilinear"), (1, 2, 4, 3)),
    "resize-antialiased": traced(
        # Eager refuses 16-bit floats on the CPU.
        lambda x: F.interpolate(x.double(), (3, 2), mode="bicubic", antialias=True).to(x.dtype),
        (1, 1, 5, 6),
    ),
    "resize-gradient": case(ops.ResizeGradient((CUBIC, CUBIC)), (1, 1, 7, 7)),
    "resize-weights": case(
        lambda x: x * ops.cast(ops.TapWeights(CUBIC, torch.float64, x.device)(), x.dtype), (4, 7)
    ),
    "border_pad": traced(
        lambda x: [F.pad(x, (2, 1, -1, 2), mode) for mode in ("reflect", "replicate")], (2, 4, 3)
    ),
    "border_pad-gradient": case(ops.BorderPadGradient((BORDER,)), (2, 7)),
    "dot_products": case(ops.DotProducts("linear"), (2, 3, 20), (2, 5, 20)),
    "read_where": case(ops.ReadWhere(), t(True, False, True), (3,)),
    "sort": traced(lambda x: [*x.sort(0), *x.sort(dim=1, descending=True, stable=True)], (4, 3)),
    "topk": traced(lambda x: [*x.topk(2), *x.topk(1, 0, largest=False)], (3, 5)),
}
