"""Keeps a rewrite from changing which results share memory with a written input."""

from __future__ import annotations

from dataclasses import replace

from fusewright import ops
from fusewright.ir.graph import Graph, Mutation, Value


def keep_writes_apart(before: Graph, after: Graph) -> Graph:
    """A written value that a rewrite has merged with a result gets memory of its own again.

    A result that is the written value, or a view of a private one, looks at the input.
    """
    originals: dict[Value, set[Value]] = {}
    for old, new in zip(before.outputs, after.outputs, strict=True):
        originals.setdefault(new, set()).add(old)
    separated: dict[Value, Value] = {}
    mutations = []
    for was, write in zip(before.mutations, after.mutations, strict=True):
        is_returned = originals.get(write.value, set()) - {was.value}
        if is_returned or (_is_private(write.value) and not _is_private(was.value)):
            target = write.target.node.op
            assert isinstance(target, ops.Input)
            separated[was.value] = ops.materialize(write.value, target.strides, private=True)
            write = Mutation(write.target, separated[was.value])
        mutations.append(write)
    if not separated:
        return after
    outputs = tuple(map(separated.get, before.outputs, after.outputs))
    return replace(after, outputs=outputs, mutations=tuple(mutations))


def _is_private(value: Value) -> bool:
    return isinstance(value.node.op, ops.Materialize) and value.node.op.private
