"""Makes a plan into a target that XLA calls, with its own memory and on its own stream."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any, NamedTuple, NoReturn

import jax
import torch

from fusewright.errors import CompilerError, InputError
from fusewright.ir.rounding import round_up
from fusewright.ir.scalar import Buffer
from fusewright.ir.symbolic import evaluate
from fusewright.jax import abi
from fusewright.moe.plans import Build, TensorKind, plan_for
from fusewright.native.launcher import Launcher, make_launcher
from fusewright.runtime.plan import Plan
from fusewright.runtime.steps import KernelStep

_SCRATCH_ALIGNMENT = 256


class Request(NamedTuple):
    """A function of ops at fixed shapes, on any platform."""

    build: Build
    kinds: tuple[Hashable, ...]
    problem: str | None
    """Explains an index that is out of range."""


@cache
def register(request: Request, platform: str) -> tuple[str, int]:
    """The target's name, and the bytes of scratch that it takes as its last result."""
    (build, kinds, problem), on_gpu = request, platform == "cuda"
    ordinals = (
        [d.local_hardware_id for d in jax.local_devices(backend="cuda")] if on_gpu else [None]
    )
    programs = {}
    for ordinal in ordinals:
        device = torch.device("cpu") if ordinal is None else torch.device("cuda", ordinal)
        placed = tuple(x._replace(device=device) if isinstance(x, TensorKind) else x for x in kinds)
        programs[ordinal] = _Program(plan_for(build, placed))
    first = programs[ordinals[0]]

    def run(addresses: list[int], stream: int | None) -> None:
        program = first if len(programs) == 1 else programs[_ordinal_of(addresses[-1])]
        try:
            program.run(addresses, stream)
        except IndexError as error:
            raise IndexError(problem or str(error)) from error

    # XLA's persistent cache knows a target by its name, so that must not vary between processes.
    identity = repr((build.__module__, kinds, problem)).encode()
    name = f"fusewright_{build.__name__}_{hashlib.sha256(identity).hexdigest()[:16]}"
    _HANDLERS.append(abi.handler(run, on_stream=on_gpu))
    jax.ffi.register_ffi_target(
        name, jax.ffi.pycapsule(_HANDLERS[-1]), platform="CUDA" if on_gpu else "cpu"
    )
    return name, max(1, *(program.scratch_bytes for program in programs.values()))


_HANDLERS: list[Any] = []
"""XLA holds their addresses for as long as the process lives."""


def _ordinal_of(address: int) -> int:
    from cuda.bindings import driver

    wanted = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    status, ordinal = driver.cuPointerGetAttribute(wanted, address)
    if int(status):
        raise InputError(f"cannot tell which GPU holds XLA's buffers: {status!r}")
    return int(ordinal)


class _Program:
    """A plan's launches. Its temporaries lie in one buffer of scratch, which comes last."""

    def __init__(self, plan: Plan) -> None:
        recipe = plan.recipe
        values = (*plan.graph.inputs, *recipe.placement.outputs)
        self.scratch_bytes = 0
        self._launches: list[tuple[Launcher, list[tuple[int, int]]]] = []
        places = {recipe.home(value): (number, 0) for number, value in enumerate(values)}
        for step in recipe.steps:
            if not isinstance(step, KernelStep):
                raise CompilerError(f"{step.node.op.name} runs in PyTorch, so XLA cannot call it")
            places |= {b: self._reserve(b) for b in step.buffers if b not in places}
            self._add(step, [places[buffer] for buffer in step.buffers])

    def run(self, addresses: Sequence[int], stream: int | None) -> None:
        leading = () if stream is None else (stream,)
        for launch, places in self._launches:
            launch(*leading, *(addresses[number] + offset for number, offset in places))

    def _reserve(self, buffer: Buffer) -> tuple[int, int]:
        offset, size = self.scratch_bytes, evaluate(buffer.size, {}) * buffer.dtype.itemsize
        self.scratch_bytes += round_up(size, _SCRATCH_ALIGNMENT)
        return -1, offset

    def _add(self, step: KernelStep, places: list[tuple[int, int]]) -> None:
        backend, compiled = step.runner.backend, step.runner.variant((), {})
        variant = compiled.variant
        places += map(self._reserve, variant.workspaces)
        remainders = [(1, 0)] * (backend.current_stream is not None)
        remainders += [
            variant.sizes.remainders.get(buffer, (1, 0))
            for buffer in (*step.runner.kernel.buffers, *variant.workspaces)
        ]
        for launch, entry in zip(variant.launches, compiled.entries, strict=True):
            if blocks := evaluate(launch.function.blocks, {}):
                launcher = make_launcher(entry(blocks), remainders, [], _misaligned, backend.fail)
                self._launches.append((launcher, places))


def _misaligned(*_: int) -> NoReturn:
    raise InputError("expected XLA's buffers to be aligned to 16 bytes")
