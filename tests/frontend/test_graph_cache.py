"""A graph that was compiled once is found again, and only while nothing that decides it changes."""

import contextlib
import dataclasses
import io
import logging
import os
import pickle
import shutil
import subprocess
import sys
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from frontend.checking import assert_same_as_eager, normal, with_gradients
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusewright
from fusewright.frontend import artifacts, compiled, graph_cache
from fusewright.native import cache
from fusewright.runtime import plan_cache
from fusewright.runtime.backends import backend_for
from fusewright.torch_private import dynamo


@dataclasses.dataclass
class Work:
    traces: int = 0
    plans: int = 0


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Compiles as a new process would. Gives the function, and the work that it has needed."""
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("FUSEWRIGHT_GRAPH_CACHE", "1")
    started = []

    def count(module, name, field):
        function = getattr(module, name)

        def counted(*arguments, **keywords):
            setattr(started[-1], field, getattr(started[-1], field) + 1)
            return function(*arguments, **keywords)

        monkeypatch.setattr(module, name, counted)

    def start(function, **options):
        torch.compiler.reset()
        started.append(Work())
        return torch.compile(function, backend="fusewright", fullgraph=True, **options), started[-1]

    count(dynamo, "aot_compile", "traces")
    count(compiled, "compile_graph", "plans")
    yield start
    torch.compiler.reset()


def work_for(start, function, *inputs, **options):
    ours, work = start(function, **options)
    assert_same_as_eager(ours, function, inputs)
    return work


def block(x, weight):
    return F.gelu(F.linear(x, weight)).softmax(-1)


def updates_and_views(x, weight):
    x.mul_(2)
    return x[1:], x @ weight.t() + torch.tensor([1.0, 2, 3, 4, 5], device=x.device), None


def selects(x, weight):
    return x[x > 0].sum() + weight


def inputs_for(device="cpu", rows=4):
    return normal(rows, 8, device=device), normal(5, 8, device=device)


@pytest.mark.parametrize("function", [block, updates_and_views, selects])
def test_a_second_start_neither_traces_nor_plans(start, device, function):
    assert work_for(start, function, *inputs_for(device)) == Work(1, 1)
    assert work_for(start, function, *inputs_for(device)) == Work(0, 0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_training_is_cached_though_the_first_start_ran_no_backward_pass(start, device, dynamic):
    ours, _ = start(block, dynamic=dynamic)
    ours(*(x.requires_grad_() for x in inputs_for(device)))
    for expected in (Work(0, 1), Work(0, 0)):
        ours, work = start(block, dynamic=dynamic)
        for rows in (7, 300) if dynamic else (4,):
            inputs = inputs_for(device, rows)
            torch.testing.assert_close(
                with_gradients(ours)(*inputs), with_gradients(block)(*inputs)
            )
        assert work == expected


def test_a_function_with_its_own_gradient_and_an_autocast_region_are_cached(start):
    def model_for(factor, is_narrow):
        class Scaled(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                return x.sin()

            @staticmethod
            def backward(context, grad):
                return grad * factor

        def f(x, weight):
            with torch.autocast("cpu", enabled=is_narrow):
                return F.linear(Scaled.apply(x), weight)

        return f

    for factor, is_narrow, traces in ((2, False, 1), (3, False, 1), (3, True, 1), (2, False, 0)):
        ours, work = start(f := model_for(factor, is_narrow))
        torch.testing.assert_close(*(with_gradients(x)(*inputs_for()) for x in (ours, f)))
        assert work.traces == traces


def test_each_class_of_sizes_finds_its_own_plan(start, device):
    weight, plans = normal(512, 512, device=device, dtype=torch.bfloat16), []
    for order in ((2, 300), (300, 2)):
        ours, work = start(lambda x, weight: F.linear(x, weight).sin(), dynamic=True)
        for rows in order:
            x = normal(rows, 512, device=device, dtype=torch.bfloat16) / 32
            torch.testing.assert_close(
                ours(x, weight), F.linear(x, weight).sin(), atol=0.05, rtol=0
            )
        plans.append(work.plans)
    assert plans == [2, 0]


def test_cached_dropout_draws_as_it_did(start, device):
    results = []
    for _ in range(2):
        ours, work = start(lambda x: F.dropout(x.sin(), 0.5))
        torch.manual_seed(1)
        results.append([with_gradients(ours)(normal(64, device=device)) for _ in range(2)])
    assert work == Work(0, 0)
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert not torch.equal(results[1][0][0][0], results[1][1][0][0])


def test_a_hit_restores_the_guards_that_tracing_added(start):
    def f(x):
        return torch.ops.aten.diff(x[:6]) * 2

    work_for(start, f, normal(9), dynamic=True)
    ours, work = start(f, dynamic=True)
    assert_same_as_eager(ours, f, [normal(20)])
    assert work == Work(0, 0)
    for size in (2, 4, 6):
        assert_same_as_eager(ours, f, [normal(size)])


def test_a_guard_that_only_tracing_adds_chooses_among_entries(start, monkeypatch):
    def branching(x):
        return x.new_ones(x.shape) * (1 if x.shape[0] > 10 else 2)

    table = {torch.ops.aten.sin.default: branching}
    monkeypatch.setattr("fusewright.frontend.assembly.decompositions", lambda **_: table)
    for sizes, traces in (([20], 1), ([30], 0), ([5], 1), ([40, 3], 0), ([4, 50], 0)):
        ours, work = start(lambda x: x.sin(), dynamic=True)
        for size in sizes:
            torch.testing.assert_close(ours(normal(size)), branching(normal(size)))
        assert work.traces == traces


def test_what_a_branch_outside_the_graph_says_of_a_size_is_in_the_key(start):
    def f(x):
        return x.sum(0), 1 if x.shape[0] < 50 else 2

    for rows, traces in ((9, 1), (20, 0), (5000, 1)):
        (ours, work), x = start(f, dynamic=True), normal(rows, 3).round()
        torch.testing.assert_close(ours(x), f(x))
        assert work.traces == traces


def scaled(factor, operator=torch.mul):
    return lambda x, weight: operator(block(x, weight), factor)


@contextlib.contextmanager
def setting(read, write, value):
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


CHANGES = {
    "our source": lambda: mock.patch.multiple(plan_cache, SOURCE="0", _source_after=lambda _: "0"),
    "PyTorch's version": lambda: mock.patch.object(torch.version, "git_version", "0"),
    "the device": lambda: mock.patch.object(graph_cache, "describe_device", lambda _: "another"),
    "no grad": torch.no_grad,
    "autocast": lambda: torch.autocast("cpu"),
    "attention": lambda: sdpa_kernel(SDPBackend.MATH),
    "oneDNN": lambda: setting(torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled, False),
    "cuDNN": lambda: setting(torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled, False),
    "determinism": lambda: setting(
        torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode, 2
    ),
    "default dtype": lambda: setting(torch.get_default_dtype, torch.set_default_dtype, torch.half),
    "threads": lambda: setting(
        torch.get_num_threads, torch.set_num_threads, torch.get_num_threads() + 1
    ),
    "AOTAutograd": lambda: torch._functorch.config.patch(activation_memory_budget=0.5),
    "our switch": lambda: mock.patch.dict(os.environ, FUSEWRIGHT_GRAPH_CACHE="0"),
    "checking": lambda: mock.patch.dict(os.environ, FUSEWRIGHT_CHECK="1"),
    "PyTorch's switch": lambda: torch.compiler.config.patch(force_disable_caches=True),
}
TRACING_ONLY = ("the device", "no grad", "attention", "AOTAutograd")
"""These leave the ATen graph of `block` as it was, so its plan may be found."""


@pytest.mark.filterwarnings("ignore:dynamo_pgo force disabled")
def test_each_change_of_the_surroundings_is_a_miss(start):
    inputs = inputs_for()
    work_for(start, block, *inputs)
    for name, change in CHANGES.items():
        with change():
            ours, work = start(block)
            ours(*inputs)
        assert work.traces == 1, name
        assert work.plans == 1 or name in TRACING_ONLY, name
    assert work_for(start, block, *inputs) == Work(0, 0)


def test_each_change_of_the_call_is_a_miss(start):
    x, weight = inputs_for()
    calls = {
        "the first": (scaled(0.0), [x, weight], {}),
        "a constant's sign": (scaled(-0.0), [x, weight], {}),
        "a constant's type": (scaled(0), [x, weight], {}),
        "an op": (scaled(0.0, torch.add), [x, weight], {}),
        "a size": (scaled(0.0), [x[:3].clone(), weight], {}),
        "strides": (scaled(0.0), [x.t().contiguous().t(), weight], {}),
        "an offset": (scaled(0.0), [normal(5, 8)[1:], weight], {}),
        "a dtype": (scaled(0.0), [x.double(), weight.double()], {}),
        "a gradient": (scaled(0.0), [x.clone().requires_grad_(), weight], {}),
        "a parameter": (scaled(0.0), [x, torch.nn.Parameter(weight, requires_grad=False)], {}),
        "symbolic sizes": (scaled(0), [x, weight], {"dynamic": True}),
        "an option": (scaled(0.0), [x, weight], {"options": {"fuse_random": False}}),
        "a mode": (scaled(0.0), [x, weight], {"mode": "reduce-overhead"}),
    }
    for name, (function, inputs, options) in calls.items():
        ours, work = start(function, **options)
        torch.testing.assert_close(ours(*inputs), function(*inputs))
        assert work.traces == 1, name


def test_other_hardware_gets_its_own_plan(start):
    work_for(start, block, *inputs_for())
    target = dataclasses.replace(backend_for(torch.device("cpu")).target, product_alignment=2)
    for change in ({"hardware": "another"}, {"fingerprint": "another"}, {"target": target}):
        with mock.patch.dict(vars(backend_for(torch.device("cpu"))), change):
            assert work_for(start, block, *inputs_for()) == Work(0, 1), change


def test_the_order_of_a_set_is_not_in_the_key():
    target = backend_for(torch.device("cpu")).target
    orders = [frozenset([0, 8]), frozenset([8, 0]), frozenset([8])]
    assert list(orders[0]) != list(orders[1])
    keys = [plan_cache.key_of(dataclasses.replace(target, slow_products=x)) for x in orders]
    assert keys[0] == keys[1] != keys[2]


def test_a_cached_graph_follows_overrides_and_never_stores_them(start):
    x = normal(6)
    for expected in (Work(1, 2), Work(0, 1)):
        with fusewright.override("sin", lambda x: x + 1):
            ours, work = start(lambda x: x.sin() * 2)
            torch.testing.assert_close(ours(x), (x + 1) * 2)
        torch.testing.assert_close(ours(x), x.sin() * 2)
        assert work == expected


def test_arguments_that_share_memory_do_not_get_the_graph_of_separate_ones(start):
    def f(a, b):
        a.add_(1)
        return a * b

    work_for(start, f, normal(12)[:6], normal(12, seed=1)[2:8])
    for _ in range(2):
        (ours, work), x, y = start(f), normal(12), normal(12)
        torch.testing.assert_close((ours(x[:6], x[2:8]), x), (f(y[:6], y[2:8]), y))
        assert work.traces == 1


@pytest.mark.parametrize("kind", ["allowed in graph", "custom op"])
def test_code_that_dynamo_does_not_see_is_never_cached(start, kind):
    for factor in (2, 3):
        with torch.library._scoped_library("cache_test", "FRAGMENT") as library:

            def hidden(x, factor=factor):
                return x * factor

            library.define("hidden(Tensor x) -> Tensor")
            library.impl("hidden", hidden, "CompositeImplicitAutograd")
            is_op = kind == "custom op"
            call = torch.ops.cache_test.hidden if is_op else torch.compiler.allow_in_graph(hidden)
            assert work_for(start, lambda x, call=call: call(x).sin(), normal(4)).traces == 1


@pytest.mark.parametrize("damage", ["cut", "flipped", "foreign", "writable"])
def test_damaged_entries_are_compiled_again_and_replaced(start, damage):
    work_for(start, updates_and_views, *inputs_for())
    for path in cache.entries():
        data = path.read_bytes()
        if damage == "foreign":
            # Its checksum is right, so this is for the entries that are not machine code.
            if data[32:].startswith(pickle.PROTO):
                cache.store(path.stem, pickle.dumps(None))
        elif damage == "writable":
            path.chmod(0o666)
        else:
            path.write_bytes(data[:-9] if damage == "cut" else data[:-1] + bytes([data[-1] ^ 1]))
    assert work_for(start, updates_and_views, *inputs_for()) == Work(1, 1)
    assert work_for(start, updates_and_views, *inputs_for()) == Work(0, 0)


def test_nothing_is_stored_once_edited_source_has_been_imported(start, monkeypatch, request):
    plan_cache.store(cache.key_of("before the edit"), b"")
    for remembered in (plan_cache._our_modules, plan_cache._source_after):
        request.addfinalizer(remembered.cache_clear)
    monkeypatch.setattr(plan_cache, "source_digest", lambda: "edited")
    monkeypatch.setitem(sys.modules, "fusewright.edited", types.ModuleType("fusewright.edited"))
    assert [work_for(start, block, *inputs_for()) for _ in range(2)] == [Work(1, 1)] * 2


TRAINS = """
import sys, torch
from torch._dynamo.utils import counters
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.GELU())
if sys.argv[1] == "warm":
    from fusewright.aten.importer import _Importer
    from fusewright.fusion.lowering import StatementBuilder
    from fusewright.schedule.builder import ScheduleBuilder
    _Importer.__init__ = StatementBuilder.__init__ = ScheduleBuilder.__init__ = None
x, found = torch.randn(int(sys.argv[2]), 8), []
for f in (torch.compile(model, backend="fusewright", dynamic=True), model):
    found.append(torch.autograd.grad(f(x).square().sum(), model[1].parameters()))
torch.testing.assert_close(*found)
assert model[1].num_batches_tracked == 2
assert sys.argv[1] != "warm" or counters["aot_autograd"]["autograd_cache_hit"]
"""


@pytest.mark.slow
def test_a_copy_of_a_folder_that_ranks_filled_at_once_serves_a_new_process(start, tmp_path):
    ranks = [subprocess.Popen([sys.executable, "-c", TRAINS, "cold", "5"]) for _ in range(2)]
    assert [rank.wait() for rank in ranks] == [0, 0]
    shutil.copytree(tmp_path / "cache", tmp_path / "copy")
    variables = os.environ | {"FUSEWRIGHT_CACHE_DIR": str(tmp_path / "copy")}
    subprocess.run([sys.executable, "-c", TRAINS, "warm", "5"], env=variables, check=True)


def saved_and_loaded(start, function, inputs, tmp_path, before_loading=contextlib.nullcontext):
    path = tmp_path / "function.aot"
    with torch._dynamo.config.patch(enable_aot_compile=True):  # PyTorch 2.11 has it off.
        start(function)[0].aot_compile((inputs, {})).save_compiled_function(path)
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    _, work = start(function)
    with before_loading():
        return torch.compiler.load_compiled_function(io.BytesIO(path.read_bytes())), work


@pytest.mark.parametrize("function", [block, updates_and_views])
def test_a_function_compiled_ahead_of_time_needs_no_cache(start, device, tmp_path, function):
    loaded, work = saved_and_loaded(start, function, inputs_for(device), tmp_path)
    assert_same_as_eager(loaded, function, inputs_for(device))
    assert work == Work(0, 0)


def test_a_function_compiled_ahead_of_time_trains(start, device, tmp_path):
    inputs = tuple(x.requires_grad_() for x in inputs_for(device))
    loaded, work = saved_and_loaded(start, block, inputs, tmp_path)
    torch.testing.assert_close(with_gradients(loaded)(*inputs), with_gradients(block)(*inputs))
    assert work == Work(0, 0)


def test_another_release_compiles_a_saved_function_again(start, tmp_path, caplog):
    def another_release():
        return mock.patch.object(artifacts, "_made_by", lambda: "another")

    with caplog.at_level(logging.WARNING, "fusewright"):
        loaded, work = saved_and_loaded(start, block, inputs_for(), tmp_path, another_release)
    assert_same_as_eager(loaded, block, inputs_for())
    assert work == Work(1, 1)
    assert "compiles again" in caplog.text


def branches(x, weight):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)) + weight.sum()


def test_a_graph_with_subgraphs_is_right_after_a_restart(start):
    x, weight = inputs_for()
    for _ in range(2):
        ours, _ = start(branches)
        torch.testing.assert_close(ours(x.abs(), weight), x.abs().sin() + weight.sum())
        torch.testing.assert_close(ours(-x.abs(), weight), x.cos() + weight.sum())


def test_freezing_has_its_own_entries_and_follows_the_weights_after_a_restart(start, monkeypatch):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)).eval()
    x = normal(2, 3, 8, 8)
    for freezing, traces in ((False, 1), (True, 1), (True, 0)):
        if not traces:
            monkeypatch.setattr("fusewright.runtime.freezing.compile_frozen", None)
        with torch.no_grad():
            model[0].weight.mul_(2)
            ours, work = start(lambda x: model(x), options={"freezing": freezing})
            torch.testing.assert_close(ours(x), model(x))
        assert work.traces == traces
