"""Gives the inputs of AOTAutograd's graphs the user's names, in place of `primals_1`."""

from __future__ import annotations

import re
from collections.abc import Sequence

from torch import fx

from fusewright.aten.sources import attribute_path, source_of
from fusewright.torch_private import dynamo

LABEL = "fusewright_label"
"""In the `meta` of a placeholder."""


def label_arguments(module: fx.GraphModule, parameters: Sequence[str]) -> None:
    """For Dynamo's graph of a wrapper that passes `*inputs, **keywords` on to these parameters."""
    names = {f"inputs.{position}": name for position, name in enumerate(parameters)}
    nodes = module.graph.find_nodes(op="placeholder")
    for node, source in zip(nodes, dynamo.argument_sources(module), strict=True):
        path = attribute_path(source).removeprefix("keywords.")
        node.meta[LABEL] = re.sub(r"^inputs\.\d+", lambda x: names.get(x[0], x[0]), path)


def inherit_labels(graph: fx.GraphModule, captured: fx.GraphModule) -> None:
    """For a graph that AOTAutograd made of `captured`. It does nothing unless that has labels."""
    labels = [node.meta.get(LABEL) for node in captured.graph.find_nodes(op="placeholder")]
    for node in graph.graph.find_nodes(op="placeholder") if any(labels) else ():
        if (position := dynamo.argument_position(node)) is not None and position < len(labels):
            node.meta[LABEL] = labels[position] or node.name
        elif node.name.startswith("tangents"):
            node.meta[LABEL] = node.name.replace("tangents_", "gradient of result ")
        elif call := source_of(node).call:
            node.meta[LABEL] = f"saved from {call}"
