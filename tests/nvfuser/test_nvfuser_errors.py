"""The type and the key phrase of each error that a definition can meet."""

import math
import re

import pytest
import torch

from fusewright import nvfuser
from fusewright.nvfuser import DataType as T
from fusewright.nvfuser import FusionDefinition, ParallelType

ENTRY = (
    "The value -2 at index 0 was neither symbolic(-1), zero_element(0), broadcast(1), or static(>1)"
)
OUTSIDE = "Tried to access out of boundary index"


def typed(fd, dtype, shape=(4, 6)):
    return fd.define_tensor(shape, dtype=dtype)


FAULTS = [
    (ENTRY, lambda fd, x: fd.define_tensor([-2, 3])),
    (ENTRY, lambda fd, x: fd.ops.full([-2], 0.0, T.Float)),
    (ENTRY, lambda fd, x: fd.ops.reshape(x, [-2, 3])),
    (ENTRY, lambda fd, x: fd.ops.broadcast_in_dim(x, [-2, 6], [0, 1])),
    (
        "Length of contiguity argument (1) must match",
        lambda fd, x: fd.define_tensor([2, 3], [True]),
    ),
    (
        "duplicated stride_order entries",
        lambda fd, x: fd.define_tensor([2, 3], stride_order=[0, 0]),
    ),
    (
        "stride_order argument is out of range",
        lambda fd, x: fd.define_tensor([2], stride_order=[1]),
    ),
    ("CPU non-scalar tensor", lambda fd, x: fd.define_tensor([2], is_cpu=True)),
    ("Non-TensorView outputs", lambda fd, x: fd.add_output(x.size(0))),
    ("alias source can only be a fusion input", lambda fd, x: fd.add_output(x, fd.ops.neg(x))),
    (OUTSIDE, lambda fd, x: fd.ops.size(x, 2)),
    (OUTSIDE, lambda fd, x: fd.ops.cumsum(x, -3)),
    (OUTSIDE, lambda fd, x: fd.ops.cumsum(fd.ops.sum(x), 0)),
    (OUTSIDE, lambda fd, x: fd.ops.topk(x, 1, 2)),
    (OUTSIDE, lambda fd, x: fd.ops.index_select(x, typed(fd, T.Int, [2]), 2)),
    (OUTSIDE, lambda fd, x: fd.ops.sum(x, [2])),
    ("Tensor arguments have dimension", lambda fd, x: fd.ops.gather(x, typed(fd, T.Int), 2)),
    (
        "have different dimensions",
        lambda fd, x: fd.ops.take_along_axis(x, typed(fd, T.Int, [2]), 0),
    ),
    ("have different dimensions", lambda fd, x: fd.ops.scatter(x, typed(fd, T.Int, [2]), x, 0)),
    ("Invalid broadcast, number of false entries", lambda fd, x: fd.ops.broadcast(x, [False])),
    ("Invalid expand size", lambda fd, x: fd.ops.expand(x, [5, 6])),
    ("distinct and rising", lambda fd, x: fd.ops.broadcast_in_dim(x, [6, 4], [1, 0])),
    ("A maximum of one value of -1", lambda fd, x: fd.ops.reshape(x, [-1, -1])),
    (
        "Total element counts across view operation must match",
        lambda fd, x: fd.ops.reshape(x, [5, -1]),
    ),
    ("Duplicate entries", lambda fd, x: fd.ops.stride_order(x, [0, 0])),
    ("same length as input", lambda fd, x: fd.ops.stride_order(x, [0])),
    ("Squeeze dim is outside of Tensor size!", lambda fd, x: fd.ops.squeeze(x, [2])),
    ("The dims to squeeze must be <=", lambda fd, x: fd.ops.squeeze(x, [0, 1, 2])),
    ("Can not squeeze", lambda fd, x: fd.ops.squeeze(x, [0])),
    (
        "Slice start_indices and strides don't match!",
        lambda fd, x: fd.ops.slice(x, [0], [1], [1, 1]),
    ),
    (
        "dimensions does not match slice dimensions!",
        lambda fd, x: fd.ops.slice(x, [0], [1, 1], [1]),
    ),
    ("attribute dimensions don't match!", lambda fd, x: fd.ops.slice(x, [0, 0], [1], [1, 1])),
    (
        "start_indices must be greater than or equal to 0.",
        lambda fd, x: fd.ops.slice(x, [-1, 0], [1, 1]),
    ),
    ("or equal to start_indices.", lambda fd, x: fd.ops.slice(x, [2, -1], [1, 1])),
    ("strides must be of const size 1", lambda fd, x: fd.ops.slice(x, [0, 0], [1, 1], [1, 2])),
    ("at most twice the input dimension", lambda fd, x: fd.ops.pad(x, [1] * 6)),
    ("pad value must have the same dtype", lambda fd, x: fd.ops.pad(x, [1, 1], 1j)),
    ("Invalid number of padding widths", lambda fd, x: fd.ops.pad(x, [1])),
    ("Invalid resized domain extent", lambda fd, x: fd.ops.pad(x, [-4, -4])),
    ("Invalid resized domain extent", lambda fd, x: fd.ops.topk(x, -1)),
    ("No input tensor given", lambda fd, x: fd.ops.cat([])),
    ("Invalid dimension to cat", lambda fd, x: fd.ops.cat([x, x], 2)),
    ("Unexpected number of dimensions", lambda fd, x: fd.ops.cat([x, typed(fd, T.Float, [2])])),
    ("different data types", lambda fd, x: fd.ops.cat([x, typed(fd, T.Half)])),
    ("No reduction axis specified", lambda fd, x: fd.ops.sum(x, [])),
    ("No reduction axis specified", lambda fd, x: fd.ops.max(typed(fd, T.Float, []))),
    ("not unique", lambda fd, x: fd.ops.sum(x, [0, -2])),
    ("dtype other than Null", lambda fd, x: fd.ops.max(x, [0], dtype=T.Double)),
    ("correction must be non-negative", lambda fd, x: fd.ops.var(x, [0], -1)),
    ("please upcast to float", lambda fd, x: fd.ops.var_mean(typed(fd, T.Half), [0])),
    ("length must be integer", lambda fd, x: fd.ops.iota(2.5)),
    ("iota: start dtype does not match", lambda fd, x: fd.ops.iota(2, 0.5)),
    ("iota: step dtype does not match", lambda fd, x: fd.ops.iota(2, 0.5, 1, T.Float)),
    ("must be finite numbers", lambda fd, x: fd.ops.iota(2, math.inf, 1.0, T.Float)),
    ("step value must not equal zero", lambda fd, x: fd.ops.iota(2, 0, 0)),
    ("Condition should be of DataType Bool", lambda fd, x: fd.ops.where(x, x, x)),
    ("Integer or boolean input is required", lambda fd, x: fd.ops.bitwise_and(x, 1)),
    ("must have integral type", lambda fd, x: fd.ops.gcd(typed(fd, T.Bool), 1)),
    ("must have integral type", lambda fd, x: fd.ops.logical_right_shift(x, 1)),
    ("dropout_p or the legacy scale", lambda fd, x: fd.ops.sdpfa_fwd(x, x, x, None, None, 0.5)),
    ("imag is not supported", lambda fd, x: fd.ops.imag(x)),
    ("not defined for complex", lambda fd, x: fd.ops.lt(x, 1j)),
    ("only create floating point types", lambda fd, x: fd.ops.rand_like(typed(fd, T.Int))),
    ("must be provided together", lambda fd, x: fd.ops.uniform(0, 1, [2], rng_seed=1)),
    ("must have 2 or more dims", lambda fd, x: fd.ops.triu(typed(fd, T.Float, [2]))),
    ("the same dtype", lambda fd, x: fd.ops.linear(x, typed(fd, T.Half))),
    ("at least 1D", lambda fd, x: fd.ops.linear(x, x, typed(fd, T.Float, []))),
    ("at most 2D", lambda fd, x: fd.ops.linear(x, x, typed(fd, T.Float, [1, 4, 4]))),
    ("size cannot be negative", lambda fd, x: fd.define_vector(-1)),
    ("K should be broadcast", lambda fd, x: fd.ops.matmul(x, typed(fd, T.Float, [1, 3]))),
    (
        "2 different sizes for axis 0: 4 and 5",
        lambda fd, x: fd.ops.add(x, typed(fd, T.Float, [5, 6])),
    ),
]


@pytest.mark.parametrize(("phrase", "fault"), FAULTS)
def test_static_faults_raise_at_the_op(phrase, fault):
    with FusionDefinition() as fd:
        x = typed(fd, T.Float)
        with pytest.raises(RuntimeError, match=re.escape(phrase)):
            fault(fd, x)


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("sum", lambda fd, x: fd.ops.sum(x, [0.0])),
        ("add", lambda fd, x: fd.ops.add(x)),
        ("add", lambda fd, x: fd.ops.add(x, "one")),
        ("add", lambda fd, x: fd.ops.add(x, 2**63)),
        ("neg", lambda fd, x: fd.ops.neg(arg=x)),
        ("reshape", lambda fd, x: fd.ops.reshape(x, [2.0, 12])),
        ("permute", lambda fd, x: fd.ops.permute(torch.ones(2), [0])),
        ("define_tensor", lambda fd, x: fd.define_tensor([2**63])),
        ("define_tensor", lambda fd, x: fd.define_tensor([2.0])),
        ("define_tensor", lambda fd, x: fd.define_tensor([2], contiguity=["yes"])),
        ("define_vector", lambda fd, x: fd.define_vector([2**63])),
        ("from_pytorch", lambda fd, x: fd.from_pytorch(3)),
        ("execute", lambda fd, x: (fd.add_output(x), fd.execute(torch.ones(1, 4, 6)))),
        ("validate", lambda fd, x: fd.validate([torch.ones(4, 6)], torch.ones(4, 6))),
    ],
)
def test_wrong_python_types(name, fault):
    message = re.escape(f"{name}(): incompatible function arguments")
    with FusionDefinition() as fd, pytest.raises(TypeError, match=message):
        fault(fd, typed(fd, T.Float))


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("nv_block_quantize", lambda fd, x: fd.ops.nv_block_quantize(x)),
        ("cutlass_nvfp4_grouped_mm", lambda fd, x: fd.ops.cutlass_nvfp4_grouped_mm(x)),
        ("Float4_e2m1fn", lambda fd, x: fd.ops.cast(x, T.Float4_e2m1fn)),
        ("nvf_cutlass.grouped_mm", lambda fd, x: nvfuser.nvf_cutlass.grouped_mm()),
        ("idm.IdModel", lambda fd, x: nvfuser.idm.IdModel(fd.fusion)),
        ("tma", lambda fd, x: x.axis(0).parallelize(ParallelType.tma)),
        ("tma", lambda fd, x: x.cache_after(nvfuser.LoadStoreOpType.tma)),
        ("swizzle", lambda fd, x: x.swizzle(0, 1)),
        ("warp_specialize", lambda fd, x: fd.sched.warp_specialize(x, 2, 1, ParallelType.block_y)),
        ("MatmulParams", lambda fd, x: nvfuser.MatmulParams()),
    ],
)
def test_what_is_missing_names_itself(name, use):
    with FusionDefinition() as fd, pytest.raises(NotImplementedError, match=name):
        use(fd, typed(fd, T.Float))


@pytest.mark.parametrize("method", ["execute", "manual_execute"])
def test_an_output_added_after_a_run_is_refused_and_not_left_out(method):
    with FusionDefinition() as fd:
        x = typed(fd, T.Float)
        fd.add_output(x)
        getattr(fd, method)([torch.ones(4, 6)])
        with pytest.raises(RuntimeError, match="has been executed"):
            fd.add_output(fd.ops.neg(x))


def test_nothing_to_execute():
    fd = FusionDefinition()
    with pytest.raises(NotImplementedError, match="Fusion does not exist! Use `with Fusion"):
        fd.execute([])
    with fd:
        pass
    with pytest.raises(NotImplementedError, match="Fusion is empty!"):
        fd.execute([])
    assert fd.validate_definition()[0] is False


def test_an_exception_in_the_block_is_echoed_and_closes_it(capsys):
    with pytest.raises(KeyError), FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        raise KeyError("lost")
    assert "lost" in capsys.readouterr().out
    with pytest.raises(RuntimeError, match="No active fusion"):
        fd.ops.neg(x)
    with FusionDefinition() as other, pytest.raises(RuntimeError, match="another fusion"):
        other.ops.neg(x)


def test_options_are_checked_on_every_call(device):
    with FusionDefinition() as fd:
        x = typed(fd, T.Float, [3, 3])
        fd.add_output(fd.ops.matmul(x, x))
    inputs = [torch.eye(3, device=device)]
    assert fd.execute(inputs, _enable_options=["fuse_matmul"])[0].equal(inputs[0])
    for kind in ("enable", "disable"):
        with pytest.raises(RuntimeError, match=f"Unrecognized {kind}_option: turbo"):
            fd.execute(inputs, **{f"_{kind}_options": ["turbo"]})
    with pytest.raises(RuntimeError, match="Can not find a scheduler to schedule fusion segment"):
        fd.execute(inputs, _enable_options=["fuse_matmul"], _disable_options=["matmul_expr_eval"])


def test_execute_and_manual_execute_exclude_each_other():
    for first, second, holder in [
        ("execute", "manual_execute", "FusionExecutorCache"),
        ("manual_execute", "execute", "KernelExecutor"),
    ]:
        with FusionDefinition() as fd:
            fd.add_output(fd.ops.neg(fd.define_tensor([-1])))
        getattr(fd, first)([torch.ones(3)])
        message = f"{holder} already exists! Use {first}() to execute the fusion."
        with pytest.raises(AssertionError, match=re.escape(message)):
            getattr(fd, second)([torch.ones(3)])


def test_from_pytorch_refuses_other_devices():
    with FusionDefinition() as fd, pytest.raises(ValueError, match="Found unsupported device meta"):
        fd.from_pytorch(torch.ones(2, device="meta"))
