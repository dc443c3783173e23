"""Values that are views in eager, and must be views here.

AOTAutograd lays a result's sizes, strides and offset over the tensor that it is a view of, and
`as_strided` reaches beyond its operand. With a copy, either would pick other elements.
"""

from __future__ import annotations

import operator

from torch import fx

from fusewright import ops
from fusewright.aten import storage
from fusewright.aten.builder import Builder
from fusewright.aten.calls import call_pytorch, laid_out
from fusewright.ir.graph import Value
from fusewright.ir.layout import Shape, is_dense


def as_view(builder: Builder, node: fx.Node, value: Value) -> Value:
    """`value` if it is seen to need no copy, or else the same view as PyTorch makes it."""
    root, chain = storage.root_of(node), list[fx.Node]()
    while (link := chain[-1].all_input_nodes[0] if chain else node) is not root:
        chain.append(link)
    if not chain or any(map(storage.writes, chain)):
        return value
    whole, strides = builder.values[root], builder.strides_of(root)
    # Where elements share memory, only PyTorch's own views lead gradients to the right ones.
    may_overlap = bool(whole.node.symbols) and not is_dense(whole.shape, strides)
    if not may_overlap and _is_window(value, whole, strides):
        return value
    with builder.standing_in({link: builder.values[link] for link in chain}):
        for link in reversed(chain):
            if link.target is operator.getitem:
                builder.values[link] = builder.values[link.all_input_nodes[0]][link.args[1]]
            else:
                builder.values[link] = call_pytorch(builder, link, None)
        view: Value = builder.values[node]
    return view


def operands_as_views(builder: Builder, node: fx.Node) -> dict[fx.Node, Value]:
    values = {x: builder.values[x] for x in node.all_input_nodes}
    return {
        operand: as_view(builder, operand, laid_out(value, builder.strides_of(operand)))
        for operand, value in values.items()
        if storage.viewed(operand) is not None and isinstance(value, Value)
    }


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
