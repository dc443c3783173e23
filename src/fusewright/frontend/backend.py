"""The `torch.compile` backend."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import fx

from fusewright.errors import InputError
from fusewright.frontend import streams
from fusewright.frontend.artifacts import Artifact
from fusewright.frontend.assembly import assemble, trace_module
from fusewright.frontend.compiled import Observer
from fusewright.frontend.graph_cache import slot_for
from fusewright.frontend.settings import Settings, settings_for
from fusewright.runtime.progress import progress
from fusewright.torch_private import dynamo, wrappers

logger = logging.getLogger("fusewright")


def backend(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(..., backend="fusewright")` calls with each graph that it captures."""
    settings = settings_for(mode, options)
    if wrappers.is_ahead_of_time():
        return _compile_ahead_of_time(module, inputs, settings)
    return compile_module(module, inputs, settings)


def compile_module(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    settings: Settings,
    observer: Observer | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """`observer` is shown each plan and its arguments before it runs."""
    name = name or dynamo.frame_name()
    if streams.uses_streams(module):
        piece = partial(compile_module, settings=settings, observer=observer, name=name)
        return streams.compile_pieces(module, inputs, piece)
    if reason := dynamo.recompile_reason():
        logger.info("compiling %s again: %s", name, reason)
    slot = None if observer else slot_for(module, inputs, settings, name)
    restore = partial(assemble, module=lambda: module, name=name, settings=settings)
    if slot and (found := slot.load(lambda traced, moves: restore(traced, moves=moves))):
        logger.info("found %s in the cache", name)
        return found
    with progress(f"tracing {name}"):
        assembly = trace_module(module, inputs, name, settings, observer, to_store=bool(slot))
        if slot and (traced := assembly.traced()):
            slot.store(traced, name)
    return assembly.run


def _compile_ahead_of_time(
    module: fx.GraphModule, inputs: Sequence[Any], settings: Settings
) -> Artifact:
    if streams.uses_streams(module):
        raise InputError("aot_compile cannot save a function that uses streams or events")
    name, captured = dynamo.frame_name(), wrappers.dump_module(module)
    with progress(f"tracing {name}"):
        assembly = trace_module(module, inputs, name, settings, None, to_store=True)
        return Artifact.of(assembly, captured, name, settings)
