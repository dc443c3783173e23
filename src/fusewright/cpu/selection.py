"""Instruction selection: replaces gathers and scatters by whole runs and shuffles, where it can.

A schedule asks for a transposed tile by vectorising one axis and unrolling another. The copies of
an access that runs along the unrolled axis then share their offsets, at consecutive
displacements.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from fusewright.cpu.offsets import Definitions
from fusewright.loops.form import (
    Block,
    Instruction,
    LoopFunction,
    Read,
    Transposed,
    Write,
    replace_instructions,
)

FEWEST_COLUMNS = 5
"""Narrower tiles lie so densely that strided accesses serve them better, if they have gaps."""


def select_instructions(function: LoopFunction, definitions: Definitions) -> LoopFunction:
    def covered(instruction: Instruction) -> Instruction:
        if isinstance(instruction, Read | Write):
            step = definitions.lane_step(instruction.address.offset)
            if step and abs(step) < FEWEST_COLUMNS:
                return replace(instruction, address=replace(instruction.address, is_covered=True))
        return instruction

    def select(block: Block) -> list[Instruction]:
        tiles = _find_tiles(block, definitions)
        chosen = (tiles[n] if n in tiles else covered(x) for n, x in enumerate(block.instructions))
        return [instruction for instruction in chosen if instruction is not None]

    replace_instructions(function.body, select)
    return function


def _find_tiles(block: Block, definitions: Definitions) -> dict[int, Transposed | None]:
    """By position in `block`: the tile to emit there, or None for an access that one covers.

    Reads move up to the first of them and writes down to the last. That is safe even in place,
    where an element is only ever read before it is written.
    """
    groups: dict[object, list[tuple[int, Read | Write]]] = defaultdict(list)
    for position, access in enumerate(block.instructions):
        if isinstance(access, Read) or (isinstance(access, Write) and not access.merge):
            address = access.address
            if address.offset.lanes > 1 and _is_regular(access, definitions):
                rows = frozenset(x for x in definitions.conditions(address.mask) if x.lanes > 1)
                groups[type(access), address.buffer, address.offset, rows].append(
                    (position, access)
                )
    found: dict[int, Transposed | None] = {}
    for group in groups.values():
        for run in _runs(group):
            positions, columns = zip(*run, strict=True)
            is_wide = len(run) >= min(FEWEST_COLUMNS, columns[0].address.lanes)
            if not (is_wide or _fills_its_rows(columns, definitions)):
                continue
            conditions = [list(definitions.conditions(x.address.mask)) for x in columns]
            found |= dict.fromkeys(positions)
            found[(min if isinstance(columns[0], Read) else max)(positions)] = Transposed(
                columns,
                tuple(x for x in conditions[0] if x.lanes > 1),
                tuple(tuple(x for x in own if x.lanes == 1) for own in conditions),
            )
    return found


def _is_regular(access: Read | Write, definitions: Definitions) -> bool:
    offset, mask = access.address.offset, access.address.mask
    return definitions.is_affine(offset) and (mask is None or definitions.is_index(mask))


def _fills_its_rows(columns: Sequence[Read | Write], definitions: Definitions) -> bool:
    """Whether these writes leave no gaps, so that they need none of the slow masked stores."""
    is_whole = all(isinstance(x, Write) and x.address.mask is None for x in columns)
    return is_whole and definitions.lane_step(columns[0].address.offset) == len(columns) > 1


def _runs(group: list[tuple[int, Read | Write]]) -> list[list[tuple[int, Read | Write]]]:
    runs: list[list[tuple[int, Read | Write]]] = []
    following = None
    for member in sorted(group, key=lambda member: member[1].address.displacement):
        address = member[1].address
        if address.displacement != following or len(runs[-1]) == address.lanes:
            runs.append([])
        runs[-1].append(member)
        following = address.displacement + 1
    return runs
