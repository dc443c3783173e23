"""From an FX graph of functional ATen ops to our graph."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor, fx

from fusewright import ops, torch_private
from fusewright.aten import library, storage
from fusewright.aten.builder import Builder
from fusewright.aten.calls import call_pytorch, laid_out
from fusewright.aten.emulation import Emulation, is_emulated
from fusewright.aten.flex_attention import is_flex_attention, lower_flex_attention
from fusewright.aten.gradients import with_pytorch_gradient
from fusewright.aten.input_labels import LABEL
from fusewright.aten.lowering import Call, Unsupported
from fusewright.aten.lowerings import LOWERINGS
from fusewright.aten.lowerings.random import is_key_draw
from fusewright.aten.operands import as_tensor, resized
from fusewright.aten.sizes import Sizes
from fusewright.aten.sources import name_of, source_of
from fusewright.aten.sparse import as_dense, mark_sparse, may_be_sparse
from fusewright.aten.validity import eager_refusal
from fusewright.aten.views import as_view, operands_as_views
from fusewright.errors import CompilerError, GraphError, InputError
from fusewright.ir import dtypes
from fusewright.ir.graph import HOST, Graph, Mutation, TensorType, Value, located
from fusewright.ir.symbolic import Sym
from fusewright.ops.parts import is_native


@dataclass(frozen=True)
class Imported:
    graph: Graph
    """Takes the FX graph's arguments, and returns those of its results that are not constants."""
    constants: dict[int, Any]
    """The other results, such as the None of an unused gradient, by their position."""
    values: dict[fx.Node, Any]
    """What each FX node became, so that the import can be checked node by node."""
    sizes: Sizes

    def results(self, outputs: list[Any]) -> list[Any]:
        """The FX graph's results, made in place from the outputs of `graph`."""
        for position, constant in self.constants.items():
            outputs.insert(position, constant)
        return outputs

    def outputs_before(self, position: int | None) -> int:
        """How many outputs of `graph` come before a position among the results."""
        if position is None:
            return len(self.graph.outputs)
        return position - sum(constant < position for constant in self.constants)


def import_graph(
    module: fx.GraphModule, *, saved_from: int | None = None, exact_views: bool = False
) -> Imported:
    """Translate a graph whose nodes carry fake tensors, as AOTAutograd and `make_fx` give it.

    Results have eager's strides and share memory as they do in eager. Those from position
    `saved_from` on are kept for a backward pass, so they never stand for an updated input.
    With `exact_views`, PyTorch makes any other that is a view whose strides we cannot derive.
    """
    with torch_private.real_tensors():
        return _Importer(module, saved_from).run(exact_views)


class _Importer:
    def __init__(self, module: fx.GraphModule, saved_from: int | None) -> None:
        self.module, self.saved_from = module, saved_from
        self.nodes: list[fx.Node] = list(module.graph.nodes)
        mark_sparse(self.nodes)
        returned = self.nodes[-1].args[0]
        self.returned: list[Any] = [*returned] if isinstance(returned, Sequence) else [returned]
        keys = Counter(node.meta["val"].device for node in self.nodes if is_key_draw(node))
        self.builder = Builder(keys)
        self.values = self.builder.values
        self.emulation = Emulation(self.builder)
        self.joined: set[fx.Node] = set()
        """Nodes that were joined from their parts, and so already have memory of their own."""
        self.mutations: dict[Value, Value] = {}
        tensors = [(i, n) for i, n in enumerate(self.returned) if _is_tensor(n)]
        self.roots = {storage.root_of(node) for _, node in tensors}
        """Nodes that must have memory of their own, as they have in eager."""
        self.copies: set[fx.Node] = set()
        """Copies that must keep an input's offset and gaps, and so are left to PyTorch."""
        for node in self.nodes:
            if library.sees_storage(node) and not (_updates_input(node) or _fuses_as_complex(node)):
                operands = list(filter(_is_tensor, node.all_input_nodes))
                self.roots.update(map(storage.root_of, operands))
                self.copies.update(copy for x in operands for copy in storage.copies_of_input(x))
        saved = {
            storage.root_of(n) for i, n in tensors if saved_from is not None and i >= saved_from
        }
        self.updates = {n.args[1] for n in self.nodes if _updates_input(n)} - saved
        """Nodes that are the new contents of an input."""
        viewed = {root for _, n in tensors if (root := storage.root_of(n)) is not n}
        self.viewed_updates = self.updates & viewed
        """The updates that a result is a view of, which no equal value may replace."""

    def run(self, exact_views: bool) -> Imported:
        placeholders = [node for node in self.nodes if node.op == "placeholder"]
        inputs = [self.argument(node) for node in placeholders]
        self.builder.bind([value.node for value in inputs])
        self.builder.evaluate_foreign_sizes()
        for node in self.nodes:
            if node.op in ("call_function", "get_attr"):
                self.add(node)
        results = [self.result(node) for node in self.returned]
        for position, node in self.shared_results() if exact_views else ():
            results[position] = as_view(self.builder, node, results[position])
        graph = Graph(
            tuple(inputs),
            tuple(x for x in results if isinstance(x, Value)),
            tuple(Mutation(target, value) for target, value in self.mutations.items()),
            tuple(self.builder.effects),
        )
        constants = {i: x for i, x in enumerate(results) if not isinstance(x, Value)}
        return Imported(graph, constants, self.values, self.builder.sizes)

    def shared_results(self) -> Iterator[tuple[int, fx.Node]]:
        """The caller's results that share memory with an input, old or updated, or one another."""
        tensors = [(i, n) for i, n in enumerate(self.returned[: self.saved_from]) if _is_tensor(n)]
        views = Counter(storage.root_of(node) for _, node in tensors)
        for position, node in tensors:
            root = storage.root_of(node)
            if root.op != "call_function" or root in self.updates or views[root] > 1:
                yield position, node

    def argument(self, node: fx.Node) -> Value:
        example = node.meta.get("val")
        if isinstance(example, Tensor):
            strides = self.builder.strides_of(node)
            value = ops.Input(
                node.meta.get(LABEL, node.name), self.builder.type_of(example), strides
            )()
            self.values[node] = value
        elif isinstance(example, int | torch.SymInt) and not isinstance(example, bool):
            self.values[node] = self.builder.size(example)
            value = ops.size_input(node.name, self.values[node])
        else:
            # Anything else is a host object that only a library call can use, or a number.
            is_float = isinstance(example, float | torch.SymFloat)
            value = ops.number_input(node.name, torch.float64 if is_float else torch.bool)
            self.values[node] = value
            if isinstance(example, torch.SymFloat | torch.SymBool):
                self.builder.name_host_number(example, value)
        return value

    def add(self, node: fx.Node) -> None:
        source = source_of(node)
        try:
            with located(source):
                self.values[node] = self.placed(node, self.translate(node))
        except InputError:
            raise
        except Exception as fault:  # Eager accepts the call, so the fault is ours.
            raise CompilerError(f"{type(fault).__name__}: {fault}", at=source) from fault

    def translate(self, node: fx.Node) -> Any:
        if node.op == "get_attr":
            held = reduce(getattr, str(node.target).split("."), self.module)
            return ops.Weight(node.name, held)() if isinstance(held, Tensor) else held
        if node.target is operator.getitem:
            whole, position = fx.node.map_arg(node.args, self.values.__getitem__)
            return whole[position]  # type: ignore[index]
        if _updates_input(node):
            return self.update(node)
        example = node.meta.get("val")
        if name_of(node) in library.CHECKED_WHILE_TRACING:
            return None
        if isinstance(example, torch.SymInt) and not _reads_data(node):
            size = self.builder.size(example)
            self.builder.evaluate_foreign_sizes()
            if self.builder.is_bound(size):
                return size
        if name_of(node).startswith("aten.sym_") and isinstance(example, int):
            return example
        if may_be_sparse(node):
            return call_pytorch(self.builder, node, "it makes or takes a sparse tensor")
        try:
            return self.lower(node)
        except Unsupported as refusal:
            parts = self.emulation.lower(node)
            if parts is not None and not self.stays_a_view(node):
                dtype = node.meta["val"].dtype
                if is_native(dtype):
                    return parts[0]
                self.joined.add(node)
                return self.emulation.joined(node)
            is_intended = parts is not None or library.belongs_in_library(node)
            reason = None if is_intended else str(refusal) or None
            sees_storage = library.sees_storage(node) or node in self.copies
            views = operands_as_views(self.builder, node) if sees_storage else {}
            with self.builder.standing_in(views):
                return call_pytorch(self.builder, node, reason)

    def stays_a_view(self, node: fx.Node) -> bool:
        """Whether PyTorch makes this view. If its readers all use its parts, that call is dead."""
        base = storage.viewed(node)
        if base is None or (node.meta["val"].dtype is torch.uint8 and not storage.escapes(node)):
            return False
        root, is_same_dtype = (
            storage.root_of(node),
            base.meta["val"].dtype is node.meta["val"].dtype,
        )
        return is_same_dtype or root.op != "call_function" or root in self.roots

    def lower(self, node: fx.Node) -> Any:
        if is_flex_attention(node):
            return lower_flex_attention(self.builder, node, import_graph)
        lowering = LOWERINGS.get(name_of(node))
        if lowering is None:
            raise Unsupported("the op has no lowering")
        if node in self.copies:
            raise Unsupported("a later op reads its result's memory by offsets")
        if any(_is_tensor(x) and x.meta["val"].is_neg() for x in node.all_input_nodes):
            raise Unsupported("an operand is negated lazily, which its memory does not show")
        example = node.meta["val"]
        examples = example if isinstance(example, list | tuple) else [example]
        types = tuple(self.builder.type_of(x) if isinstance(x, Tensor) else None for x in examples)
        self.builder.evaluate_foreign_sizes()
        present = [result for result in types if result is not None]
        if not (lowering.finds_sizes or all(self.builder.is_bound(*x.shape) for x in present)):
            raise Unsupported  # Only a library can find a size that depends on data.
        arguments, keywords = fx.node.map_arg((node.args, node.kwargs), self.values.__getitem__)
        _check_operands(
            present,
            list(_flatten([arguments, list(keywords.values())])),
            lowering.takes_host_numbers,
        )
        if refusal := eager_refusal(node):
            raise Unsupported(f"PyTorch may refuse the call: {refusal}")
        call = Call(node, types, self.builder)
        results = lowering.function(call, *arguments, **keywords)
        if examples is not example:
            result = _conform(results, present[0])
            return with_pytorch_gradient(call, result, *arguments, **keywords)
        pairs = zip(results, types, strict=True)
        return [None if x is None or like is None else _conform(x, like) for x, like in pairs]

    def placed(self, node: fx.Node, value: Any) -> Any:
        """Give a root its memory before views of it are taken."""
        if node not in self.roots or node.op == "get_attr" or library.is_in_flight(node):
            return value
        if node in self.joined and node not in self.updates:
            return value
        private = node not in self.updates or node in self.viewed_updates
        # Floats of 8 bits are joined into private memory, which would be copied if asked for twice.
        value = _contents(value) if node in self.joined else value
        return ops.materialize(value, self.builder.strides_of(node), private=private)

    def update(self, node: fx.Node) -> Value:
        target, source = fx.node.map_arg(node.args[:2], self.values.__getitem__)
        assert isinstance(target, Value)
        assert isinstance(source, Value)
        if may_be_sparse(node):
            source = as_dense(source, self.builder.type_of(node.all_input_nodes[-1].meta["val"]))
        elif node.args[1] not in self.viewed_updates:
            source = _contents(self.emulation.contents(node.all_input_nodes[-1]) or source)
        self.mutations[target] = as_tensor(source, target.type)
        return self.mutations[target]

    def result(self, node: Any) -> Any:
        if not isinstance(node, fx.Node):
            return node
        value = self.values[node]
        with located(source_of(node)):
            if isinstance(value, Sym):
                return ops.Size(value)()
            if not _is_tensor(node) or _updates_input(node):
                return value
            strides, written = self.builder.strides_of(node), list(self.mutations.values())
            # A mutation's own value is returned as the updated input, and nothing else may be.
            is_update = node in self.updates and node in self.roots and node.op == "call_function"
            if is_update and node not in self.viewed_updates:
                source = _contents(value)
                if written.count(source) == 1:
                    return source
                return ops.materialize(source, strides, private=True)
            return ops.materialize(value, strides) if value in written else laid_out(value, strides)


def _contents(value: Value) -> Value:
    """`value` apart from any memory that it has been given."""
    while isinstance(value.node.op, ops.Materialize):
        value = value.node.operands[0]
    return value


def _is_tensor(node: Any) -> bool:
    is_dense = isinstance(node, fx.Node) and not may_be_sparse(node)
    return is_dense and isinstance(node.meta.get("val"), Tensor)


def _updates_input(node: fx.Node) -> bool:
    return (
        node.target is torch.ops.aten.copy_.default
        and getattr(node.args[0], "op", "") == "placeholder"
    )


def _fuses_as_complex(node: fx.Node) -> bool:
    """Whether it reads computed pairs as complex numbers, which needs no memory for them."""
    return (
        node.target is torch.ops.aten.view_as_complex.default
        and is_emulated(node)
        and storage.root_of(node).op == "call_function"
        and not storage.copies_of_input(node)
    )


def _reads_data(node: fx.Node) -> bool:
    """Whether an integer comes from a tensor's contents, not from sizes."""
    return not name_of(node).startswith("aten.sym_") and any(map(_is_tensor, node.all_input_nodes))


def _flatten(arguments: Sequence[Any]) -> Iterator[Any]:
    for argument in arguments:
        if isinstance(argument, list | tuple):
            yield from _flatten(argument)
        else:
            yield argument


def _check_operands(results: list[TensorType], operands: list[Any], host_numbers: bool) -> None:
    """Raise `Unsupported` for what no lowering handles."""
    types = [x.type for x in operands if isinstance(x, Value)]
    for tensor in (*results, *types):
        if tensor.dtype not in dtypes.KERNEL_DTYPES:
            raise Unsupported(f"kernels do not compute in {dtypes.name(tensor.dtype)}")
        if tensor.device.type not in ("cpu", "cuda", HOST.type):
            raise Unsupported(f"kernels do not run on {tensor.device.type}")
        if tensor.device == HOST and not host_numbers:
            raise Unsupported("an argument is a number that is only known at run time")
    if any(isinstance(x, complex) for x in operands):
        raise Unsupported("kernels do not compute with complex numbers")
    if not host_numbers and len({tensor.device for tensor in (*results, *types)}) > 1:
        raise Unsupported("its tensors are on several devices")


def _conform(x: Value, like: TensorType) -> Value:
    if x.type == like:
        return x
    if x.device != like.device:
        raise GraphError(f"a lowering gave {x.type} in place of {like}")
    x = ops.cast(x, like.dtype)
    return resized(x, like.shape) if _same_but_for_symbols(x, like) else ops.reshape(x, like.shape)


def _same_but_for_symbols(x: Value, like: TensorType) -> bool:
    return x.rank == like.rank and all(
        a == b or isinstance(a, Sym) or isinstance(b, Sym)
        for a, b in zip(x.shape, like.shape, strict=True)
    )
