"""Threads, fork, Ctrl-C and a lack of memory: later calls work, and the inputs are intact."""

import inspect
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from robustness.graphs import centred, centring, plan_of

from fusewright.cpu.backend import CpuBackend
from fusewright.ir.symbolic import symbol
from fusewright.runtime.driver import compile_graph

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path))


def check(plan, shift, shape, device="cpu"):
    x = torch.randn(shape, device=device)
    before = x.clone()
    assert torch.equal(plan(x)[0], centred(before, shift))
    assert torch.equal(x, before)


def in_threads(count, work):
    start, interval = threading.Barrier(count), sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(lambda number: (start.wait(), work(number)), range(count)))
    finally:
        sys.setswitchinterval(interval)


def in_child(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(30)
    child.kill()
    child.join()
    return child.exitcode


def test_threads_share_a_plan_while_it_compiles_variants(device):
    plan = compile_graph(centring(101, (symbol("rows", 1), symbol("columns", 1)), device))
    shapes = [(3, 5), (40, 1000), (2, 70_000), (5000, 7)]
    in_threads(6, lambda n: [check(plan, 101, shapes[(n + i) % 4], device) for i in range(12)])


def test_threads_compile_equal_and_different_graphs_at_once():
    def work(number):
        check(compile_graph(centring(110 + number % 3, (7, 33))), 110 + number % 3, (7, 33))

    in_threads(6, work)


def test_threads_make_the_first_call_of_a_compiled_function():
    """In another process: with any backend, PyTorch 2.11 may then crash or skip later functions."""
    program = """if True:
        import torch
        from robustness.test_interruptions import centred, check, in_threads

        compiled = torch.compile(lambda x: [centred(x, 120)], backend="fusewright", fullgraph=True)
        in_threads(4, lambda _: check(compiled, 120, (7, 33)))
    """
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", program], env=os.environ | paths, check=True)


def test_a_child_runs_the_plans_of_its_parent_and_compiles_its_own():
    plan, x = compile_graph(centring(130, (600, 1000))), torch.randn(600, 1000)
    (expected,) = plan(x)  # Starts the parent's threads, which a child does not inherit.

    def work():
        # PyTorch's own parallel ops would hang here.
        assert plan(x)[0].numpy().tobytes() == expected.numpy().tobytes()
        torch.set_num_threads(1)
        check(compile_graph(centring(131, (7, 33))), 131, (7, 33))

    assert in_child(work) == 0


def test_a_fork_while_another_thread_compiles():
    stop = threading.Event()

    def keep_compiling():
        for shift in range(1000, 9000):
            if stop.is_set():
                return
            compile_graph(centring(shift, (7, 333)))

    def work():
        torch.set_num_threads(1)
        check(compile_graph(centring(140, (7, 33))), 140, (7, 33))

    thread = threading.Thread(target=keep_compiling)
    thread.start()
    try:
        assert all(in_child(work) == 0 for _ in range(8))
    finally:
        stop.set()
        thread.join()


def drops_exceptions(frame):
    """Python drops an exception in a generator that is being closed, or in a weakref's callback."""
    callers = (caller.f_code for caller, _ in traceback.walk_stack(frame))
    return frame.f_code.co_flags & inspect.CO_GENERATOR or any(
        code.co_filename == weakref.__file__ and code.co_name in ("remove", "__call__")
        for code in callers
    )


def calls_made(work, interrupt_at=None):
    """Counts the calls of our functions, and raises as Ctrl-C would at one of them."""
    count = 0

    def trace(frame, *_):
        nonlocal count
        if "fusewright" in frame.f_code.co_filename:
            count += 1
            if interrupt_at is not None and count >= interrupt_at and not drops_exceptions(frame):
                raise KeyboardInterrupt

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(previous)
    return count


@pytest.mark.skipif(
    threading.current_thread() is not threading.main_thread(),
    reason="signals go to the main thread",
)
def test_a_real_ctrl_c_while_the_compilers_thread_is_at_work(monkeypatch):
    original, main, interrupted = CpuBackend.compile, threading.get_ident(), threading.Event()

    def compile_slowly(self, source):
        signal.pthread_kill(main, signal.SIGINT)
        interrupted.wait(60)
        return original(self, source)

    # A process that was started in the background ignores the signal.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(CpuBackend, "compile", compile_slowly)
            compile_graph(centring(150, (7, 33)))
    finally:
        signal.signal(signal.SIGINT, previous)
        interrupted.set()
    check(compile_graph(centring(150, (7, 33))), 150, (7, 33))


def test_ctrl_c_anywhere_in_a_compile():
    def attempt(shift):
        return lambda: check(compile_graph(centring(shift, (7, 33))), shift, (7, 33))

    attempt(200)()
    total, rng = calls_made(attempt(201)), random.Random(0)
    for shift in range(202, 222):
        with pytest.raises(KeyboardInterrupt):
            calls_made(attempt(shift), rng.randrange(1, total * 9 // 10))
        in_threads(1, lambda _, shift=shift: attempt(shift)())  # Would wait for a lock left held.


@pytest.mark.parametrize("stage", ["emit", "compile", "load"])
def test_ctrl_c_in_the_first_call_of_a_compiled_function(stage, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    def step(x):
        x.add_(shift)
        return centred(x, shift)

    torch._dynamo.reset()
    shift, x = 300 + len(stage) + ord(stage[0]), torch.zeros(7, 33)
    compiled = torch.compile(step, backend="fusewright", fullgraph=True)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CpuBackend, stage, interrupt)
        compiled(x)
    assert not x.any()
    assert torch.equal(compiled(x), torch.full_like(x, shift))
    assert torch.equal(x, torch.full_like(x, shift))


def test_a_call_after_running_out_of_memory(device):
    x = torch.randn(4, 1, device=device)
    before = x.clone()
    compiled = torch.compile(
        lambda x, n: x.expand(-1, n) * 2, backend="fusewright", dynamic=True, fullgraph=True
    )
    compiled(x, 5)
    with pytest.raises((RuntimeError, MemoryError), match=r"allocate|memory"):
        compiled(x, 1 << 55)
    assert torch.equal(x, before)
    assert torch.equal(compiled(x, 6), before.expand(-1, 6) * 2)


def test_a_plan_that_fails_half_way_has_not_used_its_inputs_as_scratch():
    def fn(x, indices):
        return ((x * 2).cumsum(0) + 1).t().contiguous()[indices]

    x = torch.randint(9, (8, 8)).float()
    before, plan = x.clone(), plan_of(fn, x, torch.tensor([1]))
    with pytest.raises(IndexError, match="out of range"):
        plan(x, torch.tensor([8]))
    assert torch.equal(x, before)
    assert torch.equal(plan(x, torch.tensor([7]))[0], fn(before, torch.tensor([7])))
