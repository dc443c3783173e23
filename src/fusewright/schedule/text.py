"""Steps as lines of Python, and the names that those lines need when they are run."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import Any

from fusewright.errors import ScheduleError
from fusewright.ir.graph import snake_case
from fusewright.ir.scalar import Apply, Load, Reduce, Scalar
from fusewright.ir.symbolic import Axis, Int, maximum, minimum
from fusewright.kernel.form import Part, Store
from fusewright.schedule.nest import Loop, Storage
from fusewright.schedule.steps import LoopStep, Phase, Rewrite, Step


def heading(part: Part) -> str:
    return _assignment(part.axes, f"axes({', '.join(str(axis.extent) for axis in part.axes)})")


def line(part: Part, step: Any, loops: tuple[Axis, ...]) -> str:
    """`step` was applied to `part`, and made `loops`."""

    def shown(value: Any) -> str:
        if isinstance(value, tuple):
            return f"[{', '.join(map(shown, value))}]"
        if isinstance(value, Scalar):
            return f'"{node_names(part)[value]}"'
        return str(value.value if isinstance(value, Enum) else value)

    arguments = [
        shown(value) if field.default is dataclasses.MISSING else f"{field.name}={shown(value)}"
        for field in dataclasses.fields(step)
        if (value := getattr(step, field.name)) != field.default
    ]
    return _assignment(loops, f"{_name(type(step))}({', '.join(arguments)})")


def namespace(
    part: Part, current: Callable[[], Part], apply: Callable[[Step[Any]], Any]
) -> dict[str, Any]:
    """Each step is a function that gives itself to `apply`. Quoted names are nodes of `current`."""

    def axes(*extents: Int) -> Axis | tuple[Axis, ...]:
        if extents != tuple(axis.extent for axis in part.axes):
            raise ScheduleError(f"the schedule is not for a part with {heading(part)}")
        return part.axes[0] if len(extents) == 1 else part.axes

    def read(value: Any) -> Any:
        if isinstance(value, str):
            return {name: node for node, name in node_names(current()).items()}[value]
        return tuple(map(read, value)) if isinstance(value, list) else value

    def call(kind: type[Step[Any]], *arguments: Any, **keywords: Any) -> Any:
        return apply(kind(*map(read, arguments), **{k: read(x) for k, x in keywords.items()}))

    kinds: list[type[Step[Any]]] = [Phase, *Rewrite.__subclasses__(), *LoopStep.__subclasses__()]
    names: dict[str, Any] = {"axes": axes, "min": minimum, "max": maximum}
    names |= {_name(kind): partial(call, kind) for kind in kinds}
    return names | {x.value: x for x in (*Loop, *Storage)} | {x.name: x for x in part.symbols}


def node_names(part: Part) -> dict[Scalar, str]:
    """An access is called by its buffer, and other nodes by their function. Repeats get numbers."""
    names, counts = {}, Counter[str]()
    for node in part.nodes:
        if isinstance(node, Load | Store):
            name = f"{'store ' * isinstance(node, Store)}{node.buffer}"
        elif isinstance(node, Apply | Reduce):
            name = node.function if isinstance(node, Apply) else node.combiner.name
        else:
            name = snake_case(type(node).__name__)
        counts[name] += 1
        names[node] = name if counts[name] == 1 else f"{name} {counts[name]}"
    return names


def _name(kind: type) -> str:
    return snake_case(kind.__name__).removesuffix("_loops").removesuffix("_loop")


def _assignment(loops: tuple[Axis, ...], call: str) -> str:
    return f"{', '.join(map(str, loops))} = {call}" if loops else call
