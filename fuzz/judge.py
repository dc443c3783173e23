"""Runs a script compiled, in eager and in float64, and applies the project's accuracy rule."""

from __future__ import annotations

import functools
import itertools
import linecache
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from benchmarks import accuracy
from fuzz import routes
from fuzz.jitter import is_ill_conditioned
from fuzz.verdicts import TARGETS, Outcome, Verdict


# Whether cuDNN uses TF32 where it may depends on the layout, and no rule could cover both.
@torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
def judge(script: str, target: str) -> Verdict:
    case, device = _load(script), TARGETS[target]
    try:
        calls = [
            _Call(functools.partial(case.results, case.program), x) for x in case.calls(device)
        ]
    except (RuntimeError, IndexError) as refusal:
        return Verdict(Outcome.NOT_TRACED, f"eager refuses it: {refusal}")
    verdict = _run(case, calls, routes.compiler_of(target))
    # On a lost device PyTorch's own graph would fail too, and take the blame.
    if verdict.outcome.is_failure and is_usable(device):
        own = _run(case, calls, None)
        if own.outcome.is_failure:
            return Verdict(Outcome.NOT_TRACED, own.detail)
    return verdict


def is_usable(device: str) -> bool:
    """After a kernel's fault, every later call of this process on a GPU fails."""
    try:
        torch.ones((), device=device).item()
    except RuntimeError:
        return False
    return True


@dataclass
class _Call:
    function: Callable[[Sequence[Tensor]], list[Tensor]]
    arguments: list[Tensor]

    def __post_init__(self) -> None:
        self.memories = [_whole_memory(x) for x in self.arguments]
        self.eager = self.observe(self.function)
        self.reference = accuracy.float64_reference(
            lambda *memories: self.observe(self.function, memories), self.memories
        )

    def observe(self, run: routes.Runner, memories: Sequence[Tensor] = ()) -> list[Tensor]:
        """The results, and then all the memory of the arguments, gaps included."""
        memories = memories or [x.clone() for x in self.memories]
        results = run(self.laid_on(memories))
        return [] if results is None else [x.detach() for x in (*results, *memories)]

    def laid_on(self, memories: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(memories, self.arguments, strict=True)
        return [m.as_strided(x.shape, x.stride(), x.storage_offset()).detach() for m, x in pairs]

    def faults(self, actual: Sequence[Tensor]) -> Iterator[tuple[int, str]]:
        for position, results in enumerate(zip(actual, self.eager, self.reference, strict=True)):
            if fault := accuracy.find_fault(*results):
                yield position, f"result {position}: {fault}"

    def is_ill_conditioned(self, position: int, actual: Tensor) -> bool:
        def run() -> Tensor:
            return self.observe(self.function)[position]

        return is_ill_conditioned(run, actual, self.eager[position], self.reference[position])

    def blames_eager(self, position: int, actual: Tensor) -> bool:
        """Whether eager on the CPU finds `actual` right, and eager's result on the GPU wrong."""
        if actual.is_cpu:
            return False
        on_cpu = _Call(self.function, self.laid_on([x.cpu() for x in self.memories]))
        expected = on_cpu.eager[position], on_cpu.reference[position]
        ours, eagers = (x.cpu() for x in (actual, self.eager[position]))
        return not accuracy.find_fault(ours, *expected) and bool(
            accuracy.find_fault(eagers, *expected)
        )


def _run(case: ModuleType, calls: Sequence[_Call], compiler: routes.Compiler | None) -> Verdict:
    try:
        run = _compiled(case, calls[0], compiler)
        # A GPU reports a kernel's fault at some later call, so comparing may raise too.
        return _compare(calls, [call.observe(run) for call in calls])
    except Exception as fault:
        return Verdict(Outcome.RAISED, f"{type(fault).__name__}: {fault}"[:600], _place(fault))


def _compiled(case: ModuleType, first: _Call, compiler: routes.Compiler | None) -> routes.Runner:
    if case.DYNAMO:
        return routes.through_dynamo(case.results, case.program, case.DYNAMIC, compiler)
    return routes.through_make_fx(
        lambda *arguments: case.results(case.program, arguments),
        first.laid_on(first.memories),
        case.DYNAMIC,
        compiler,
    )


def _compare(calls: Sequence[_Call], observed: Sequence[list[Tensor]]) -> Verdict:
    if not observed[0]:
        return Verdict(Outcome.NOT_TRACED, "the guards refuse the traced call")
    verdict = Verdict(Outcome.PASSED)
    for number, (call, actual) in enumerate(zip(calls, observed, strict=True)):
        if shared := _sharing(actual) - _sharing(call.eager):
            return Verdict(Outcome.WRONG, f"results {min(shared)} share memory, unlike eager's")
        for position, fault_text in call.faults(actual) if actual else ():
            if call.blames_eager(position, actual[position]):
                return Verdict(Outcome.NOT_TRACED, f"eager's devices disagree: {fault_text}")
            if not call.is_ill_conditioned(position, actual[position]):
                return Verdict(Outcome.WRONG, f"call {number}, {fault_text}")
            verdict = Verdict(Outcome.ILL_CONDITIONED, fault_text)
    return verdict


def _load(script: str) -> ModuleType:
    case, name = ModuleType("fuzz_case"), "<fuzz case>"
    linecache.cache[name] = (0, None, script.splitlines(keepends=True), name)
    exec(compile(script, name, "exec"), case.__dict__)
    return case


def _whole_memory(x: Tensor) -> Tensor:
    return x.as_strided([x.untyped_storage().nbytes() // x.element_size()], [1], 0)


def _sharing(tensors: Sequence[Tensor]) -> set[tuple[int, int]]:
    starts = [(i, x.untyped_storage().data_ptr()) for i, x in enumerate(tensors) if x.numel()]
    return {(i, j) for (i, a), (j, b) in itertools.combinations(starts, 2) if a == b}


def _place(fault: BaseException) -> str:
    # Dynamo strips the traceback from some of the causes that it passes on.
    while fault.__cause__ is not None and fault.__cause__.__traceback__ is not None:
        fault = fault.__cause__
    frame = traceback.extract_tb(fault.__traceback__)[-1]
    return f"{type(fault).__name__} in {Path(frame.filename).name.split(' ')[0]}:{frame.name}"
