"""What schedulers know about a GPU: its resources, and how much work they hold at once."""

from __future__ import annotations

from dataclasses import dataclass

WARP = 32
VECTOR_BYTES = 16
MAX_THREADS = 1024
"""In one block."""
MAX_REGISTERS = 255
"""For one thread."""
_RESERVED_SHARED_BYTES = 1024
"""The driver takes this much shared memory for each block."""


@dataclass(frozen=True)
class Device:
    capability: int
    """80 for sm_80."""
    multiprocessors: int
    shared_bytes: int
    """The most shared memory that one block can have."""
    threads: int = 2048
    registers: int = 65536
    """These two are for each multiprocessor."""
    clusters: tuple[int, ...] = ()
    """How many clusters of 2, 3, ... blocks run at once, with a multiprocessor for each block."""

    @property
    def largest_cluster(self) -> int:
        return len(self.clusters) + 1

    @property
    def has_warpgroups(self) -> bool:
        """Later GPUs replaced Hopper's warpgroup products with other instructions."""
        return self.capability == 90 and self.largest_cluster > 1

    def resident_clusters(self, size: int) -> int:
        return self.multiprocessors if size == 1 else self.clusters[size - 2]

    def resident_threads(self, registers: int = 1) -> int:
        """How many threads with this many registers each fit on one multiprocessor."""
        # Each of its four schedulers has a quarter of the registers, and holds whole warps.
        return min(self.registers // (4 * WARP * registers) * 4 * WARP, self.threads)

    def shared_bytes_for(self, blocks: int) -> int:
        """The most shared memory that lets this many blocks fit on one multiprocessor."""
        whole = self.shared_bytes + _RESERVED_SHARED_BYTES
        return max(whole // blocks - _RESERVED_SHARED_BYTES, 0)


# Descriptions of real cards, for generating their code where there is none.
H100 = Device(90, 132, 227 * 1024, clusters=(66, 44, *(120 // size for size in range(4, 17))))
A100 = Device(80, 108, 163 * 1024)
A10 = Device(86, 72, 99 * 1024, threads=1536)
