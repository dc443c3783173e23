"""Runs test bodies in worlds of real processes that talk over loopback.

Starting a world costs seconds, so each is started once and kept until a case fails in it.
"""

import functools
import importlib
import inspect
import multiprocessing
import os
import pickle
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

HAS_GPU = torch.cuda.is_available()
TIMEOUT = 150 if HAS_GPU else 240
GRACE = 5
"""How long the other ranks get once one has failed: they may be waiting for it."""

multiprocessing.set_forkserver_preload(
    ["torch", "torch._dynamo", "torch.distributed.tensor.parallel"]
)
_worlds = {}


def _serve(pipe, rank, size, port, backend, timeout):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(2)
    if backend == "nccl":
        torch.cuda.set_device(0)
    store = dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=TIMEOUT))
    store.set(f"up{rank}", "")
    store.wait([f"up{other}" for other in range(size)])
    limit = timedelta(seconds=timeout)
    store.set_timeout(limit)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)
    while True:
        try:
            module, name, arguments = pipe.recv()
        except EOFError:
            os._exit(0)
        try:
            torch.manual_seed(0)
            inspect.unwrap(getattr(importlib.import_module(module), name))(**arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())


class World:
    def __init__(self, size, backend="gloo", timeout=TIMEOUT):
        # A fork cannot use CUDA if one of the preloaded modules has looked for a GPU.
        context = multiprocessing.get_context("spawn" if HAS_GPU else "forkserver")
        self.store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = (theirs, rank, size, self.store.port, backend, timeout)
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)

    def run(self, body, grace=GRACE, **arguments):
        """What went wrong, by rank."""
        for pipe in self.pipes:
            # Plain pickling copies tensors, where the pipe's own would share their memory.
            pipe.send_bytes(pickle.dumps((body.__module__, body.__name__, arguments)))
        running, failures = list(self.pipes), {}
        deadline = time.monotonic() + TIMEOUT
        while running and (ready := wait(running, max(deadline - time.monotonic(), 0))):
            for pipe in ready:
                running.remove(pipe)
                try:
                    failure = pipe.recv()
                except (EOFError, ConnectionError):
                    failure = "died"
                if failure is not None:
                    failures[self.pipes.index(pipe)] = failure
                    deadline = min(deadline, time.monotonic() + grace)
        return failures | {self.pipes.index(pipe): "did not finish" for pipe in running}

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()


def run_on(size, body, backend="gloo", **arguments):
    if (size, backend) not in _worlds:
        _worlds[size, backend] = World(size, backend)
    if failures := _worlds[size, backend].run(body, **arguments):
        _worlds.pop((size, backend)).stop()
        rank, failure = next(iter(failures.items()))
        pytest.fail(f"the ranks {sorted(failures)} failed; rank {rank}:\n{failure}", pytrace=False)


def stop_worlds():
    while _worlds:
        _worlds.popitem()[1].stop()


def on_ranks(*sizes):
    """The test's body runs on every rank of a world of each of these sizes."""

    def decorate(body):
        @functools.wraps(body)
        def test(size, **arguments):
            run_on(size, body, **arguments)

        size = inspect.Parameter("size", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        own = [p for p in inspect.signature(body).parameters.values() if p.default is p.empty]
        test.__signature__ = inspect.Signature([size, *own])
        return pytest.mark.parametrize("size", sizes)(test)

    return decorate
