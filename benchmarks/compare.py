"""Checking one function under the backend being tested, and timing it beside its peers."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from benchmarks import accuracy, timing, turns
from benchmarks.report import Column, Row
from benchmarks.worker import describe_error

KEPT_BYTES = 4 << 30
CLEARING_SECONDS = 0.2
Function = Callable[..., Any]
Check = Callable[[Function, Sequence[Tensor], Any], None]


@dataclass(frozen=True)
class Comparison:
    """`backends` starts with the one under test. "eager" among them is plain PyTorch."""

    device: str
    backends: tuple[str, ...]
    copy_rate: float | None = None
    dynamic: bool = False
    graph_replay: bool = False
    first_call: bool = False

    def run(self, fn: Function, inputs: Sequence[Tensor], check: Check = accuracy.check) -> Row:
        row: Row = {}
        for backend in self.backends:
            try:
                row |= self._measure(backend, fn, inputs, check)
            except Exception as error:
                return {**row, "error": f"{backend}: {describe_error(error)}"}
        tested, *peers = self.backends
        for peer in peers:
            row[f"speedup_over_{peer}"] = row[f"{peer}_us"] / row[f"{tested}_us"]
        if self.first_call and "inductor" in peers:
            row["first_call_ratio"] = row[f"{tested}_first_s"] / row["inductor_first_s"]
        return row

    def columns(self) -> list[Column]:
        backends = self.backends[::-1]
        columns = [Column(f"{name}_us", (name, "µs"), ".2f") for name in backends]
        if self.copy_rate:
            columns += [Column(f"{name}_share", (name, "of copy"), ".1%") for name in backends]
        columns += [
            Column(f"speedup_over_{name}", ("speed vs", name), ".2f") for name in backends[:-1]
        ]
        if self.first_call:
            compiled = [name for name in backends if name != "eager"]
            columns += [Column(f"{name}_first_s", (name, "first, s"), ".2f") for name in compiled]
            if "inductor" in self.backends[1:]:
                columns.append(Column("first_call_ratio", ("first vs", "inductor"), ".2f"))
        return columns

    def _measure(self, backend: str, fn: Function, inputs: Sequence[Tensor], check: Check) -> Row:
        if backend != self.backends[0]:
            turns.join_others()
        if self.first_call:
            _warm_up(backend, self.device, self.dynamic)
        row: Row = {}
        outputs: list[Any] = []
        with contextlib.ExitStack() as turn:
            be_alone = functools.cache(lambda: turn.enter_context(turns.own_turn()))
            # Inductor picks block sizes by timing them in its first run, so that too is done alone.
            compiler = _inductor_then(be_alone) if backend == "inductor" else backend
            call = functools.partial(compile_afresh(fn, compiler, self.dynamic), *inputs)
            first = timing.elapsed_seconds(lambda: outputs.append(call()), self.device)
            if self.first_call and backend != "eager":
                row[f"{backend}_first_s"] = first
            row["bytes"] = sum(tensor.nbytes for tensor in tree_leaves((inputs, outputs)))
            be_alone()
            if backend == self.backends[0]:
                check(fn, inputs, outputs[0])
                # Every case asks for contiguous results, and a view would be a transpose for free.
                if not all(tensor.is_contiguous() for tensor in tree_leaves(outputs)):
                    raise AssertionError("an output is not contiguous")
            outputs.clear()
            if self.graph_replay:
                seconds = timing.replay_seconds(call)
            else:
                seconds = timing.kernel_seconds(call, self.device)
            if self.device == "cuda" and torch.cuda.memory_reserved() > KEPT_BYTES:
                _release_device_memory()
        row[f"{backend}_us"] = seconds * 1e6
        if self.copy_rate:
            row[f"{backend}_share"] = row["bytes"] / seconds / self.copy_rate
        return row


def compile_afresh(fn: Function, backend: str | Function, dynamic: bool = False) -> Function:
    if backend == "eager":
        return fn
    # Otherwise earlier cases' guards are timed too, and Dynamo's recompile limit is soon reached.
    torch._dynamo.reset()
    return torch.compile(fn, backend=backend, dynamic=dynamic, fullgraph=True)


def _inductor_then(action: Callable[[], object]) -> Function:
    """Inductor as a backend that calls `action` between compiling a graph and first running it."""

    def inductor(graph: torch.fx.GraphModule, example_inputs: list[Any]) -> Any:
        compiled = torch._dynamo.lookup_backend("inductor")(graph, example_inputs)
        action()
        return compiled

    return inductor


def _release_device_memory() -> None:
    """Make room for other workers. The driver then clears it, which takes bandwidth for a while."""
    torch.cuda.empty_cache()
    time.sleep(CLEARING_SECONDS)


@functools.cache
def _warm_up(backend: str, device: str, dynamic: bool) -> None:
    """Pay for imports and start-up on a function that shares no kernel with any case."""
    unrelated = compile_afresh(lambda x: (x.sin() * 3).amin(1), backend, dynamic)
    unrelated(torch.ones(3, 40, device=device))
