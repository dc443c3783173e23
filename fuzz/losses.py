"""The move of a linear layer with its cross-entropy, which is compiled to a loop over chunks."""

from __future__ import annotations

from collections.abc import Callable

from fuzz.draft import Draft
from fuzz.program import Kind
from fuzz.rehearsal import Unfit


def linear_loss(draft: Draft, x: str) -> str:
    """One step, since logits that have a name may get a second reader, and then stay whole."""
    rng = draft.rng
    x = draft.as_float(x if draft[x].ndim > 1 and draft[x].numel() else draft.pool[0])
    classes, dtype = rng.choice([2, 50, 64, 203, 1001]), draft[x].dtype
    if draft.values == "special":
        raise Unfit("a NaN in an ignored row reaches the loss in some right orders of work")
    weight = draft.argument(f"[{classes}, {x}.shape[-1]]", dtype)
    bias = draft.argument(f"[{classes}]", dtype) if rng.random() < 0.4 else None
    logits = f"F.linear({x} / 32, {weight}, {bias})"
    if rng.random() < 0.3:
        logits = f"({x} / 32 @ {weight}.t()" + (f" + {bias})" if bias else ")")
    for _ in range(rng.randrange(3)):
        logits = rng.choice(["{}.float()", "({} * 0.5)", "(({} / 4).tanh() * 4)"]).format(logits)
    labels = draft.indices(f"{x}.shape[:-1]", str(classes))
    if rng.random() < 0.4:
        logits, labels = f"{logits}[..., :-1, :]", f"{labels}[..., 1:]"
    options = (
        f"ignore_index={rng.choice([-100, 0, 1])}, reduction={rng.choice(['mean', 'sum'])!r}, "
        f"label_smoothing={rng.choice([0, 0, 0.125])}"
    )
    text = f"F.cross_entropy({logits}.reshape(-1, {classes}), {labels}.flatten(), {options})"
    return draft.add(text, Kind.ROUNDS)


WEIGHTS: dict[Callable[[Draft, str], str], float] = {linear_loss: 40}
"""Beside the other moves, in the programs that start from tokens."""
