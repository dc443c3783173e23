"""Runs many seeds side by side, and shrinks and saves the programs that fail."""

from __future__ import annotations

import itertools
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from fuzz.generator import generate
from fuzz.judge import judge
from fuzz.program import Program
from fuzz.rehearsal import Unfit
from fuzz.sandbox import Sandbox
from fuzz.script import script_of
from fuzz.shrinking import shrink
from fuzz.verdicts import TARGETS, Outcome, Verdict

MAX_SHRUNK_ALIKE = 3
"""Of failures that raise in one place. Wrong results have no place, so all of them are shrunk."""


@dataclass
class Campaign:
    target: str
    folder: Path
    shrink_seconds: float = 30
    verbose: bool = False
    patience: float = 120
    outcomes: Counter[Outcome] = field(default_factory=Counter)
    features: Counter[str] = field(default_factory=Counter)
    """Of the programs that passed."""
    failures: dict[tuple[Outcome, str], list[int]] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def run(self, first_seed: int, count: int | None, seconds: float, jobs: int) -> None:
        seeds, deadline = itertools.count(first_seed), time.monotonic() + seconds
        stopped = threading.Event()

        def work() -> None:
            sandbox = Sandbox(self.patience)
            try:
                while time.monotonic() < deadline and not stopped.is_set():
                    seed = next(seeds)
                    if count is not None and seed >= first_seed + count:
                        return
                    self._try(seed, sandbox, deadline)
            finally:
                sandbox.close()

        with ThreadPoolExecutor(jobs) as pool:
            try:
                for job in [pool.submit(work) for _ in range(jobs)]:
                    job.result()
            finally:
                stopped.set()

    def summary(self) -> str:
        counts = ", ".join(f"{self.outcomes[outcome]} {outcome.value}" for outcome in Outcome)
        features = ", ".join(f"{count} {name}" for name, count in sorted(self.features.items()))
        lines = [f"{self.outcomes.total()} programs on {self.target}: {counts}"]
        lines.append(f"among those that passed: {features}")
        for (outcome, place), seeds in self.failures.items():
            lines.append(f"{len(seeds)} {outcome.value} {place}".rstrip() + f": seeds {seeds[:10]}")
        return "\n".join(lines)

    def _try(self, seed: int, sandbox: Sandbox, deadline: float) -> None:
        try:
            program = sandbox.call(generate, seed)
            script = sandbox.call(script_of, program, TARGETS[self.target])
        except Exception as fault:  # Only eager has run, so the compiler is not to blame.
            print(f"seed {seed} could not be drawn: {fault!r}", flush=True)
            with self._lock:
                self.outcomes[Outcome.NOT_TRACED] += 1
            return
        verdict = self._judge(script, sandbox)
        with self._lock:
            self.outcomes[verdict.outcome] += 1
            if verdict.outcome is Outcome.PASSED:
                self.features.update(_features(program))
            if not verdict.outcome.is_failure:
                if self.verbose and verdict.outcome is not Outcome.PASSED:
                    print(
                        f"seed {seed} {verdict.outcome.value}: {verdict.detail[:160]!r}", flush=True
                    )
                return
            alike = self.failures.setdefault(verdict.signature, [])
            alike.append(seed)
            is_new = not verdict.place or len(alike) <= MAX_SHRUNK_ALIKE
        self._save(seed, script, verdict)

        def still_fails(candidate: Program) -> bool:
            try:
                text = sandbox.call(script_of, candidate, TARGETS[self.target])
            except (ChildProcessError, TimeoutError, Unfit):
                return False
            found = self._judge(text, sandbox)
            if found.signature == verdict.signature:
                self._save(seed, text, found)
            return found.signature == verdict.signature

        print(f"seed {seed} {verdict.outcome.value}: {verdict.detail[:200]}", flush=True)
        if is_new and verdict.outcome is not Outcome.TIMED_OUT:
            shrink(program, still_fails, min(self.shrink_seconds, deadline - time.monotonic()))

    def _judge(self, script: str, sandbox: Sandbox) -> Verdict:
        try:
            verdict = sandbox.call(judge, script, self.target)
        except ChildProcessError as crash:
            return Verdict(Outcome.CRASHED, str(crash))
        except TimeoutError as hang:
            return Verdict(Outcome.TIMED_OUT, str(hang))
        except Exception as fault:  # A GPU reports a kernel's fault at some later call.
            verdict = Verdict(Outcome.RAISED, f"{type(fault).__name__}: {fault}", "while comparing")
        if "CUDA" in verdict.detail:
            sandbox.close()  # Its context may be lost for good.
        return verdict

    def _save(self, seed: int, script: str, verdict: Verdict) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        path = self.folder / f"{self.target}-{seed}.py"
        notes = [f"Seed {seed} {verdict.outcome.value} {verdict.place}".rstrip(), verdict.detail]
        notes.append(
            f"To judge it again: python -m fuzz --target {self.target} --replay {path.name}"
        )
        header = "".join(f"# {line}\n" for line in "\n".join(notes).splitlines())
        path.write_text(header + script, encoding="utf-8")


def _features(program: Program) -> list[str]:
    has = {
        "dynamic": program.dynamic,
        "backward": program.backward,
        "through torch.compile": program.dynamo,
        "mutating": any(step.writes for step in program.steps),
    }
    return [name for name, present in has.items() if present]
