"""Keeps on disk what AOTAutograd and the importer made of each graph from Dynamo."""

from __future__ import annotations

import logging
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fusewright.aten.sources import source_of
from fusewright.frontend.compiled import StoredGraph
from fusewright.frontend.settings import Settings
from fusewright.native import cache
from fusewright.runtime import plan_cache
from fusewright.runtime.labels import Place, place_of
from fusewright.torch_private import modes, wrappers
from fusewright.torch_private.captures import Capture

logger = logging.getLogger("fusewright")

MAX_ALTERNATIVES = 8
"""One graph with symbolic sizes has an entry for each way that tracing it has branched."""


@dataclass(frozen=True)
class Traced:
    """All that is left of tracing. Plans are cached apart, since each is made at its first call."""

    graphs: tuple[StoredGraph, ...]
    """An inference graph, or a forward and a backward pass."""
    wrapper: bytes | None
    """None if AOTAutograd has nothing to do around a call."""


class CacheSlot:
    """The place in the cache for one graph from Dynamo."""

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Any], settings: Settings) -> None:
        self._capture = capture = Capture(module, inputs)
        devices = sorted(map(describe_device, capture.devices))
        # An edit that only moves lines keeps the key, and `load` says where each has gone.
        graphs = (part.graph for part in module.modules() if isinstance(part, fx.GraphModule))
        sources = [source_of(x) for graph in graphs for x in graph.nodes if x.op.startswith("call")]
        self._places: dict[Place, int] = {}
        written = [
            (x.call, x.layer, self._places.setdefault(place_of(x), len(self._places)))
            for x in sources
        ]
        self._key = plan_cache.key_of(
            settings, devices, modes.tracing_modes(), capture.lines, written
        )
        self._number = 0

    def load(
        self, assemble: Callable[[Traced, Mapping[Place, Place]], Callable[..., Any]]
    ) -> Callable[..., Any] | None:
        """Stops at the first free or unreadable alternative, which `store` then fills."""
        for self._number in range(MAX_ALTERNATIVES):
            if (data := cache.read(self._entry_key())) is None:
                return None
            try:
                guards, places, traced = pickle.loads(data)
                if self._capture.admits(guards):
                    pairs = zip(places, self._places, strict=True)
                    compiled = assemble(traced, {old: new for old, new in pairs if old != new})
                    self._capture.assume(guards)
                    wrappers.count_hit()
                    return compiled
            except Exception as error:  # Whatever is wrong with an entry, tracing replaces it.
                logger.info("a cached graph could not be read: %s", error)
                return None
        return None

    def store(self, traced: Traced, name: str) -> None:
        try:
            entry = self._capture.new_guards(), list(self._places), traced
            plan_cache.store(self._entry_key(), pickle.dumps(entry))
        except Exception as error:  # PyTorch cannot put every guard in terms of the arguments.
            logger.info("%s is not cached: %s", name, error)

    def _entry_key(self) -> str:
        return cache.key_of(self._key, str(self._number))


def slot_for(
    module: fx.GraphModule, inputs: Sequence[Any], settings: Settings, name: str
) -> CacheSlot | None:
    if not (plan_cache.is_enabled() and wrappers.can_record()):
        return None
    try:
        return CacheSlot(module, inputs, settings)
    except Exception as error:  # A graph that cannot be described is traced in every process.
        logger.info("%s is not cached: %s", name, error)
        return None


def describe_device(device: torch.device) -> str:
    """PyTorch chooses kernels for attention and convolution by these while it traces."""
    if device.type != "cuda":
        return f"{device} {torch.backends.cpu.get_cpu_capability()}"
    model = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
    return f"{device} {model} {torch.version.cuda} {torch.backends.cudnn.version()}"
