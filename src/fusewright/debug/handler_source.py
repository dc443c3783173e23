"""A user's handler as source, for a script that must stand alone."""

from __future__ import annotations

import ast
import inspect
import types
from collections.abc import Callable
from typing import Any

from fusewright.errors import ExportError
from fusewright.ops.python_text import literal


def handler_source(handler: Callable[..., Any], name: str) -> str:
    """Defines `name`. If the handler cannot be copied, the script says so when it is run."""
    try:
        return "\n".join(dict.fromkeys(_definition(handler, name, set())))
    except (ExportError, OSError, SyntaxError, TypeError):
        problem = f"define {name} here: {handler!r} could not be copied into this script"
        return f"raise SystemExit({problem!r})"


def _definition(value: Any, name: str, seen: set[str]) -> list[str]:
    if name in seen:
        return []
    seen.add(name)
    if isinstance(value, types.ModuleType):
        return [f"import {value.__name__}" + f" as {name}" * (name != value.__name__)]
    if not callable(value):
        return [f"{name} = {literal(value)}"]
    module, own_name = getattr(value, "__module__", None) or "", getattr(value, "__name__", "")
    if module.partition(".")[0] in ("torch", "math", "builtins") and own_name.isidentifier():
        return [f"from {module} import {own_name} as {name}"]
    if not isinstance(value, types.FunctionType):
        raise ExportError(f"{value!r} is not a function")
    node, outer = _syntax_of(value), inspect.getclosurevars(value)
    read = {x.id for x in ast.walk(node) if isinstance(x, ast.Name)}
    visible = {**value.__globals__, **outer.nonlocals}
    names = sorted(
        (read - {*value.__code__.co_varnames, *value.__code__.co_cellvars}) & visible.keys()
    )
    lines = [line for key in names for line in _definition(visible[key], key, seen)]
    if isinstance(node, ast.Lambda):
        return [*lines, f"{name} = {ast.unparse(node)}"]
    node.name = name
    return [*lines, ast.unparse(node)]


def _syntax_of(function: types.FunctionType) -> ast.FunctionDef | ast.Lambda:
    code = function.__code__
    lines, _ = inspect.findsource(function)
    found = [
        node
        for node in ast.walk(ast.parse("".join(lines)))
        if isinstance(node, ast.FunctionDef | ast.Lambda)
        and (node.lineno, getattr(node, "name", "<lambda>")) == (code.co_firstlineno, code.co_name)
    ]
    if len(found) != 1:
        raise ExportError(f"the source of {function!r} is not to be found")
    return found[0]
