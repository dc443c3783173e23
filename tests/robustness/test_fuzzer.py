"""A seeded run of the fuzzer, and proof that it notices a faulty compiler."""

import dataclasses
import functools
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from fusewright import ops
from fusewright.aten import cumprod
from fusewright.frontend.linear_loss import loop as loss_loop
from fusewright.fusion import reuse as memory
from fusewright.ops import combiners
from fusewright.runtime.flex import loop as flex_loop
from fuzz import described
from fuzz.generator import generate
from fuzz.jitter import Jitter, is_ill_conditioned
from fuzz.judge import judge
from fuzz.program import Feed, Kind, Program, Step
from fuzz.rehearsal import Unfit
from fuzz.sandbox import Sandbox
from fuzz.script import script_of
from fuzz.shrinking import shrink
from fuzz.verdicts import Outcome

ROOT = Path(__file__).parents[2]


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("target", "count"),
    [
        ("cpu", 30),
        pytest.param("cpu", 120, marks=pytest.mark.slow),
        pytest.param("cpu+described", 120, marks=pytest.mark.slow),
        pytest.param("host-sm90", 60, marks=pytest.mark.slow),
        pytest.param("cuda", 60, marks=pytest.mark.gpu),
    ],
)
def test_seeded_programs_agree_with_eager(target, count, tmp_path):
    done = python("-m", "fuzz", "--target", target, "--count", str(count), "--out", tmp_path)
    scripts = "\n".join(path.read_text() for path in tmp_path.iterdir())
    assert done.returncode == 0, done.stdout + done.stderr + scripts
    passed = int(done.stdout.partition(f"{count} programs on {target}: ")[2].split()[0])
    assert passed >= 0.9 * count, "too many programs were set aside"


@pytest.mark.slow
def test_a_campaign_ends_at_its_time_limit_and_gives_its_counts(tmp_path):
    done = python("-m", "fuzz", "--count", "1000000", "--seconds", "0.1", "--out", tmp_path)
    assert done.stdout.startswith("0 programs on cpu"), done.stdout + done.stderr
    assert "1 not finished: seeds [0]" in done.stdout
    assert done.returncode == 1, "a run in which nothing passed must not look clean"


def overwrite_what_is_still_read(monkeypatch):
    def can_overwrite(self, buffer, victim):
        return buffer in self._first_store and self._footprint(buffer) == self._footprint(victim)

    monkeypatch.setattr(memory._Planner, "_can_overwrite", can_overwrite)


def start_a_maximum_at_zero(monkeypatch):
    faulty = dataclasses.replace(combiners.MAX, identity=lambda _: (0,))
    monkeypatch.setitem(combiners.BY_NAME, "max", faulty)


def forget_the_step_of_a_slice(monkeypatch):
    def source(self, index, _):
        moves = zip(self.starts, index, self.steps, strict=True)
        return tuple(start + i * min(step, 1) for start, i, step in moves)

    monkeypatch.setattr(ops.Slice, "source", source)


def is_wrong(program):
    try:
        return judge(script_of(program), "cpu").outcome is Outcome.WRONG
    except Unfit:
        return False


@functools.cache
def quickest_first():
    static = [p for p in map(generate, range(250)) if not (p.dynamic or p.dynamo)]
    return sorted(static, key=lambda program: len(program.steps))


def first_wrong_program(word):
    """To save time, only programs that hold `word` are tried."""
    for program in quickest_first():
        if any(word in step.text for step in program.steps) and is_wrong(program):
            return program
    pytest.fail("the fault went unnoticed")


@pytest.mark.parametrize(
    ("plant", "word"),
    [
        (overwrite_what_is_still_read, "copy_("),
        (start_a_maximum_at_zero, "amax"),
        (forget_the_step_of_a_slice, "::2"),
    ],
)
def test_a_planted_fault_is_caught(plant, word, monkeypatch):
    with monkeypatch.context() as patch:
        plant(patch)
        program = first_wrong_program(word)
    assert judge(script_of(program), "cpu").outcome is Outcome.PASSED


def test_a_fault_in_our_gradient_of_cumprod_is_caught(monkeypatch):
    x = Step("v0", "torch.empty(N)", feed=Feed("whole", "dense", 0))
    program = Program((x, Step("v1", "v0.cumprod(1)")), ("v1",), ((3, 5),), backward=True)
    assert judge(script_of(program), "cpu").outcome is Outcome.PASSED
    monkeypatch.setattr(cumprod._CumulativeProduct, "backward", lambda _, grad: (grad, None))
    assert is_wrong(program)


def drop_the_gradient_of_earlier_chunks(monkeypatch):
    multiply = loss_loop._multiply_into
    monkeypatch.setattr(loss_loop, "_multiply_into", lambda *x, adds: multiply(*x, adds=False))


def drop_the_tiles_of_later_queries(monkeypatch):
    set_rows = flex_loop._Step.set_rows

    def set_first_rows(self, x, values):
        set_rows(self, x, values * (self.tile.queries.start == 0))

    monkeypatch.setattr(flex_loop._Step, "set_rows", set_first_rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "traits"),
    [
        (drop_the_gradient_of_earlier_chunks, ("losses", "backward")),
        (drop_the_tiles_of_later_queries, ("flex",)),
    ],
)
def test_a_fault_in_a_later_step_of_a_loop_is_caught(plant, traits, monkeypatch):
    with monkeypatch.context() as patch:
        plant(patch)
        program = next(filter(is_wrong, (generate(seed, traits) for seed in range(12))))
    assert judge(script_of(program), "cpu").outcome is Outcome.PASSED


def test_a_launch_that_a_described_gpu_would_refuse_is_caught(monkeypatch):
    x = Step("v0", "torch.empty(N)", feed=Feed("whole", "dense", 0))
    script = script_of(Program((x, Step("v1", "v0.t().contiguous()")), ("v1",), ((200, 264),)))
    load = described.Described.load

    def load_with_more_shared_memory(self, binary, function):
        # An A100 and an H100 have this much, and an A10 does not.
        needs = {"threads": 32, "cluster": 1, "scratch_bytes": 100 * 1024}
        return load(self, binary, SimpleNamespace(**needs))

    with monkeypatch.context() as patch:
        patch.setattr(described.Described, "load", load_with_more_shared_memory)
        verdict = judge(script, "cpu+described")
    assert verdict.outcome is Outcome.RAISED
    assert "sm_86" in verdict.detail and "102400 bytes of shared memory" in verdict.detail
    assert judge(script, "cpu+described").outcome is Outcome.PASSED


@pytest.mark.parametrize("source", [r"\.cumsum", r"\.arg(max|min)", r"\.sum", "argsort|topk"])
def test_computed_integers_become_indices(source):
    def is_drawn(program):
        computed = set()
        for step in program.steps:
            index = re.search(r"(?:embedding\(|\(\d, |\[|\[-1 - )(v\d+)\b(?!\.shape)", step.text)
            if index and index[1] in computed and not re.search("cat|stack", step.text):
                return True
            if re.search(source, step.text) or computed.intersection(step.operands):
                computed.add(step.name)
        return False

    assert any(map(is_drawn, quickest_first()))


def test_a_failure_shrinks_to_a_small_script_that_runs_alone(monkeypatch, tmp_path):
    forget_the_step_of_a_slice(monkeypatch)
    program = first_wrong_program("::2")
    small = shrink(program, is_wrong, 300)
    assert is_wrong(small)
    assert sum(not step.feed for step in small.live_steps(with_shapes=False)) <= 2
    script = {"__name__": "__main__"}
    with pytest.raises(AssertionError, match=r"not (close|equal)"):
        exec(script_of(small), script)
    monkeypatch.undo()
    exec(script_of(small), script)


def test_a_step_that_shapes_an_argument_stays():
    feed = Feed("whole", "dense", 0)
    steps = (Step("v0", "torch.empty(N[0])", feed=feed), Step("v1", "-v0", feed=feed))
    assert Program(steps, ("v1",), ((3,),)).live_steps(with_shapes=True) == steps


@pytest.mark.slow
def test_a_seed_always_gives_the_same_script():
    code = "from fuzz.generator import *; print([script_of(generate(s)) for s in range(20)])"
    assert python("-c", code).stdout.strip() == str([script_of(generate(s)) for s in range(20)])


@pytest.mark.parametrize(
    ("text", "kind", "backward"),
    [
        ("v1.argmax()", Kind.PLAIN, False),
        ("v1.floor()", Kind.JUMPS, False),
        ("v1.relu()", Kind.KINKS, True),
    ],
)
def test_no_jump_may_follow_a_rounded_value(text, kind, backward):
    def program(before):
        x = Step("v0", "torch.empty(N)", feed=Feed("whole", "dense", 0))
        steps = (x, Step("v1", before), Step("v2", text, kind))
        return Program(steps, ("v2",), ((40,),), backward=backward)

    assert text in script_of(program("v0 * 3"))
    with pytest.raises(Unfit, match="a jump after rounding"):
        script_of(program("v0 / 3"))


def test_only_an_error_that_other_roundings_reach_is_ill_conditioned():
    x = torch.tensor([1.0, 1e-8, -1.0])
    eager, reference = x.cumsum(0)[-1], x.double().sum()

    def is_excused(value):
        return is_ill_conditioned(x.sum, torch.tensor(value), eager, reference)

    assert is_excused(0.0)
    assert not is_excused(1e-5)


def test_an_infinity_whose_sign_is_a_rounding_may_be_nan():
    eager = torch.tensor([torch.inf, torch.inf])
    reference = torch.tensor([-torch.inf, torch.inf], dtype=torch.float64)

    def is_excused(*values):
        return is_ill_conditioned(eager.clone, torch.tensor(values), eager, reference)

    assert is_excused(torch.nan, torch.inf)
    assert not is_excused(torch.nan, torch.nan) and not is_excused(0.0, torch.inf)


def test_the_first_jitter_adds_float64_exactly():
    x = torch.tensor([1e17, 3.0, -1e17, 0.25], dtype=torch.float64)
    with Jitter(0):
        total, endless = x.sum(), (x / 0).abs().sum()
    assert (total, endless) == (3.25, torch.inf) and x.sum() != 3.25


def test_the_order_of_the_sum_in_a_float64_softmax_is_a_rounding():
    x = torch.tensor([2.0, 1.0, 8.0], dtype=torch.float64)

    def run():
        return x.log_softmax(0)[2:]

    assert is_ill_conditioned(run, run() + 2.2e-16, run(), run())
    assert not is_ill_conditioned(run, run() + 1e-14, run(), run())


@pytest.mark.parametrize("batch", [(), (2,)])
def test_jitter_reorders_the_sum_in_a_float64_product(batch):
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(2, *batch, 200, 200, dtype=torch.float64, generator=generator)
    with Jitter(1):
        rounded, exact = x @ y, x.round() @ y.round()
    assert torch.equal(exact, x.round() @ y.round()) and not torch.equal(rounded, x @ y)
    torch.testing.assert_close(rounded, x @ y, rtol=0, atol=1e-12)


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_jitter_moves_a_rounded_sum_a_little_and_an_exact_one_not_at_all(seed):
    x = torch.randn(50, 300, generator=torch.Generator().manual_seed(0))
    whole = (x * 4).round()
    with Jitter(seed):
        rounded, exact = x.sum(1), whole.sum(1)
    assert torch.equal(exact, whole.sum(1)) and not torch.equal(rounded, x.sum(1))
    torch.testing.assert_close(rounded, x.sum(1))


@pytest.mark.slow
def test_a_sandbox_outlives_a_crash_and_a_hang():
    sandbox = Sandbox(patience=120)
    try:
        first = sandbox.call(os.getpid)
        with pytest.raises(ChildProcessError, match="status -9"):
            sandbox.call(os.kill, first, signal.SIGKILL)
        sandbox.patience = 0.1
        with pytest.raises(TimeoutError):
            sandbox.call(time.sleep, 60)
        sandbox.patience = 120
        assert sandbox.call(os.getpid) != first
    finally:
        sandbox.close()
