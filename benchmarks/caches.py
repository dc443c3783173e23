"""Emptying the compilers' disk caches."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from unittest import mock

CACHE_VARIABLES = ("FUSEWRIGHT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def cache_variables(root: str) -> dict[str, str]:
    """The environment that puts every compiler's cache under `root`."""
    # Inductor keeps its precompiled C++ headers under TMPDIR, whatever its cache folder is.
    return {name: os.path.join(root, name.lower()) for name in CACHE_VARIABLES} | {"TMPDIR": root}


@contextlib.contextmanager
def empty_caches() -> Iterator[None]:
    """Processes started within this block find every compiler's cache empty."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root,
        mock.patch.dict(os.environ, cache_variables(root)),
    ):
        yield
