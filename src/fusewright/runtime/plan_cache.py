"""Keeps plans on disk, in the kernel cache's folder and with its promises."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch

from fusewright import ops, torch_private
from fusewright.ir.graph import Graph
from fusewright.native import cache
from fusewright.runtime.backends import backend_for
from fusewright.runtime.overrides import Handled
from fusewright.runtime.plan import Plan
from fusewright.runtime.serialization import dump_plan, load_plan
from fusewright.torch_private import modes

logger = logging.getLogger("fusewright")

_PACKAGE = Path(__file__).parents[1]


def source_digest() -> str:
    digest = hashlib.sha256()
    for folder, children, names in os.walk(_PACKAGE):
        children[:] = sorted(set(children) - {"__pycache__"})
        for name in sorted(x for x in names if x.endswith((".py", ".pyc", ".cuh", ".ll"))):
            digest.update(f"{name}\0".encode() + Path(folder, name).read_bytes())
    return digest.hexdigest()


SOURCE = source_digest()


def is_enabled() -> bool:
    """`FUSEWRIGHT_CHECK` and the debugging tools need all the stages that a hit would skip."""
    off = ("0", "false", "no", "off")
    return (
        os.environ.get("FUSEWRIGHT_GRAPH_CACHE", "").lower() not in off
        and os.environ.get("FUSEWRIGHT_CHECK", "").lower() in ("", *off)
        and not modes.are_caches_disabled()
        and (_PACKAGE / "__init__.py").is_file()  # The source in a zip file has no digest.
    )


def versions() -> tuple[object, ...]:
    """The code that makes and reads an entry."""
    return SOURCE, sys.version_info[:3], str(torch.__version__), torch.version.git_version


def key_of(*facts: object) -> str:
    return cache.key_of(json.dumps((versions(), modes.global_modes(), facts), default=_plain))


def _plain(fact: object) -> object:
    """The order of a set differs between processes, and so does the text of what holds one."""
    if isinstance(fact, set | frozenset):
        return sorted(map(repr, fact))
    if dataclasses.is_dataclass(fact):
        return {field.name: getattr(fact, field.name) for field in dataclasses.fields(fact)}
    return repr(fact)


def store(key: str, data: bytes) -> None:
    imports = tuple(id(module.__spec__) for module in _our_modules(len(sys.modules)))
    if _source_after(imports) == SOURCE:
        cache.store(key, data)


@functools.lru_cache(1)
def _our_modules(total: int) -> list[ModuleType]:
    """They are looked for again only when the `total` number of modules has changed."""
    return [module for name, module in sys.modules.copy().items() if name.startswith("fusewright.")]


@functools.lru_cache(1)
def _source_after(imports: tuple[int, ...]) -> str:
    """A module that is imported or reloaded after an edit makes this process run a mix of both.

    Reading the source takes as long as scheduling a kernel, so it waits for such an import.
    """
    return source_digest()


def plan_key(graph: Graph, identity: str) -> str:
    """`identity` is a digest of the bytes that the graph was read from.

    An executable may since have narrowed its sizes or handed ops over, so both are in the key.
    """
    checks = [repr(node.op) for node in graph.effects if isinstance(node.op, ops.Require)]
    devices = {value.device for node in graph.nodes for value in node.results}
    backends = {str(x): backend_for(x) for x in devices if x.type in ("cpu", "cuda")}
    hardware = sorted((name, x.fingerprint, x.hardware, x.target) for name, x in backends.items())
    return key_of("plan", identity, checks, _handled(graph), hardware)


def _handled(graph: Graph) -> list[str]:
    return [node.op.name for node in graph.nodes if isinstance(node.op, Handled)]


def cached_plan(graph: Graph, identity: str, compile: Callable[[Graph], Plan]) -> Plan:
    """A plan that is found holds no graph, so it can run but cannot be explained."""
    if not is_enabled() or _handled(graph):  # Handlers belong to one process.
        return compile(graph)
    key = plan_key(graph, identity)
    if (data := cache.read(key)) is not None:
        try:
            with torch_private.real_tensors():
                return load_plan(data)
        except Exception as error:  # Whatever is wrong with an entry, compiling replaces it.
            logger.info("a cached plan could not be read: %s", error)
    plan = compile(graph)
    if plan.backends is not backend_for:  # The key describes the device's own back end.
        return plan
    try:
        store(key, dump_plan(plan))
    except Exception as error:  # A library call may hold any object of the user's.
        logger.info("a plan cannot be cached: %s", error)
    return plan
