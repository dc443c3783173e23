"""The functions that run a kernel of attention, and the ordinary parts that must run before."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fusewright.ir import scalar
from fusewright.ir.layout import flatten
from fusewright.ir.scalar import Buffer, Scalar
from fusewright.ir.symbolic import Axis, Int, known_divisor, minimum, product
from fusewright.ir.target import Target
from fusewright.kernel.attention import AttentionPass, load_of
from fusewright.kernel.canonical import simplify_axes
from fusewright.kernel.form import Kernel, Part, store
from fusewright.kernel.sizes import SizeClass
from fusewright.loops.attention.block import ALIGNMENT, AttentionBlock
from fusewright.loops.attention.consumer import Consumer
from fusewright.loops.attention.producer import Producer, count_jobs, dims_of, layout_of
from fusewright.loops.attention.schedule import CONSUMERS, AttentionSchedule, choose_schedule
from fusewright.loops.builder import InstructionBuilder
from fusewright.loops.form import Label, LaunchConfig, LoopFunction, tensor_maps
from fusewright.loops.warpgroups import VECTOR
from fusewright.schedule.nest import WARPGROUP
from fusewright.schedule.specialize import narrowest_index


@dataclass(frozen=True)
class PreparedAttention:
    preparation: Kernel
    """Zeroes counters and terms, and copies each operand that the copy engine cannot read."""
    workspaces: tuple[Buffer, ...]
    """The counters come first."""
    passes: tuple[AttentionPass, ...]

    def functions(
        self, buffers: tuple[Buffer, ...], sizes: SizeClass, target: Target, label: Label
    ) -> list[tuple[LoopFunction, AttentionSchedule]]:
        found = []
        for number, attention in enumerate(self.passes):
            schedule = choose_schedule(attention, target.scratch_bytes)
            blocks = minimum(count_jobs(attention), target.tile_blocks)
            integers = count_jobs(attention), *(axis.extent for axis in attention.axes)
            builder = InstructionBuilder(narrowest_index([attention.part], integers, sizes))
            block = AttentionBlock(attention, schedule, builder, sizes)
            _write_block(block, self.workspaces[0], number, blocks)
            shape = blocks, (CONSUMERS + 1) * WARPGROUP, 1, builder.scratch_bytes
            symbols, maps = tuple(sorted(builder.sizes, key=str)), tensor_maps(builder.body)
            config = LaunchConfig(buffers, symbols, *shape, 0, label, maps)
            variables = tuple(builder.variables)
            function = LoopFunction(config, 1, builder.scratch, variables, builder.body)
            found.append((function, schedule))
        return found


def prepare_attention(kernel: Kernel, sizes: SizeClass) -> PreparedAttention:
    counters = Buffer("counters", torch.int32, len(kernel.parts))
    parts, workspaces, copies = [_zeroing(counters)], [counters], dict[Scalar, Scalar]()
    for attention in map(AttentionPass, kernel.parts):
        parts += [_zeroing(x.buffer) for x in attention.term_stores]
        for matrix in (*attention.held, *attention.streamed):
            if matrix not in copies and not _is_mappable(attention, matrix, sizes):
                dims = dims_of(attention, matrix)[::-1]
                extents = [axis.extent for axis in dims]
                workspaces.append(Buffer(f"copy{len(copies)}", matrix.dtype, product(extents)))
                place = workspaces[-1], flatten(dims, extents)
                parts.append(simplify_axes(Part(dims, (store(*place, load_of(matrix), dims),))))
                copies[matrix] = matrix.rebuild(
                    [scalar.load(*place), *matrix.operands[1:]], lambda x: x
                )
    passes = tuple(AttentionPass(part.rewritten(known=copies)) for part in kernel.parts)
    preparation = Kernel(tuple(parts), (*kernel.buffers, *workspaces))
    return PreparedAttention(preparation, tuple(workspaces), passes)


def _zeroing(buffer: Buffer) -> Part:
    each = Axis("i0", buffer.size)
    return Part((each,), (store(buffer, each, scalar.constant(0, buffer.dtype), [each]),))


def _is_mappable(attention: AttentionPass, matrix: Scalar, sizes: SizeClass) -> bool:
    offset, (innermost, *strides) = layout_of(attention, matrix)
    start = offset + sizes.skew(load_of(matrix).buffer, ALIGNMENT)
    return (
        innermost == 1
        and all(
            known_divisor(x) % VECTOR == 0 or sizes.at_most(x % VECTOR, 0)
            for x in (start, *strides)
        )
        and all(sizes.at_most(-x, 0) for x in strides)
    )


def _write_block(block: AttentionBlock, counters: Buffer, place: int, blocks: Int) -> None:
    def produce() -> None:
        is_first_warp = block.indices.is_negative(block.groups.warp - 1)
        block.builder.branch(is_first_warp, lambda: Producer(block, counters, place, blocks).emit())

    block.groups.call("barrier")
    block.groups.call("await_previous_kernel")
    block.groups.divide(produce, lambda: Consumer(block).emit(), block.schedule.producer_registers)
