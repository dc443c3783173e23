"""The `torch.compile` backend."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fusewright.aten import random, torch_private
from fusewright.aten.decompositions import decompositions
from fusewright.aten.importer import import_graph


def backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    def compile_aten(aten: fx.GraphModule, _: Sequence[Any]) -> Callable[[list[Any]], Any]:
        from fusewright.runtime.driver import compile_graph

        imported = import_graph(aten)
        plan = compile_graph(imported.graph)
        return torch_private.boxed(lambda arguments: imported.results(plan.run(*arguments)))

    training = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs)
    return torch_private.aot_compile(
        module,
        inputs,
        inference=compile_aten,
        forward=compile_aten,
        backward=compile_aten,
        decompositions=decompositions(training=training),
        prepare_joint=random.keep_keys,
    )
