"""The tensors that a program reads besides its arguments, and the Python values that it assumes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from fusewright.errors import InputError

ABSENT = object()


class StateEntry(NamedTuple):
    """`table[key]` held `value` after the trace. Errors call it `name`."""

    table: Mapping[Any, Any]
    key: Any
    value: Any
    name: str


class State:
    """Looks its tensors up at each call, so a parameter may be updated or even replaced."""

    def __init__(
        self, tensors: Mapping[str, Sequence[StateEntry]], guards: Sequence[StateEntry] = ()
    ) -> None:
        """A tensor has an entry for each place that holds it. A guard's value may not change."""
        self.names = list(tensors)
        self.entries, self.guards = dict(tensors), list(guards)
        self._tensors = [entries[0][:2] for entries in tensors.values()]
        self._ties = [(entries[0], tie) for entries in tensors.values() for tie in entries[1:]]
        # Most guards are on tables of hooks that must stay empty, which one `any` can check.
        self._empty = [x for x in guards if _is_empty_table(x)]
        self._empty_places: tuple[list[Any], list[Any]] = (
            [x.table for x in self._empty],
            [x.key for x in self._empty],
        )
        # Copies are marked here, because Dynamo 2.11 cannot trace `is` on two dictionaries.
        self._guards = [
            (*x, x.table.get(x.key, ABSENT) is not x.value)
            for x in guards
            if not _is_empty_table(x)
        ]

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> State:
        table = dict(tensors)
        return cls(
            {name: [StateEntry(table, name, tensor, name)] for name, tensor in table.items()}
        )

    @property
    def is_empty(self) -> bool:
        return not (self._tensors or self._guards or self._empty)

    def read(self) -> list[Any]:
        if self._empty and any(map(dict.get, *self._empty_places)):
            _changed(next(x.name for x in self._empty if x.table.get(x.key)))
        for table, key, value, name, is_copy in self._guards:
            now = table.get(key, ABSENT)
            if is_copy or now is not value:
                try:
                    is_same = bool(value == now)
                except (RuntimeError, ValueError):  # Tensors and arrays compare by element.
                    is_same = False
                if not is_same:
                    _changed(name)
        for first, tie in self._ties:
            if first.table.get(first.key) is not tie.table.get(tie.key):
                problem = f"{first.name} and {tie.name} were one tensor when they were traced"
                raise InputError(problem, hint="trace the module again")
        return [table.get(key) for table, key in self._tensors]


def _is_empty_table(guard: StateEntry) -> bool:
    table, key, value, _ = guard
    return type(table) is type(value) is dict and not value and table.get(key) is not value


def _changed(name: str) -> NoReturn:
    raise InputError(f"{name} has changed since the trace", hint="trace it again")
