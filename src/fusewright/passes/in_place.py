"""Turns slice updates of a mutated input into writes of the slice alone.

Left as selects, they would read and write all of a KV cache at every step. Whether the
write can really go into the input's memory is settled later, once kernels are in order.
"""

from __future__ import annotations

from fusewright import ops
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ir.rewrite import rewrite, rewrite_with_origin


def overwrite_mutated_slices(graph: Graph) -> Graph:
    if not graph.mutations:
        return graph
    graph = rewrite(graph, _flatten_update)
    updates: set[Node] = set()
    for mutation in graph.mutations:
        chain, value = [], mutation.value
        while isinstance(value.node.op, ops.SliceUpdate | ops.Scatter | ops.Materialize):
            chain.append(value.node)
            value = value.node.operands[0]
        if value is mutation.target:
            updates.update(chain)

    def rule(node: Node, origin: Node) -> Value | None:
        if origin in updates and isinstance(node.op, ops.SliceUpdate):
            return ops.Overwrite(node.op.starts, node.op.steps)(*node.operands)
        return None

    return rewrite_with_origin(graph, rule)


def _flatten_update(node: Node) -> Value | None:
    """`x[a][b] = patch` arrives as an update of `x` by an update of `x[a]`. Make it one."""
    if not isinstance(outer := node.op, ops.SliceUpdate):
        return None
    base, middle = node.operands
    updated = _without_unit_reshapes(middle)
    if not isinstance(inner := updated.node.op, ops.SliceUpdate):
        return None
    window, patch = updated.node.operands
    match _without_unit_reshapes(window):
        case Value(Node(ops.Slice(outer.starts, middle.shape, outer.steps), [x])) if x is base:
            pass
        case _:
            return None
    if 0 in patch.shape:
        return base
    moving = (dim for dim, size in enumerate(window.shape) if size != 1)
    dims = [None if size == 1 else next(moving) for size in middle.shape]
    starts = tuple(
        start if dim is None else start + step * inner.starts[dim]
        for dim, start, step in zip(dims, outer.starts, outer.steps, strict=True)
    )
    steps = tuple(
        step if dim is None else step * inner.steps[dim]
        for dim, step in zip(dims, outer.steps, strict=True)
    )
    shape = [1 if dim is None else patch.shape[dim] for dim in dims]
    return ops.SliceUpdate(starts, steps)(base, ops.reshape(patch, shape))


def _without_unit_reshapes(value: Value) -> Value:
    """Look through reshapes that only add or drop dims of size 1."""
    while isinstance(value.node.op, ops.Reshape):
        (source,) = value.node.operands
        if [n for n in source.shape if n != 1] != [n for n in value.shape if n != 1]:
            break
        value = source
    return value
