"""Calls for the lowered ops that no OpInfo sample reaches."""

import torch
import torch._inductor.inductor_prims  # Defines `prims::fma`.

import fusewright.aten.random  # noqa: F401  Defines `fusewright::uniform`.

aten = torch.ops.aten


def extra_calls(dtype, device):
    """Triples of an op, its arguments and its keywords."""
    generator = torch.Generator().manual_seed(0)

    def tensor(*shape):
        return (torch.randn(shape, generator=generator) * 4).to(device, dtype)

    for x in (tensor(4, 6), tensor(6, 8).t()[::2]):
        calls = _for_any_dtype(x, tensor)
        calls += _for_floats(x, tensor) if dtype.is_floating_point else _for_integers(x)
        for op, *arguments in calls:
            keywords = arguments.pop() if isinstance(arguments[-1], dict) else {}
            yield op, tuple(arguments), keywords


def _for_any_dtype(x, tensor):
    index = torch.tensor([[2, 0, 1], [0, 3, 3]], device=x.device)
    rows = torch.tensor([3, -4], device=x.device)
    bits = {2: torch.int16, 4: torch.int32, 8: torch.int64}[x.itemsize]
    return [
        (aten._foreach_add.Tensor, [x, x[0]], tensor(), {"alpha": 2}),
        (aten._foreach_copy.default, [x, x[0]], [tensor(4, 6), tensor(6)]),
        (aten._foreach_pow.ScalarAndTensor, 2, [x.abs(), x[0].abs()]),
        (aten._foreach_zero.default, [x, x[0]]),
        (aten._reshape_alias.default, x.contiguous(), [3, 8], [8, 1]),
        (aten._reshape_alias_copy.default, x.contiguous(), [3, 8], [8, 1]),
        (aten._unsafe_index.Tensor, x, [rows]),
        (aten._unsafe_index_put.default, x, [rows], tensor(2, 6), True),
        (aten.clamp_max.default, x, 1),
        (aten.copysign.Scalar, x, -0.0),
        (aten.detach_copy.default, x),
        (aten.div.Scalar_mode, x, -3, {"rounding_mode": "floor"}),
        (aten.div.Scalar_mode, x, -3, {"rounding_mode": "trunc"}),
        (aten.fill.Tensor, x, tensor()),
        (aten.floor_divide.Scalar, x, -2),
        (aten.fmod.Scalar, x, -3),
        (aten.lift_fresh_copy.default, x),
        (aten.remainder.Scalar_Tensor, -7, x.abs() + 1),
        (aten.scatter.reduce, x, 1, index, tensor(3, 3), {"reduce": "add"}),
        (aten.scatter.value_reduce, x, 1, index, 2, {"reduce": "add"}),
        (aten.select_copy.int, x, -1, -2),
        (aten.slice_copy.Tensor, x, 1, -5, None, 2),
        (aten.split_copy.Tensor, x, 4, 1),
        (aten.squeeze_copy.dims, x[None, :, None], [0, 2]),
        (aten.true_divide.Tensor, x, x.abs() + 1),
        (aten.unsafe_split_with_sizes.default, x, [1, 3]),
        (aten.view.dtype, x, bits),
        (aten.view_copy.dtype, x, bits),
        (aten.xlogy.Scalar_Other, x, 2),
        (aten.xlogy.Scalar_Self, 2, x),
        (torch.ops.fusewright.uniform.default, [5, 7], index[0, 0], 1),
        (torch.ops.prims.fma.default, x, tensor(4, 6), tensor(4, 6)),
        (torch.ops.prims.convert_element_type.default, x, torch.float16),
    ]


def _for_floats(x, tensor):
    weight = tensor(6)
    statistics = tensor(6), tensor(6).abs() + 1
    calls = [
        (aten._native_batch_norm_legit_no_training.default, x, weight, None, *statistics, 0.1, 1e-5)
    ]
    if x.is_cuda:  # On the CPU, PyTorch takes the first apart and has no kernel for the second.
        scale = aten._fused_rms_norm.default(x, [6], weight, 1e-5)[1]
        calls += [
            (aten._fused_rms_norm.default, x, [6], weight, 1e-5),
            (aten._fused_rms_norm.default, x, [4, 6], None, None),
            (
                aten._fused_rms_norm_backward.default,
                tensor(4, 6),
                x,
                [6],
                scale,
                weight,
                [True, True],
            ),
        ]
    return calls


def _for_integers(x):
    counts = x.abs()
    calls = [(op.Scalar, x, 3) for op in (aten.__lshift__, aten.__rshift__)]
    calls += [(op.Tensor, x, counts) for op in (aten.__lshift__, aten.__rshift__)]
    for op in (aten.bitwise_and, aten.bitwise_or, aten.bitwise_xor):
        calls += [(op.Scalar, x, 5), (op.Scalar_Tensor, -6, x)]
    for op in (aten.bitwise_left_shift, aten.bitwise_right_shift):
        calls += [(op.Tensor_Scalar, x, 2), (op.Scalar_Tensor, -77, counts)]
    return calls
