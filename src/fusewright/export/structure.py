"""How nested arguments and results map to the flat inputs and outputs of a graph."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from fusewright import torch_private
from fusewright.errors import InputError, TraceError
from fusewright.export import kv_caches

Tree: TypeAlias = "Leaf | Fixed | Branch"
Kind: TypeAlias = Literal["tuple", "list", "dict", "record"]

MAX_NESTING = 32
KEYED_KINDS = ("dict", "record")
_FIXED_TYPES = (bool, int, float, complex, str, type(None), torch.dtype, torch.device, Enum)
_TRACED_TYPES = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


class Record(dict[str, Any]):
    """What a loaded program returns for a model's output class: read by key, name or position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __missing__(self, position: int) -> Any:
        if not isinstance(position, int):
            raise KeyError(position)
        return list(self.values())[position]


torch_private.register_mapping(Record)


@dataclass(frozen=True)
class Leaf:
    position: int


@dataclass(frozen=True)
class Fixed:
    """A Python value that is constant in the trace, so every call must give the same one."""

    value: Any


@dataclass(frozen=True)
class Branch:
    kind: Kind
    children: tuple[Tree, ...]
    keys: tuple[Any, ...] = ()
    """For a mapping, or a record's fields."""
    rebuild: Callable[[list[Any]], Any] | None = field(default=None, compare=False)
    """Builds the user's own class. A file cannot store it, so it is None after loading."""


def describe(value: Any, leaves: list[Any], path: str, depth: int = 0) -> Tree:
    """The tree of `value`. Its tensors are added to `leaves`."""
    if isinstance(value, _TRACED_TYPES):
        leaves.append(value)
        return Leaf(len(leaves) - 1)
    if isinstance(value, _FIXED_TYPES):
        return Fixed(value)
    if depth == MAX_NESTING:
        raise TraceError(f"{path} is nested more than {MAX_NESTING} deep")
    opened = _opened(value)
    if opened is None:
        raise TraceError(
            f"{path} is a {type(value).__name__}, whose contents a trace cannot follow",
            hint="use tensors, numbers and strings, in tuples, lists, dictionaries and dataclasses",
        )
    kind, keys, items, rebuild = opened
    steps = zip(keys or range(len(items)), items, strict=True)
    children = tuple(describe(item, leaves, f"{path}[{key!r}]", depth + 1) for key, item in steps)
    return Branch(kind, children, keys, rebuild)


def _opened(
    value: Any,
) -> tuple[Kind, tuple[Any, ...], list[Any], Callable[..., Any] | None] | None:
    cls: Any = type(value)
    if cls in (tuple, list):
        return cls.__name__, (), list(value), None
    if isinstance(value, tuple):
        return "tuple", (), list(value), getattr(cls, "_make", cls)
    if isinstance(value, Mapping):
        keys = tuple(value)
        if cls is dict:
            return "dict", keys, list(value.values()), None
        make = partial(cls, value.default_factory) if isinstance(value, defaultdict) else cls
        kind: Kind = "record" if all(isinstance(key, str) for key in keys) else "dict"
        return kind, keys, list(value.values()), lambda xs: make(dict(zip(keys, xs, strict=True)))
    if kv_caches.is_cache(value):
        return "list", (), *kv_caches.opened_cache(value)
    if kv_caches.is_layer(value):
        return "record", *kv_caches.opened_layer(value)
    if dataclasses.is_dataclass(value):
        keys = tuple(entry.name for entry in dataclasses.fields(value))
        return "record", keys, [getattr(value, key) for key in keys], partial(_instance, cls, keys)
    return None


def _instance(cls: type, names: Sequence[str], items: Sequence[Any]) -> Any:
    """`__post_init__` has already had its effect on the items, so it must not run again."""
    instance: Any = object.__new__(cls)
    for name, item in zip(names, items, strict=True):
        object.__setattr__(instance, name, item)
    return instance


def build(tree: Tree, leaves: Sequence[Any]) -> Any:
    if isinstance(tree, Leaf):
        return leaves[tree.position]
    if isinstance(tree, Fixed):
        return tree.value
    items = [build(child, leaves) for child in tree.children]
    if tree.rebuild is not None:
        return tree.rebuild(items)
    if tree.kind in KEYED_KINDS:
        return (dict if tree.kind == "dict" else Record)(zip(tree.keys, items, strict=True))
    return tuple(items) if tree.kind == "tuple" else items


def match(tree: Tree, value: Any, leaves: list[Any], path: str) -> None:
    """Put the leaves of `value` in their places, or raise if it is not built like `tree`."""
    if isinstance(tree, Leaf):
        leaves[tree.position] = value
    elif isinstance(tree, Fixed):
        # Values are compared as text, because `0.0 == -0.0` and `nan != nan`.
        if type(value) is not type(tree.value) or repr(value) != repr(tree.value):
            found = "a tensor" if isinstance(value, Tensor) else repr(value)
            raise InputError(
                f"{path}: the program was traced with {tree.value!r}, got {found}",
                hint="trace it again, or pass a value that changes as a tensor",
            )
    else:
        kind, keys, items, _ = _opened(value) or (None, (), [], None)
        alike = (kind in ("tuple", "list")) == (tree.kind in ("tuple", "list"))
        # A function may go through a mapping in order, so the order of its keys counts too.
        if kind is None or not alike or (keys, len(items)) != (tree.keys, len(tree.children)):
            raise InputError(
                f"{path}: expected a {tree.kind} of {list(tree.keys) or len(tree.children)}, "
                f"got a {type(value).__name__}"
                + (f" of {list(keys) or len(items)}" if kind else "")
            )
        for key, child, item in zip(keys or range(len(items)), tree.children, items, strict=True):
            match(child, item, leaves, f"{path}[{key!r}]")


def leaf_paths(tree: Tree, path: tuple[Any, ...] = ()) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """The position of each leaf, and the keys that lead to it."""
    if isinstance(tree, Leaf):
        yield tree.position, path
    elif isinstance(tree, Branch):
        for key, child in zip(tree.keys or range(len(tree.children)), tree.children, strict=True):
            yield from leaf_paths(child, (*path, key))


@dataclass(frozen=True)
class CallParameter:
    name: str
    position: int | None
    """None if it can only be given by name."""
    tree: Tree


@dataclass(frozen=True)
class Signature:
    parameters: tuple[CallParameter, ...]
    result: Tree
    fixed_layout: bool = False
    """Whether the results may depend on the arguments' strides, so no others can be accepted."""
    leaf_count: int = field(init=False)

    def __post_init__(self) -> None:
        # Dynamo traces `flatten`, and cannot trace a cached property.
        count = sum(1 for parameter in self.parameters for _ in leaf_paths(parameter.tree))
        object.__setattr__(self, "leaf_count", count)

    @classmethod
    def flat(cls, names: Sequence[str], outputs: int) -> Signature:
        """Takes a graph's inputs one by one, and returns a list."""
        parameters = tuple(CallParameter(name, i, Leaf(i)) for i, name in enumerate(names))
        return cls(parameters, Branch("list", tuple(map(Leaf, range(outputs)))))

    @property
    def is_flat(self) -> bool:
        """Whether the positional arguments are the graph's inputs as they stand."""
        return all((p.position, p.tree) == (i, Leaf(i)) for i, p in enumerate(self.parameters))

    def flatten(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
        leaves: list[Any] = [None] * self.leaf_count
        positional, named = dict(enumerate(arguments)), dict(keywords)
        for parameter in self.parameters:
            if parameter.position in positional:
                value = positional.pop(parameter.position)
            elif parameter.name in named:
                value = named.pop(parameter.name)
            else:
                raise InputError(f"the argument {parameter.name} is missing")
            match(parameter.tree, value, leaves, parameter.name)
        if positional or named:
            raise InputError(
                f"got arguments that the trace did not: {[*positional, *named]}",
                hint=f"it took {[parameter.name for parameter in self.parameters]}",
            )
        return leaves

    def unflatten(self, leaves: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """Arguments and keywords that `flatten` turns into `leaves`."""
        arguments: list[Any] = []
        keywords = {}
        for parameter in self.parameters:
            if parameter.position == len(arguments):
                arguments.append(build(parameter.tree, leaves))
            else:
                keywords[parameter.name] = build(parameter.tree, leaves)
        return arguments, keywords
