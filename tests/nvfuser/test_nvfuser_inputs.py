"""Bad inputs raise before anything is launched, and name the argument."""

import re

import pytest
import torch
from nvfuser_checks import assert_same

from fusewright.nvfuser import DataType, FusionDefinition


def accumulating():
    """Adds its second input to its first, in place, so a launch leaves a trace."""
    with FusionDefinition() as fd:
        total = fd.define_tensor([-1, -1], contiguity=True)
        step = fd.define_tensor([-1, 3], contiguity=True)
        scale = fd.define_scalar(DataType.Double)
        fd.add_output(fd.ops.add(total, fd.ops.mul(step, scale)), total)
    return fd


BAD_INPUTS = [
    (lambda ones: [2, 1.0], "Expected input 1, T1_g_float.*, to be an at::Tensor but got scalar 2"),
    (lambda ones: [ones(4), 1.0], "input 1, .*to be bound to a tensor of rank 2, but .* rank 1"),
    (
        lambda ones: [ones(4, 3).half(), 1.0],
        "input 1, .*to be bound to a tensor of dtype float, but got a tensor of dtype __half",
    ),
    (lambda ones: [ones(4, 3).to("meta"), 1.0], "input 1, .*to be on device .* on meta"),
    (lambda ones: [ones(4, 3).to_sparse(), 1.0], "input 1, .*to be a plain strided tensor"),
    (lambda ones: [ones(4, 2), 1.0], "input 1, .*to have size 3 on axis 1, but got 2"),
    (
        lambda ones: [ones(5, 3), 1.0],
        "a conflict was found with 2 different sizes: expected 4 for axis 0 of input 1 .* got 5",
    ),
    (lambda ones: [ones(1, 3), 1.0], "a conflict was found with 2 different sizes"),
    (lambda ones: [ones(3, 4).T, 1.0], "input 1, .*stride mismatch with contiguity info"),
    (
        lambda ones: [ones(4, 3), ones(1)],
        "Expected input 2, d5, to be a scalar but got float tensor of rank 1",
    ),
    (
        lambda ones: [ones(4, 3), 2 + 1j],
        re.escape("Scalar value (2,1) is not compatible with the expected data type: double."),
    ),
    (lambda ones: [ones(4, 3), None], "input 2, d5, to be a scalar but got NoneType"),
    (lambda ones: [ones(4, 3)], "Expected 3 inputs, but got 2"),
]


@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize(("rest", "message"), BAD_INPUTS)
def test_bad_input_is_refused_before_any_launch(device, rest, message, is_warm):
    def ones(*shape):
        return torch.ones(shape, device=device)

    fd, total = accumulating(), ones(4, 3)
    if is_warm:
        fd.execute([ones(4, 3), ones(4, 3), 1.0])
    with pytest.raises(RuntimeError, match=message):
        fd.execute([total, *rest(ones)])
    assert total.eq(1).all()
    assert fd.execute([total, ones(4, 3), 2]) == []
    assert total.eq(3).all()


def test_a_scalar_is_named_by_its_number():
    with FusionDefinition() as fd:
        x, scale = fd.define_tensor([-1]), fd.define_scalar()
        fd.add_output(fd.ops.mul(x, scale))
    with pytest.raises(RuntimeError, match="Expected input 1, d2, to be a scalar"):
        fd.execute([torch.ones(2), torch.ones(2)])


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ([0, 0, 1], r"Duplicate entries.*\[0, 1, 2\], got \[0, 0, 1\]"),
        ([0, 1], r"same length as input! Expected 3 entries, got \[0, 1\]"),
        ([0, 1, 3], "must be a permutation.* 3"),
    ],
)
def test_dims_that_are_no_permutation(dims, message):
    with pytest.raises(RuntimeError, match=message) as caught, FusionDefinition() as fd:
        fd.ops.permute(fd.define_tensor([-1, -1, -1]), dims)
    assert __file__ in str(caught.value)


def test_free_strides_may_change_between_calls(device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], contiguity=False)
        fd.add_output(fd.ops.add(x, 1.0))
    base = torch.randn(12, 12, device=device)
    for view in (base, base.T, base[::2, 1::3], base[:1].expand(5, 12), base[:4, :6], base[:, :1]):
        assert_same(fd.execute([view]), [view + 1])


def test_an_expanded_input_must_have_stride_zero(device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], contiguity=[None, True])
        fd.add_output(fd.ops.sum(x, [0]))
    row = torch.arange(4.0, device=device)
    assert_same(fd.execute([row.expand(3, 4)]), [row * 3])
    with pytest.raises(RuntimeError, match="stride mismatch with contiguity info"):
        fd.execute([row.repeat(3, 1)])


def test_a_dense_call_does_not_excuse_a_later_gap(device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1, -1], contiguity=[True, False, True])
        fd.add_output(fd.ops.neg(x))
    base = torch.randn(4, 6, 8, device=device)
    for view in (base, base[:, :, :5]):
        assert_same(fd.execute([view]), [-view])
    with pytest.raises(RuntimeError, match="stride mismatch with contiguity info"):
        fd.execute([base[:, :5, :5]])
