"""From the calls that a trace recorded to the functional ATen graph that the importer takes."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx

from fusewright import torch_private
from fusewright.aten import storage
from fusewright.aten.attention import KERNELS
from fusewright.aten.decompositions import decompositions
from fusewright.aten.gradients import DIFFERENTIATED, REFUSAL
from fusewright.aten.recorder import BARRIER, DETACHED, WHOLE_LINEAR, annotate_new_nodes
from fusewright.aten.sources import CALLS, MODULES, name_of, source_of
from fusewright.aten.sparse import mark_sparse, may_be_sparse
from fusewright.aten.storage import writes
from fusewright.errors import TraceError
from fusewright.torch_private import tracing
from fusewright.torch_private.tracing import Fakes

aten = torch.ops.aten

_UNSEEN_WRITE = "a write that autograd does not see, under no_grad or through detach"


def functional(module: fx.GraphModule, fakes: Fakes) -> fx.GraphModule:
    table = decompositions(training=False)
    for node in filter(writes, module.graph.nodes):
        target = node.args[0] if node.args else None
        if (
            torch.Tag.inplace_view in node.target.tags
            and _is_input(target)
            and "detach" not in node.name
        ):
            raise TraceError(
                f"{name_of(node)} changes the shape of an argument", at=source_of(node)
            )
    if any(writes(node) or node.target in table for node in module.graph.nodes):
        _mark_unseen_writes(module.graph)
        inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
        again = torch.func.functionalize(_Again(module, fakes).run)
        # The graph already holds autocast's casts, and its other ops were recorded with it off.
        with torch_private.without_autocast():
            module = fakes.record(lambda *arguments: again(*arguments), inputs, table)
    graph = module.graph
    for node in list(graph.nodes):
        if writes(node) and not (node.target is aten.copy_.default and _is_input(node.args[0])):
            raise TraceError(f"a trace cannot follow {name_of(node)}", at=source_of(node))
        if node.target is WHOLE_LINEAR:
            node.target = aten.linear.default
        elif name_of(node) in KERNELS:
            _make_portable(node)
    graph.eliminate_dead_code(lambda x: x.is_impure() or x.meta.get(BARRIER) == _UNSEEN_WRITE)
    _add_barriers(graph)
    mark_sparse(graph.nodes)
    for node in graph.nodes:
        if may_be_sparse(node):
            raise TraceError(f"{name_of(node)} makes a sparse tensor", at=source_of(node))
        node.meta[DIFFERENTIATED] = True
    module.recompile()
    return module


class _Again(fx.Interpreter):
    """Runs a graph under a new recording, whose nodes inherit what is known of the old ones."""

    def __init__(self, module: fx.GraphModule, fakes: Fakes) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._fakes = fakes

    def run_node(self, n: fx.Node) -> Any:
        result = super().run_node(n)
        self._fakes.keep_symbols(n, result)
        meta = {key: n.meta.get(key) for key in ("stack_trace", BARRIER, CALLS, MODULES)}
        annotate_new_nodes(tracing.graph_being_recorded(), meta)
        return result


def _is_input(node: Any) -> bool:
    return bool(node.op == "placeholder")


def _mark_unseen_writes(graph: fx.Graph) -> None:
    """Mark the writes that autograd does not see.

    It goes on using the history from before such a write, which no gradient rule can express.
    """
    for write in filter(writes, graph.nodes):
        for target in write.args[0] if isinstance(write.args[0], list) else write.args[:1]:
            chain: list[Any] = [write, target]
            while (base := storage.viewed(chain[-1])) is not None:
                chain.append(base)
            root = chain.pop()
            if not root.meta.get(BARRIER) and any(x.meta.get(BARRIER) == DETACHED for x in chain):
                with graph.inserting_before(write):
                    marker = graph.call_function(aten.detach.default, (root,))
                marker.meta = {"stack_trace": write.meta.get("stack_trace"), BARRIER: _UNSEEN_WRITE}


def _make_portable(node: fx.Node) -> None:
    """Turn a device's own attention operator back into the one that runs on any."""
    given = torch_private.arguments_by_name(node.target, node.args, node.kwargs)
    mask = given.get(KERNELS[name_of(node)] or "")
    q, k = (given[name].meta["val"] for name in ("query", "key"))
    users = [user for user in node.users if user.users]
    # With unequal lengths, CUDA's flash operator puts the causal diagonal elsewhere.
    is_flash_causal = given["is_causal"] and KERNELS[name_of(node)] is None
    if (
        given["dropout_p"]
        or (given["is_causal"] and mask is not None)
        or (is_flash_causal and q.shape[2] != k.shape[2])
        or any((user.target, user.args[1]) != (operator.getitem, 0) for user in users)
        or isinstance(given["scale"], fx.Node)
    ):
        return
    for user in users:
        user.target = aten.scaled_dot_product_attention.default
        user.args = (given["query"], given["key"], given["value"], mask)
        user.kwargs = {
            "is_causal": given["is_causal"],
            "scale": given["scale"],
            "enable_gqa": bool(q.shape[1] != k.shape[1]),
        }
    for unused in list(node.users):
        node.graph.erase_node(unused)
    node.graph.erase_node(node)


def _add_barriers(graph: fx.Graph) -> None:
    """Detach each float that flows into work that autograd would not have recorded."""
    for node in list(graph.nodes):
        barrier = node.meta.get(BARRIER)
        if not barrier or node.target is aten.copy_.default:
            continue
        refusal = None if barrier == DETACHED else barrier
        if node.target is aten.detach.default:
            node.meta[REFUSAL] = refusal
            continue
        for operand in node.all_input_nodes:
            example = operand.meta.get("val")
            is_float = isinstance(example, Tensor) and example.is_floating_point()
            if is_float and operand.meta.get(BARRIER) != barrier:
                with graph.inserting_before(node):
                    stop = graph.call_function(aten.detach.default, (operand,))
                stop.meta = {
                    "val": example,
                    "stack_trace": node.meta.get("stack_trace"),
                    REFUSAL: refusal,
                }
                node.replace_input_with(operand, stop)
