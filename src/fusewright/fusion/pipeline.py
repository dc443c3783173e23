"""The stages of fusion, in the order in which they run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from fusewright.fusion.assembly import without_copies
from fusewright.fusion.attention import attention_segment
from fusewright.fusion.placement import LibraryNode, Placement, place
from fusewright.fusion.products import fuse_products
from fusewright.fusion.reuse import assign_aliases
from fusewright.fusion.segmenter import Segment, segment
from fusewright.fusion.tiles import generate_tiles
from fusewright.ir.graph import Graph, Value
from fusewright.ir.scalar import Buffer
from fusewright.ir.symbolic import at_most, extent_of
from fusewright.ir.target import Targets
from fusewright.kernel.canonical import canonical_kernel
from fusewright.kernel.form import Kernel
from fusewright.kernel.products import has_products
from fusewright.ops.tiled_attention import TiledAttention


@dataclass(frozen=True)
class FusedKernel:
    kernel: Kernel
    buffers: tuple[Buffer, ...]
    """The graph's buffer for each of the kernel's."""
    segment: Segment

    @property
    def written(self) -> set[Buffer]:
        own = {store.buffer for part in self.kernel.parts for store in part.stores}
        return {
            x for number, x in zip(self.kernel.buffers, self.buffers, strict=True) if number in own
        }


@dataclass(frozen=True)
class FusedGraph:
    placement: Placement
    steps: tuple[FusedKernel | LibraryNode, ...]
    aliases: Mapping[Buffer, Buffer]
    """For each buffer that needs no memory of its own, the buffer whose memory it uses."""

    def buffer_of(self, value: Value) -> Buffer:
        """The buffer that holds `value` at run time."""
        buffer = self.placement.windows[value].buffer
        return self.aliases.get(buffer, buffer)


def fuse_graph(graph: Graph, targets: Targets) -> FusedGraph:
    """For a graph that has been through the passes."""
    placement = place(graph, targets)
    fuse_products(placement)
    work = generate_tiles(placement, segment(placement), targets)
    aliases = assign_aliases(placement, work)
    steps: list[FusedKernel | LibraryNode] = []
    for item in work:
        if isinstance(item, LibraryNode) and isinstance(item.node.op, TiledAttention):
            item = attention_segment(item.node, placement, targets(item.operands[0].device))
            kernel, buffers = canonical_kernel(item.parts, aliases)
            steps.append(FusedKernel(kernel, tuple(buffers), item))
        elif isinstance(item, LibraryNode):
            steps.append(item)
        elif parts := [kept for x in item.parts if (kept := without_copies(x, aliases)).stores]:
            kernel, buffers = canonical_kernel(parts, aliases)
            step = FusedKernel(kernel, tuple(buffers), item)
            steps.append(_with_settled_buffers(step, steps[-1]) if steps else step)
    return FusedGraph(placement, tuple(steps), aliases)


def _with_settled_buffers(step: FusedKernel, before: FusedKernel | LibraryNode) -> FusedKernel:
    """A kernel of ours lets the next one start only after all launches before it have ended.

    So what it does not write is final. Nothing of the kind is known of a library's launches, or of
    a kernel that may be empty and then is not launched.
    """
    first = step.segment.statements[0]
    if not (first.target.overlaps_launches and any(map(has_products, step.kernel.parts))):
        return step
    if not isinstance(before, FusedKernel) or before.segment.statements[0].device != first.device:
        return step
    if not any(at_most(1, extent_of(part.axes)) for part in before.kernel.parts):
        return step
    written = before.written | step.written
    pairs = zip(step.kernel.buffers, step.buffers, strict=True)
    settled = frozenset(own for own, buffer in pairs if buffer not in written)
    return replace(step, kernel=replace(step.kernel, settled=settled))
