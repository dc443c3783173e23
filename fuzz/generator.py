"""Draws the program of a seed."""

from __future__ import annotations

import contextlib
import math
import random
from collections.abc import Callable, Collection
from dataclasses import replace

from fuzz import attention, images, losses, moves, products, tiles
from fuzz.arguments import CHANNELS_LAST
from fuzz.draft import Draft
from fuzz.program import Program
from fuzz.rehearsal import Unfit
from fuzz.script import script_of

TRAITS = {
    "backward": 0.2,
    "dynamic": 0.2,
    "dynamo": 0.1,
    "images": 0.15,
    "products": 0.1,
    "tiles": 0.08,
    "flex": 0.015,
    "losses": 0.015,
}
"""The share of programs that have each."""
NEED_DYNAMO = ("flex", "losses")
"""The families whose ops only `torch.compile` finds."""


def generate(seed: int, always: Collection[str] = ()) -> Program:
    rng = random.Random(seed)
    # Streams of their own decide these, since such programs share few other draws with the rest.
    drawn = [x for x in FAMILIES if random.Random(f"{x} {seed}").random() < TRAITS[x]]
    family = next((x for x in (*always, *drawn) if x in FAMILIES), None)
    while True:
        with contextlib.suppress(Unfit):
            return _draw(rng, always, family)


def _draw(rng: random.Random, always: Collection[str], family: str | None) -> Program:
    def has(trait: str) -> bool:
        return rng.random() < TRAITS[trait] or trait in always

    sizes, backward = (FAMILIES[family][0] if family else _sizes)(rng), has("backward")
    draft = Draft(rng, sizes, backward=backward)
    draft.argument("N", layout=CHANNELS_LAST if family == "images" and rng.random() < 0.4 else None)
    # A program that leaves out many moves combines the others more often.
    chosen = [move for move in moves.WEIGHTS if rng.random() < 0.6] or [moves.binary]
    weights = [1e-9 if backward and m is moves.mutate else moves.WEIGHTS[m] for m in chosen]
    if family:
        own = FAMILIES[family][1]
        chosen, weights = [*chosen, *own], [*weights, *own.values()]
    for move in rng.choices(chosen, weights, k=rng.randint(2, 7 if backward or family else 16)):
        with contextlib.suppress(Unfit):
            move(draft, draft.pick())
    read = {name for step in draft.steps for name in step.operands}
    computed = [step for step in draft.steps if not step.feed]
    outputs = [
        step.name
        for step in computed
        if rng.random() < 0.1 or (step.name not in read and not step.writes)
    ]
    if not computed or (backward and any(step.writes for step in computed)):
        raise Unfit("nothing to compare")
    dynamic, dynamo = has("dynamic"), has("dynamo") or family in NEED_DYNAMO
    program = Program(tuple(draft.steps), tuple(outputs), (sizes,), dynamic, backward, dynamo)
    for _ in range(4 * dynamic):
        twice = replace(program, calls=(sizes, _other_sizes(rng, sizes)))
        with contextlib.suppress(Unfit):
            script_of(twice)
            return twice
    return program


def _sizes(rng: random.Random) -> tuple[int, ...]:
    """Each family but the first two is what some scheduler is there for."""

    def near(low: int, high: int) -> int:
        size = round(math.exp(rng.uniform(math.log(low), math.log(high))))
        return size + -size % rng.choice([1, 1, 2, 8, 32])

    families: dict[str, Callable[[], list[int]]] = {
        "tiny": lambda: rng.choices([1, 2, 2, 3, 3, 4, 4, 5, 6, 8], k=rng.randint(1, 4)),
        "medium": lambda: [near(2, 70), near(2, 70), *[near(1, 8)] * rng.randint(0, 1)],
        "square": lambda: [near(2, 160)] * 2,
        "empty": lambda: [0, *rng.choices([0, 1, 3, 40], k=rng.randint(0, 2))],
        "rows": lambda: [near(1, 40), near(128, 5000)],
        "short rows": lambda: [near(600, 6000), rng.randint(2, 40)],
        "long rows": lambda: [rng.randint(1, 4), near(8000, 140_000)],
        "tiles": lambda: [near(130, 300), near(130, 300)],
        "columns": lambda: [near(300, 1400), near(64, 720)],
    }
    (family,) = rng.choices(list(families.values()), [24, 20, 6, 3, 14, 7, 5, 8, 2])
    sizes = family()
    if len(sizes) == 2 and math.prod(sizes) < 50_000 and rng.random() < 0.3:
        sizes.insert(rng.randrange(3), rng.randint(1, 3))
    if rng.random() < 0.3:
        rng.shuffle(sizes)
    return tuple(sizes)


def _image_sizes(rng: random.Random) -> tuple[int, ...]:
    rank = rng.choice([1, 2, 2, 2, 3])
    sides = [rng.randint(1, [150, 36, 10][rank - 1]) for _ in range(rank)]
    return rng.randint(1, 3), rng.choice([1, 2, 3, 4, 6, 8, 16, 18, 32]), *sides


def _row_sizes(rng: random.Random) -> tuple[int, ...]:
    depth = rng.choice([32, 64, 64, 72, 128, 255, 256, 300, 1024, 2050, 9000])
    return *rng.choice([(), (), (2,), (3,)]), rng.choice([1, 1, 2, 3, 5, 8, 9, 16, 30]), depth


def _tile_sizes(rng: random.Random) -> tuple[int, ...]:
    rows = rng.choice([33, 40, 64, 100, 128, 136, 200, 264])
    return *rng.choice([(), (), (2,)]), rows, rng.choice([32, 64, 72, 128, 200])


FAMILIES = {
    "images": (_image_sizes, images.WEIGHTS),
    "products": (_row_sizes, products.WEIGHTS),
    "tiles": (_tile_sizes, tiles.WEIGHTS),
    "flex": (_tile_sizes, attention.WEIGHTS),
    "losses": (_tile_sizes, losses.WEIGHTS),
}
"""For each kind of program with moves of its own: how its sizes are drawn, and those moves."""


def _other_sizes(rng: random.Random, sizes: tuple[int, ...]) -> tuple[int, ...]:
    """Equal sizes stay equal, and 0 and 1 stay, since tracing takes those for granted."""
    changed = {
        n: rng.choice([n + 1, n + 8, 2 * n, 3 * n, max(n // 2, 2), 2])
        for n in sorted(sizes)
        if n > 1
    }
    return tuple(changed.get(n, n) for n in sizes)
