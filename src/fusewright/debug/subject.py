"""What the debugging tools look at, and what they find."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from fusewright.aten.gradients import REFUSAL
from fusewright.aten.importer import Imported
from fusewright.errors import GradientError
from fusewright.ir.graph import Graph, Source
from fusewright.runtime.plan import Plan


@dataclass(frozen=True)
class Divergence:
    """The first place where an optimised run departs from a direct one by more than rounding."""

    stage: str
    """`import`, `handler`, `pass:` and its name, `kernel`, `library`, `plan` or `gradient`."""
    op: str
    source: Source | None
    """The `file` and `line` of the innermost frame outside PyTorch."""
    error: float
    """The largest absolute error. Infinite for a wrong shape, a stray NaN or an exception."""
    message: str
    repro: str = field(repr=False)
    """A script that shows the fault on as small a graph as still has it."""

    def __str__(self) -> str:
        place = f"\n  at {self.source}" if self.source else ""
        place += f", in {self.source.module}" if self.source and self.source.module else ""
        return f"{self.op} is wrong in the stage {self.stage!r}: {self.message}{place}"


@dataclass(frozen=True)
class AtenGraph:
    """The ATen graph that a graph was imported from."""

    module: fx.GraphModule
    imported: Imported

    def replay(self, arguments: Sequence[Any]) -> list[Any]:
        """The outputs of the imported graph, by PyTorch's own ops."""
        results = _EagerInterpreter(self.module).run(*arguments)
        return [x for i, x in enumerate(results) if i not in self.imported.constants]

    def values(self, arguments: Sequence[Any]) -> dict[fx.Node, Any]:
        """The value of every node. The arguments are left as they are."""
        replay = _EagerInterpreter(self.module, keeps_all=True)
        replay.run(*arguments)
        return replay.env


class _EagerInterpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, *, keeps_all: bool = False) -> None:
        super().__init__(module, garbage_collect_values=not keeps_all)
        self.extra_traceback = False
        self._writes = not keeps_all
        self._updated: dict[int, Tensor] = {}

    def run_node(self, n: fx.Node) -> Any:
        if n.target is torch.ops.aten.copy_.default:
            (target, contents, *_), _ = self.fetch_args_kwargs_from_env(n)
            if not self._writes:
                return contents.to(target.dtype).expand_as(target)
            target.detach().copy_(contents.detach())
            self._updated[id(contents)] = target
            return target
        if n.op == "output" and self._updated:
            results = super().run_node(n)
            return [
                x if getattr(x, "requires_grad", False) else self._updated.get(id(x), x)
                for x in results
            ]
        if n.meta.get(REFUSAL):
            ((x,), _) = self.fetch_args_kwargs_from_env(n)
            alias = x.view_as(x)
            if alias.requires_grad:
                alias.register_hook(partial(_refuse, n.meta[REFUSAL]))
            return alias
        result = super().run_node(n)
        # The importer makes zeros of new memory, so leftover contents would look like a fault.
        is_new_memory = str(n.target).startswith(("aten.empty", "aten.new_empty"))
        return result.zero_() if is_new_memory else result


def _refuse(what: str, _: Tensor) -> None:
    raise GradientError(f"cannot differentiate {what}")


@dataclass(frozen=True)
class Subject:
    """One call. The arguments are known to fit the graph."""

    graph: Graph
    arguments: Sequence[Any]
    plan: Callable[[], Plan]
    """Gives the plan as it was compiled, or compiles it."""
    recording: AtenGraph | None = None
