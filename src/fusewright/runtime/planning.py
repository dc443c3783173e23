"""Turns a fused graph into instructions, which allocate late and free as early as possible."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from fusewright import ops
from fusewright.fusion.pipeline import FusedGraph, FusedKernel
from fusewright.fusion.placement import LibraryNode
from fusewright.ir.graph import HOST, Node, Value
from fusewright.ir.scalar import Buffer
from fusewright.ir.symbolic import Symbol
from fusewright.kernel.canonical import canonical_sizes
from fusewright.ops.binding import bindings
from fusewright.runtime.backends import Backends
from fusewright.runtime.faults import data_checks, source_if_refusing
from fusewright.runtime.instructions import (
    AllocateBuffer,
    BindSize,
    CallLibrary,
    CopyBack,
    FreeBuffers,
    Guard,
    HoldWeight,
    LaunchKernel,
    PlanInstruction,
    ReturnResults,
    TensorRef,
)
from fusewright.runtime.kernels import runner_for
from fusewright.runtime.naming import Namer


def reference_to(fused: FusedGraph, value: Value, buffer: Buffer | None = None) -> TensorRef:
    window, buffer = fused.placement.windows[value], buffer or fused.buffer_of(value)
    owner, view = fused.placement.allocations[buffer], (value.shape, window.strides, window.offset)
    dtype = None if value.dtype is owner.value.dtype else value.dtype
    return TensorRef(buffer, None if view == (owner.value.shape, owner.strides, 0) else view, dtype)


class PlanBuilder:
    def __init__(self, fused: FusedGraph, backends: Backends) -> None:
        self._fused, self._placement, self._backends = fused, fused.placement, backends
        self._in_kernels = {b for x in fused.steps if isinstance(x, FusedKernel) for b in x.buffers}
        self._namer = Namer(fused.placement.graph)
        self._bound: list[Symbol] = []
        self._live: set[Buffer] = set()

    def instructions(self) -> Iterator[PlanInstruction]:
        """First come the bindings and guards of all arguments, in order."""
        fused, placement, graph = self._fused, self._placement, self._placement.graph
        yield from self._receive([value.node for value in graph.inputs], graph.inputs)
        weights = [x for x in placement.windows if isinstance(x.node.op, ops.Weight)]
        for value in weights:
            self._live.add(fused.buffer_of(value))
            yield HoldWeight(fused.buffer_of(value), value.node.op.reference())
        kept = (*weights, *placement.outputs, *placement.mutations, *placement.mutations.values())
        last_use = {b: number for number, step in enumerate(fused.steps) for b in self._uses(step)}
        last_use |= {fused.buffer_of(value): len(fused.steps) for value in kept}
        for number, step in enumerate(fused.steps):
            yield from (self._launch(step) if isinstance(step, FusedKernel) else self._call(step))
            if dead := tuple(b for b in dict.fromkeys(self._uses(step)) if last_use[b] == number):
                yield FreeBuffers(dead)
        yield from self._finish()

    def _uses(self, step: FusedKernel | LibraryNode) -> Sequence[Buffer]:
        if isinstance(step, FusedKernel):
            return step.buffers
        return [self._fused.buffer_of(x) for x in (*step.operands, *step.results)]

    def _receive(self, nodes: Sequence[Node], values: Sequence[Value]) -> Iterator[PlanInstruction]:
        for x in bindings(nodes, self._bound):
            self._bound.append(x.symbol)
            buffer = self._fused.buffer_of(x.measure.value)
            yield BindSize(x.symbol, buffer, x.measure.kind, x.measure.dim, x.offset, x.scale)
        for value in values:
            buffer, op = self._fused.buffer_of(value), value.node.op
            self._live.add(buffer)
            if value.device != HOST or isinstance(op, ops.Input):
                uses = buffer in self._in_kernels, value in self._placement.mutations
                yield Guard(buffer, op, value.type, self._placement.windows[value].strides, *uses)

    def _allocate(self, buffers: Sequence[Buffer]) -> Iterator[PlanInstruction]:
        for buffer in buffers:
            if buffer not in self._live:
                self._live.add(buffer)
                allocation = self._placement.allocations[buffer]
                yield AllocateBuffer(buffer, allocation.value.type, allocation.strides)

    def _launch(self, step: FusedKernel) -> Iterator[PlanInstruction]:
        yield from self._allocate(step.buffers)
        device = step.segment.statements[0].device
        kernel, symbols = canonical_sizes(step.kernel)
        runner = runner_for(kernel, self._backends(device))
        name, found = self._namer.name(step.segment.nodes), list(data_checks(self._fused, step))
        checks = tuple(check for check, _ in found)
        probed = tuple(tuple(reference_to(self._fused, x) for x in read) for _, read in found)
        yield LaunchKernel(
            runner, step.buffers, step.segment, symbols, device, name, checks, probed
        )

    def _call(self, call: LibraryNode) -> Iterator[PlanInstruction]:
        node = call.node
        operands = tuple(reference_to(self._fused, value) for value in call.operands)
        yield from self._allocate([x.buffer for x in operands])
        results = tuple(map(self._fused.buffer_of, call.results))
        op = ops.as_run(node.op)
        op = op.without_copies() if isinstance(op, ops.TorchCall) else op
        first = next((x.type for x in node.results), None)
        yield CallLibrary(op, operands, results, first, node, source_if_refusing(node))
        yield from self._receive([node], call.results)

    def _finish(self) -> Iterator[PlanInstruction]:
        fused, placement = self._fused, self._placement
        results = (*placement.mutations.values(), *placement.outputs)
        yield from self._allocate(list(map(fused.buffer_of, results)))
        for target, value in placement.mutations.items():
            if fused.buffer_of(target) != fused.buffer_of(value):
                yield CopyBack(reference_to(fused, target), reference_to(fused, value))
        # A view of an input's new contents looks at the input, wherever those were computed.
        updated = {
            placement.windows[write.value].buffer: fused.buffer_of(write.target)
            for write in placement.graph.mutations
            if placement.mutations[write.target] is write.value
        }
        owners = (updated.get(placement.windows[value].buffer) for value in placement.outputs)
        yield ReturnResults(tuple(map(partial(reference_to, fused), placement.outputs, owners)))
