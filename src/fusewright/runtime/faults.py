"""Says which op a fault came from, and with which index, once a kernel or a call has stopped."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fusewright import ops
from fusewright.fusion.pipeline import FusedGraph, FusedKernel
from fusewright.ir.fragments import regrow, with_sizes
from fusewright.ir.graph import HOST, Graph, Node, Source, Value
from fusewright.ir.scalar import Fault
from fusewright.ir.symbolic import Int, Symbol, evaluate
from fusewright.runtime.naming import call_of


@dataclass(frozen=True)
class IndexProbe:
    """Computes an op's indices again, in PyTorch, from memory that the kernel only reads."""

    graph: Graph
    limits: tuple[tuple[Int, Int], ...]
    """For each output, the least valid index and the size of the dimension."""

    @property
    def symbols(self) -> frozenset[Symbol]:
        sizes = (ops.Size(size).symbols for _, size in self.limits)
        return frozenset().union(*sizes, *(node.symbols for node in self.graph.nodes))

    def problem(self, operands: Sequence[Any], sizes: Mapping[Symbol, int]) -> str | None:
        indices = ops.run_reference(with_sizes(self.graph, sizes), operands)
        for index, limits in zip(indices, self.limits, strict=True):
            low, size = (evaluate(limit, sizes) for limit in limits)
            if len(bad := index[(index.long() < low) | (index.long() >= size)]):
                return f"got the index {int(bad[0])} for a dimension of size {size}"
        return None


@dataclass(frozen=True)
class DataCheck:
    """An op at which a kernel may stop, because of the data that it is given."""

    fault: Fault
    call: str
    source: Source | None
    probe: IndexProbe | None = None


def data_checks(fused: FusedGraph, step: FusedKernel) -> Iterator[tuple[DataCheck, list[Value]]]:
    """Each comes with the values that its probe takes."""
    traps = step.segment.statements[0].target.traps_division_by_zero
    for node in step.segment.nodes:
        op = node.op
        if isinstance(op, ops.Gather | ops.Scatter):
            indices, shape = node.operands[-len(op.dims) :], node.operands[0].shape
            stored, probe = _stored_behind(indices, fused, step), None
            if stored is not None:
                inputs = {x: ops.Input("", x.type, (0,) * x.rank)() for x in stored}
                new = regrow(indices, inputs)
                graph = Graph(tuple(inputs.values()), tuple(new[x] for x in indices))
                limits = tuple((-shape[dim] if op.wrap else 0, shape[dim]) for dim in op.dims)
                probe = IndexProbe(graph, limits)
            yield (
                DataCheck(Fault.INDEX_OUT_OF_RANGE, call_of(node), node.source, probe),
                stored or [],
            )
        elif (
            traps
            and isinstance(op, ops.Elementwise)
            and op.function.divides
            and not node.results[0].dtype.is_floating_point
        ):
            yield DataCheck(Fault.DIVISION_BY_ZERO, call_of(node), node.source), []


def source_if_refusing(call: Node) -> Source | None:
    """Where a library call was made, if it is given tensors that may hold indices or a verdict."""
    tensors = (x for x in call.operands if x.device != HOST)
    return None if all(x.dtype.is_floating_point for x in tensors) else call.source


def _stored_behind(
    values: Sequence[Value], fused: FusedGraph, step: FusedKernel
) -> list[Value] | None:
    """None if the kernel may have written over one of them by the time that it stops."""
    intact, inside = set(step.buffers) - step.written, set(step.segment.nodes)
    stored, pending = [], list(dict.fromkeys(values))
    seen = set(pending)
    for value in pending:
        if value in fused.placement.windows and fused.buffer_of(value) in intact:
            stored.append(value)
        elif value.node in inside or isinstance(value.node.op, ops.View):
            pending += [x for x in dict.fromkeys(value.node.operands) if x not in seen]
            seen.update(value.node.operands)
        else:
            return None
    return stored


def raise_located(
    error: Exception,
    checks: Sequence[DataCheck],
    operands: Sequence[Sequence[Any]],
    sizes: Mapping[Symbol, int],
) -> None:
    """Raises `error` again with the op and the user's line, if one of the checks explains it."""
    if isinstance(error, IndexError):
        for check, given in zip(checks, operands, strict=True):
            if check.probe is not None and (problem := check.probe.problem(given, sizes)):
                message = f"index out of range: {check.call} {problem}{_at(check.source)}"
                raise IndexError(message) from None
        lookups = [x for x in checks if x.fault is Fault.INDEX_OUT_OF_RANGE]
        suspects = [x for x in lookups if x.probe is None] or lookups
    elif str(error).startswith("ZeroDivisionError"):
        suspects = [x for x in checks if x.fault is Fault.DIVISION_BY_ZERO]
    else:
        suspects = []
    if places := dict.fromkeys(f"in {x.call}{_at(x.source)}" for x in suspects):
        raise type(error)(f"{error}, " + "\nor ".join(places)) from None


def note_location(error: Exception, source: Source) -> None:
    """A library's error keeps its class and its message, and the traceback ends with the line."""
    error.add_note(_at(source).removeprefix("\n"))


def _at(source: Source | None) -> str:
    if source is None:
        return ""
    return f"\n  at {source.file}:{source.line}" + f", in {source.module}" * bool(source.module)
