"""The functions of PyTorch that we replace before tracing takes them apart."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fusewright.aten.attention import attend
from fusewright.aten.cumprod import cumprod
from fusewright.aten.resize import interpolate, upsample_bilinear
from fusewright.errors import InputError
from fusewright.torch_private import shapes, tracing


def _dtype_checked(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For an op that tracing always decomposes, so that `validity` never gets to try it."""

    def stand_in(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return shapes.example_of(x)
        return torch.zeros([1] * x.ndim, dtype=x.dtype, device=x.device)

    def checked(*arguments: Any, **keywords: Any) -> Tensor:
        try:
            with tracing.eagerly():
                given, named = fx.node.map_aggregate((arguments, keywords), stand_in)
                function(*given, **named)
        except Exception as error:
            if "not implemented for" in str(error):  # Any other error may be due to the stand-ins.
                raise InputError(f"{function.__name__}: {error}") from None
        return function(*arguments, **keywords)

    return checked


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    F.scaled_dot_product_attention: attend,
    torch.cumprod: cumprod,
    Tensor.cumprod: cumprod,
    F.interpolate: interpolate,
    F.upsample: interpolate,
    F.upsample_nearest: interpolate,
    F.upsample_bilinear: upsample_bilinear,
    **{f: _dtype_checked(f) for f in (F.hardshrink, F.multi_margin_loss, F.multilabel_margin_loss)},
}


def substitute_calls(module: fx.GraphModule) -> None:
    """Replace them in a graph from Dynamo, and in its subgraphs."""
    for part in module.modules():
        if not isinstance(part, fx.GraphModule):
            continue
        calls = [x for x in part.graph.nodes if _called(x) in SUBSTITUTES]
        for call in calls:
            with part.graph.inserting_before(call):
                new = part.graph.call_function(SUBSTITUTES[_called(call)], call.args, call.kwargs)
            call.replace_all_uses_with(new, propagate_meta=True)
            part.graph.erase_node(call)
        if calls:
            part.recompile()


def _called(node: fx.Node) -> Any:
    return getattr(Tensor, str(node.target), None) if node.op == "call_method" else node.target
