"""Runs many seeds side by side, and shrinks and saves the programs that fail."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fuzz.generator import generate
from fuzz.judge import is_usable, judge
from fuzz.program import Program
from fuzz.rehearsal import Unfit
from fuzz.sandbox import Sandbox, Stopped
from fuzz.script import script_of
from fuzz.shrinking import shrink
from fuzz.tally import Tally
from fuzz.verdicts import TARGETS, Outcome, Verdict

PATIENCE_SECONDS = 120
PROGRESS_EVERY = 100
MAX_SHRUNK_ALIKE = 3
"""Of failures that raise in one place. Wrong results have no place, so all of them are shrunk."""


class Campaign:
    def __init__(self, target: str, folder: Path, shrink_seconds: float, verbose: bool) -> None:
        self.tally = Tally(target)
        self._target = target
        self._device = TARGETS[target]
        self._folder = folder
        self._shrink_seconds = shrink_seconds
        self._verbose = verbose
        self._lock = threading.Lock()
        self._stopped = threading.Event()

    def run(
        self, first_seed: int, count: int | None, jobs: int, always: Collection[str] = ()
    ) -> None:
        """With no `count`, until it is stopped. Every program has the traits in `always`."""
        seeds = itertools.islice(itertools.count(first_seed), count)
        with ThreadPoolExecutor(jobs) as pool:
            for job in [pool.submit(self._work, seeds, always) for _ in range(jobs)]:
                job.result()

    def stop(self) -> None:
        """Programs that are still running are dropped, and the summary names their seeds."""
        self._stopped.set()

    def _work(self, seeds: Iterator[int], always: Collection[str]) -> None:
        sandbox = Sandbox(PATIENCE_SECONDS, self._stopped)
        try:
            with contextlib.suppress(Stopped), contextlib.closing(sandbox):
                for seed in seeds:
                    self._try(seed, always, sandbox)
        except Exception:
            self.stop()
            raise

    def _try(self, seed: int, always: Collection[str], sandbox: Sandbox) -> None:
        with self._lock:
            self.tally.unfinished.add(seed)
        try:
            program = sandbox.call(generate, seed, always)
            script = sandbox.call(script_of, program, self._device)
        except (ChildProcessError, TimeoutError) as fault:  # Only eager has run.
            print(f"seed {seed} could not be drawn: {fault}", flush=True)
            return
        verdict = self._judge(script, sandbox)
        with self._lock:
            self.tally.add(seed, program, verdict)
            self._report(seed, verdict)
            alike = len(self.tally.failures.get(verdict.signature, ()))
        if not verdict.outcome.is_failure:
            return
        self._save(seed, script, verdict)
        is_new = not verdict.place or alike <= MAX_SHRUNK_ALIKE
        if is_new and verdict.outcome is not Outcome.TIMED_OUT:
            fails = functools.partial(self._fails_alike, seed, verdict, sandbox)
            shrink(program, fails, self._shrink_seconds)

    def _report(self, seed: int, verdict: Verdict) -> None:
        if verdict.outcome.is_failure or (self._verbose and verdict.outcome is not Outcome.PASSED):
            print(f"seed {seed} {verdict.outcome.value}: {verdict.detail[:200]!r}", flush=True)
        if self.tally.outcomes.total() % PROGRESS_EVERY == 0:
            print(f"so far, {self.tally.headline()}", flush=True)

    def _fails_alike(self, seed: int, first: Verdict, sandbox: Sandbox, program: Program) -> bool:
        """If it does, its script replaces the saved one."""
        try:
            script = sandbox.call(script_of, program, self._device)
        except (ChildProcessError, TimeoutError, Unfit):
            return False
        verdict = self._judge(script, sandbox)
        if verdict.signature != first.signature:
            return False
        self._save(seed, script, verdict)
        return True

    def _judge(self, script: str, sandbox: Sandbox) -> Verdict:
        try:
            verdict = sandbox.call(judge, script, self._target)
            if verdict.outcome is not Outcome.PASSED and not sandbox.call(is_usable, self._device):
                sandbox.close()
        except ChildProcessError as crash:
            return Verdict(Outcome.CRASHED, str(crash))
        except TimeoutError as hang:
            return Verdict(Outcome.TIMED_OUT, str(hang))
        return verdict

    def _save(self, seed: int, script: str, verdict: Verdict) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        path = self._folder / f"{self._target}-{seed}.py"
        notes = [
            f"Seed {seed} {verdict.outcome.value} {verdict.place}".rstrip(),
            *verdict.detail.splitlines(),
            f"To judge it again: python -m fuzz --target {self._target} --replay {path.name}",
        ]
        path.write_text("".join(f"# {line}\n" for line in notes) + script, encoding="utf-8")
