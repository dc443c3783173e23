import gc
import logging
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from frontend.checking import check, check_gradients, compiled, normal, slow_on_the_cpu

import fusewright
from benchmarks.workloads import WORKLOADS
from fusewright import CompilerError, FusewrightError, InputError
from fusewright.aten.lowering import LOWERINGS, Lowering
from fusewright.frontend.backend import backend


def run_python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)


def test_importing_the_package_loads_no_back_end():
    loaded = (
        "import fusewright, sys; print(*sorted({'cuda', 'llvmlite', 'torch'} & set(sys.modules)))"
    )
    result = run_python("-c", loaded)
    assert (result.returncode, result.stdout.strip()) == (0, "")


COUNTS_COMPILES = """
import sys, torch
from fusewright.native import cache

compiles, lookup = [], cache.compiled
cache.compiled = lambda key, source, build: lookup(
    key, source, lambda text: compiles.append(text) or build(text)
)
x = torch.randn(8, 64, device=sys.argv[1], requires_grad=True)
torch.compile(lambda x: (x.softmax(1) @ x.t()).sin().sum(), backend="fusewright")(x).backward()
print(len(compiles))
"""


@slow_on_the_cpu
def test_a_warm_disk_cache_leaves_nothing_to_compile(device, monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path))
    cold, warm = (run_python("-c", COUNTS_COMPILES, str(device)) for _ in range(2))
    assert (cold.returncode, warm.returncode) == (0, 0), cold.stderr + warm.stderr
    assert int(cold.stdout) > int(warm.stdout) == 0


def test_every_public_name_exists():
    assert all(getattr(fusewright, name) is not None for name in fusewright.__all__)
    with pytest.raises(AttributeError, match="no attribute 'fuse'"):
        _ = fusewright.fuse


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_workloads(workload, dynamic, device):
    torch.manual_seed(0)
    rows, columns = (128, 64) if workload.name == "masked_softmax" else (3, 64)

    def rand(*shape, dtype=torch.bfloat16):
        return torch.randn(shape, dtype=dtype, device=device)

    report = check(workload.fn, *workload.inputs(rand, rows, columns), dynamic=dynamic)
    assert report.kernels
    assert not report.library_calls


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mode": "max-autotuned"}, "no mode 'max-autotuned'"),
        ({"options": {"triton.cudagraph": True}}, "no option 'triton.cudagraph'"),
        ({"options": {"triton.cudagraphs": True, "cuda_graphs": False}}, "disagree"),
        ({"options": {"cuda_graphs": "yes"}}, "'cuda_graphs' must be True or False, got 'yes'"),
    ],
)
def test_settings_are_refused_by_name(settings, message):
    with pytest.raises(Exception, match=message) as caught:
        torch.compile(lambda x: x + 1, backend="fusewright", **settings)(torch.ones(3))
    assert isinstance(caught.value.inner_exception, InputError)


def test_the_backend_takes_a_graph_that_dynamo_did_not_make():
    x = normal(5)
    module = torch.fx.symbolic_trace(lambda x: (x.sin() + 1,))
    torch.testing.assert_close(backend(module, [x])(x)[0], x.sin() + 1)


def test_reduce_overhead_is_accepted_on_the_cpu():
    ours = torch.compile(lambda x: x + 1, backend="fusewright", mode="reduce-overhead")
    assert ours(torch.ones(2)).tolist() == [2, 2]


def test_a_result_needs_a_gradient_only_where_it_would_in_eager():
    weight = normal(3, 3).requires_grad_()
    ours = torch.compile(lambda w: (w.detach() @ w.detach(), w.argmax()), backend="fusewright")
    assert not ours(weight)[0].requires_grad
    with torch.no_grad():
        assert not torch.compile(lambda w: w @ w, backend="fusewright")(weight).requires_grad


def test_autocast_does_not_reach_ops_that_opted_out(device):
    def mixed(x):
        with torch.autocast(device.type, enabled=False):
            exact = x @ x
        return exact + 1, x @ x

    x = normal(8, 8, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        torch.testing.assert_close(torch.compile(mixed, backend="fusewright")(x), mixed(x))


@pytest.fixture
def broken_lowering(monkeypatch):
    monkeypatch.setitem(LOWERINGS, "aten.cosh.default", Lowering(lambda *_: 1 / 0, False))


@pytest.mark.usefixtures("broken_lowering")
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_failure_is_an_error_with_a_script_that_repeats_it(dynamic, monkeypatch, tmp_path):
    def program(x):
        mask = torch.tensor([1.0, float("-inf")]).sum() + torch.arange(x.shape[1])
        return (x.t()[1:] * x.shape[0] ** 0.5).cosh(), mask

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with (
        torch._dynamo.config.patch(suppress_errors=True),
        pytest.raises(CompilerError, match=r"(?s)ZeroDivisionError.*test_backend.py") as caught,
    ):
        torch.compile(program, backend="fusewright", dynamic=dynamic)(normal(4, 6))
    with open(re.search(r"reproduces it: (\S+)", str(caught.value))[1]) as file:
        script = compile(file.read(), file.name, "exec")
    with pytest.raises(CompilerError, match="ZeroDivisionError"):
        exec(script, {"__name__": "__main__"})


def test_errors_in_the_data_are_not_blamed_on_the_compiler():
    ours, _ = compiled(lambda x, index: x[index] + 1)
    with pytest.raises(IndexError):
        ours(torch.ones(4), torch.tensor([4]))


def test_meta_tensors_are_refused():
    with pytest.raises(InputError, match="meta device"):
        compiled(lambda x: x + 1)[0](torch.ones(4, device="meta"))


def test_the_log_says_what_was_compiled_and_why_again(caplog):
    def bessel(x):
        return torch.special.i0(x) + 1

    ours = torch.compile(bessel, backend="fusewright")
    with caplog.at_level(logging.INFO, "fusewright"):
        ours(torch.ones(3))
        ours(torch.ones(3, dtype=torch.float64))
    assert re.search(r"compiled \S*bessel \(.*test_backend.py:\d+\) in \d+\.\d+ s", caplog.text)
    assert re.search(r"bessel .* again: .*dtype mismatch", caplog.text)
    assert re.search(r"aten.i0.default\) runs in PyTorch: the op has no lowering", caplog.text)


def test_a_repeated_layer_is_compiled_once(caplog):
    def stack(x, *weights):
        for weight in weights:
            x = (x @ weight).softmax(-1)
        return x

    gc.collect()  # Kernels go with the last plan that holds them.
    with caplog.at_level(logging.INFO, "fusewright"):
        report = check(stack, normal(3, 8), *(normal(8, 8, seed=n) for n in range(6)))
    assert len(report.kernels) == 6
    assert re.findall(r"prepared (\d+) kernels", caplog.text) == ["1"]


def test_an_op_without_a_lowering_runs_between_kernels(device):
    def program(x):
        return torch.special.i0(x.t() * 2)[1:] + 1

    report = check(program, normal(5, 6, device=device), fallbacks=["aten.i0.default"])
    assert len(report.kernels) == 2


def test_complex_numbers_pass_between_kernels(device):
    def rotate(x, angles):
        turns = torch.polar(torch.ones_like(angles), angles)
        return (
            torch.view_as_real(
                torch.view_as_complex((x * 2).view(4, 3, 2)) * turns.exp().conj()[None]
            ).flatten(1)
            + 1
        )

    inputs = normal(4, 6, device=device), normal(3, device=device)
    ours, report = compiled(rotate)
    torch.testing.assert_close(ours(*inputs), rotate(*inputs))
    assert "kernels do not compute in complex64" in {call.reason for call in report.fallbacks}


def test_libraries_are_not_fallbacks(device):
    def program(x):
        pooled = F.avg_pool2d(F.conv2d(x, x[:, :, :1, :1].contiguous()), 2)
        return pooled.flatten(1).topk(2)[0] * 2, torch.baddbmm(x[0], x[1], x[0], alpha=2).sort()[0]

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert len(check(program, normal(2, 3, 4, 4, device=device)).library_calls) == 4


@torch.library.custom_op("fusewright_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    assert x.is_contiguous() != x.t().is_contiguous(), "a custom op gets eager's dense strides"
    return x * 2


twice.register_fake(torch.empty_like)
twice.register_autograd(lambda _, grad: grad * 2)


@torch.library.custom_op("fusewright_tests::accumulate", mutates_args=("total",))
def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
    total.add_(x)


def test_custom_ops_are_library_calls(device):
    def program(total, x):
        accumulate(total[1:], twice(x.t().sin())[1:])
        return total * 3

    report = check(program, normal(4, 5, device=device), normal(5, 4, device=device, seed=1))
    assert len(report.library_calls) == 2
    check_gradients(lambda x: twice(x.sin()).cos(), normal(4, 5, device=device))


@torch.library.custom_op(
    "fusewright_tests::without_extra", mutates_args=(), schema="(Tensor x) -> (Tensor, Tensor?)"
)
def without_extra(x):
    return x * 2, None


without_extra.register_fake(lambda x: (torch.empty_like(x), torch.empty_like(x)))


def test_a_library_may_leave_out_a_result_that_nothing_reads(device):
    x = normal(4, 5, device=device)
    check(lambda x: without_extra(x.sin())[0] + 1, x)
    with pytest.raises(FusewrightError, match=r"returned None, expected torch.float32\[4, 5\]"):
        compiled(lambda x: without_extra(x)[1] + 1)[0](x)


def test_control_flow_ops(device):
    def program(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,)) + 1

    for sign in (1, -1):
        x = normal(6, device=device).abs() * sign
        torch.testing.assert_close(compiled(program)[0](x), program(x))


@pytest.mark.gpu
def test_triton_kernels_are_library_calls():
    pytest.importorskip("triton")
    from frontend.triton_kernel import add_one

    report = check(lambda x: add_one(x * 2).sin(), normal(300, device="cuda"))
    assert len(report.library_calls) == 1


@pytest.mark.gpu
def test_copies_between_devices():
    check(
        lambda x, y: ((x.cuda() + y).sin().cpu() * 2, y.sum().cpu()),
        normal(9),
        normal(9, device="cuda"),
    )
