"""Watches the Python side of a traced call: what it reads, what it changes and what it seeds."""

from __future__ import annotations

import contextlib
import functools
import site
import sys
from collections.abc import Collection, Iterable, Iterator
from types import CodeType, FrameType, FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from fusewright import torch_private
from fusewright.aten.recorder import TraceMode, user_line
from fusewright.errors import TraceError
from fusewright.export.bundle import unique_name
from fusewright.frontend import snapshots
from fusewright.frontend.snapshots import Access, Change, Snapshot, contents, reachable
from fusewright.frontend.state import ABSENT, State, StateEntry
from fusewright.torch_private import tracing

_SETS_GENERATOR = frozenset(
    {"seed", "seed_all", "manual_seed", "manual_seed_all", "set_offset"}
    | {"set_state", "set_rng_state", "graphsafe_set_state"}
)
_CACHED_FUNCTION: Any = type(functools.cache(len))
_MAX_GUARDED_ITEMS = 4096
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages())


class Watch:
    def __init__(self, function: object) -> None:
        self.modules: dict[nn.Module, str] = {}
        """The modules that were called and their children, with the prefix of their weights."""
        self._names = {"forward"}
        """Every name that the running code mentions. Other attributes cannot have been read."""
        self._roots: list[tuple[object, str]] = []
        self._seen: dict[int, Any] = {}
        self._snapshots: dict[int, Snapshot] = {}
        self._codes: set[CodeType] = set()
        self._prefixes: set[str] = set()
        self._inner: dict[State, None] = {}
        """Of the programs that were called. What they follow and assume, the new one does too."""
        if isinstance(root := getattr(function, "__self__", function), nn.Module):
            self._add_module(root, "")
        self._add(function, "" if isinstance(root, nn.Module) else "self")

    @contextlib.contextmanager
    def running(self, mode: TraceMode) -> Iterator[None]:
        """A profile function sees this thread's calls alone, and needs nothing to be patched."""

        def on_event(frame: FrameType, event: str, value: Any) -> None:
            if event == "c_call":
                if value.__name__ in _SETS_GENERATOR and type(value.__self__) is torch.Generator:
                    raise _sets_generator(value.__name__, frame)
            elif frame.f_code is tracing.MODULE_CALL:
                module = frame.f_locals["self"]
                if module not in self.modules:
                    self._add_module(module, unique_name(type(module).__name__, self._prefixes))
                if event == "call":
                    mode.running.append((self.modules[module], type(module)))
                elif event == "return":
                    mode.running.pop()
                if event == "return" and tracing.has_backward_hooks(module):
                    for x in torch_private.leaves(value):
                        mode.refuse_gradient(x, f"{type(module).__name__} with its backward hook")
            elif frame.f_code is State.read.__code__:
                self._inner[frame.f_locals["self"]] = None
            elif event == "call" and frame.f_code not in self._codes:
                self._enter(frame)

        previous: Any = sys.getprofile()
        sys.setprofile(on_event)
        try:
            yield
        finally:
            sys.setprofile(previous if callable(previous) else None)
            getattr(previous, "enable", bool)()  # Before Python 3.12, cProfile resumes this way.

    def changes(self) -> list[Change]:
        """What the call changed.

        An attribute that its code never names is left out, since another thread must have changed
        it.
        """
        used = {id(snapshot) for snapshot in self._used()}
        return [
            change
            for snapshot in self._snapshots.values()
            if id(snapshot) in used or snapshot.access is Access.VARIABLE
            for change in snapshot.changes()
            if isinstance(snapshot.owner, nn.Module)
            or snapshots.is_named(snapshot, change.key, self._names)
        ]

    def clear_caches(self) -> None:
        """Empty each `functools` cache whose function has run, since it may hold fake tensors."""
        for x in self._seen.values():
            if type(x) is _CACHED_FUNCTION and not self._is_idle(x.__wrapped__):
                x.cache_clear()

    def state(self, tensors: Iterable[Tensor], caches: Collection[Change]) -> State:
        """Eager calls may fill the `caches` later, so those get no guard."""
        unguarded = {(id(x.snapshot), key) for x in caches for key in (x.key, "")}
        guards = [
            guard
            for snapshot in self._used()
            if snapshot.access is not Access.VARIABLE
            for guard in self._guards(snapshot)
            if (id(snapshot), guard.key) not in unguarded
        ]
        owners: dict[int, list[StateEntry]] = {}
        for module, path in self.modules.items():
            for table in tracing.module_tables(module):
                for key, x in table.items():
                    if isinstance(x, Tensor):
                        name = f"{path}.{key}" if path else key
                        owners.setdefault(id(x), []).append(StateEntry(table, key, x, name))
        for state in self._inner:
            for entries, x in zip(state.entries.values(), state.read(), strict=True):
                owners.setdefault(id(x), list(entries))
        for guard in guards:
            if isinstance(guard.value, Tensor):
                owners.setdefault(id(guard.value), [guard._replace(name="captured")])
        guards = [guard for guard in guards if not isinstance(guard.value, Tensor)]
        guards += (guard for state in self._inner for guard in state.guards)
        if self.modules:
            table = vars(nn.modules.module)
            for key, label in tracing.MODULE_HOOKS.items():
                name = f"the list of global {label}"
                guards.append(
                    StateEntry(table, f"_global{key}", dict(table[f"_global{key}"]), name)
                )
        used: set[str] = set()
        places = [owners.get(id(x)) or [StateEntry({"": x}, "", x, "captured")] for x in tensors]
        return State({unique_name(entries[0].name, used): entries for entries in places}, guards)

    def _guards(self, snapshot: Snapshot) -> Iterator[StateEntry]:
        holder, owner, now = snapshot.holder, snapshot.owner, contents(snapshot.holder)
        if snapshot.access is Access.ITEM:
            if not isinstance(holder, tuple) and len(now) <= _MAX_GUARDED_ITEMS:
                yield from _container_guards(snapshot)
            return
        table = vars(holder) if isinstance(holder, type) else holder
        is_module = isinstance(owner, nn.Module) and holder is vars(owner)
        for key, value in now.items():
            # A module's public settings may be read by a name that is computed.
            is_setting = is_module and not key.startswith("_") and _is_plain(value)
            is_read = is_setting or snapshots.is_named(snapshot, key, self._names)
            if isinstance(holder, type) and self._is_idle(value):
                continue
            if is_read and not snapshots.is_bookkeeping(snapshot, key):
                yield StateEntry(table, key, value, snapshot.name(key))
        if owner is not None and holder is vars(owner):
            # A new attribute of the instance would hide its class's method or default.
            classes = [x for x in type(owner).__mro__[-2::-1] if x is not nn.Module]
            inherited = {key: vars(x)[key] for x in classes for key in self._names & vars(x).keys()}
            for key, value in inherited.items():
                if not (key in now or key.startswith("__") or self._is_idle(value)):
                    yield StateEntry(table, key, ABSENT, snapshot.name(key))
        if is_module:
            for key, label in (tracing.MODULE_CHILDREN | tracing.MODULE_HOOKS).items():
                name = f"the list of {label} of {snapshot.path or 'the module'}"
                yield StateEntry(table, key, dict(table[key]), name)

    def _used(self) -> list[Snapshot]:
        idle = {key: x for key, x in self._seen.items() if self._is_idle(x)}
        found = (id(x.holder) for x in reachable(self._roots, idle, self._names))
        return [self._snapshots[key] for key in found if key in self._snapshots]

    def _is_idle(self, x: object) -> bool:
        return isinstance(x, FunctionType) and x.__code__ not in self._codes

    def _add(self, root: object, path: str) -> None:
        self._roots.append((root, path))
        for snapshot in reachable([(root, path)], self._seen):
            self._snapshots.setdefault(id(snapshot.holder), snapshot)

    def _add_module(self, root: nn.Module, prefix: str) -> None:
        for path, module in root.named_modules(prefix=prefix):
            self.modules.setdefault(module, path)
        self._add(root, prefix)

    def _enter(self, frame: FrameType) -> None:
        code, variables = frame.f_code, frame.f_globals
        package = str(variables.get("__name__"))
        if code.co_name in _SETS_GENERATOR and package.startswith("torch."):
            raise _sets_generator(code.co_name, frame)
        self._codes.add(code)
        is_users = not snapshots.is_framework(package)
        if is_users or package.startswith("torch.nn."):
            self._names.update(code.co_names, (x for x in code.co_consts if type(x) is str))
        # An installed package's globals are its registries, which other models add to.
        if is_users and not code.co_filename.startswith(_INSTALLED) and code.co_name != "<module>":
            if id(variables) not in self._snapshots:
                self._snapshots[id(variables)] = Snapshot(variables, Access.VARIABLE, "")
            for name in variables.keys() & code.co_names:
                self._add(variables[name], name)


def _container_guards(snapshot: Snapshot) -> Iterator[StateEntry]:
    holder, path = snapshot.holder, snapshot.path
    if not isinstance(holder, dict):
        items: Any = SimpleNamespace(get=lambda *_: list(contents(holder).items()))
        if not any(snapshot.changes()):
            yield StateEntry(items, "", items.get(), path)
    elif any(snapshot.changes()) or any(isinstance(x, Tensor) for x in values_in(holder)):
        # It may be a cache, to which an eager call adds keys.
        yield from (StateEntry(holder, key, x, f"{path}[{key!r}]") for key, x in holder.items())
    else:
        yield StateEntry({"": holder}, "", contents(holder), path)


def values_in(x: object) -> Iterator[Any]:
    """`x`, and all that it holds."""
    yield x
    for snapshot in reachable([(x, "")], {}):
        if not isinstance(snapshot.holder, type):
            yield from snapshot.before.values()


def _is_plain(x: object) -> bool:
    return all(map(_is_plain, x)) if type(x) is tuple else isinstance(x, int | float | str | None)


def _sets_generator(name: str, frame: FrameType) -> TraceError:
    return TraceError(
        f"{name} sets the state of a random generator, which a program would not do again",
        at=user_line(frame),
        hint="call it outside the traced function",
    )
