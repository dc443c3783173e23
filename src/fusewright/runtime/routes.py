"""The plans of one graph: the built-in one, and one for each set of overridden ops."""

from __future__ import annotations

from collections.abc import Callable

from fusewright.ir.graph import Graph
from fusewright.passes.overrides import apply_overrides, overridden_ops
from fusewright.runtime.driver import compile_graph
from fusewright.runtime.plan import Plan


class Routes:
    """A caller that holds the built-in plan need only ask here while `HANDLERS` is not empty."""

    def __init__(
        self,
        graph: Graph,
        built_in: Plan | None = None,
        compile: Callable[[Graph], Plan] = compile_graph,
    ) -> None:
        self.graph = graph
        self._compile = compile
        self._plans = {} if built_in is None else {frozenset[str](): built_in}

    def current(self) -> Plan:
        return self._plan(overridden_ops())

    def _plan(self, names: frozenset[str]) -> Plan:
        if names not in self._plans:
            routed = apply_overrides(self.graph, names) if names else self.graph
            unaffected = names and routed is self.graph
            self._plans[names] = self._plan(frozenset()) if unaffected else self._compile(routed)
        return self._plans[names]
