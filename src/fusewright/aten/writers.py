"""Calls that return updated copies of their arguments, and their forms that make no copy.

Most are custom ops that write their arguments, which AOTAutograd wraps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from fusewright import torch_private
from fusewright.aten.builder import Builder
from fusewright.aten.sparse import may_be_sparse
from fusewright.ir.dtypes import KERNEL_DTYPES
from fusewright.ir.symbolic import Int
from fusewright.ops.boundary import with_strides
from fusewright.ops.parts import storage_dtype
from fusewright.torch_private import wrapped_writes

aten = torch.ops.aten
_IN_PLACE: dict[Any, Callable[..., Tensor]] = {
    aten.index_put.default: aten.index_put_.default,
    aten.index_reduce.default: aten.index_reduce_.default,
    aten.scatter_reduce.two: aten.scatter_reduce_.two,
    aten.scatter.reduce: aten.scatter_.reduce,
    aten.scatter.value_reduce: aten.scatter_.value_reduce,
}


@dataclass(frozen=True)
class Writer:
    """Calls the op in `auto_functionalized`, on copies or on the tensors that it is given."""

    wrapper: str
    copies: bool = True

    def in_place(self) -> Writer:
        return replace(self, copies=False)

    def __call__(self, operator: Any, offsets: Sequence[int], /, **keywords: Any) -> Any:
        """`offsets` say where the wrapper takes each written tensor to begin in its storage."""

        def prepared(x: Any) -> Tensor | None:
            return None if x is None else with_strides(x.detach(), x.stride(), copy=self.copies)

        for name in wrapped_writes.written_keywords(self.wrapper, operator):
            keywords[name] = fx.node.map_aggregate(keywords[name], prepared)
        return wrapped_writes.call(self.wrapper, operator, keywords, offsets)

    def __str__(self) -> str:
        return self.wrapper


@dataclass(frozen=True)
class InPlace:
    """An ATen operator that writes its first argument, unseen by autograd."""

    operator: Callable[..., Tensor]

    def __call__(self, base: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        return self.operator(base.detach(), *arguments, **keywords)

    def __str__(self) -> str:
        return str(self.operator)


def in_place_form(node: fx.Node) -> InPlace | None:
    """For a scatter that is left to PyTorch."""
    operator = None if may_be_sparse(node) else _IN_PLACE.get(node.target)
    return InPlace(operator) if operator and _can_copy(node.meta["val"]) else None


def written_keywords(node: fx.Node) -> list[str]:
    """The keywords that hold what the call writes, if a plan can make their copies itself."""
    wrapper = wrapped_writes.wrapper_of(node)
    if wrapper is None or may_be_sparse(node):
        return []
    operator: Any = node.args[0]
    names = wrapped_writes.written_keywords(wrapper, operator)
    tensors = _written(node, names)
    return names if tensors and all(map(_can_copy, tensors)) else []


def writer_for(builder: Builder, node: fx.Node) -> tuple[Writer, tuple[Int, ...]]:
    """With its `offsets`. No view can depend on one that the graph is not given."""
    offsets = (builder.size(x.storage_offset()) for x in _written(node, written_keywords(node)))
    known = tuple(offset if builder.is_bound(offset) else 0 for offset in offsets)
    return Writer(str(wrapped_writes.wrapper_of(node))), known


def _written(node: fx.Node, names: list[str]) -> list[Tensor]:
    given = torch_private.leaves([node.kwargs.get(name) for name in names])
    return [x.meta["val"] for x in given if x is not None]


def _can_copy(x: Tensor) -> bool:
    return (
        storage_dtype(x.dtype) in KERNEL_DTYPES
        and x.device.type in ("cpu", "cuda")
        and x.layout is torch.strided
        and not x.is_neg()
        and not any(isinstance(step, int) and step == 0 for step in x.stride())
    )
