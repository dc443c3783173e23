"""Spares a backward pass the zero gradients of results that the caller has not used.

A language model returns its logits beside its loss. Autograd would fill their gradient with zeros,
which the backward pass would then read. Here it gives None, and the zeros become a constant.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from fusewright import ops
from fusewright.ir.dtypes import KERNEL_DTYPES
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ir.rewrite import rewrite_with_origin
from fusewright.torch_private import dynamo

FEWEST_ELEMENTS = 1 << 20
"""Each set of unused results has a plan of its own, which fewer zeros would not repay."""


def omitting_zero_gradients(run: Callable[..., Any]) -> Callable[..., Any]:
    """`run` is AOTAutograd's function. Dynamo's guards make each of its calls like the first."""
    is_known, loss = False, None

    def call(*arguments: Any) -> Any:
        nonlocal is_known, loss
        results = run(*arguments)
        if not is_known:
            is_known, loss = True, _loss_beside_large_results(arguments, results)
        if loss is not None:
            dynamo.omit_zero_gradients(results[loss].grad_fn)
        return results

    return call


def _loss_beside_large_results(arguments: Sequence[Any], results: Sequence[Any]) -> int | None:
    """The position of a 0-d result that has the same backward pass as a large one."""
    given, made = ([x for x in xs if isinstance(x, Tensor)] for xs in (arguments, results))
    # AOTAutograd takes the gradient of a subclass apart, and cannot do that to None.
    if not all(map(dynamo.is_plain_tensor, (*given, *made))):
        return None
    if any(x.requires_grad and x.dtype not in KERNEL_DTYPES for x in (*given, *made)):
        return None  # A graph has no constants of such a dtype.
    large = {x.grad_fn for x in made if x.numel() >= FEWEST_ELEMENTS}
    own = large - {None, *(x.grad_fn for x in given)}
    scalars = ((n, x) for n, x in enumerate(results) if isinstance(x, Tensor) and x.ndim == 0)
    return next((n for n, x in scalars if x.grad_fn in own), None)


def with_zeros(graph: Graph, absent: Collection[int]) -> Graph:
    """`graph` without the inputs at these positions, which are zero wherever it reads them."""
    dropped = {graph.inputs[position].node for position in absent}

    def rule(node: Node, origin: Node) -> Value | None:
        return ops.full_like(node.results[0], 0) if origin in dropped else None

    rewritten = rewrite_with_origin(graph, rule)
    kept = (x for position, x in enumerate(rewritten.inputs) if position not in absent)
    return replace(rewritten, inputs=tuple(kept))
