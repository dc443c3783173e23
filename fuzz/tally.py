"""The counts of a campaign."""

from __future__ import annotations

from collections import Counter, defaultdict

from fuzz.program import Program
from fuzz.verdicts import Outcome, Verdict


class Tally:
    def __init__(self, target: str) -> None:
        self.target = target
        self.outcomes: Counter[Outcome] = Counter()
        self.features: Counter[str] = Counter()
        """Of the programs that passed."""
        self.failures: defaultdict[tuple[Outcome, str], list[int]] = defaultdict(list)
        """The seeds, by signature."""
        self.unfinished: set[int] = set()
        """The seeds that were started and have no verdict."""

    def add(self, seed: int, program: Program, verdict: Verdict) -> None:
        self.unfinished.discard(seed)
        self.outcomes[verdict.outcome] += 1
        if verdict.outcome is Outcome.PASSED:
            self.features.update(_features(program))
        elif verdict.outcome.is_failure:
            self.failures[verdict.signature].append(seed)

    def headline(self) -> str:
        counts = ", ".join(f"{self.outcomes[outcome]} {outcome.value}" for outcome in Outcome)
        return f"{self.outcomes.total()} programs on {self.target}: {counts}"

    def summary(self) -> str:
        features = ", ".join(f"{count} {name}" for name, count in sorted(self.features.items()))
        lines = [self.headline(), f"among those that passed: {features}"]
        for (outcome, place), seeds in self.failures.items():
            lines.append(f"{len(seeds)} {outcome.value} {place}".rstrip() + f": seeds {seeds[:10]}")
        if self.unfinished:
            lines.append(f"{len(self.unfinished)} not finished: seeds {sorted(self.unfinished)}")
        return "\n".join(lines)


def _features(program: Program) -> list[str]:
    has = {
        "dynamic": program.dynamic,
        "backward": program.backward,
        "through torch.compile": program.dynamo,
        "mutating": any(step.writes for step in program.steps),
    }
    return [name for name, present in has.items() if present]
