"""Samples of PyTorch's OpInfos at a large size.

A small sample's tensors are repeated, so their values stay in the op's domain. Its indices then
name only the first few places, and name them many times.
"""

from __future__ import annotations

import contextlib
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
from torch.utils.flop_counter import FlopCounterMode

from fusewright.aten.lowerings import LOWERINGS
from fusewright.aten.substitutes import SUBSTITUTES

Function = Callable[..., list[Tensor]]
DRAWN, TRIED = 40, 6
SLACK = 4
"""By this factor the largest tensor of a call may miss the size that was asked for."""

Rule = Callable[[Tensor, int, Tensor], bool]
GROWTHS: tuple[tuple[Rule, bool], ...] = (
    (lambda x, axis, first: True, False),
    (lambda x, axis, first: True, True),
    (lambda x, axis, first: x is first, False),
    (lambda x, axis, first: x is first and axis != 1, False),
    (lambda x, axis, first: axis == 0 and len(x) == len(first), False),
)
"""Which axes of which tensors grow, and whether shapes among the arguments do. Tried in order."""


def large_samples(
    info: Any, device: str, dtype: torch.dtype, elements: int
) -> Iterator[tuple[Function, list[Tensor]]]:
    """Calls that reach a lowering, each as a function of its tensors."""
    if dtype not in info.supported_dtypes(device):
        dtype = torch.int32
        if dtype not in info.supported_dtypes(device):
            return
    samples = [
        ((sample.input, *sample.args), sample.kwargs)
        for sample in itertools.islice(info.sample_inputs(device, dtype), DRAWN)
    ]
    random.Random(0).shuffle(samples)
    samples.sort(key=lambda sample: -_largest(sample))
    for args, kwargs in samples[:TRIED]:
        tensors = _tensors((args, kwargs))
        if _largest(tensors) < 2 or any(x.layout is not torch.strided for x in tensors):
            continue
        try:
            graph = aten_graph(substituted(_as_function(info.op, args, kwargs)), tensors).graph
        except Exception:
            continue
        if not any(str(node.target) in LOWERINGS for node in graph.nodes):
            return
        for rule, scales_shapes in GROWTHS:
            # Most of these ways do not suit the op, and it says so with any kind of error.
            with contextlib.suppress(Exception):
                yield _grown(info.op, args, kwargs, rule, scales_shapes, elements)
                break


def aten_graph(function: Function, inputs: Sequence[Tensor], table: Any = None) -> fx.GraphModule:
    # AOTAutograd traces in this way, which takes some ops apart and renames batch norm.
    with enable_python_dispatcher():
        return make_fx(function, table, "fake")(*inputs)


def substituted(function: Function) -> Function:
    """Calls what `torch.compile` puts in place of some of PyTorch's functions."""

    class Substitutes(TorchFunctionMode):
        def __torch_function__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            return SUBSTITUTES.get(op, op)(*args, **kwargs or {})

    def call(*tensors: Tensor) -> list[Tensor]:
        with Substitutes():
            return function(*tensors)

    return call


def _grown(
    op: Any, args: Sequence[Any], kwargs: Any, rule: Rule, scales_shapes: bool, elements: int
) -> tuple[Function, list[Tensor]]:
    tensors = _tensors((args, kwargs))
    grows = [
        [size > 1 and rule(x, axis, tensors[0]) for axis, size in enumerate(x.shape)]
        for x in tensors
    ]
    pairs = list(zip(tensors, grows, strict=True))
    factor = round(min((elements / x.numel()) ** (1 / sum(axes)) for x, axes in pairs if any(axes)))

    def scaled(value: Any) -> Any:
        if isinstance(value, tuple | list) and all(type(size) is int for size in value):
            return [size * factor if size > 1 else size for size in value]
        return value

    function = _as_function(op, [*map(scaled, args)] if scales_shapes else args, kwargs)

    def large(small: Iterable[Tensor]) -> list[Tensor]:
        repeats = ([factor if axis else 1 for axis in axes] for axes in grows)
        return [x.repeat(counts) for x, counts in zip(small, repeats, strict=True)]

    # Fake tensors tell whether the call is valid and what it costs, without running it.
    with torch._subclasses.FakeTensorMode() as mode:
        fakes = large(map(mode.from_tensor, tensors))
        with FlopCounterMode(display=False) as counter:
            results = function(*fakes)
    largest = _largest((fakes, results))
    if not elements / SLACK <= largest <= elements * SLACK:
        raise ValueError(f"its largest tensor has {largest} elements")
    if counter.get_total_flops() > SLACK * elements**1.5:
        raise ValueError("it has much more work than a square product")
    nodes = aten_graph(function, fakes).graph.nodes
    convolves = any(node.target is torch.ops.aten.convolution.default for node in nodes)
    if convolves and any(grows[1]):
        raise ValueError("its filter grew, and a convolution with a huge one takes minutes")
    if _largest([node.meta.get("val") for node in nodes]) > SLACK**3 * elements:
        raise ValueError("it is traced into steps that are much larger than its operands")
    return function, large(tensors)


def _as_function(op: Any, args: Sequence[Any], kwargs: Any) -> Function:
    leaves, structure = tree_flatten((tuple(args), kwargs))

    def function(*tensors: Tensor) -> list[Tensor]:
        given = iter(tensors)
        filled = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        args, kwargs = tree_unflatten(filled, structure)
        return _tensors(op(*args, **kwargs))

    return function


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _largest(tree: Any) -> int:
    return max((x.numel() for x in _tensors(tree)), default=0)
