"""Layouts, aliased outputs, validation, caches and the profiler."""

import enum

import pytest
import torch
from nvfuser_checks import assert_same, define, rebuilt, sample

from fusewright import nvfuser
from fusewright.nvfuser import DataType, FusionDefinition, LruFusionCache, PythonProfiler
from fusewright.nvfuser.translation import translate
from fusewright.ops import run_reference
from fusewright.runtime.driver import compile_graph


@pytest.mark.parametrize(
    ("sizes", "strides", "contiguity", "order"),
    [
        ((5, 7, 2), (1, 10, 5), [True, True, True], [0, 2, 1]),
        ((1, 2, 3), (6, 3, 1), [None, True, True], [2, 1, 0]),
        ((2, 3, 4), (1, 0, 2), [True, None, True], [0, 1, 2]),
        ((4, 3), (8, 2), [False, False], [1, 0]),
        ((4, 3), (6, 2), [True, False], [1, 0]),
        ((), (), [], []),
    ],
)
def test_tensor_descriptor(sizes, strides, contiguity, order):
    assert nvfuser.compute_tensor_descriptor(sizes, strides) == (contiguity, order)


def test_the_two_forms_of_define_tensor_agree():
    with FusionDefinition() as by_strides:
        by_strides.define_tensor(sizes=[5, 1, 0], strides=[1, 5, 5], dtype=DataType.Half)
        by_strides.define_tensor([5, 7], [7, 1], DataType.Int, True)
    with FusionDefinition() as by_shape:
        by_shape.define_tensor([-1, 1, -1], [None, True, True], DataType.Half, False, [0, 2, 1])
        by_shape.define_tensor([5, 7], True, DataType.Int)
    assert by_strides.fusion == by_shape.fusion


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_an_aliased_output_is_written_after_every_read(device, dtype):
    base = sample([6, 8], dtype).to(device)
    x = base[:, ::2]
    with FusionDefinition() as fd:
        old = fd.from_pytorch(x)
        fd.add_output(fd.ops.mul(old, 2), old)
        fd.add_output(fd.ops.sum(old, [0]))
        fd.add_output(fd.ops.permute(old, [1, 0]))
    for definition in (fd, rebuilt(fd)):
        before = base.clone()
        assert_same(definition.execute([x]), [before[:, ::2].sum(0), before[:, ::2].T])
        assert_same([x, base[:, 1::2]], [before[:, ::2] * 2, before[:, 1::2]])


def test_a_visible_alias_is_the_input_in_the_place_of_the_plain_call(device):
    x, y = torch.zeros(4, device=device), torch.ones(4, device=device)
    with FusionDefinition() as fd:
        target, source = fd.from_pytorch(x), fd.from_pytorch(y)
        written = fd.ops.set(source)
        fd.add_output(written, alias_input=target)
        fd.add_output(source)
        fd.add_output(written)
        fd.add_output(written)
    first, second, third = fd.validate([x, y])
    assert first.data_ptr() != x.data_ptr() == second.data_ptr() == third.data_ptr()
    assert x.equal(y)


def test_inputs_swapped_in_place(device):
    x, y = torch.zeros(40, device=device), torch.ones(40, device=device)
    with FusionDefinition() as fd:
        a, b = fd.from_pytorch(x), fd.from_pytorch(y)
        fd.add_output(fd.ops.set(a), b)
        fd.add_output(fd.ops.set(b), a)
    assert fd.execute([x, y]) == []
    assert x.eq(1).all() and y.eq(0).all()


def test_cpu_scalars_mix_with_any_device(device):
    inputs = [torch.tensor(2.0), torch.tensor(1 + 1j), sample([5]).to(device)]
    fd = define(lambda ops, scale, z, x: [ops.mul(x, scale), ops.mul(x, z)], inputs)
    assert_same(fd.execute(inputs), [inputs[2] * 2, inputs[2] * (1 + 1j)])
    alone = define(lambda ops, scale: ops.neg(scale), inputs[:1])
    if device.type == "cpu":
        assert alone.execute(inputs[:1], device=device)[0] == -2
    else:
        with pytest.raises(RuntimeError, match="KernelExecutor does not support the Fusion"):
            alone.execute(inputs[:1], device=device)


def test_validate(device):
    inputs = [sample([8, 500]).to(device)]
    fd = define(lambda ops, x: [ops.sum(x, [1]), ops.gt(x, 0)], inputs)
    right = [inputs[0].sum(1), inputs[0] > 0]
    assert_same(fd.validate(inputs), fd.validate(inputs, right))
    nvfuser.validate_with_auto_inferred_outputs(fd.fusion, right, inputs)
    for wrong in ([right[0] + 0.01, right[1]], [right[0], ~right[1]], [right[0][:4], right[1]]):
        with pytest.raises(RuntimeError, match="Validation error in output"):
            fd.validate(inputs, wrong)
    (long, _), (exact, _) = nvfuser.get_val_tolerances(fd.fusion, inputs)
    (short, _), _ = nvfuser.get_val_tolerances(fd.fusion, [inputs[0][:, :2].contiguous()])
    assert exact == 0 < 2e-6 <= short < long < 7e-3
    assert fd.validate_definition() == (True, None)


def test_validate_tells_cancellation_from_a_wrong_result(device):
    inputs = [sample([512, 1024], low=-9, high=9, seed=seed).to(device) for seed in range(2)]
    fd = define(lambda ops, x, y: ops.sum(ops.mul(x, y), [0]), inputs)
    exact = (inputs[0] * inputs[1]).double().sum(0).float()
    for right in (fd.validate(inputs)[0], exact):
        nvfuser.validate_with_auto_inferred_outputs(fd.fusion, [right], inputs)
    lacking_a_term = exact.clone()
    lacking_a_term[7] -= inputs[0][0, 7] * inputs[1][0, 7]
    for wrong in (lacking_a_term, exact * 1.0001, exact + 0.01, exact.bfloat16().float()):
        with pytest.raises(RuntimeError, match="Validation error in output 0"):
            nvfuser.validate_with_auto_inferred_outputs(fd.fusion, [wrong], inputs)


def test_validate_replays_the_draws_and_the_inputs_from_before_the_run(device):
    x = sample([512, 1024], low=-90, high=90).to(device)
    with FusionDefinition() as fd:
        held = fd.from_pytorch(x)
        scaled = fd.ops.mul(held, fd.ops.rand_like(held))
        fd.add_output(scaled, held)
        fd.add_output(fd.ops.sum(scaled, [0]))
    (total,) = fd.validate([x])
    assert_same([total], [x.sum(0)], rtol=1e-4, atol=1e-2)


def test_equality_covers_everything_that_defines_a_program():
    def fusion(
        shape=(-1, 4), dense=True, dtype=DataType.Float, scale=2.0, dim=0, swap=False, dead=False
    ):
        with FusionDefinition() as fd:
            x, y = (fd.define_tensor(shape, dense, dtype) for _ in range(2))
            if dead:
                fd.ops.sin(x)
            difference = fd.ops.sub(y, x) if swap else fd.ops.sub(x, y)
            fd.add_output(fd.ops.sum(fd.ops.mul(difference, scale), [dim]))
        return fd.fusion

    assert fusion() == fusion() == fusion(dead=True)
    changes = [
        {"shape": (3, 4)},
        {"dense": False},
        {"dtype": DataType.Double},
        {"scale": 2.0000001},
    ]
    for change in [*changes, {"dim": 1}, {"swap": True}]:
        assert fusion(**change) != fusion()
    assert fusion(scale=0.0) != fusion(scale=-0.0)


def test_lru_cache(device):
    @LruFusionCache(max_fusions=2)
    def scaled(factor):
        return define(lambda ops, x: ops.mul(x, factor), [x])

    x = sample([3]).to(device)
    assert scaled.stats() == "Max Fusions Allowed: 2\nThe fusion cache is empty.\n"
    definitions = [scaled(factor) for factor in (1.0, 2.0, 1.0, 3.0, 1.0, 2.0)]
    assert definitions[0].fec is definitions[2].fec is definitions[4].fec
    assert definitions[1].fec is not definitions[5].fec
    assert_same(definitions[5].execute([x]), [x * 2])
    assert "mul(tv0, 2.00000)" in repr(definitions[5])
    assert scaled.num_fusions() == 2
    assert scaled.stats() == (
        "Max Fusions Allowed: 2\nTotal Fusions in Cache: 2\nTotal Unique Fusions Compiled: 4\n"
        "Cache Hits by LRU ordering:\n\t0 -> 0 hits\n\t1 -> 2 hits\n"
        "Cache Lookups: 6\nCache Hits: 2\nHit Rate: 33.3333%\n"
    )


def test_the_executor_shows_its_kernels(device):
    inputs = [sample([4, 64]).to(device)]
    fd = define(lambda ops, x: ops.sum(ops.exp(x), [1]), inputs)
    assert not hasattr(fd, "fec")
    fd.execute(inputs)
    assert fd.fec.is_compiled(inputs) and not fd.fec.is_compiled([inputs[0][:1]])
    assert ("KERNEL(" if device.type == "cuda" else "define ") in fd.fec.get_cuda_kernel(inputs)
    assert "axes(" in fd.fec.get_scheduled_ir(inputs) == fd.fec.get_most_recent_scheduled_ir()
    assert fd.fec.get_output_shardings() == []


def test_a_product_is_shown_and_profiled_as_it_runs_for_its_rows(device):
    weight = torch.randn(128, 128, device=device)
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.linear(fd.from_pytorch(weight), fd.from_pytorch(weight)))
    for rows in (2, 200, 3, 100):
        inputs = [torch.randn(rows, 128, device=device), weight]
        for options in ({}, {"profile": True}):
            (y,) = fd.execute(inputs, **options)
            torch.testing.assert_close(y, inputs[0] @ weight.T, atol=1e-4, rtol=1e-4)
            assert bool(fd.last_cuda_code()) == bool(fd.cuda_code_for(inputs)) == (rows < 10)
        (kernel,) = fd.profile().kernel_profiles
        assert (kernel.scheduler == "expr_eval") == (rows > 10)


def test_profiler(device):
    def build(ops, x):
        y = ops.segment_set(ops.exp(x))
        return ops.matmul(ops.sum(y, [1]), x)

    inputs = [sample([32, 64]).to(device)]
    fd = define(build, inputs)
    plain = fd.execute(inputs)
    with PythonProfiler() as profiler:
        assert_same(fd.execute(inputs), plain)
    profile = profiler.profile
    assert profile is nvfuser.get_fusion_profile()
    assert (profile.segments, profile.input_bytes, profile.output_bytes) == (3, 8192, 256)
    assert [(k.scheduler, k.input_bytes, k.output_bytes) for k in profile.kernel_profiles] == [
        ("pointwise", 8192, 8192),
        ("reduction", 8192, 128),
        ("expr_eval", 8192 + 128, 256),
    ]
    assert profile.fusion_id >= 0 and all(k.name and k.time_ms > 0 for k in profile.kernel_profiles)
    nvfuser.reset_profiler()
    with pytest.raises(RuntimeError, match="No fusion has been profiled"):
        nvfuser.get_fusion_profile()


def test_a_fusion_of_views_is_one_segment_that_moves_nothing(device):
    inputs = [sample([3, 4]).to(device)]
    fd = define(lambda ops, x: ops.permute(x, [1, 0]), inputs)
    with PythonProfiler() as profiler:
        fd.execute(inputs)
    (segment,) = profiler.profile.kernel_profiles
    assert (segment.scheduler, segment.output_bytes, fd.segment(inputs)) == ("expr_eval", 0, 1)


def test_values_and_expressions():
    with FusionDefinition() as fd:
        x = fd.define_tensor([1, 4, 6], True)
        y = fd.ops.reshape(x, [2, 12, 1])
        fd.add_output(y)
        assert x in [y, x] and x != y and {x: 1}[x] == 1
    assert (fd.fusion.inputs(), fd.fusion.outputs()) == ([x], [y])
    assert x.definition() is None and x.is_tensor() and not x.size(1).is_symbolic()
    assert isinstance(x.uses()[0], nvfuser.SqueezeOp)
    assert isinstance(y.definition(), nvfuser.BroadcastOp)
    reshaped = y.definition().input(0)
    assert isinstance(reshaped.definition(), nvfuser.ReshapeOp) and reshaped.has_root()
    merge = reshaped.get_logical_domain()[1].definition()
    assert isinstance(merge, nvfuser.Merge) and merge.inner() is reshaped.get_root_domain()[1]
    assert isinstance(merge.outer().definition(), nvfuser.Split)
    assert f"Inputs:\n  {x}\nOutputs:\n  {y}\n" in fd.fusion.print_math()


def test_a_fusion_built_without_a_definition():
    fusion = nvfuser.Fusion()
    with nvfuser.FusionGuard(fusion):
        x, scale = nvfuser.define_tensor([-1]), nvfuser.define_scalar()
        fusion.add_input(x)
        fusion.add_output(nvfuser.ops.mul(x, scale))
    with pytest.raises(RuntimeError, match="never added as an input"):
        nvfuser.FusionExecutorCache(fusion).execute([torch.ones(2)])
    fusion.add_input(scale)
    assert nvfuser.FusionExecutorCache(fusion).execute([torch.ones(2), 3.0])[0].tolist() == [3, 3]


def test_a_translated_graph_checks_what_it_assumed():
    def build(ops, x, length):
        return [ops.neg(ops.slice(x, [0], [4])), ops.iota(ops.cast(length, DataType.Int))]

    graph = translate(define(build, [torch.ones(6), 2.0]).fusion, [torch.ones(6), 2.0])
    for run in (lambda *xs: run_reference(graph, xs), compile_graph(graph)):
        assert_same(run(torch.ones(9), 2.0), [-torch.ones(4), torch.arange(2)])
        with pytest.raises(RuntimeError, match="other sizes"):
            run(torch.ones(3), 2.0)
        with pytest.raises(RuntimeError, match=r"input 1 to be 2\.0"):
            run(torch.ones(6), 3.0)


def test_version_compares_as_a_version():
    version = nvfuser.version()
    assert isinstance(version, str) and version == nvfuser.__version__ == "0.2.36"
    assert "0.2.8" < version < "0.10.0"
    assert version >= nvfuser.nvfuser_direct_version.Version("0.2.34")


def test_pytorch_utils():
    utils = nvfuser.pytorch_utils
    assert utils.torch_dtype_to_nvfuser_dtype(torch.int64) is DataType.Int
    assert utils.torch_dtype_to_nvfuser_dtype(float) is DataType.Double
    assert utils.torch_dtype_to_nvfuser_dtype(torch.float4_e2m1fn_x2) is DataType.Float4_e2m1fn_x2
    for dtype in (torch.uint64, torch.int8):
        with pytest.raises(KeyError):
            utils.torch_dtype_to_nvfuser_dtype(dtype)
    if torch.cuda.is_available():
        assert utils.DEVICE_PROPERTIES["gpu_peak_bandwidth_gbps"] > 100
    else:
        assert utils.DEVICE_PROPERTIES is None


def test_retry_on_oom_tries_twice_and_then_skips():
    calls = []

    @nvfuser.pytorch_utils.retry_on_oom_or_skip_test
    def hungry():
        calls.append(None)
        raise torch.OutOfMemoryError

    with pytest.raises(pytest.skip.Exception):
        hungry()
    assert len(calls) == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_a_written_value_and_its_input_are_returned_as_that_input(device, dtype):
    x, y, z = (sample([4, 6], dtype, seed=seed).to(device) for seed in range(3))
    x, expected = x.T.contiguous().T, x + z
    with FusionDefinition() as fd:
        a, b, c = (fd.from_pytorch(tensor) for tensor in (x, y, z))
        total = fd.ops.add(a, c)
        again = fd.ops.set(total)
        fd.add_output(total)
        fd.add_output(total, a)
        fd.add_output(again, b)
        for output in (a, total, again, b, c):
            fd.add_output(output)
    outputs = fd.validate([x, y, z], [expected] * 5 + [z])
    places = [(out.data_ptr(), out.stride()) for out in outputs]
    assert places == [(tensor.data_ptr(), tensor.stride()) for tensor in (x, x, x, y, y, z)]
    assert_same([x, y], [expected, expected])


def test_an_input_that_is_copied_into_another_is_returned_as_itself(device):
    x, y = torch.zeros(4, device=device), torch.ones(4, device=device)
    with FusionDefinition() as fd:
        target, source = fd.from_pytorch(x), fd.from_pytorch(y)
        fd.add_output(source, target)
        fd.add_output(source)
        fd.add_output(target)
    assert [out.data_ptr() for out in fd.execute([x, y])] == [y.data_ptr(), x.data_ptr()]
    assert x.eq(1).all()


def test_enums_list_their_members_as_pybind_does():
    enums = [x for x in vars(nvfuser).values() if isinstance(x, enum.EnumType)]
    assert DataType in enums
    for kind in enums:
        assert getattr(kind, "__entries") == {x.name: (x, None) for x in kind}


def test_every_op_has_a_docstring():
    ops = FusionDefinition.ops
    assert len(ops.__all__) > 100
    assert [name for name in ops.__all__ if not getattr(ops, name).__doc__] == []
