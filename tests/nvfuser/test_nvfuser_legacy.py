"""The spellings of the older `nvfuser` package, and scripts that import either package."""

import sys
import textwrap

import pytest
import torch
from nvfuser_checks import assert_same, check, define, sample

from fusewright import nvfuser
from fusewright.cli.run import run_script
from fusewright.nvfuser import DataType, FusionDefinition, ParallelType, SchedulerType


def test_operators(device):
    def arithmetic(a, b):
        sums = [a + b, 2 - a, a * b, a**2, -a, abs(a), a & b, a | b, a ^ b, a << 2, a >> 1]
        return [*sums, a < b, a <= b, a > b, a >= b, a == b, a != 1, (a == b) | (a > 0)]

    check(
        lambda ops, a, b: [*arithmetic(a, b), a / b, a % b],
        lambda a, b: [*arithmetic(a, b), a.div(b, rounding_mode="trunc"), a.fmod(b)],
        [sample([30], torch.int64, -9, 9), sample([30], torch.int64, 1, 4)],
        device,
    )


def test_vectors_and_old_keywords(device):
    x = sample([4, 1, 6]).to(device)
    with FusionDefinition() as fd:
        t = fd.define_tensor(symbolic_sizes=[-1, 1, -1], contiguity=[True, None, True])
        shape, two = t.shape(), fd.define_constant(2)
        assert isinstance(shape, nvfuser.Vector) and shape.size == 3
        assert isinstance(t, nvfuser.Tensor) and isinstance(two, nvfuser.Scalar)
        wide = fd.define_vector([fd.ops.at(shape, 0), two, fd.ops.tensor_sizes(t)[-1]])
        fd.add_output(fd.ops.broadcast_in_dim(t, output_shape=wide, broadcast_dims=[0, 1, 2]))
        fd.add_output(fd.ops.sum(t, axes=[0], keepdim=False, dtype=DataType.Null))
        fd.add_output(fd.ops.max(t, axis=2))
        fd.add_output(fd.ops.reshape(t, [4, 1, 6], [6, 4]))
        fd.add_output(fd.ops.reshape(t, original_shape=[4, 1, 6], new_shape=[24]))
        fd.add_output(fd.ops.squeeze(t, [4, 1, 6], dims=[1]))
        fd.add_output(fd.ops.triu(input=t))
        fd.add_output(t, [0, 1, 2])
        fd.add_output(t, stride_order=[0, 1, 2])
    outputs = fd.execute([x])
    views = [x.reshape(6, 4), x.flatten(), x[:, 0], x.triu(), x, x]
    assert_same(outputs, [x.expand(4, 2, 6), x.sum(0), x.amax(2), *views])
    assert [(y.stride(0), y.stride(2)) for y in outputs[-2:]] == [(1, 4)] * 2
    assert nvfuser.compute_contiguity([2, 1, 3], [6, 9, 2]) == [True, None, False]


class RowSums(FusionDefinition):
    def __init__(self):
        super().__init__()
        self.calls = []

    def definition(self):
        self.calls.append("definition")
        self.total = self.ops.sum(self.define_tensor([-1, -1], True), [1])
        self.add_output(self.total)


class ByHand(RowSums):
    def schedule(self):
        self.calls.append("schedule")
        self.sched.split(self.total, 1, 7)
        partial = self.sched.rfactor(self.total, [1])
        self.sched.parallelize(partial, 0, ParallelType.grid_x)
        self.sched.parallelize_like(partial)
        assert self.sched.is_reduction(partial) and partial in self.sched.tensors()
        assert self.sched.to_string(self.total) in self.sched.user_schedule_ir()


class ByHeuristics(RowSums):
    def schedule(self):
        assert self.sched.find_compatible_schedulers() == [SchedulerType.reduction]
        assert not self.sched.can_schedule(SchedulerType.pointwise)[0]
        parameters = self.sched.compute_reduction_heuristics()
        parameters.vectorize_inner_reduction, parameters.unroll_factor_inner_reduction = False, 7
        self.sched.schedule()


@pytest.mark.parametrize("kind", [ByHand, ByHeuristics])
def test_a_subclass_is_defined_and_scheduled_by_its_first_call(device, kind):
    fd, x = kind(), sample([5, 50]).to(device)
    for _ in range(2):
        assert_same(fd.execute([x]), [x.sum(1)])
    assert fd.calls == ["definition", "schedule"][: len(fd.calls)] and fd.calls
    assert ", 7)" in fd.last_scheduled_fusion_ir() == fd.scheduled_fusion_ir_for([x])
    assert_same(fd.execute([x], override_user_schedule=True), [x.sum(1)])
    assert fd.last_cuda_code(override_user_schedule=True) != fd.last_cuda_code()
    assert fd.last_cuda_code() == fd.cuda_code_for([x])


def test_the_extra_keywords_of_execute(device, capsys):
    fd, x = RowSums(), sample([5, 50]).to(device)
    fd.execute([x], profile=True, print_repro=True, capture_debug_output=True)
    assert fd.profile().segments == fd.segment([x]) == 1
    assert capsys.readouterr().out == fd.getReproString([x]) + "\n"
    assert fd.debug_output().startswith(fd.fusion_ir())
    with pytest.raises(TypeError, match="turbo"):
        fd.execute([x], turbo=True)


def test_ids_name_equal_definitions():
    nvfuser.FusionCache.reset()
    x = sample([3])
    first, second, third = (define(lambda ops, x, f=f: ops.mul(x, f), [x]) for f in (2.0, 3.0, 2.0))
    assert [fd.id() for fd in (first, second, third)] == [0, 1, 0]
    assert nvfuser.FusionCache.get().num_fusions() == 2
    assert_same(FusionDefinition(1).execute([x]), [x * 3])
    define(lambda ops, x: ops.neg(x), [x])
    assert nvfuser.FusionCache.get().num_fusions() == 3
    nvfuser.FusionCache.reset()


def test_a_subclass_gives_its_repro_before_it_has_run():
    class Negate(FusionDefinition):
        def definition(self):
            self.add_output(-self.define_tensor([-1]))

    assert "fd.ops.neg(tv0)" in Negate().repro_script_for()
    assert "fd.ops.neg(tv0)" in Negate().getReproString()


@pytest.fixture
def clean_imports():
    yield
    for name in [name for name in sys.modules if name.partition(".")[0].startswith("nvfuser")]:
        if sys.modules[name].__name__.startswith("fusewright"):
            del sys.modules[name]


def test_install_aliases_both_packages(clean_imports):
    nvfuser.install()
    import nvfuser_direct
    from nvfuser._C import Scalar
    from nvfuser.pytorch_utils import torch_dtype_to_nvfuser_dtype
    from nvfuser_direct import ParallelType, execute_with_dtensors, multidevice  # noqa: F401
    from nvfuser_direct.nvfuser_direct_version import Version  # noqa: F401

    assert nvfuser_direct is sys.modules["nvfuser"] is nvfuser
    assert Scalar is nvfuser.Scalar and torch_dtype_to_nvfuser_dtype(int) is DataType.Int
    assert FusionDefinition.ops is nvfuser_direct.ops
    assert FusionDefinition.sched is nvfuser_direct.schedule


def test_install_does_not_replace_a_real_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "nvfuser", textwrap)
    with pytest.raises(RuntimeError, match="another nvfuser is already imported"):
        nvfuser.install()


SAVED = """
    import torch
    from nvfuser import FusionDefinition, DataType

    def nvfuser_fusion_id0(fd : FusionDefinition) -> None :
        T0 = fd.define_tensor(shape=[2, 3], contiguity=[True, True], dtype=DataType.Half,
                              is_cpu=False, stride_order=[0, 1])
        T1 = fd.define_tensor(shape=[3], contiguity=[True], dtype=DataType.Float, is_cpu=False)
        S2 = fd.define_scalar(2, dtype=DataType.Int)
        V3 = fd.define_vector([S2, 3], dtype=DataType.Int)
        T4 = fd.ops.broadcast_in_dim(T1, shape=V3, broadcast_dims=[1])
        T5 = fd.ops.sum(fd.ops.mul(T0, T4), dims=[1], keepdim=False, dtype=DataType.Null)
        fd.add_output(T5)

    with FusionDefinition() as fd:
        nvfuser_fusion_id0(fd)

    inputs = [
        torch.randn(6, dtype=torch.float16, device='cuda:0').as_strided((2, 3), (1, 2)),
        torch.testing.make_tensor((3,), dtype=torch.float32, device='cuda:0').cuda().to('cuda'),
    ]
    outputs = fd.execute(inputs, device=0)
"""


def test_run_moves_a_saved_script_to_the_device(device, tmp_path, clean_imports):
    script = tmp_path / "repro.py"
    script.write_text(textwrap.dedent(SAVED))
    variables = run_script(script, str(device))
    x, y = variables["inputs"]
    assert x.device == y.device == device
    assert_same(variables["outputs"], [(x * y).sum(1)])
    script.write_text(variables["fd"].repro_script_for([x, y]))
    assert run_script(script, str(device))["fd"].fec.is_compiled([x, y])


def test_run_refuses_bad_arguments(tmp_path):
    with pytest.raises(RuntimeError, match="is not a file"):
        run_script(tmp_path / "absent.py")
    (tmp_path / "empty.py").touch()
    with pytest.raises(RuntimeError, match="expected one of the devices cpu"):
        run_script(tmp_path / "empty.py", "tpu")
