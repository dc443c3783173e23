"""Results that are views in eager, and must be views here.

AOTAutograd lays such a result's sizes, strides and offset over the tensor that it is a view of.
Those of a copy would pick other elements.
"""

from __future__ import annotations

import operator

from torch import fx

from fusewright import ops, torch_private
from fusewright.aten import storage
from fusewright.aten.builder import Builder
from fusewright.aten.calls import call_pytorch
from fusewright.ir.graph import Value
from fusewright.ir.layout import Shape


def as_view(builder: Builder, node: fx.Node, value: Value) -> Value:
    """`value` if it is seen to need no copy, or else the same view as PyTorch makes it."""
    root, chain = storage.root_of(node), list[fx.Node]()
    while (link := chain[-1].args[0] if chain else node) is not root:
        assert isinstance(link, fx.Node)
        if torch_private.is_operator(link.target) and torch_private.writes_arguments(link.target):
            return value
        chain.append(link)
    if not chain or _is_window(value, builder.values[root], builder.strides_of(root)):
        return value
    lowered = {link: builder.values[link] for link in chain}
    for link in reversed(chain):
        if link.target is operator.getitem:
            builder.values[link] = builder.values[link.all_input_nodes[0]][link.args[1]]
        else:
            builder.values[link] = call_pytorch(builder, link, None)
    view: Value = builder.values[node]
    builder.values.update(lowered)
    return view


def _is_window(view: Value, root: Value, strides: Shape) -> bool:
    """Whether strides lay `view` over the memory of `root`, which has `strides`."""
    chain = []
    while view is not root and isinstance(view.node.op, ops.View):
        chain.append((view.node, view.node.op))
        (view,) = view.node.operands
    # Two reshapes may be merged, and symbolic sizes may then be spelt too differently.
    reshapes = [node for node, op in chain if isinstance(op, ops.Reshape)]
    if view is not root or (len(reshapes) > 1 and any(node.symbols for node in reshapes)):
        return False
    for node, op in reversed(chain):
        if (window := op.window(node, strides)) is None:
            return False
        strides, _ = window
    return True
