"""A shortcut through the gradient of cross-entropy, taken in the joint graph."""

from __future__ import annotations

import torch
from torch import fx

from fusewright.aten.sources import expanded_from, name_of

aten = torch.ops.aten


def shorten_cross_entropy(joint: fx.GraphModule) -> None:
    """A row of the loss's gradient has one entry, so the softmax's gradient need not sum it."""
    for node in joint.graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        if expanded_from(node) != "aten._log_softmax_backward_data.default":
            continue
        rows, dims, keep = node.args
        if expanded_from(rows) == expanded_from(node) and name_of(rows) == "aten._to_copy.default":
            rows = rows.args[0]
        from_loss = expanded_from(rows).startswith("aten.nll_loss")
        if from_loss and rows.target is aten.where.self and dims[0] % rows.meta["val"].ndim == 1:
            node.args, node.kwargs = (rows.args[1], dims, keep), {"dtype": node.meta["val"].dtype}
