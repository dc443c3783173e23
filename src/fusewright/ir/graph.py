"""The tensor graph: immutable, in SSA form, with explicit casts and broadcasts."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NoReturn, Self, TypeAlias

import torch

from fusewright.errors import GraphError
from fusewright.ir import dtypes
from fusewright.ir.layout import Shape
from fusewright.ir.symbolic import Int, Sym, Symbol, hint, product, substitute, symbols

Operand: TypeAlias = "Value | dtypes.Number | Sym"

HOST = torch.device("meta")
"""The device of a value that is a Python number at run time, not a tensor."""
MAIN_MEMORY = torch.device("cpu")
"""The device of the tensors that the host can read without waiting."""

GENERATED_CODE = ("<string>", "<eval_with_key>")
"""How the file names of code that was made from text begin. A reader cannot open such a file."""

OPERATORS: dict[str, Callable[..., Value]] = {}
"""Builders of the elementwise ops by name. `ops` fills it; `Value`'s operators read it."""


class HoldsSizes:
    """Marks a dataclass whose fields are searched for symbols when it is an op's attribute."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class TensorType(HoldsSizes):
    shape: Shape
    dtype: torch.dtype
    device: torch.device

    def with_shape(self, shape: Iterable[Int]) -> TensorType:
        return TensorType(tuple(shape), self.dtype, self.device)

    def with_dtype(self, dtype: torch.dtype) -> TensorType:
        return TensorType(self.shape, dtype, self.device)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def typical_bytes(self) -> int:
        return hint(product(self.shape)) * self.dtype.itemsize

    def __str__(self) -> str:
        if self.device == HOST:
            return f"{dtypes.name(self.dtype)} number"
        return f"{dtypes.name(self.dtype)}{list(self.shape)} on {self.device}"


@dataclass(frozen=True, slots=True)
class Source:
    """Where a node came from: the user's line, and the op as the front end named it."""

    file: str
    line: int
    origin: str = ""
    call: str = dataclasses.field(default="", compare=False)
    """The function that the user called, such as `layer_norm`. It is empty in a loaded program."""
    module: str = dataclasses.field(default="", compare=False)
    """The path of the innermost module, such as `layers.0.mlp`."""
    layer: str = dataclasses.field(default="", compare=False)
    """That module's class in snake case, unless it is one of PyTorch's."""
    is_backward: bool = dataclasses.field(default=False, compare=False)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" + (f" ({self.origin})" if self.origin else "")


_source: ContextVar[Source | None] = ContextVar("source", default=None)


@contextmanager
def located(source: Source | None) -> Iterator[None]:
    """Attribute the nodes built in the block to `source`."""
    token = _source.set(source)
    try:
        yield
    finally:
        _source.reset(token)


@dataclass(frozen=True, eq=False)
class Op(HoldsSizes):
    """An operation. Its fields are its attributes and its methods are its rules."""

    is_pure: ClassVar[bool] = True
    """Whether equal nodes may be merged and moved past each other."""

    @property
    def name(self) -> str:
        return snake_case(type(self).__name__)

    def infer(self, *operands: TensorType) -> TensorType | tuple[TensorType, ...]:
        """The type of each result. Refuses operands that do not fit."""
        raise NotImplementedError

    def reference(self, *operands: Any) -> Any:
        """The result in plain PyTorch, for an op whose attributes hold no symbols."""
        raise NotImplementedError

    def refuse(self, problem: str) -> NoReturn:
        raise GraphError(f"{self.name}: {problem}", at=_source.get())

    def results(self, *operands: Value) -> tuple[Value, ...]:
        """Add a node that applies this op."""
        types = self.infer(*(operand.type for operand in operands))
        return Node(self, operands, types if isinstance(types, tuple) else (types,)).results

    def __call__(self, *operands: Value) -> Value:
        (result,) = self.results(*operands)
        return result

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        found: set[Symbol] = set()

        def collect(size: Sym) -> Int:
            found.update(size.symbols)
            return size

        _map_sizes(self, collect)
        return frozenset(found)

    def substituted(self, values: Mapping[Symbol, Int]) -> Self:
        """This op with symbols replaced in its attributes."""
        if not self.symbols:
            return self
        bound: Self = _map_sizes(self, lambda size: substitute(size, values))
        return bound


def snake_case(name: str) -> str:
    return re.sub(r"\B(?=[A-Z])", "_", name).lower()


def short_name(operator: str) -> str:
    """`layer_norm` for `aten.native_layer_norm.default`."""
    parts = operator.split(".")
    return parts[len(parts) > 1].strip("_").removeprefix("native_")


def _map_sizes(value: Any, change: Callable[[Sym], Int]) -> Any:
    if isinstance(value, Sym):
        return change(value)
    if isinstance(value, tuple):
        return tuple(_map_sizes(item, change) for item in value)
    if dataclasses.is_dataclass(value) and isinstance(value, HoldsSizes):
        names = (field.name for field in dataclasses.fields(value))
        fields = {name: _map_sizes(getattr(value, name), change) for name in names}
        return dataclasses.replace(value, **fields)
    return value


class Node:
    """One application of an op. Serial numbers give program order, which is topological."""

    __slots__ = ("op", "operands", "results", "serial", "source")
    __match_args__ = ("op", "operands")
    _serials = itertools.count()

    def __init__(self, op: Op, operands: Sequence[Value], types: Iterable[TensorType]) -> None:
        self.op = op
        self.operands = tuple(operands)
        self.results = tuple(Value(self, i, result) for i, result in enumerate(types))
        self.source = _source.get()
        self.serial = next(self._serials)

    @property
    def symbols(self) -> frozenset[Symbol]:
        sizes = (symbols(size) for result in self.results for size in result.shape)
        return self.op.symbols.union(*sizes)

    def __repr__(self) -> str:
        return f"<{self.op.name} #{self.serial}>"


class Value:
    """One result of a node. Compares by identity; arithmetic operators add nodes."""

    __slots__ = ("node", "position", "type")
    __match_args__ = ("node",)

    def __init__(self, node: Node, position: int, type: TensorType) -> None:
        self.node = node
        self.position = position
        self.type = type

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.type.dtype

    @property
    def device(self) -> torch.device:
        return self.type.device

    def __repr__(self) -> str:
        return f"<{self.node.op.name} #{self.node.serial}: {self.type}>"

    def __neg__(self) -> Value:
        return OPERATORS["neg"](self)

    def __add__(self, other: Operand) -> Value:
        return OPERATORS["add"](self, other)

    def __radd__(self, other: Operand) -> Value:
        return OPERATORS["add"](other, self)

    def __sub__(self, other: Operand) -> Value:
        return OPERATORS["sub"](self, other)

    def __rsub__(self, other: Operand) -> Value:
        return OPERATORS["sub"](other, self)

    def __mul__(self, other: Operand) -> Value:
        return OPERATORS["mul"](self, other)

    def __rmul__(self, other: Operand) -> Value:
        return OPERATORS["mul"](other, self)

    def __truediv__(self, other: Operand) -> Value:
        return OPERATORS["div"](self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return OPERATORS["div"](other, self)

    def __and__(self, other: Operand) -> Value:
        return OPERATORS["bitwise_and"](self, other)

    def __or__(self, other: Operand) -> Value:
        return OPERATORS["bitwise_or"](self, other)

    def __invert__(self) -> Value:
        return OPERATORS["bitwise_not"](self)


@dataclass(frozen=True)
class Mutation:
    """`value` is written into the input `target`. Every op reads the old contents.

    An output that is this very `value` is returned as the updated input.
    """

    target: Value
    value: Value


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    mutations: tuple[Mutation, ...] = ()
    effects: tuple[Node, ...] = ()
    """Nodes that run though no output needs them: checks, and calls that bind a symbol."""

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """The live nodes in program order, inputs included."""
        roots = (*self.inputs, *self.outputs, *(m.value for m in self.mutations))
        live = {value.node for value in roots}.union(self.effects)
        pending = list(live)
        while pending:
            for operand in pending.pop().operands:
                if operand.node not in live:
                    live.add(operand.node)
                    pending.append(operand.node)
        return tuple(sorted(live, key=lambda node: node.serial))

    @cached_property
    def written(self) -> tuple[int, ...]:
        """The positions of the inputs that are mutated."""
        targets = {mutation.target for mutation in self.mutations}
        return tuple(i for i, value in enumerate(self.inputs) if value in targets)

    @cached_property
    def users(self) -> Mapping[Value, list[Node]]:
        """The distinct nodes that read each value."""
        users: dict[Value, list[Node]] = {v: [] for node in self.nodes for v in node.results}
        for node in self.nodes:
            for operand in dict.fromkeys(node.operands):
                users[operand].append(node)
        return users

    def __str__(self) -> str:
        names = {value: f"v{number}" for number, value in enumerate(self.users)}

        def listed(values: Iterable[Value]) -> str:
            return ", ".join(names[value] for value in values)

        lines = [
            f"{listed(node.results)} = {node.op!r}({listed(node.operands)})"
            f"  # {'; '.join(str(result.type) for result in node.results)}"
            for node in self.nodes
        ]
        lines += [f"{names[m.target]}[...] = {names[m.value]}" for m in self.mutations]
        return "\n".join([*lines, f"return {listed(self.outputs)}"])
