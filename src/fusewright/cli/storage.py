"""What the disk cache holds."""

from __future__ import annotations

from typing import Any

from fusewright.native import cache


def cache_facts() -> dict[str, Any]:
    entries = cache.entries()
    return {
        "directory": str(cache.directory()),
        "entries": len(entries),
        "bytes": sum(status.st_size for status in entries.values()),
        "limit": cache.MAX_BYTES,
    }


def describe_cache(facts: dict[str, Any]) -> str:
    sizes = f"{facts['bytes'] / 2**20:,.1f} of {facts['limit'] / 2**20:,.0f} MiB"
    return f"{facts['directory']}: {facts['entries']} entries, {sizes}"
