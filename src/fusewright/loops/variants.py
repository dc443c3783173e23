"""From a kernel and a size class to the launches that run it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest

import torch

from fusewright.errors import ScheduleError
from fusewright.ir.scalar import Buffer
from fusewright.ir.symbolic import Int, total
from fusewright.kernel.attention import is_attention
from fusewright.kernel.form import Kernel, Part
from fusewright.kernel.sizes import SizeClass
from fusewright.loops.attention.launches import prepare_attention
from fusewright.loops.attention.schedule import AttentionSchedule
from fusewright.loops.builder import InstructionBuilder
from fusewright.loops.effort import effort_of_block
from fusewright.loops.form import (
    UNLABELLED,
    Label,
    LaunchConfig,
    LoopFunction,
    Operand,
    tensor_maps,
)
from fusewright.loops.fragments import FragmentWriter
from fusewright.loops.generator import Generator
from fusewright.loops.indices import Indices
from fusewright.loops.tiles.block import write_tiles
from fusewright.loops.writer import NestWriter
from fusewright.schedule.builder import Schedule
from fusewright.schedule.nest import LoopNest
from fusewright.schedule.partials import Allocate, separate_partials
from fusewright.schedule.realigning import separate_tables
from fusewright.schedule.scatters import separate_repeated_scatters
from fusewright.schedule.specialize import index_dtype, specialize
from fusewright.schedule.split_reductions import has_short_runs, split_reductions


@dataclass(frozen=True)
class Section:
    """Work that takes a range of the blocks of a launch."""

    schedule: Schedule
    nests: tuple[LoopNest, ...]
    """The schedule's own, less what it leaves to earlier and later launches."""


@dataclass(frozen=True)
class Launch:
    config: LaunchConfig
    source: str
    schedules: tuple[Schedule | AttentionSchedule, ...]


@dataclass(frozen=True)
class Variant:
    """Launches to run in order. Each takes the kernel's buffers, then the workspaces."""

    sizes: SizeClass
    launches: tuple[Launch, ...]
    workspaces: tuple[Buffer, ...]


def build_variant(
    kernel: Kernel, sizes: SizeClass, generator: Generator, label: Label = UNLABELLED
) -> Variant:
    """Exchanges between threads take scratch too, and how much is known only once they are written.

    So a variant that turns out not to fit is scheduled again, with less to stage in.
    """
    if any(map(is_attention, kernel.parts)):
        return _attention_variant(kernel, sizes, generator, label)
    limit = generator.target.scratch_bytes
    for budget in (limit, limit / 2, 0):
        variant = _within_budget(kernel, sizes, generator, budget, label)
        needed = max((launch.config.scratch_bytes for launch in variant.launches), default=0)
        if needed <= limit:
            return variant
    raise ScheduleError(
        f"The schedule needs {needed} bytes of shared memory for a block, "
        "which is more than the device has"
    )


def _attention_variant(
    kernel: Kernel, sizes: SizeClass, generator: Generator, label: Label
) -> Variant:
    prepared = prepare_attention(kernel, sizes)
    before = build_variant(prepared.preparation, sizes, generator, label)
    workspaces = (*prepared.workspaces, *before.workspaces)
    functions = prepared.functions((*kernel.buffers, *workspaces), sizes, generator.target, label)
    launches = (Launch(x.config, generator.emit(x), (schedule,)) for x, schedule in functions)
    return Variant(sizes, (*before.launches, *launches), workspaces)


def _within_budget(
    kernel: Kernel, sizes: SizeClass, generator: Generator, budget: float, label: Label
) -> Variant:
    workspaces: list[Buffer] = []

    def allocate(dtype: torch.dtype, size: Int) -> Buffer:
        workspaces.append(Buffer(f"w{len(workspaces)}", dtype, size))
        return workspaces[-1]

    def rounds_of_part(part: Part) -> list[list[Section]]:
        if pieces := _divided(part, sizes, generator, allocate):
            return [x for piece in pieces for x in rounds([piece])]
        schedule, leading, nests, following = generator.schedule(part, sizes, budget), [], [], []
        for nest in schedule.nests:
            nest, later = separate_partials(nest, allocate)
            earlier, nest = separate_tables(nest, allocate)
            leading += earlier
            nests.append(nest)
            following += later
        after = (sections for later in following for sections in rounds(later))
        return [*rounds(leading), [Section(schedule, tuple(nests))], *after]

    def rounds(parts: Sequence[Part]) -> list[list[Section]]:
        """The sections of independent parts, and of all that follows them, round by round."""
        together = zip_longest(*map(rounds_of_part, parts))
        return [[x for sections in each for x in sections or ()] for each in together]

    parts = [specialize(part, sizes, generator.target.vector_bytes) for part in kernel.parts]
    groups: list[list[Section]] = []
    for sections in rounds([part for part in parts if part.stores]):
        alike: dict[tuple[int, int, bool], list[Section]] = {}
        for section in sections:
            first = section.nests[0]
            alike.setdefault((first.threads, first.cluster, not first.fragments), []).append(
                section
            )
        groups += alike.values()
    nests = [nest for sections in groups for section in sections for nest in section.nests]
    buffers, dtype = (*kernel.buffers, *workspaces), index_dtype(nests, workspaces, sizes)
    written = (write_function(x, buffers, kernel.settled, dtype, generator) for x in groups)
    functions = (replace(x, config=replace(x.config, label=label)) for x in written)
    launches = (
        Launch(function.config, generator.emit(function), tuple(x.schedule for x in sections))
        for function, sections in zip(functions, groups, strict=True)
    )
    return Variant(sizes, tuple(launches), tuple(workspaces))


def _divided(
    part: Part, sizes: SizeClass, generator: Generator, allocate: Allocate
) -> list[Part] | None:
    """The parts that run in this one's place, in order, if it is not to be scheduled whole."""
    if pieces := separate_repeated_scatters(part):
        return pieces
    if has_short_runs(part, sizes, generator.target.vector_bytes):
        return split_reductions(part, allocate)
    return generator.divide(part, sizes, allocate)


def write_function(
    sections: Sequence[Section],
    buffers: tuple[Buffer, ...],
    settled: frozenset[Buffer],
    dtype: torch.dtype,
    generator: Generator,
) -> LoopFunction:
    """Each section takes the next range of blocks."""
    builder, first = InstructionBuilder(dtype), sections[0].nests[0]
    indices = Indices(builder, None, first.sizes, 1)
    block = builder.parameter("block", dtype)

    def blocks(among: Sequence[Section]) -> Int:
        return total(section.nests[0].blocks for section in among)

    def choose(among: Sequence[Section], start: Int) -> None:
        if len(among) > 1:
            low, high = among[: len(among) // 2], among[len(among) // 2 :]
            middle = start + blocks(low)
            is_low = builder.compute("lt", block, indices.value(middle), dtype=torch.bool)
            builder.branch(is_low, partial(choose, low, start), partial(choose, high, middle))
            return
        own = block if start == 0 else builder.compute("index_add", block, indices.value(-start))
        builder.release_scratch()
        for number, nest in enumerate(among[0].nests):
            if number > 0:
                builder.intrinsic("barrier")
            _write_nest(nest, generator, builder, own, settled)

    choose(sections, 0)
    sizes, shape = tuple(sorted(builder.sizes, key=str)), (first.threads, first.cluster)
    needs = builder.scratch_bytes, effort_of_block(builder.body)
    maps = tensor_maps(builder.body)
    return LoopFunction(
        LaunchConfig(buffers, sizes, blocks(sections), *shape, *needs, tensor_maps=maps),
        first.resident_blocks,
        builder.scratch,
        tuple(builder.variables),
        builder.body,
        frozenset().union(*(nest.streamed for section in sections for nest in section.nests)),
    )


def _write_nest(
    nest: LoopNest,
    generator: Generator,
    builder: InstructionBuilder,
    block: Operand,
    settled: frozenset[Buffer],
) -> None:
    if nest.fragments is not None:
        FragmentWriter(nest, generator.target, builder, block, settled).emit()
    elif nest.pipeline is not None:
        write_tiles(nest, generator.target, builder, block)
    elif nest.spread == 1:
        NestWriter(nest, generator, builder, block).emit()
    else:
        indices = Indices(builder, None, nest.sizes, 1)
        first = builder.compute("index_mul", block, indices.value(nest.spread))
        place = builder.compute("index_add", first, builder.parameter("thread", block.dtype))
        exists = builder.compute("lt", place, indices.value(nest.grid), dtype=torch.bool)
        builder.branch(exists, lambda: NestWriter(nest, generator, builder, place).emit())
