"""The moves on many rows of 16-bit floats: products and attention whose sizes suit tiles."""

from __future__ import annotations

from collections.abc import Callable

import torch

from fuzz.draft import Draft
from fuzz.products import batched_over, gate_over
from fuzz.program import Kind
from fuzz.rehearsal import Unfit

COLUMNS = (48, 64, 80, 128, 144, 208, 272)


def _rows(draft: Draft, x: str) -> str:
    x = x if draft[x].ndim > 1 and min(draft[x].shape[-2:]) >= 32 else draft.pool[0]
    if draft[x].dtype.is_floating_point and draft[x].dtype.itemsize == 2:
        return x
    return draft.add(f"{x}.to({draft.rng.choice([torch.bfloat16, torch.float16])})", Kind.ROUNDS)


def _weight(draft: Draft, x: str, columns: int) -> str:
    """`[columns, depth]`, mostly aligned, and lying either way."""
    layout, depth = draft.rng.choice(["dense"] * 5 + [None]), f"{x}.shape[-1]"
    if draft.rng.random() < 0.6:
        return draft.argument(f"[{columns}, {depth}]", draft[x].dtype, layout=layout)
    return draft.argument(f"[{depth}, {columns}]", draft[x].dtype, layout=layout) + ".t()"


def linear(draft: Draft, x: str) -> str:
    x, columns = _rows(draft, x), draft.rng.choice(COLUMNS)
    bias = draft.argument(f"[{columns}]", draft[x].dtype) if draft.rng.random() < 0.4 else None
    return draft.add(f"F.linear({x}, {_weight(draft, x, columns)}, {bias})", Kind.SUMS)


def residual(draft: Draft, x: str) -> str:
    x = linear(draft, x)
    return draft.add(f"{x} + {draft.partner(x)}", Kind.ROUNDS)


def gate(draft: Draft, x: str) -> str:
    return gate_over(draft, _rows(draft, x), COLUMNS, _weight)


def gate_halves(draft: Draft, x: str) -> str:
    x = linear(draft, x)
    return draft.add(f"{x}.chunk(2, -1)[0].relu() * {x}.chunk(2, -1)[1]", Kind.KINKS)


def batched(draft: Draft, x: str) -> str:
    return batched_over(draft, _rows(draft, x), COLUMNS)


def gathered(draft: Draft, x: str) -> str:
    x = _rows(draft, x)
    rows = draft.indices(f"[{draft.rng.choice([40, 150])}]", f"{x}.shape[-2]")
    x = draft.add(f"{x}.index_select(-2, {rows})")
    if draft.rng.random() < 0.5:
        x = draft.add(f"{x}.masked_fill({rows}[:, None] % 3 == 0, {draft.rng.choice([0, 0, 1])})")
    return residual(draft, x)


def attend(draft: Draft, x: str) -> str:
    """Enough queries and keys for tiles, under a mask that leaves some empty and some full."""
    rng, x = draft.rng, _rows(draft, x)
    if draft.values == "special" or draft[x].shape[-1] > 256:
        raise Unfit("what a masked NaN does is each kernel's own choice, and heads are narrow")
    copies, keys = 520 // draft[x].shape[:-1].numel() + 1, rng.choice([512, 555, 640])
    q = draft.add(
        f"{x}.reshape(1, 1, -1, {x}.shape[-1]).repeat(1, 1, {copies}, 1) / 8", Kind.ROUNDS
    )
    k, v = (draft.argument(f"[1, 1, {keys}, {x}.shape[-1]]", draft[x].dtype) for _ in range(2))
    key, query = (f"torch.arange({n}, device={x}.device)" for n in (keys, f"{q}.shape[2]"))
    length = draft.indices("[1]", str(keys))
    mask = f"({key} <= {length}) & ({key} <= {query}[:, None] + {rng.choice([0, 100, 1000])})"
    return draft.add(f"F.scaled_dot_product_attention({q}, {k}, {v}, {mask})", Kind.ROUNDS)


WEIGHTS: dict[Callable[[Draft, str], str], float] = {
    linear: 30,
    residual: 20,
    gate: 12,
    gate_halves: 12,
    batched: 10,
    gathered: 10,
    attend: 8,
}
"""Beside the other moves, in the programs that start from many rows."""
