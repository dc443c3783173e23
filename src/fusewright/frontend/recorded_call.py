"""One call of a function on fake tensors, and the test that every later call would do the same."""

from __future__ import annotations

import pickle
import random
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.types import py_sym_types

from fusewright.aten.recorder import TraceMode, depends_on_data, user_line
from fusewright.errors import TraceError
from fusewright.export.structure import CallParameter, Tree, build, describe
from fusewright.frontend.dataflow import Dataflow
from fusewright.frontend.snapshots import Change
from fusewright.frontend.state import State
from fusewright.frontend.watch import Watch, values_in
from fusewright.torch_private import tracing

_CALLS_WITH_OTHER_DRAWS = 8
_NOT_REPEATED = "which a program would not do again"

aten = torch.ops.aten
_DIFFERENTIABLE_FORMS: dict[Any, Callable[..., Any]] = {
    # PyTorch picks the forward-only op when the weight needs no gradient, which is true of every
    # fake tensor.
    aten._embedding_bag_forward_only.default: aten._embedding_bag.default,
    # cuDNN's op cannot be traced on fake tensors.
    aten.cudnn_grid_sampler.default: lambda x, grid: aten.grid_sampler_2d(x, grid, 0, 0, True),
}


class RecordedCall:
    """If the call raises, the Python objects that it changed are put back."""

    mode: TraceMode
    result: Tree

    def __init__(
        self,
        function: Callable[..., Any],
        parameters: Sequence[CallParameter],
        positional: int,
        fakes: tracing.Fakes,
        inputs: Sequence[Tensor],
    ) -> None:
        def run(*leaves: Tensor) -> list[Any]:
            values = [build(parameter.tree, leaves) for parameter in parameters]
            named = zip(parameters[positional:], values[positional:], strict=True)
            keywords = {parameter.name: value for parameter, value in named}
            self.mode = TraceMode(fakes)
            with self.mode, self.watch.running(self.mode):
                returned = function(*values[:positional], **keywords)
            _check_unchanged(parameters, values, leaves)
            outputs: list[Any] = []
            self.result = describe(returned, outputs, "the result")
            return [self.mode.stand_in(x) if isinstance(x, Tensor) else x for x in outputs]

        self.fakes, self.watch = fakes, Watch(function)
        try:
            self.module = fakes.record(lambda *leaves: run(*leaves), inputs, _DIFFERENTIABLE_FORMS)
        except BaseException as error:
            _undo(self.watch.changes())
            self.watch.clear_caches()
            if not isinstance(error, tracing.DEPENDS_ON_DATA):
                raise
            frame = error.__traceback__
            while frame is not None and frame.tb_next is not None:
                frame = frame.tb_next
            raise depends_on_data(user_line(frame and frame.tb_frame)) from error
        self.changes = self.watch.changes()


def repeatable_call(record: Callable[[], RecordedCall]) -> tuple[RecordedCall, State]:
    """Records a call, and refuses it unless the next call computes the same and changes no more.

    So a cache that the first call fills is accepted, and a counter is not.
    """
    generators = _python_generators()
    first = record()
    try:
        draws = _python_generators() != generators
        # Models with layer drop draw in evaluation mode too, and ignore the number.
        if draws and all(module.training for module in first.watch.modules):
            raise TraceError(
                f"the function uses Python's or NumPy's random generator, {_NOT_REPEATED}",
                hint="draw with torch.rand, or pass the number in a tensor",
            )
        count = _CALLS_WITH_OTHER_DRAWS if draws else 1
        if not (_later_calls_agree(first, record, count) or _agree_anew(first, record, count)):
            changed = ", ".join(sorted({x.snapshot.name(x.key) for x in first.changes}))
            raise TraceError(
                "a second call computes something else than the first"
                + (f", which changes {changed}" if changed else ", from Python state that changes"),
                hint="call it once before tracing, or pass what changes as a tensor",
            )
    except BaseException:
        _undo(first.changes)
        raise
    finally:
        first.watch.clear_caches()
    caches = _undo_fake_stores(first)
    return first, first.watch.state(first.mode.captured, caches)


def _undo_fake_stores(call: RecordedCall) -> Sequence[Change]:
    """Fake values must not stay in a cache, nor may the lengths and flags that describe them."""
    stored = (x for change in call.changes for x in values_in(change.new))
    caches = call.changes if any(map(_is_fake, stored)) else []
    _undo(caches)
    return caches


def _agree_anew(first: RecordedCall, record: Callable[[], RecordedCall], count: int) -> bool:
    """Repeat the comparison from the initial Python state, if `first` learnt facts about sizes.

    PyTorch picks the ops that it records by what it knows of the sizes: it leaves out a slice that
    is known to be whole, for example. So only recordings that know the same facts are comparable.
    """
    if not list(first.fakes.assumptions()):
        return False
    _undo(first.changes)
    first.watch.clear_caches()
    with first.fakes.forgetting_assumptions():
        again = record()
    try:
        return _later_calls_agree(again, record, count)
    finally:
        _undo_fake_stores(again)


def _later_calls_agree(first: RecordedCall, record: Callable[[], RecordedCall], count: int) -> bool:
    flow = Dataflow()

    def summary(call: RecordedCall) -> Hashable:
        cached = {} if call is first else {id(x): first.mode.node_of(x) for x in call.mode.captured}
        labels = [cached.get(id(x)) or ("tensor", id(x)) for x in call.mode.captured]
        return flow.add(call.module, labels), call.result

    expected = summary(first)
    _check_stores(first, flow)
    for _ in range(count):
        with first.fakes.forgetting_assumptions():
            later = record()
        _undo(later.changes)
        for change in later.changes:
            if _outline(change.old) != _outline(change.new):
                raise TraceError(
                    f"each call changes {change.snapshot.name(change.key)}, {_NOT_REPEATED}",
                    hint="keep it in a tensor that is updated in place, or change it outside",
                )
        if summary(later) != expected:
            return False
    return True


def _check_stores(call: RecordedCall, flow: Dataflow) -> None:
    for snapshot, key, old, new in call.changes:
        name = snapshot.name(key)
        if call.mode.stand_ins.get(id(old), new) is not new:
            raise TraceError(
                f"the module replaces its tensor {name}, {_NOT_REPEATED}",
                hint="update it in place, with copy_",
            )
        nodes = (call.mode.node_of(x) for x in values_in(new) if tracing.is_fake(x))
        if any(node is not None and flow.varies(node) for node in nodes):
            raise TraceError(
                f"the function stores a newly computed tensor in {name}, {_NOT_REPEATED}",
                hint="return it, or copy it into a buffer with copy_",
            )


def _check_unchanged(
    parameters: Sequence[CallParameter], values: Sequence[Any], leaves: Sequence[Tensor]
) -> None:
    found: list[Any] = []
    for parameter, value in zip(parameters, values, strict=True):
        tree = describe(value, found, parameter.name)
        if list(map(id, found)) != list(map(id, leaves[: len(found)])):
            raise TraceError(f"the function changes which tensors {parameter.name} holds")
        if tree != parameter.tree:
            raise TraceError(f"the function changes its argument {parameter.name}, {_NOT_REPEATED}")


def _undo(changes: Sequence[Change]) -> None:
    for change in changes:
        change.snapshot.restore(change.key)


def _is_fake(x: object) -> bool:
    return tracing.is_fake(x) or isinstance(x, py_sym_types)


def _outline(value: object) -> list[object]:
    """Equal for a value and one that was built again in the same way."""
    plain = (int, float, complex, str, bytes, numpy.number, torch.dtype, *py_sym_types)
    return [repr(x) if isinstance(x, plain) else type(x) for x in values_in(value)]


def _python_generators() -> bytes:
    return pickle.dumps((random.getstate(), numpy.random.get_state()))
