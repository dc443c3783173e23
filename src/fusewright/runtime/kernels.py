"""Kernels as callables. Each compiles a variant when a call first falls outside the ones it has."""

from __future__ import annotations

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch

from fusewright.ir.scalar import Buffer, Memory
from fusewright.ir.symbolic import evaluate
from fusewright.kernel.form import Kernel
from fusewright.kernel.sizes import SizeClass
from fusewright.loops.form import UNLABELLED, Label
from fusewright.loops.variants import Variant, build_variant
from fusewright.native import cache
from fusewright.native.backend import Backend
from fusewright.native.launcher import Entry, Launcher, make_launcher

Sizes: TypeAlias = tuple[int, ...]
MAX_BOUND_SIZES = 512
"""Launchers kept for each kernel, so that memory stays flat while sizes keep changing."""

_log = logging.getLogger("fusewright")
compiling = threading.RLock()

if hasattr(os, "register_at_fork"):
    # A fork waits for any compile to end. Otherwise the child would inherit locks that none of its
    # threads could release.
    os.register_at_fork(
        before=compiling.acquire,
        after_in_parent=compiling.release,
        after_in_child=compiling.release,
    )


@dataclass(frozen=True)
class LoadedVariant:
    variant: Variant
    entries: Sequence[Callable[[int], Entry]]


@dataclass(frozen=True)
class Invocation:
    """A kernel at known sizes. Each launcher takes the kernel's words, then the workspaces."""

    launchers: Sequence[Launcher]
    workspaces: Sequence[tuple[int, torch.dtype]]
    """The number of elements and the dtype of each."""


class KernelRunner(dict[Sizes, Launcher]):
    """`runner[sizes](*words)` launches the kernel: the stream if any, then one word a buffer."""

    def __init__(self, kernel: Kernel, backend: Backend, label: Label) -> None:
        self.kernel = kernel
        self.label = label
        self.backend = backend
        self.variants: list[LoadedVariant] = []
        self._leading = int(backend.current_stream is not None)

    def __missing__(self, sizes: Sizes) -> Launcher:
        if len(self) >= MAX_BOUND_SIZES:
            self.clear()
        launcher = self[sizes] = self._launcher(sizes, {}, {})
        return launcher

    def variant(self, sizes: Sizes, addresses: Mapping[Buffer, int]) -> LoadedVariant:
        with compiling:
            found = self.find(sizes, addresses)
            if found is None:
                _compile([(self, sizes, addresses)])
                found = self.variants[-1]
        return found

    def find(self, sizes: Sizes, addresses: Mapping[Buffer, int]) -> LoadedVariant | None:
        values = dict(zip(self.kernel.symbols, sizes, strict=True))
        return next((v for v in self.variants if v.variant.sizes.admits(values, addresses)), None)

    def invocation(
        self, sizes: Sizes, addresses: Mapping[Buffer, int], on_misaligned: Launcher
    ) -> Invocation:
        """A launcher gives its words to `on_misaligned` if they are not aligned as `addresses`."""
        loaded = self.variant(sizes, addresses)
        variant, launchers = loaded.variant, []
        values = variant.sizes.complete(dict(zip(self.kernel.symbols, sizes, strict=True)))
        remainders = [(1, 0)] * self._leading
        remainders += [variant.sizes.remainders.get(b, (1, 0)) for b in self.kernel.buffers]
        remainders += [(1, 0)] * len(variant.workspaces)
        for launch, entry in zip(variant.launches, loaded.entries, strict=True):
            if blocks := evaluate(launch.config.blocks, values):
                constants = [evaluate(word, values) for word in launch.config.constants]
                handlers = on_misaligned, self.backend.fail
                launchers.append(make_launcher(entry(blocks), remainders, constants, *handlers))
        return Invocation(
            launchers, [(evaluate(x.size, values), x.dtype) for x in variant.workspaces]
        )

    def _launcher(
        self, sizes: Sizes, addresses: Mapping[Buffer, int], skewed: dict[Sizes, Launcher]
    ) -> Launcher:
        retry = partial(self._launch_misaligned, sizes, skewed)
        invocation = self.invocation(sizes, addresses, retry)
        launchers = invocation.launchers
        if len(launchers) == 1 and not invocation.workspaces:
            return launchers[0]
        allocations = [
            partial(self.backend.allocator(count * dtype.itemsize), (count,), (1,), dtype)
            for count, dtype in invocation.workspaces
        ]

        def launch_all(*words: Any) -> None:
            workspaces = [allocate() for allocate in allocations]
            pointers = [workspace.data_ptr() for workspace in workspaces]
            for launcher in launchers:
                # Every launcher checks the same alignment. If the first finds a misaligned pointer,
                # `retry` has already run all the launches.
                if launcher(*words, *pointers) is None:
                    return

        return launch_all

    def _launch_misaligned(self, sizes: Sizes, skewed: dict[Sizes, Launcher], *words: int) -> None:
        words = words[: self._leading + len(self.kernel.buffers)]
        pairs, alignment = (
            zip(self.kernel.buffers, words[self._leading :], strict=True),
            self.backend.target.alignment,
        )
        addresses = {b: word % alignment for b, word in pairs if b.memory is Memory.GLOBAL}
        key = tuple(addresses.values())
        if key not in skewed:
            skewed[key] = self._launcher(sizes, addresses, skewed)
        skewed[key](*words)


_runners = weakref.WeakValueDictionary[tuple[Kernel, Backend, Label], KernelRunner]()
"""Only plans keep a runner alive, so its code is unloaded when the last of them is dropped."""


def runner_for(kernel: Kernel, backend: Backend, label: Label = UNLABELLED) -> KernelRunner:
    """Equal kernels share a runner, so a repeated layer is scheduled and compiled once."""
    return _runners.setdefault((kernel, backend, label), KernelRunner(kernel, backend, label))


def precompile(wanted: Iterable[tuple[KernelRunner, Sizes]]) -> None:
    """Compile, all at once, the variants that aligned tensors of these sizes will need."""
    with compiling:
        distinct = {id(runner): (runner, sizes) for runner, sizes in wanted}.values()
        _compile([(runner, sizes, {}) for runner, sizes in distinct if not runner.find(sizes, {})])


def _compile(jobs: Sequence[tuple[KernelRunner, Sizes, Mapping[Buffer, int]]]) -> None:
    def built() -> Iterator[tuple[KernelRunner, Variant]]:
        for runner, sizes, addresses in jobs:
            size_class = SizeClass(dict(zip(runner.kernel.symbols, sizes, strict=True)), addresses)
            variant = build_variant(runner.kernel, size_class, runner.backend, runner.label)
            if runner.variants:
                _log.info("compiled a kernel again, for %s", variant.sizes)
            yield runner, variant

    start = time.perf_counter()
    load_variants(built(), any(runner.backend.compiles_in_parallel for runner, _, _ in jobs))
    if jobs:
        _log.info("prepared %d kernels in %.2f s", len(jobs), time.perf_counter() - start)


def load_variants(variants: Iterable[tuple[KernelRunner, Variant]], in_parallel: bool) -> None:
    """Sources go to the compiler's threads while this one takes the next from `variants`."""
    binaries: dict[tuple[str, str], Future[bytes]] = {}
    pool, waiting = ThreadPoolExecutor(min(os.cpu_count() or 1, 16) if in_parallel else 1), []
    try:
        for runner, variant in variants:
            for key in ((runner.backend.fingerprint, x.source) for x in variant.launches):
                if key not in binaries:
                    binaries[key] = pool.submit(cache.compiled, *key, runner.backend.compile)
            waiting.append((runner, variant))
        for runner, variant in waiting:
            backend = runner.backend
            entries = [
                backend.load(binaries[backend.fingerprint, launch.source].result(), launch.config)
                for launch in variant.launches
            ]
            runner.variants.append(LoadedVariant(variant, entries))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
