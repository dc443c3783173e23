"""Local rewrites that keep every bit of every result, and the merging of equal nodes."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright import ops
from fusewright.ir import dtypes
from fusewright.ir.graph import HOST, Graph, Node, Op, Value
from fusewright.ir.rewrite import rewrite
from fusewright.ir.symbolic import Sym

MAX_SELECTED_PIECES = 4
"""Each element of a fused concatenation tests every piece, so a longer one is written instead."""


def simplify(graph: Graph) -> Graph:
    seen: dict[tuple[Op, tuple[Value, ...]], Sequence[Value]] = {}

    def merged(node: Node) -> Sequence[Value]:
        if not node.op.is_pure:
            return node.results
        return seen.setdefault((node.op, node.operands), node.results)

    def rule(node: Node) -> Sequence[Value]:
        simpler = _simpler(node)
        if simpler is None:
            return merged(node)
        return (merged(simpler.node)[simpler.position],)

    return rewrite(graph, rule)


def _simpler(node: Node) -> Value | None:
    match node:
        case Node(ops.Permute(outer), [Value(Node(ops.Permute(inner), [x]))]):
            return ops.permute(x, [inner[dim] for dim in outer])
        case Node(ops.Reshape(shape), [Value(Node(ops.Reshape(), [x]))]):
            return ops.reshape(x, shape)
        case Node(ops.Slice(starts, sizes, steps), [x]):
            whole = sizes == x.shape and set(starts) <= {0} and set(steps) <= {1}
            return x if whole else None
        case Node(ops.SliceUpdate(), [base, patch]) if patch.shape == base.shape:
            return patch
        case Node(ops.Cast(dtype), [Value(Node(ops.Cast(middle), [x]))]):
            # Only a cast that loses nothing may go, and only where the next one treats both alike.
            alike = x.dtype.is_floating_point == middle.is_floating_point or dtype is x.dtype
            return ops.cast(x, dtype) if alike and dtypes.holds(middle, x.dtype) else None
        case Node(ops.Cast(dtype), [Value(Node(ops.Full(_, value))) as x]):
            return None if isinstance(value, Sym) else ops.full(x.shape, value, dtype, x.device)
        case Node(ops.Concatenate(dim), pieces):
            filled = [piece for piece in pieces if piece.shape[dim] != 0] or [pieces[0]]
            if len(filled) > MAX_SELECTED_PIECES:
                return ops.Assemble(dim)(*filled)
            return filled[0] if len(filled) == 1 else ops.concatenate(filled, dim)
        case Node(ops.HostScalar(device, dtype), [Value(Node(ops.Full(_, value)))]):
            # `x[i] = 0` on a GPU takes its number from a CPU tensor, which no call should build.
            return ops.full((), value, dtype, device)
        case Node(ops.HostScalar() as op, [x]) if x.device != HOST:
            return op(ops.Item()(x))
    return None
