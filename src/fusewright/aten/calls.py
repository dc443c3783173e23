"""An FX node as a call into PyTorch."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from fusewright import ops, torch_private
from fusewright.aten import library, ordering, writers
from fusewright.aten.builder import Builder
from fusewright.aten.declared import declared_results
from fusewright.aten.operands import resized
from fusewright.aten.sources import name_of
from fusewright.aten.sparse import may_be_sparse
from fusewright.ir.graph import HOST, TensorType, Value
from fusewright.ir.layout import Shape, dense_strides, memory_order
from fusewright.ir.symbolic import Int, Symbol
from fusewright.ops.boundary import SIZE

Path = tuple[int, ...]
_TRACKED = Tensor | torch.SymInt | torch.SymFloat | torch.SymBool


def call_pytorch(builder: Builder, node: fx.Node, reason: str | None) -> Any:
    """Add the call, with its operands in eager's strides. Returns what the node stands for."""
    operands: list[Value] = []
    shared: dict[Value, int] = {}
    written: list[int] = []

    def template(argument: Any, source: Any = None, *, is_written: bool = False) -> Any:
        if isinstance(argument, fx.Node):
            return template(
                builder.values[argument], argument.meta.get("val"), is_written=is_written
            )
        if isinstance(argument, list | tuple):
            sources = source or [None] * len(argument)
            return tuple(map(partial(template, is_written=is_written), argument, sources))
        if isinstance(argument, dict) and _holds_nodes(argument):
            raise NotImplementedError(f"{name_of(node)} takes a dictionary of tensors")
        if not isinstance(argument, Value):
            return argument
        if isinstance(source, Tensor) and argument.device != HOST:
            argument = laid_out(argument, builder.sizes.shape(source.stride()))
        # A written operand is replaced by its copy, which no other argument may then stand for.
        if is_written:
            written.append(len(operands))
        elif shared.setdefault(argument, len(operands)) < len(operands):
            return ops.Slot(shared[argument])
        operands.append(argument)
        return ops.Slot(len(operands) - 1)

    function, arguments, keywords = _flat_signature(node)
    function, arguments, keywords = ordering.completed(builder, node, function, arguments, keywords)
    names = writers.written_keywords(node)
    writer = None
    if names:
        writer, offsets = writers.writer_for(builder, node)
        arguments = (*arguments, offsets)
    in_place = writers.in_place_form(node)
    first = template(arguments[:1], is_written=in_place is not None)
    positional = (*first, *template(arguments[1:]))
    named = {name: template(keywords[name], is_written=True) for name in names}
    named |= {name: template(x) for name, x in keywords.items() if name not in named}
    example = node.meta.get("val")
    leaves = {path: None if may_be_sparse(node) else x for path, x in _leaves(example, ())}
    expected = [_describe(builder, leaf) for leaf in leaves.values()]
    builder.evaluate_foreign_sizes()
    measured = len(expected) - len(written) if node.meta.get("unbacked_bindings") else 0
    declared = [*(_measured(builder, *x) for x in expected[:measured]), *expected[measured:]]
    # A call that returns nothing still needs a result, for passes to know its node by.
    declared = declared or [(TensorType((), torch.bool, HOST), (), None)]
    call = ops.TorchCall(
        writer or function,
        positional,
        tuple(named.items()),
        tuple(
            ops.Result(path, entry[2]) for path, entry in zip(leaves or [()], declared, strict=True)
        ),
        tuple(entry[0] for entry in declared),
        tuple(entry[1] for entry in declared),
        reason,
        aliases=library.may_alias(node),
        has_effects=library.has_effects(node),
        written=tuple(enumerate(written, len(declared) - len(written))),
        in_place=writer.in_place() if writer else in_place,
    )
    results = call.results(*operands)
    binds = builder.bind([results[0].node])
    results = results if binds else declared_results(results[0].node)
    if binds or call.has_effects:
        builder.effects.append(results[0].node)
    found = {
        path: _adopt(builder, node, leaf, result, want[0], want[2], got[2])
        for (path, leaf), result, want, got in zip(
            leaves.items(), results, expected, declared, strict=False
        )
    }
    return _rebuild(example, (), found)


def _holds_nodes(argument: Any) -> bool:
    found: list[fx.Node] = []
    fx.node.map_arg(argument, found.append)
    return bool(found)


def laid_out(x: Value, strides: Shape) -> Value:
    """`x` in memory with these strides."""
    op = ops.as_run(x.node.op)
    if isinstance(op, ops.Input | ops.Materialize) and op.strides == strides:
        return x
    if isinstance(op, ops.TorchCall) and op.strides[x.position] == strides:
        return x
    return ops.materialize(x, strides)


class _FromLists:
    """Calls a function with lists turned back into its dictionary keywords and tuple arguments."""

    def __init__(self, function: Any, keys: dict[str, list[Any]], tuples: set[int]) -> None:
        self.function = function
        self.keys = keys
        self.tuples = tuples

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        rebuilt = {
            name: dict(zip(keys, keywords[name], strict=True)) for name, keys in self.keys.items()
        }
        given = (tuple(x) if i in self.tuples else x for i, x in enumerate(arguments))
        returned = self.function(*given, **keywords | rebuilt)
        return list(returned.values()) if isinstance(returned, dict) else returned

    def __repr__(self) -> str:
        return str(self.function)


def _flat_signature(node: fx.Node) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """Triton kernels take dictionaries and higher-order ops tuples. A `TorchCall` passes lists."""
    keys = {name: list(value) for name, value in node.kwargs.items() if isinstance(value, dict)}
    tuples = {i for i, x in enumerate(node.args) if isinstance(x, tuple)}
    if not keys and not (tuples and torch_private.is_higher_order(node.target)):
        return node.target, node.args, dict(node.kwargs)
    keywords = {k: list(v.values()) if isinstance(v, dict) else v for k, v in node.kwargs.items()}
    return _FromLists(node.target, keys, tuples), node.args, keywords


def _leaves(example: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(example, list | tuple | dict):
        for position, item in enumerate(example.values() if isinstance(example, dict) else example):
            yield from _leaves(item, (*path, position))
    elif isinstance(example, _TRACKED):
        yield path, example


def _rebuild(example: Any, path: Path, found: dict[Path, Any]) -> Any:
    if isinstance(example, dict):
        return dict(zip(example, _rebuild(list(example.values()), path, found), strict=True))
    if isinstance(example, list | tuple):
        return [_rebuild(item, (*path, position), found) for position, item in enumerate(example)]
    return found.get(path, example)


def _describe(builder: Builder, example: Any) -> tuple[TensorType, Shape, Int | None]:
    """A result's type, its strides, and the expression that it equals if it is an integer."""
    if isinstance(example, Tensor):
        return builder.type_of(example), builder.sizes.shape(example.stride()), None
    if isinstance(example, torch.SymInt):
        return SIZE, (), builder.size(example)
    dtype = torch.float64 if isinstance(example, torch.SymFloat) else torch.bool
    return TensorType((), dtype, HOST), (), None


def _measured(
    builder: Builder, result: TensorType, strides: Shape, number: Int | None
) -> tuple[TensorType, Shape, Int | None]:
    """A result that depends on data, with a new symbol wherever tracing assumed its value."""

    def is_open(size: Int) -> bool:
        return isinstance(size, Symbol) and not builder.is_bound(size)

    if number is not None:
        return result, strides, number if is_open(number) else builder.sizes.fresh()
    if any(map(is_open, result.shape)):
        return result, strides, None
    shape = tuple(builder.sizes.fresh(0) for _ in result.shape)
    return result.with_shape(shape), dense_strides(shape, memory_order(strides)), None


def _adopt(
    builder: Builder,
    node: fx.Node,
    example: Any,
    result: Value,
    expected: TensorType,
    expected_number: Int | None,
    number: Int | None,
) -> Any:
    """What a result stands for, once the assumptions that tracing made about it are checked."""
    pairs = list(zip(result.shape, expected.shape, strict=True))
    if number is not None and expected_number is not None:
        pairs.append((number, expected_number))
    for actual, assumed in pairs:
        if actual != assumed:
            problem = f"the result of {name_of(node)} breaks what the program assumes of it"
            builder.require(actual, assumed, problem, exact=True)
    if isinstance(example, Tensor):
        return resized(result, expected.shape)
    if isinstance(example, torch.SymInt):
        return expected_number
    if example is not None:
        builder.name_host_number(example, result)
    return result
