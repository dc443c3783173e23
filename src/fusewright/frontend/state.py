"""The tensors that a program reads besides its arguments, and the modules that own them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from fusewright.errors import InputError
from fusewright.export.bundle import unique_name
from fusewright.torch_private import tracing

_SETTINGS = (bool, int, float, str, type(None), nn.Module)
_ABSENT = object()


class _Entry(NamedTuple):
    table: dict[str, Any]
    key: str
    value: Any
    name: str


class State:
    """Looks its tensors up at each call, so a parameter may be updated or even replaced."""

    def __init__(
        self, homes: Mapping[str, Sequence[_Entry]], settings: Sequence[_Entry] = ()
    ) -> None:
        self.names = list(homes)
        self._homes = [entries[0][:2] for entries in homes.values()]
        self._ties = [(entries[0], tie) for entries in homes.values() for tie in entries[1:]]
        self._settings = settings

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> State:
        table = dict(tensors)
        return cls({name: [_Entry(table, name, tensor, name)] for name, tensor in table.items()})

    @property
    def is_empty(self) -> bool:
        return not (self._homes or self._settings)

    def read(self) -> list[Any]:
        for table, key, value, name in self._settings:
            if (now := table.get(key, _ABSENT)) is not value and now != value:
                _stale(f"{name} has changed since the trace")
        for first, tie in self._ties:
            if first.table.get(first.key) is not tie.table.get(tie.key):
                _stale(f"{first.name} and {tie.name} were one tensor when they were traced")
        return [table.get(key) for table, key in self._homes]


def _stale(problem: str) -> None:
    raise InputError(problem, hint="trace the module again")


class ModuleWatch:
    """Notes the modules that a trace calls, and undoes what fake tensors leave behind in them."""

    def __init__(self, root: object) -> None:
        self._seen: set[int] = set()
        self._tables: list[tuple[dict[str, Any], dict[str, Any], str]] = []
        self._modules: list[tuple[nn.Module, str]] = []
        self._prefixes: set[str] = set()
        if isinstance(root, nn.Module):
            self._add(root, "")

    def notice(self, module: nn.Module, _: object = None) -> None:
        if id(module) not in self._seen:
            self._add(module, unique_name(type(module).__name__, self._prefixes))

    def _add(self, root: nn.Module, prefix: str) -> None:
        for path, module in root.named_modules(prefix=prefix):
            if id(module) not in self._seen:
                self._seen.add(id(module))
                tables, opening = tracing.module_tables(module), f"{path}." * bool(path)
                self._tables += [(table, dict(table), opening) for table in tables]
                self._modules.append((module, opening))

    def restore(self, fakes: Mapping[int, Tensor]) -> list[str]:
        """Returns the tensors that were read and then replaced, as a program would not."""
        replaced = []
        for table, before, path in self._tables:
            for key, value in list(table.items()):
                old = before.get(key, _ABSENT)
                if value is not old and _holds_fake(value):
                    if fakes.get(id(old), value) is not value:
                        replaced.append(path + key)
                    if key in before:
                        table[key] = old
                    else:
                        del table[key]
        return replaced

    def state(self, tensors: Iterable[Tensor]) -> State:
        owners: dict[int, list[_Entry]] = {}
        settings = []
        for table, _, path in self._tables:
            for key, value in table.items():
                entry = _Entry(table, key, value, path + key)
                if isinstance(value, Tensor):
                    owners.setdefault(id(value), []).append(entry)
                elif _is_setting(value) and not key.startswith("_"):
                    settings.append(entry)
        for module, path in self._modules:
            table = vars(module)
            settings.append(
                _Entry(table, "forward", table.get("forward", _ABSENT), path + "forward")
            )
            for key, label in tracing.MODULE_COLLECTIONS.items():
                name = f"the list of {label} of {path.rstrip('.') or 'the module'}"
                settings.append(_Entry(table, key, dict(table[key]), name))
        used: set[str] = set()
        homes = {}
        for tensor in tensors:
            entries = owners.get(id(tensor)) or [_Entry({"": tensor}, "", tensor, "captured")]
            homes[unique_name(entries[0].name, used)] = entries
        return State(homes, settings)


def _is_setting(value: object) -> bool:
    return all(map(_is_setting, value)) if type(value) is tuple else isinstance(value, _SETTINGS)


def _holds_fake(value: object) -> bool:
    found: list[bool] = []
    tracing.map_tensors(lambda x: found.append(tracing.is_fake(x)), value)
    return any(found)
