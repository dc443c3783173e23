"""What schedulers know about a GPU."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

WARP = 32
VECTOR_BYTES = 16
MAX_THREADS = 1024


@dataclass(frozen=True)
class Device:
    capability: int
    """80 for sm_80."""
    multiprocessors: int
    shared_bytes: int
    """The most shared memory that one block can have."""
    resident_clusters: Callable[[int], int] | None = None
    """How many clusters of a size run at once, with a multiprocessor for each block."""

    @property
    def largest_cluster(self) -> int:
        if self.resident_clusters is None:
            return 1
        return 16 if self.capability in (90, 100) else 8

    def resident(self, cluster: int) -> int:
        if cluster == 1 or self.resident_clusters is None:
            return self.multiprocessors
        return self.resident_clusters(cluster)
