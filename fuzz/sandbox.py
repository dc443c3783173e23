"""A process to run programs in, which is replaced when it crashes or hangs."""

from __future__ import annotations

import multiprocessing
import os
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

T = TypeVar("T")

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch"])


class Sandbox:
    def __init__(self, patience: float) -> None:
        """`patience` is the most seconds that one call may take."""
        self.patience = patience
        self._worker: tuple[BaseProcess, Connection] | None = None

    def call(self, function: Callable[..., T], *arguments: object) -> T:
        """Raises what `function` raises, or `TimeoutError`, or `ChildProcessError` for a crash."""
        if self._worker is None:
            ours, theirs = _context.Pipe()
            self._worker = _context.Process(target=_serve, args=(theirs,), daemon=True), ours
            self._worker[0].start()
            theirs.close()
        process, pipe = self._worker
        try:
            pipe.send((function, arguments))
            reply = pipe.recv() if pipe.poll(self.patience) else None
        except (EOFError, ConnectionError):
            self.close()
            raise ChildProcessError(f"the process ended with status {process.exitcode}") from None
        if reply is None:
            self.close()
            raise TimeoutError(f"no result after {self.patience:g} s")
        result: T = reply[0]
        if reply[1] is not None:
            raise reply[1]
        return result

    def close(self) -> None:
        if self._worker is not None:
            (process, pipe), self._worker = self._worker, None
            pipe.close()
            process.join(1)
            process.kill()
            process.join()


def _serve(pipe: Connection) -> None:
    import logging

    import torch

    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", 2)))
    while True:
        try:
            function, arguments = pipe.recv()
        except EOFError:
            os._exit(0)
        reply: tuple[Any, Exception | None]
        try:
            reply = function(*arguments), None
        except Exception as fault:
            fault.add_note(traceback.format_exc())
            reply = None, fault
        pipe.send(reply)
