"""The moves of FlexAttention, with score functions and masks that read other values."""

from __future__ import annotations

from collections.abc import Callable

from fuzz.draft import Draft
from fuzz.program import Kind
from fuzz.rehearsal import Unfit


def flex(draft: Draft, x: str) -> str:
    rng = draft.rng
    x = draft.as_float(x if draft[x].ndim > 1 and draft[x].numel() else draft.pool[0])
    if draft.values == "special" or draft[x].shape[-1] > 256:
        raise Unfit("what a masked NaN does is each kernel's own choice, and heads are narrow")
    if any("flex(" in step.text for step in draft.steps):
        raise Unfit("tracing several, with their block masks, can take minutes")
    batch, group = rng.choice([1, 1, 2]), rng.choice([1, 1, 2, 3])
    heads = f"{x}.reshape(1, -1, *{x}.shape[-2:])"
    q = draft.add(f"{heads}.repeat({batch}, {group}, 1, 1) / 16", Kind.ROUNDS)
    keys = rng.choice([f"{q}.shape[2]", f"{q}.shape[2]", 1, 7, 100, 128, 300])
    shape = f"{rng.choice([1, batch])}, {q}.shape[1] // {group}, {keys}"
    widths = f"{q}.shape[3]", rng.choice([f"{q}.shape[3]", f"{q}.shape[3]", 8, 32])
    k, v = (draft.argument(f"[{shape}, {width}]", draft[q].dtype) for width in widths)
    score, mask = rng.choice(_SCORES)(draft, q, k), rng.choice(_MASKS)(draft, q, k)
    block = rng.choice([128, 128, 16, (64, 32)])
    functions = f"lambda s, b, h, i, j: {score}, lambda b, h, i, j: {mask}"
    return draft.add(f"flex({q}, {k}, {v}, {functions}, {block})", Kind.ROUNDS)


def _learned(draft: Draft, q: str, k: str) -> str:
    """A bias that is looked up, and that has a gradient if the program has."""
    shape, index = draft.rng.choice(
        [
            (f"{q}.shape[1]", "h"),
            (f"{k}.shape[2]", "j"),
            (f"{q}.shape[0], {q}.shape[2]", "b, i"),
            (f"{q}.shape[2], {k}.shape[2]", "i, j"),
            (f"{q}.shape[2] + {k}.shape[2]", "i + j"),
            (f"{q}.shape[1], 5", "h, (i - j).clamp(0, 4)"),
        ]
    )
    table = draft.argument(f"[{shape}]", draft[q].dtype)
    return f"s {draft.rng.choice('+*')} {table}[{index}] / 4"


def _window(draft: Draft, q: str, k: str) -> str:
    """One that ends before the query leaves the first rows with no key."""
    start, width = draft.rng.choice([-20, 0, 0, 1, 40]), draft.rng.choice([1, 24, 130, 1000])
    return f"(i - j >= {start}) & (i - j < {start + width})"


def _documents(draft: Draft, q: str, k: str) -> str:
    cuts = draft.indices(f"[{q}.shape[0], {q}.shape[2] + {k}.shape[2]]", "40")
    document = draft.add(f"({cuts} == 0).cumsum(1)")
    return f"{document}[b, i] == {document}[b, j]"


def _prefix(draft: Draft, q: str, k: str) -> str:
    return f"(j <= i) | (j < {draft.indices(f'[{q}.shape[1]]', f'{k}.shape[2]')}[h])"


_SCORES: list[Callable[[Draft, str, str], str]] = [
    lambda *_: "s",
    lambda *_: "torch.tanh(s / 3) * 3",
    lambda *_: "s + (j - i) / (16 << (h + b) % 3)",
    lambda *_: "torch.where((i + j) % 3 == 0, -torch.inf, s)",
    _learned,
    _learned,
]
_MASKS: list[Callable[[Draft, str, str], str]] = [
    lambda *_: "j >= 0",
    lambda *_: "(j // 16 + h) % 3 == 0",
    _window,
    _window,
    _documents,
    _prefix,
]

WEIGHTS: dict[Callable[[Draft, str], str], float] = {flex: 40}
"""Beside the other moves, in the programs that start from queries."""
