"""The gradients of tensors that a score function captures, from terms that tiled kernels give.

A kernel sums a term over the keys if its place in the tensor does not depend on them. Otherwise it
writes one for each score. Ordinary ops then add the terms up.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fusewright import ops
from fusewright.ir.fragments import nodes_between
from fusewright.ir.graph import Graph, Value
from fusewright.ir.symbolic import hint, product
from fusewright.ops.flex_attention import SCALARS, FlexAttentionBackward, line
from fusewright.ops.vmap import Vmap, terms_of

MOST_TERMS = 4
MOST_SCORES = 1 << 28
"""Terms for this many scores take about the memory that the loop over tiles would."""
MOST_TERMS_PER_ELEMENT = 4
"""More scores are allowed for a captured tensor that is nearly as large as they are."""


@dataclass(frozen=True)
class CaptureTerm:
    capture: int
    """The position of its tensor among the captured values."""
    function: Graph
    place: Graph
    """Gives its indices in that tensor."""
    is_summed: bool


def capture_terms(op: FlexAttentionBackward, operands: Sequence[Value]) -> list[CaptureTerm] | None:
    """None if kernels cannot give them, or only in too much memory."""
    (q, k, *_), _, captured = op.grouped(operands)
    inputs, found = op.joint.inputs, []
    for capture, gradient in zip(op.learned, op.joint.outputs[1:], strict=True):
        for value, indices in terms_of(gradient):
            nodes = nodes_between(indices, ())
            scalars = {x for x in inputs[:SCALARS] if x.node in nodes}
            # A size in a subgraph has a name that means nothing outside it.
            has_sizes = any(x.op.symbols for x in nodes if not isinstance(x.op, ops.Input))
            if value.rank or has_sizes or not scalars.isdisjoint(inputs[:2]):
                return None
            graphs = Graph(inputs, (value,)), Graph(inputs, tuple(indices))
            found.append(CaptureTerm(capture, *graphs, inputs[SCALARS - 1] not in scalars))
    sizes = [hint(product(captured[x.capture].shape)) for x in found if not x.is_summed]
    scores = len(sizes) * hint(product((*q.shape[:3], k.shape[2])))
    fits = scores <= max(MOST_SCORES, MOST_TERMS_PER_ELEMENT * sum(sizes))
    return found if fits and len(found) <= MOST_TERMS else None


def capture_gradient(
    capture: int, captured: Sequence[Value], terms: Sequence[CaptureTerm], results: Sequence[Value]
) -> Value:
    like = captured[capture]
    total = ops.full(like.shape, 0, torch.float32, like.device)
    for term, values in zip(terms, results, strict=True):
        if term.capture == capture:
            indices = [ops.iota(line(values.shape, dim), dim, like.device) for dim in range(4)]
            mapped = Vmap(term.place, [values, values, *indices], captured)
            total = mapped.add_terms(total, values, term.place.outputs)
    return ops.cast(total, like.dtype)
