"""Finds in Dynamo's graph a cross-entropy that is the only reader of a linear layer's result.

The old nodes stay, since other code may ask for their sizes. Tracing then drops them as dead.
"""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fusewright.frontend.linear_loss.chunk import LogitStep, steps_as_text
from fusewright.frontend.linear_loss.function import chunked_loss
from fusewright.frontend.linear_loss.loop import most_rows
from fusewright.ir import dtypes
from fusewright.runtime.backends import backend_for
from fusewright.torch_private import dynamo, shapes, tracing

FEWEST_SAVED_BYTES = 128 << 20
"""A smaller saving is not worth a second pass over the gradient of the weight."""


def _spellings(names: str) -> frozenset[Any]:
    """The targets of nodes that call these, as methods, operators or functions."""
    functions = (getattr(x, name, name) for x in (torch, operator, F) for name in names.split())
    return frozenset({*names.split(), *functions})


_CASTS = frozenset({"to", "type", "type_as", "float", "double", "half", "bfloat16"})
_COPIES = _spellings("contiguous clone")
_RESHAPES = _spellings("view reshape flatten")
_TRANSPOSES = _spellings("transpose permute")
_ADDITIONS = _spellings("add add_ iadd")
_MULTIPLICATIONS = _spellings("mul mul_ imul")
_DIVISIONS = _spellings("div div_ truediv itruediv")
_TANH = _spellings("tanh tanh_")
_MATMULS = _spellings("matmul mm")
_SIZE_QUERIES = _spellings("size numel")


@dataclass
class _Match:
    """What lies between the product and the loss, in the order in which it runs."""

    steps: list[LogitStep] = field(default_factory=list)
    numbers: list[Any] = field(default_factory=list)
    views: list[fx.Node] = field(default_factory=list)
    """The reshapes and slices, which move whole rows and so can be applied before the product."""
    addition: fx.Node | None = None
    """Adds a bias to the product."""


def chunk_linear_losses(module: fx.GraphModule) -> None:
    """Subgraphs are left alone: under checkpointing, all three products would run twice."""
    graph = module.graph
    if graph.find_nodes(op="call_function", target=torch.autograd.grad):
        return  # It may ask for second derivatives, which the chunks do not have.
    losses = graph.find_nodes(op="call_function", target=F.cross_entropy)
    if sum(map(_replace, losses)):
        module.recompile()


def _replace(loss: fx.Node) -> bool:
    bound = inspect.signature(F.cross_entropy).bind(*loss.args, **loss.kwargs)
    bound.apply_defaults()
    given, match = bound.arguments, _Match()
    if not _is_plain_loss(given) or (product := _walk_back(loss, given["input"], match)) is None:
        return False
    x, weight, bias = _operands(product)
    if _example(x) is None or (held := _example(weight)) is None or held.ndim != 2:
        return False
    if bias is not None and (match.addition or not _is_bias(bias, product)):
        return False
    if not _pays(product, given["target"]):
        return False

    def add(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> fx.Node:
        node = loss.graph.call_function(function, arguments, keywords)
        node.meta = {key: value for key, value in loss.meta.items() if key != "example_value"}
        return node

    with loss.graph.inserting_before(product.next):
        x, weight, bias = (t and add(_as_read_by, product, t) for t in (x, weight, bias))
        weight = weight if product.target is F.linear else add(torch.t, weight)
    if match.addition is not None:
        with loss.graph.inserting_before(match.addition):
            bias = add(torch.clone, match.addition.args[1])
    for view in match.views:
        with loss.graph.inserting_after(view):
            is_slice = view.target is operator.getitem
            x = add(operator.getitem, x, view.args[1]) if is_slice else add(_regrouped, x, view)
    options = {name: given[name] for name in ("ignore_index", "reduction", "label_smoothing")}
    with loss.graph.inserting_after(loss):
        operands = x, weight, bias, given["target"], match.numbers
        new = add(chunked_loss, loss, *operands, steps=steps_as_text(match.steps), **options)
    loss.replace_all_uses_with(new, lambda user: user is not new)
    return True


def _as_read_by(product: Tensor, operand: Tensor) -> Tensor:
    """Autocast's cast. It is a copy, since the operand may be written before the loss is taken.

    Importing the graph drops a copy that nothing needs.
    """
    return operand.to(product.dtype, copy=True)


def _regrouped(x: Tensor, logits: Tensor) -> Tensor:
    return x.reshape(*logits.shape[:-1], x.shape[-1])


def _is_plain_loss(given: dict[str, Any]) -> bool:
    """Whether all rows weigh alike, so that the weight's gradient is known up to one factor."""
    labels, smoothing = _example(given["target"]), given["label_smoothing"]
    return (
        all(given[name] is None for name in ("weight", "size_average", "reduce"))
        and given["reduction"] in ("mean", "sum")
        and isinstance(smoothing, int | float)
        and 0 <= smoothing <= 1
        and labels is not None
        and labels.dtype is torch.int64
    )


def _walk_back(reader: fx.Node, node: Any, match: _Match) -> fx.Node | None:
    """The product that `node` is made of, if every op on the way is understood."""
    last, class_dim = _example(node), 1
    modes = dynamo.grad_modes(reader.graph)
    while last is not None and (result := _example(node)) is not None:
        is_alike = (result.device, result.requires_grad) == (last.device, last.requires_grad)
        is_alike = is_alike and modes[node] == modes[reader]
        is_private = all(user is reader or user.target in _SIZE_QUERIES for user in node.users)
        if not (is_alike and is_private and result.dtype in dtypes.FLOATS and result.ndim > 1):
            return None
        has_rows = class_dim == result.ndim - 1
        if node.target is F.linear or node.target in _MATMULS:
            return node if has_rows and "out" not in node.kwargs else None
        if match.addition or not node.args:
            return None
        source = node.args[0]
        if node.target in _TRANSPOSES and not has_rows and _swaps_last_dims(node):
            class_dim += 1
        elif has_rows and _moves_rows(node):
            match.views.insert(0, node)
            class_dim = source.meta["example_value"].ndim - 1
        elif (source := _elementwise_source(node, match)) is None:
            return None
        reader, node = node, source
    return None


def _elementwise_source(node: fx.Node, match: _Match) -> Any:
    """Adds `node` to the steps, and gives the operand that holds the logits."""
    (source, *others), dtype = node.args, node.meta["example_value"].dtype
    if node.target in _COPIES:
        return source
    if node.target in _CASTS:
        kind = "cast"
    elif node.kwargs:
        return None
    elif node.target in _TANH:
        kind = "tanh"
    elif node.target in _ADDITIONS and len(others) == 1 and _is_bias(others[0], source):
        kind, match.addition = "bias", node
    elif node.target in _MULTIPLICATIONS | _DIVISIONS:
        kind, number = "mul" if node.target in _MULTIPLICATIONS else "div", others[0]
        if kind == "mul" and _is_number(source):
            source, number = number, source
        if not _is_number(number):
            return None
        match.numbers.insert(0, number)
    else:
        return None
    match.steps.insert(0, LogitStep(kind, dtype))
    return source


def _moves_rows(node: fx.Node) -> bool:
    before, after = _example(node.args[0]), node.meta["example_value"]
    if before is None or before.dtype is not after.dtype or not _has_classes_of(before, after):
        return False
    if node.target is not operator.getitem:
        return node.target in _RESHAPES
    index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
    # A slice with a positive step that keeps the number of classes keeps every class.
    return all(item is Ellipsis or isinstance(item, slice) for item in index)


def _swaps_last_dims(node: fx.Node) -> bool:
    """For `[batch, classes, length]`, which `cross_entropy` also takes."""
    dims: Any = node.args[1:]
    dims = dims[0] if dims and isinstance(dims[0], tuple | list) else dims
    if node.meta["example_value"].ndim != 3 or not all(isinstance(dim, int) for dim in dims):
        return False
    return [dim % 3 for dim in dims] in ([1, 2], [2, 1], [0, 2, 1])


def _operands(product: fx.Node) -> list[Any]:
    """The input, the weight and the bias, each None if it is not given by position or by name."""
    named = dict(zip(("input", "weight", "bias"), product.args, strict=False)) | product.kwargs
    return [named.get(name) for name in ("input", "weight", "bias")]


def _pays(product: fx.Node, labels: fx.Node) -> bool:
    """Symbolic sizes count as they are in the traced call, so Dynamo gets no new guard."""
    logits, x = product.meta["example_value"], _operands(product)[0].meta["example_value"]
    rows = math.prod(map(shapes.example_of, labels.meta["example_value"].shape))
    classes, width = (shapes.example_of(t.shape[-1]) for t in (logits, x))
    is_large = rows * classes * logits.element_size() > FEWEST_SAVED_BYTES
    if not (is_large and classes and width and logits.device.type in ("cpu", "cuda")):
        return False
    target = backend_for(logits.device).target
    if logits.dtype in dtypes.HALVES and width % target.product_alignment:
        return False  # Only whole products are padded in this dim.
    saved = (rows - most_rows(classes, target)) * classes * logits.element_size()
    unrounded = (rows + classes) * width * dtypes.computation_dtype(logits.dtype).itemsize
    return bool(saved - unrounded * logits.requires_grad >= FEWEST_SAVED_BYTES)


def _example(node: Any) -> Tensor | None:
    """None for anything but a plain tensor: a number, a subclass, or one that `vmap` wraps."""
    example = node.meta.get("example_value") if isinstance(node, fx.Node) else None
    is_plain = isinstance(example, Tensor) and tracing.is_fake(example)
    return example if is_plain and example is not None and example.layout is torch.strided else None


def _is_number(x: Any) -> bool:
    value = x.meta.get("example_value") if isinstance(x, fx.Node) else x
    return isinstance(value, int | float | torch.SymInt | torch.SymFloat)


def _is_bias(node: Any, product: Any) -> bool:
    bias, logits = _example(node), _example(product)
    if bias is None or logits is None or bias.dtype not in dtypes.FLOATS:
        return False
    return bias.ndim == 1 and _has_classes_of(bias, logits)


def _has_classes_of(a: Tensor, b: Tensor) -> bool:
    """Sizes are compared as expressions, since comparing them as numbers would add guards."""
    sizes = [
        n if isinstance(n, int) else shapes.expression_of(n) for n in (*a.shape[-1:], *b.shape[-1:])
    ]
    return len(sizes) == 2 and bool(sizes[0] == sizes[1])
