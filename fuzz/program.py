"""A random program as data. Its steps name sizes and never spell them, so it fits many shapes."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto

NAME = re.compile(r"\bv\d+\b")
_READ = re.compile(r"\bv\d+\b(?!\.shape|\.dtype|\.device)")


class Kind(Enum):
    """How a step treats rounding, which decides what may come before and after it."""

    PLAIN = auto()
    """Moves elements, or rounds once."""
    SUMS = auto()
    """Adds in an order of its own choosing, in 32 bits or more."""
    ACCUMULATES = auto()
    """As `SUMS`, but eager may round each partial sum to the tensor's own dtype."""
    ROUNDS = auto()
    """Two right implementations may differ in the last bits."""
    KINKS = auto()
    """Continuous, with a gradient that is not."""
    JUMPS = auto()


@dataclass(frozen=True)
class Feed:
    """Makes a step an argument. The step's text then gives only its shape and dtype."""

    values: str
    layout: str
    seed: int
    bound: str = "0"
    """For indices, the size of the dim that they index."""

    @property
    def is_data(self) -> bool:
        """Whether any values would do, unlike indices and divisors."""
        return self.values in ("whole", "normal", "special")


@dataclass(frozen=True)
class Step:
    name: str
    text: str
    kind: Kind = Kind.PLAIN
    feed: Feed | None = None

    @property
    def writes(self) -> bool:
        """Whether it calls an in-place method of its first operand."""
        return re.search(r"\w_\(", self.text) is not None

    @property
    def operands(self) -> list[str]:
        """The values whose elements it reads."""
        return [] if self.feed else list(dict.fromkeys(_READ.findall(self.text)))


@dataclass(frozen=True)
class Program:
    steps: tuple[Step, ...]
    outputs: tuple[str, ...]
    calls: tuple[tuple[int, ...], ...]
    """For each call, the sizes that steps know as `N`."""
    dynamic: bool = False
    backward: bool = False
    dynamo: bool = False
    """Whether it goes through `torch.compile`, and not straight from `make_fx`."""

    def live_steps(self, *, with_shapes: bool) -> tuple[Step, ...]:
        """Those that the results need. `with_shapes` adds those that only shape an argument."""
        needed = set(self.outputs)
        for step in reversed(self.steps):
            if step.name in needed or (step.writes and not step.feed):
                needed.add(step.name)
                if with_shapes or not step.feed:
                    needed.update(NAME.findall(step.text))
                    needed.update(NAME.findall(step.feed.bound) if step.feed else ())
        return tuple(step for step in self.steps if step.name in needed)


def listed(items: Iterable[object]) -> str:
    """Source for a list."""
    return f"[{', '.join(map(str, items))}]"
