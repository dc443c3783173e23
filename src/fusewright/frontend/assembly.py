"""From a graph of Dynamo's to a function: by tracing it, or from what tracing it once left."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fusewright import torch_private
from fusewright.aten import dispatch, recomputation
from fusewright.aten.attention_forms import simplify_attention
from fusewright.aten.cross_entropy import shorten_cross_entropy
from fusewright.aten.decompositions import decompositions
from fusewright.aten.input_labels import inherit_labels
from fusewright.aten.max_pool import save_byte_positions
from fusewright.aten.regions import inline_regions
from fusewright.aten.saved_layouts import mark_saved_images
from fusewright.aten.substitutes import substitute_calls
from fusewright.frontend.compiled import CompiledGraph, Observer, Role, StoredPlan
from fusewright.frontend.graph_cache import Traced
from fusewright.frontend.input_views import viewing_inputs
from fusewright.frontend.linear_loss.matching import chunk_linear_losses
from fusewright.frontend.settings import Settings
from fusewright.frontend.unused_results import omitting_zero_gradients
from fusewright.runtime.executable import Arguments
from fusewright.runtime.labels import Place
from fusewright.runtime.overlap import OverlapError
from fusewright.runtime.plan import Boxed
from fusewright.torch_private import dynamo, wrappers

logger = logging.getLogger("fusewright")


@dataclass(frozen=True)
class Assembly:
    run: Callable[..., Any]
    graphs: Sequence[CompiledGraph]
    wrapper: bytes | None
    is_whole: bool
    """Whether `graphs` and `wrapper` are all that `run` is made of."""

    def traced(self) -> Traced | None:
        """None if it cannot be stored. A fault of the importer's is raised at the first call."""
        if not self.is_whole:
            return None
        try:
            return Traced(tuple(graph.stored() for graph in self.graphs), self.wrapper)
        except Exception as error:  # A library call may hold any object of the user's.
            logger.info("%s cannot be stored: %s", self.graphs[0].name, error)
            return None


def trace_module(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    name: str,
    settings: Settings,
    observer: Observer | None,
    *,
    to_store: bool,
) -> Assembly:
    training = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs)
    has_modes = training or torch_private.is_autocast_on()
    graphs: list[CompiledGraph] = []
    needs_wrapper = True

    def add(graph: fx.GraphModule, role: Role) -> Boxed:
        inherit_labels(graph, module)
        graphs.append(CompiledGraph(graph, role, name, settings, observer))
        return _boxed(graphs[-1])

    def inference(graph: fx.GraphModule, arguments: Sequence[Any]) -> Boxed:
        nonlocal needs_wrapper
        facts = dynamo.forward_facts(len(arguments))
        as_given = len(arguments) == len(inputs) and all(map(_is_plain, inputs))
        needs_wrapper = not as_given or has_modes or facts.needs_wrapper
        graphs.clear()  # Under autocast, AOTAutograd may be run a second time.
        inline_regions(graph)
        return add(graph, Role(facts.static_inputs, facts.updated_inputs, facts.input_views))

    def forward(graph: fx.GraphModule, arguments: Sequence[Any]) -> Boxed:
        facts = dynamo.forward_facts(len(arguments))
        graphs.clear()
        role = Role(facts.static_inputs, facts.updated_inputs, facts.input_views, facts.returned)
        return add(graph, role)

    def backward(graph: fx.GraphModule, _: Sequence[Any]) -> Boxed:
        placeholders = enumerate(graph.graph.find_nodes(op="placeholder"))
        saved = frozenset(i for i, x in placeholders if not x.name.startswith("tangents"))
        return add(graph, Role(saved, arguments=Arguments.SAVED))

    simplify_attention(module)
    chunk_linear_losses(module)
    substitute_calls(module)
    with wrappers.recording(module, to_store) as recorded:
        wrapped = dynamo.aot_compile(
            module,
            inputs,
            inference=inference,
            forward=forward,
            # Autograd may ask for this while Dynamo is tracing the function that called it.
            backward=torch.compiler.disable(backward),
            decompositions=decompositions(training=training, fuse_random=settings.fuse_random),
            before_split=_prepare_joint,
            after_split=_finish_halves,
        )
    if not needs_wrapper:
        return Assembly(graphs[0].as_function(), graphs, None, is_whole=True)
    wrapped = omitting_zero_gradients(wrapped) if training else wrapped
    run = _in_order_on_overlap(wrapped, lambda: module, name)
    return Assembly(run, graphs, recorded[-1] if recorded else None, is_whole=bool(recorded))


def assemble(
    traced: Traced,
    module: Callable[[], fx.GraphModule],
    name: str,
    settings: Settings,
    plans: Sequence[StoredPlan | None] = (None, None),
    moves: Mapping[Place, Place] | None = None,
) -> Callable[..., Any]:
    """`module` gives Dynamo's graph, which is needed only for arguments that overlap."""
    pairs = zip(traced.graphs, plans, strict=False)
    graphs = [CompiledGraph.restored(x, plan, name, settings, moves or {}) for x, plan in pairs]
    if traced.wrapper is None:
        return graphs[0].as_function()
    wrapped = wrappers.rebuilt(traced.wrapper, *map(_boxed, graphs))
    wrapped = omitting_zero_gradients(wrapped) if len(graphs) > 1 else wrapped
    return _in_order_on_overlap(wrapped, module, name)


def _boxed(graph: CompiledGraph) -> Boxed:
    if graph.role.arguments is not Arguments.SAVED:
        return dynamo.boxed(viewing_inputs(graph.as_boxed(), graph.role.input_views))

    @functools.cache
    def run_without(absent: tuple[int, ...]) -> Boxed:
        return (graph.without_inputs(absent) if absent else graph).as_boxed()

    # Autograd calls this with no guards, so Dynamo or autocast may be active at the time.
    def without_modes(arguments: list[Any]) -> list[Any]:
        absent = graph.absent_gradients(arguments)
        for position in reversed(absent):
            del arguments[position]
        with torch_private.without_autocast():
            return run_without(absent)(arguments)

    return dynamo.boxed(torch.compiler.disable(without_modes))


def _in_order_on_overlap(
    compiled: Callable[..., Any], module: Callable[[], fx.GraphModule], name: str
) -> Callable[..., Any]:
    """Run Dynamo's graph on overlapping arguments, since it keeps reads and writes in order."""
    has_warned = False

    def call(*arguments: Any) -> Any:
        nonlocal has_warned
        try:
            return compiled(*arguments)
        except OverlapError:
            if not has_warned:
                logger.warning(
                    "%s runs in PyTorch whenever an argument that is updated in place "
                    "overlaps another",
                    name,
                )
                has_warned = True
        return module()(*arguments)

    return call


def _prepare_joint(joint: fx.GraphModule) -> None:
    shorten_cross_entropy(joint)
    save_byte_positions(joint)
    dispatch.gather_permuted_gradients(joint)
    dispatch.gather_tokens_again(joint)
    recomputation.keep_keys(joint)


def _finish_halves(forward: fx.GraphModule, backward: fx.GraphModule, returned: int) -> None:
    recomputation.settle_library_draws(forward, backward)
    inline_regions(forward)
    inline_regions(backward)
    mark_saved_images(forward, backward, returned)


def _is_plain(argument: object) -> bool:
    return isinstance(argument, int | torch.SymInt) or dynamo.is_plain_tensor(argument)
