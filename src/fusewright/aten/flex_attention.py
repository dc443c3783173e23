"""Imports PyTorch's two higher-order ops for FlexAttention, with their subgraphs."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fusewright import ops, torch_private
from fusewright.aten import library
from fusewright.aten.builder import Builder
from fusewright.aten.calls import laid_out
from fusewright.aten.lowering import Unsupported
from fusewright.aten.operands import as_tensor, broadcast_to, resized
from fusewright.aten.sources import name_of
from fusewright.ir import dtypes
from fusewright.ir.graph import Graph, Value
from fusewright.ir.layout import memory_order
from fusewright.ir.symbolic import Int, Sym
from fusewright.ops.binding import argument_symbols
from fusewright.ops.flex_attention import LN2, SCALARS, FlexAttention, FlexAttentionBackward
from fusewright.ops.vmap import NotMappable
from fusewright.runtime.flex.graphs import backward_graph, forward_graph

NO_BLOCKS = 1 << 30
"""The size of a block in the mask that PyTorch makes up when it is given none."""
aten = torch.ops.aten
Importer = Callable[[fx.GraphModule], Any]
"""`import_graph`, whose own module imports this one."""


def is_flex_attention(node: fx.Node) -> bool:
    names = "flex_attention", "flex_attention_backward"
    return torch_private.is_higher_order(node.target) and name_of(node) in names


def lower_flex_attention(builder: Builder, node: fx.Node, import_graph: Importer) -> list[Any]:
    """Raises `Unsupported` for what PyTorch must run, with all the scores in memory."""
    lower = _forward if name_of(node) == "flex_attention" else _backward
    try:
        return lower(builder, node, import_graph)
    except NotMappable as refusal:
        raise Unsupported(f"in its score function or mask, {refusal}") from None


def _forward(builder: Builder, node: fx.Node, import_graph: Importer) -> list[Any]:
    given: Any = node.args
    q, k, v = _fitted(*map(builder.value_of, given[:3]))
    call = _Call(builder, given[0], given[3], *given[4:])
    op = FlexAttention(*call.fields(call.imported(import_graph), node.meta["val"][:1]))
    operands = q, k, v, *call.operands()
    forward_graph(op, [x.type for x in operands])  # Refuses while a fallback is still possible.
    return list(op.results(*operands))


def _backward(builder: Builder, node: fx.Node, import_graph: Importer) -> list[Any]:
    given: Any = node.args
    tensors = [x and builder.value_of(x) for x in given[:7]]
    q, k, v = _fitted(*tensors[:3])
    call, examples = _Call(builder, given[0], given[7], *given[9:]), node.meta["val"]
    found = call.joined.add(builder.value_of(given[8]), (0, 2, 3, 4, 5, 1), call.score_captures)
    terms = {i: x for i, x in enumerate(found[5:]) if x is not None}
    whole = call.imported(import_graph, found[0] or call.joined.zero(), *terms.values())
    learned = tuple(call.captured.index(call.score_captures[i]) for i in terms)
    joint = Graph(whole.inputs, whole.outputs[2:])
    op = FlexAttentionBackward(*call.fields(whole, examples[:3]), joint, learned)
    operands = q, k, v, *_rows(q, v, *tensors[3:]), *call.operands(by_column=True)
    backward_graph(op, [x.type for x in operands])
    results = op.results(*operands)
    sums = dict(zip(terms, results[3:], strict=True))
    # PyTorch uses a gradient for a tensor that requires one even if only its shape is captured.
    of_captures = [sums.get(i) or _zeros(builder, x) for i, x in enumerate(examples[3])]
    return [*map(_summed_like, results[:3], tensors[:3]), of_captures]


class _Call:
    """What both ops are given: the score function, and the arguments from the block mask on."""

    def __init__(
        self,
        builder: Builder,
        query: fx.Node,
        score: fx.Node,
        block_mask: tuple[Any, ...],
        scale: Any,
        _kernel_options: Any,
        score_captures: Sequence[Any] = (),
        mask_captures: Sequence[Any] = (),
    ) -> None:
        if not isinstance(scale, int | float):
            raise Unsupported("its scale is only known at run time")
        self._builder, self._scale, self.score_captures = builder, scale, score_captures
        *parts, height, width, mask = fx.node.map_arg(block_mask, builder.value_of)
        self._block = None if height == width == NO_BLOCKS else (height, width)
        self._lists = [] if self._block is None else [x for x in parts[2:6] if x is not None]
        is_whole = self._block is not None and all(x is not None for x in parts[2:10])
        self._transposed = parts[6:10] if is_whole else []
        self.captured = list(dict.fromkeys([*score_captures, *mask_captures]))
        self.joined = _Joined(query.meta["val"], self.captured)
        self._results = (
            *self.joined.add(builder.value_of(score), (0, 2, 3, 4, 5), score_captures),
            *self.joined.add(mask, (2, 3, 4, 5), mask_captures),
        )

    def imported(self, import_graph: Importer, *others: fx.Node) -> Graph:
        """One graph that gives the changed score, the mask, and these other nodes of `joined`."""
        whole: Graph = import_graph(self.joined.module([*self._results, *others])).graph
        bound = argument_symbols(whole)
        if any(not x.node.symbols.issubset(bound) for x in whole.inputs):
            raise Unsupported("a size of a captured tensor is not known to its subgraphs")
        return whole

    def fields(
        self, whole: Graph, examples: Sequence[Tensor]
    ) -> tuple[Graph, Graph, float, tuple[Int, Int] | None, tuple[tuple[int, ...], ...]]:
        """The first fields of an op whose first results are laid out as `examples`."""
        score = Graph(whole.inputs, whole.outputs[:1], effects=whole.effects)
        mask = Graph(whole.inputs, (ops.cast(whole.outputs[1], torch.bool),))
        orders = tuple(memory_order(self._builder.sizes.shape(x.stride())) for x in examples)
        return score, mask, self._scale, self._block, orders

    def operands(self, *, by_column: bool = False) -> list[Value]:
        """The lists, with a batch and a head dim, and then the captured values."""
        ranks = zip([*self._lists, *self._transposed * by_column], (3, 4) * 4, strict=False)
        lists = [ops.unsqueeze(x, range(rank - x.rank)) for x, rank in ranks]
        return [*lists, *(_captured(self._builder, x) for x in self.captured)]


def _zeros(builder: Builder, example: Any) -> Value | None:
    if not (isinstance(example, Tensor) and example.dtype in dtypes.FLOATS):
        return None
    return as_tensor(0, builder.type_of(example))


def _fitted(q: Value, k: Value, v: Value) -> tuple[Value, Value, Value]:
    """Keys and values with the batch of the queries, and one name for sizes that are equal."""
    if not (q.dtype is k.dtype is v.dtype and q.dtype in dtypes.FLOATS):
        raise Unsupported("its queries, keys and values are not of one dtype that kernels have")
    if q.device.type not in ("cpu", "cuda"):
        raise Unsupported(f"kernels do not run on {q.device.type}")
    leading = q.shape[0], *k.shape[1:3]
    return q, broadcast_to(k, (*leading, q.shape[3])), broadcast_to(v, (*leading, v.shape[3]))


def _rows(
    q: Value, v: Value, output: Value, lse: Value, grad: Value | None, lse_grad: Value | None
) -> tuple[Value, Value, Value]:
    """The three operands that the backward op takes after the values."""
    output = resized(output, (*q.shape[:3], v.shape[3]))
    grad = ops.full_like(output, 0) if grad is None else resized(grad, output.shape)
    delta = ops.reduce("sum", ops.widen(output) * ops.widen(grad), [3])
    if lse_grad is not None:
        delta -= ops.cast(resized(lse_grad, delta.shape), delta.dtype) / LN2
    return ops.cast(grad, q.dtype), ops.cast(resized(lse, delta.shape), torch.float32), delta


def _summed_like(grad: Value, x: Value) -> Value:
    """The gradient of keys or values that one batch shares is summed over it."""
    if x.shape[0] == 1 and grad.shape[0] != 1:
        grad = ops.unsqueeze(ops.cast(ops.reduce("sum", ops.widen(grad), [0]), x.dtype), [0])
    return resized(grad, x.shape)


def _captured(builder: Builder, argument: Any) -> Value:
    value = builder.value_of(argument) if isinstance(argument, fx.Node) else argument
    if isinstance(value, int | Sym):
        return ops.Size(value)()
    assert isinstance(value, Value)
    is_tensor = isinstance(example := argument.meta["val"], Tensor)
    return laid_out(value, builder.sizes.shape(example.stride())) if is_tensor else value


class _Joined:
    """The subgraphs as one FX graph, so that they agree on their inputs and on the sizes' names.

    PyTorch traces them with a score of the queries' dtype and indices of int32, but eager runs
    them with at least float32 and with int64. So the example values are worked out again.
    """

    def __init__(self, query: Tensor, captured: Sequence[Any]) -> None:
        self._graph, self._root = fx.Graph(), torch.nn.Module()
        kinds = [dtypes.computation_dtype(query.dtype)] * 2 + [torch.int64] * (SCALARS - 2)
        self._scalars = [self._input(query.new_empty((), dtype=dtype)) for dtype in kinds]
        self._captured = {
            x: self._input(x.meta["val"] if isinstance(x, fx.Node) else x) for x in captured
        }
        self._varying = set(self._scalars)

    def add(self, body: fx.GraphModule, scalars: Sequence[int], captured: Sequence[Any]) -> Any:
        """Returns the list of the results of `body`, which takes these scalars first."""
        given = [*(self._scalars[i] for i in scalars), *(self._captured[x] for x in captured)]
        copies = dict(zip(body.graph.find_nodes(op="placeholder"), given, strict=True))
        for node in body.graph.nodes:
            if node.op == "get_attr":
                name = f"constant{len(self._graph.nodes)}"
                setattr(self._root, name, operator.attrgetter(node.target)(body))
                copies[node] = self._graph.get_attr(name)
                copies[node].meta = dict(node.meta)
            elif node.op == "call_function" and name_of(node) not in library.CHECKED_WHILE_TRACING:
                copies[node] = self._retyped(self._graph.node_copy(node, copies.__getitem__))
        results = fx.node.map_arg(body.graph.output_node().args[0], copies.__getitem__)
        return results if isinstance(results, Sequence) else [results]

    def zero(self) -> fx.Node:
        return self._retyped(
            self._graph.call_function(aten.zeros_like.default, (self._scalars[0],))
        )

    def module(self, outputs: Sequence[fx.Node]) -> fx.GraphModule:
        self._graph.output(list(outputs))
        return fx.GraphModule(self._root, self._graph)

    def _input(self, example: Any) -> fx.Node:
        node = self._graph.placeholder(f"input{len(self._graph.nodes)}")
        node.meta["val"] = example
        return node

    def _retyped(self, node: fx.Node) -> fx.Node:
        if not self._varying.isdisjoint(node.all_input_nodes):
            self._varying.add(node)
            if node.target is aten._local_scalar_dense.default:
                raise Unsupported("its score function or mask reads an element as a Python number")
            arguments, keywords = fx.node.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
            node.meta["val"] = node.target(*arguments, **keywords)  # type: ignore[operator]
        if name_of(node) == "flex_lib.zeros_and_scatter.default":
            (shape, indices, terms), example = node.args, node.meta["val"]
            if not indices:  # PyTorch 2.14 also scatters the gradient of a 0-d tensor.
                node.target, node.args = aten.clone.default, (terms,)
                return node
            with self._graph.inserting_before(node):
                options = {"dtype": example.dtype, "device": example.device}
                zeros = self._graph.call_function(aten.zeros.default, (shape,), options)
            zeros.meta["val"] = example
            node.target, node.args = aten.index_put.default, (zeros, indices, terms, True)
        return node
