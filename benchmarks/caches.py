"""Emptying the compilers' disk caches, and filling them ahead of a timed run."""

from __future__ import annotations

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

from benchmarks.worker import SPAWN

CACHE_VARIABLES = ("FUSEWRIGHT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


@contextlib.contextmanager
def empty_caches() -> Iterator[None]:
    """Processes started within this block find every compiler's cache empty."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root:
        folders = {name: os.path.join(root, name.lower()) for name in CACHE_VARIABLES}
        # Inductor keeps its precompiled C++ headers under TMPDIR, whatever its cache folder is.
        with mock.patch.dict(os.environ, folders, TMPDIR=root):
            yield


def precompile(jobs: Sequence[Callable[[], object]], processes: int) -> None:
    """Run jobs that compile, side by side. Their failures recur, with reasons, in the timed run."""
    started = time.time()
    with (
        mock.patch.dict(os.environ, TORCHINDUCTOR_COMPILE_THREADS="1"),
        ProcessPoolExecutor(processes, SPAWN) as pool,
    ):
        futures = [pool.submit(_succeeds, job) for job in jobs]
        done = sum(future.exception() is None and future.result() for future in futures)
    _forget_inductor_tuning(since=started)
    print(f"precompiled {done} of {len(jobs)} in {time.time() - started:.0f} s", flush=True)


def _succeeds(job: Callable[[], object]) -> bool:
    try:
        job()
    except Exception:
        return False
    return True


def _forget_inductor_tuning(since: float) -> None:
    """Inductor picks block sizes by timing, and picks made on a shared GPU would handicap it."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    for choice in Path(cache_dir()).rglob("*.best_config"):
        if choice.stat().st_mtime >= since:
            choice.unlink()
