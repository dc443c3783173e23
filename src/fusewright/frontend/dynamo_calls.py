"""Puts a call of a program or a definition into Dynamo's graph, as one node that names it."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar
from weakref import WeakValueDictionary

import torch

from fusewright import torch_private
from fusewright.errors import FusewrightError
from fusewright.torch_private import inlining

F = TypeVar("F", bound=Callable[..., Any])


class Inlinable(Protocol):
    def _inlined(self, arguments: Sequence[Any]) -> list[Any]:
        """The outputs, by ops that a recorder sees."""

    def _alone(self, arguments: Sequence[Any]) -> list[Any]:
        """The outputs, by its own kernels."""


_owners = WeakValueDictionary[str, Inlinable]()
_entry_points: list[Callable[..., Any]] = []


def new_key(owner: Inlinable, old: str = "") -> str:
    """Dynamo's graph can hold a string but no object, and it guards on the string."""
    if _owners.get(old) is owner:
        del _owners[old]
    _owners[key := uuid.uuid4().hex] = owner
    return key


def entry_point(function: F) -> F:
    """It runs as it is after a graph break, since Dynamo must not try to compile our compiler."""
    _entry_points.append(function)
    return function


@inlining.run_while_tracing
def prepare_dynamo() -> bool:
    """An entry point calls this first when Dynamo traces it. It is always true."""
    torch.compiler.allow_in_graph(inlined_program)
    for function in _entry_points:
        inlining.skip_frames(function)
    return True


@entry_point
def inlined_program(key: str, *arguments: Any) -> tuple[Any, ...]:
    """Dynamo answers `NotImplementedError` with a graph break, or under `fullgraph` reports it."""
    if (owner := _owners.get(key)) is None:
        raise NotImplementedError("a copy of a definition cannot become part of another program")
    if not torch_private.is_faking():
        return tuple(owner._alone(arguments))
    try:
        return tuple(owner._inlined(arguments))
    except FusewrightError as error:
        raise NotImplementedError(str(error)) from None
