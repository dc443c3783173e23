"""Sharing one executor among equal fusions."""

from __future__ import annotations

import functools
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

from fusewright.errors import InputError
from fusewright.nvfuser.executor import FusionExecutorCache
from fusewright.nvfuser.record.fusion import Fusion


class LRUCache:
    def __init__(self, max_fusions: int = 16384) -> None:
        if max_fusions < 1:
            raise InputError(f"max_fusions must be at least 1, got {max_fusions}")
        self.max_fusions = max_fusions
        self._executors: OrderedDict[Hashable, FusionExecutorCache] = OrderedDict()
        """The most recently used last."""
        self._hits: Counter[FusionExecutorCache] = Counter()
        self._lookups = self._compiled = 0
        self._lock = threading.Lock()

    def cache_compile(self, fusion: Fusion) -> FusionExecutorCache:
        key = fusion.structure()
        with self._lock:
            self._lookups += 1
            if key in self._executors:
                self._executors.move_to_end(key)
                self._hits[self._executors[key]] += 1
            else:
                self._executors[key] = FusionExecutorCache(fusion, self._compiled)
                self._compiled += 1
                if len(self._executors) > self.max_fusions:
                    del self._hits[self._executors.popitem(last=False)[1]]
            return self._executors[key]

    def num_fusions(self) -> int:
        return len(self._executors)

    def stats(self) -> str:
        lines = [f"Max Fusions Allowed: {self.max_fusions}"]
        if not self._executors:
            return f"{lines[0]}\nThe fusion cache is empty.\n"
        recent, hits = reversed(self._executors.values()), self._lookups - self._compiled
        lines += [
            f"Total Fusions in Cache: {len(self._executors)}",
            f"Total Unique Fusions Compiled: {self._compiled}",
            "Cache Hits by LRU ordering:",
            *(f"\t{place} -> {self._hits[executor]} hits" for place, executor in enumerate(recent)),
            f"Cache Lookups: {self._lookups}",
            f"Cache Hits: {hits}",
            f"Hit Rate: {100 * hits / self._lookups:g}%",
        ]
        return "".join(f"{line}\n" for line in lines)


class LruFusionCache:
    """Decorates a function that returns a finished definition, so equal ones compile once."""

    def __init__(self, max_fusions: int = 16384) -> None:
        self.cache = LRUCache(max_fusions)

    def __call__(self, create: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(create)
        def cached(*arguments: Any, **keywords: Any) -> Any:
            fd = create(*arguments, **keywords)
            if not hasattr(fd, "fec"):
                fd.fec = self.cache.cache_compile(fd.fusion)
                del fd._fusion
            return fd

        cached.__dict__.update(stats=self.cache.stats, num_fusions=self.cache.num_fusions)
        return cached


class FusionCache(LRUCache):
    """The legacy package's cache of the whole process, which numbers the definitions it sees."""

    _instance: FusionCache | None = None

    @classmethod
    def get(cls, max_fusions: int = 16384, *_: Any, **__: Any) -> FusionCache:
        if cls._instance is None:
            cls._instance = cls(max_fusions)
        return cls._instance

    @classmethod
    def is_in_use(cls) -> bool:
        """Definitions are kept only once someone has asked for the cache."""
        return cls._instance is not None

    def fusion_with(self, fusion_id: int) -> Fusion:
        for executor in self._executors.values():
            if executor.fusion_id == fusion_id:
                return executor.fusion()
        raise InputError(f"No definition has the id {fusion_id}")

    @classmethod
    def reset(cls, *_: Any, **__: Any) -> None:
        cls._instance = None


def enable_automatic_serialization() -> None:
    """Accepted for old scripts. Compiled kernels are always kept on disk."""


def disable_automatic_serialization() -> None:
    """Accepted for old scripts. `FUSEWRIGHT_CACHE_DIR` says where compiled kernels are kept."""
