"""Finds which stage between a graph and its plan goes wrong: a handler, a pass or a kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from fusewright import ops
from fusewright.debug.cases import Case, KnownValues, Test, computing_node, known_values, shrink
from fusewright.debug.comparison import Mismatch, compare
from fusewright.debug.oracle import Oracle, results_of
from fusewright.debug.repro import graph_script
from fusewright.debug.stepping import Stepper, run_plan
from fusewright.debug.subject import Divergence, Subject
from fusewright.fusion.placement import LibraryNode
from fusewright.ir.fragments import nodes_between
from fusewright.ir.graph import Graph, Node, Value
from fusewright.passes import pipeline
from fusewright.runtime.backends import backend_for, targets_of
from fusewright.runtime.driver import compile_primitives
from fusewright.runtime.flex.loop import FlexLoop
from fusewright.runtime.host import faster_function
from fusewright.runtime.instructions import CallLibrary, LaunchKernel
from fusewright.runtime.overrides import Handled, apply_overrides, overridden_ops
from fusewright.runtime.plan import Plan

Progress = Callable[[str], None]
Transform = Callable[[Case], Sequence[Any]]
"""Gives a case's results by way of the stage that is under suspicion."""


def examine(subject: Subject, progress: Progress) -> Divergence | None:
    # Handlers come first, on copies: one that writes into its operands must not reach the inputs.
    routed = apply_overrides(subject.graph, overridden_ops())
    if found := _check_handlers(routed, subject.arguments):
        return found
    progress("comparing the optimised run with a direct one")
    oracle = Oracle(subject.graph, subject.arguments)
    plan, actual = None, None
    try:
        plan = subject.plan()
        actual = run_plan(plan, subject.arguments)
        seen = oracle.first_fault(actual, strict=True)
    except Exception as error:
        seen = results_of(subject.graph)[0], Mismatch.of(error)
    if seen is None:
        return None
    current = oracle if routed is subject.graph else Oracle(routed, subject.arguments)
    if oracle.first_fault([current.values[x] for x in results_of(routed)]) and (
        found := _first_harmful_handler(routed, oracle)
    ):
        return found
    progress("checking each pass")
    for name, graph_pass in pipeline.passes_for(targets_of(backend_for)).items():
        after = _check_pass(name, graph_pass, current)
        if isinstance(after, Divergence):
            return after
        current = after
    if plan is None:
        return _shrunk("kernel", current, _compiled, *seen)
    progress("checking each kernel")
    compiled = Oracle(plan.graph, subject.arguments)
    if found := _check_steps(plan, compiled):
        return found
    # The passes are right as they are now, but may have been otherwise when the plan was made.
    if stale := oracle.first_fault([compiled.values[x] for x in results_of(plan.graph)]):
        return _whole("plan", oracle, *stale)
    if actual is not None and (
        oracle.first_fault(actual) is None or _steps_give(actual, plan, compiled)
    ):
        return None  # Every step is right, and later ones magnify the rounding of earlier ones.
    return _whole("plan", oracle, *seen)


def _whole(stage: str, oracle: Oracle, wrong: Value, fault: Mismatch) -> Divergence:
    return diverged(stage, computing_node(wrong), fault, Case(oracle.graph, oracle.arguments))


def diverged(
    stage: str, node: Node, fault: Mismatch, case: Case, test: Test | None = None, **options: Any
) -> Divergence:
    script = graph_script(case, f"{node.op.name} is wrong in the stage {stage!r}.", test, **options)
    return Divergence(stage, node.op.name, node.source, fault.error, fault.message, script)


def _test_of(transform: Transform) -> Test:
    def test(case: Case) -> Mismatch | None:
        oracle = Oracle(case.graph, case.arguments)
        try:
            found = oracle.first_fault(transform(case))
        except Exception as error:
            return Mismatch.of(error)
        return None if found is None else found[1]

    return test


def _shrunk(
    stage: str, oracle: Oracle, transform: Transform, wrong: Value, fault: Mismatch
) -> Divergence:
    test = _test_of(transform)
    node, case, local = shrink(oracle, test, wrong)
    return diverged(stage, node, local or fault, case, test if local else None)


def _check_handlers(routed: Graph, arguments: Sequence[Any]) -> Divergence | None:
    if not any(isinstance(node.op, Handled) for node in routed.nodes):
        return None
    oracle = Oracle(routed, arguments, handled=())
    known = known_values(oracle)
    for node in routed.nodes:
        if isinstance(node.op, Handled):
            used = [
                x for x, like in zip(node.results, node.op.expected, strict=True) if like.is_used
            ]
            case = known.case([node], used).static()
            if fault := _handler_fault(case):
                return diverged("handler", node, fault, case, _handler_fault)
    return None


def _first_harmful_handler(routed: Graph, oracle: Oracle) -> Divergence | None:
    """For an error that is small beside the handler's largest value, and large in the results."""
    nodes = [node for node in routed.nodes if isinstance(node.op, Handled)]
    for count, node in enumerate(nodes, 1):
        values = Oracle(routed, oracle.arguments, handled=nodes[:count]).values
        if seen := oracle.first_fault([values[x] for x in results_of(routed)]):
            fault = Mismatch(seen[1].error, f"with it, in the program's result, {seen[1].message}")
            return diverged("handler", node, fault, Case(routed, oracle.arguments))
    return None


def _handler_fault(case: Case) -> Mismatch | None:
    oracle = Oracle(case.graph, case.arguments, handled=())
    copies = [x.clone() if isinstance(x, Tensor) else x for x in case.arguments]
    try:
        handled = Oracle(case.graph, copies).values
    except Exception as error:
        return Mismatch.of(error)
    for copy, original in zip(copies, case.arguments, strict=True):
        if changed := compare(copy, original):
            return Mismatch(changed.error, f"it writes into an operand: {changed.message}")
    found = oracle.first_fault([handled[x] for x in case.graph.outputs])
    return None if found is None else found[1]


def _check_pass(name: str, graph_pass: pipeline.Pass, before: Oracle) -> Oracle | Divergence:
    def apply(graph: Graph, arguments: Sequence[Any]) -> tuple[Oracle, list[Any]]:
        after = Oracle(graph_pass(graph), arguments)
        return after, [after.values[x] for x in results_of(after.graph)]

    try:
        after, results = apply(before.graph, before.arguments)
        seen = before.first_fault(results)
    except Exception as error:
        seen = results_of(before.graph)[0], Mismatch.of(error)
    if seen is None:
        return after
    stage = f"pass:{name}"
    return _shrunk(stage, before, lambda case: apply(case.graph, case.arguments)[1], *seen)


def _compiled(case: Case) -> list[Any]:
    return run_plan(compile_primitives(case.graph), case.arguments)


def _check_steps(plan: Plan, oracle: Oracle) -> Divergence | None:
    """Each step as it was compiled, on right operands, so that no error is carried forward."""
    placement = plan.fused.placement
    values = _with_placed_copies(plan, oracle)
    layouts = {x.value: x.strides for x in placement.allocations.values()}
    known, stepper = (
        KnownValues(values, oracle.sizes, layouts),
        Stepper(plan, oracle.arguments, oracle.sizes),
    )
    for step, finished in _finishing(plan):
        if isinstance(step, LaunchKernel):
            found = _check_kernel(step, finished, stepper, known, plan)
        else:
            written = LibraryNode(step.node, is_fence=False).written
            read = [x for i, x in enumerate(step.node.operands) if i not in written]
            found = _check_kept(read, stepper, known, oracle)
            found = found or _check_call(step, stepper, known, plan)
        if found:
            return found
    results = (x for x in placement.outputs if x not in placement.mutations)
    return _check_kept([*results, *placement.mutations.values()], stepper, known, oracle)


def _check_kept(
    values: Sequence[Value], stepper: Stepper, known: KnownValues, oracle: Oracle
) -> Divergence | None:
    """Whether the plan's windows on its memory still show what the steps put there."""
    for value in values:
        if fault := compare(stepper.read(value), known.values[value]):
            lost = Mismatch(
                fault.error, f"its result is not where the plan reads it: {fault.message}"
            )
            return _whole("plan", oracle, value, lost)
    return None


def _with_placed_copies(plan: Plan, oracle: Oracle) -> dict[Value, Any]:
    """Placement makes copies of some results, which are not nodes of the graph."""
    values = dict(oracle.values)
    for value in plan.fused.placement.windows:
        if value not in values:
            values[value] = values[value.node.operands[0]]
    return values


def _finishing(plan: Plan) -> Iterator[tuple[Any, list[Value]]]:
    """Each step, with the values that are complete once it has run."""
    fused = plan.fused
    stored = [
        [x.buffer for part in step.segment.parts for x in part.stores]
        if isinstance(step, LaunchKernel)
        else []
        for step in plan.steps
    ]
    last = {buffer: number for number, buffers in enumerate(stored) for buffer in buffers}
    for number, step in enumerate(plan.steps):
        owners = {fused.aliases.get(b, b): b for b in stored[number] if last[b] == number}
        values = (fused.placement.allocations[buffer].value for buffer in owners.values())
        # A kernel only begins the result of a call that writes, by copying its operand.
        yield step, [x for x in values if not isinstance(x.node.op, ops.TorchCall)]


def _check_kernel(
    step: LaunchKernel, finished: Sequence[Value], stepper: Stepper, known: KnownValues, plan: Plan
) -> Divergence | None:
    own = {x.buffer for statement in step.segment.statements for x in statement.part.stores}
    given = {x.value for b, x in plan.fused.placement.allocations.items() if b not in own}
    case = known.case(nodes_between(finished, given), finished)
    oracle = Oracle(case.graph, case.arguments)
    try:
        stepper.run(step)
        seen = oracle.first_fault(list(map(stepper.read, finished)))
    except Exception as error:
        return diverged("kernel", step.segment.nodes[-1], Mismatch.of(error), case)
    if seen is not None:
        return _shrunk("kernel", oracle, _compiled, *seen)
    for value in finished:
        stepper.write(value, known.values[value])
    return None


def _check_call(
    step: CallLibrary, stepper: Stepper, known: KnownValues, plan: Plan
) -> Divergence | None:
    """A handler is tried again here, on operands with the strides that the plan gives them."""
    node, op = step.node, step.op
    if isinstance(op, Handled | FlexLoop) or faster_function(step, plan.backends):
        kept = [
            i
            for i in range(len(node.results))
            if not isinstance(op, Handled) or op.expected[i].is_used
        ]
        case = known.case([node], [node.results[i] for i in kept])
        try:
            results = stepper.run(step)
            oracle = Oracle(case.graph, case.arguments, handled=())
            seen = oracle.first_fault([results[i] for i in kept])
        except Exception as error:
            seen = node.results[0], Mismatch.of(error)
        if seen is not None:
            return diverged(
                "handler" if isinstance(op, Handled) else "library", node, seen[1], case
            )
    stepper.adopt(node, [known.values[value] for value in node.results])
    return None


def _steps_give(actual: Sequence[Any], plan: Plan, oracle: Oracle) -> bool:
    """Whether the steps, each fed by the ones before it, give what the whole plan gave."""
    stepper, effects = Stepper(plan, oracle.arguments, oracle.sizes), set(plan.graph.effects)
    for step in plan.steps:
        if isinstance(step, LaunchKernel):
            stepper.run(step)
        elif step.node in effects or (
            isinstance(step.node.op, ops.TorchCall)
            and (step.node.op.written or not step.node.op.is_pure)
        ):
            stepper.adopt(step.node, [oracle.values[value] for value in step.node.results])
        else:
            stepper.adopt(step.node, stepper.run(step))
    pairs = zip(actual, stepper.results(), strict=True)
    return not any(compare(x, chained) for x, chained in pairs)
