"""The moves on a few rows: products, with the work that fuses into them, and attention."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fuzz.draft import Draft
from fuzz.program import Kind
from fuzz.rehearsal import Unfit

COLUMNS = (16, 31, 48, 64, 100, 130, 257, 512)


def _rows(draft: Draft, x: str) -> str:
    return draft.as_float(x if draft[x].ndim and draft[x].shape[-1] >= 16 else draft.pool[0])


def _weight(draft: Draft, x: str, columns: int) -> str:
    """`[columns, depth]`, as it is stored, transposed, or dequantised."""
    rng, depth, dtype = draft.rng, f"{x}.shape[-1]", draft[x].dtype
    kind = rng.choice(["plain", "plain", "transposed", "bytes", "nibbles"])
    if kind == "plain":
        return draft.argument(f"[{columns}, {depth}]", dtype)
    if kind == "transposed":
        return f"{draft.argument(f'[{depth}, {columns}]', dtype)}.t()"
    scale = draft.argument(f"[{columns}, 1]", dtype, finite=True)
    if kind == "bytes" or draft[x].shape[-1] % 2:
        codes = draft.indices(f"[{columns}, {depth}]", "256") + ".to(torch.int8)"
    else:
        packed = draft.indices(f"[{columns}, {depth} // 2]", "256") + ".to(torch.uint8)"
        codes = f"torch.stack([{packed} & 15, {packed} >> 4], -1).flatten(1)"
    return f"(({codes}.to({dtype}) - {rng.choice([0, 8])}) * {scale} / 16)"


def linear(draft: Draft, x: str) -> str:
    x, columns = _rows(draft, x), draft.rng.choice(COLUMNS)
    bias = draft.argument(f"[{columns}]", draft[x].dtype) if draft.rng.random() < 0.3 else None
    return draft.add(f"F.linear({x}, {_weight(draft, x, columns)}, {bias})", Kind.SUMS)


def gate(draft: Draft, x: str) -> str:
    return gate_over(draft, _rows(draft, x), COLUMNS, _weight)


def gate_over(
    draft: Draft, x: str, widths: Sequence[int], weight: Callable[[Draft, str, int], str]
) -> str:
    columns = draft.rng.choice(widths)
    weights = (weight(draft, x, columns) for _ in range(2))
    first, second = (draft.add(f"F.linear({x}, {w})", Kind.SUMS) for w in weights)
    return draft.add(f"{first}.relu() * {second}", Kind.KINKS)


def batched(draft: Draft, x: str) -> str:
    return batched_over(draft, _rows(draft, x), COLUMNS)


def batched_over(draft: Draft, x: str, widths: Sequence[int]) -> str:
    shape = f"[*{x}.shape[:-2], {x}.shape[-1], {draft.rng.choice(widths)}]"
    return draft.add(f"{x} @ {draft.argument(shape, draft[x].dtype)}", Kind.SUMS)


def normalise(draft: Draft, x: str) -> str:
    x = _rows(draft, x)
    function = draft.rng.choice(["rms_norm", "layer_norm"])
    normalised = draft.add(f"F.{function}({x}, {x}.shape[-1:], eps=1e-2)", Kind.ROUNDS)
    return linear(draft, normalised)


def rotate(draft: Draft, x: str) -> str:
    x = linear(draft, x)
    if draft[x].shape[-1] % 2:
        return x
    halves = f"torch.cat([-{x}.chunk(2, -1)[1], {x}.chunk(2, -1)[0]], -1)"
    pairs = f"torch.stack([-{x}[..., 1::2], {x}[..., ::2]], -1).flatten(-2)"
    return draft.add(f"{x} * 2 + {draft.rng.choice([halves, pairs])}", Kind.ROUNDS)


def attend(draft: Draft, x: str) -> str:
    rng, x = draft.rng, _rows(draft, x)
    if draft.values == "special" or draft[x].ndim < 2 or draft[x].shape[-1] > 256:
        raise Unfit("what a masked NaN does is each kernel's own choice, and heads are narrow")
    q, keys = (
        f"{x}.reshape(1, -1, *{x}.shape[-2:]).repeat(1, 2, 1, 1) / 8",
        rng.choice([3, 40, 77, 600]),
    )
    shape = f"[1, {x}.shape[:-2].numel(), {keys}, {x}.shape[-1]]"
    k, v = (draft.argument(shape, draft[x].dtype) + ".repeat_interleave(2, 1)" for _ in range(2))
    seen = draft.indices(f"[{x}.shape[-2], {keys}]", "3")
    mask = f"({seen} > 0) | (torch.arange({keys}, device={x}.device) == 0)"
    options = rng.choice(["None", "is_causal=True", mask])
    return draft.add(f"F.scaled_dot_product_attention({q}, {k}, {v}, {options})", Kind.ROUNDS)


WEIGHTS: dict[Callable[[Draft, str], str], float] = {
    linear: 40,
    gate: 12,
    batched: 12,
    normalise: 15,
    rotate: 10,
    attend: 20,
}
"""Beside the other moves, in the programs that start from a few rows."""
