"""What the user wrote to get an FX node: the line, the function and the module."""

from __future__ import annotations

import os
import re
from functools import lru_cache

import torch
from torch import fx

from fusewright.ir.graph import GENERATED_CODE, Source, short_name, snake_case

CALLS, MODULES = "source_fn_stack", "nn_module_stack"
"""Keys in a node's `meta`. Dynamo fills them, and `trace` fills them in the same form."""
INLINED = "inlined_program"
"""The call that stands for a whole program. Its ops go by their own names."""

PYTORCH = os.path.dirname(torch.__file__) + os.sep
PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_OPERATOR = re.compile(r"[ir]?(?:true)?(add|sub|mul|div|floordiv|pow|matmul|and|or|xor|mod)")
_ACRONYM = re.compile(r"(?:[A-Z][a-z](?=[A-Z]{2}))?[A-Z]+(?![a-z])")
"""Such as `RMS` and `SiLU`."""
_PATH_ROOT = re.compile(
    r".*(?:cell_contents|__globals__|__import_\w+)|^L\['(?:self|fn|function)'\]"
    r"|^L\['args'\]\[0\](?=\.)"  # This is `self`, inside a decorator of a method.
    r"|^[LG](?=\[)"
)
_PATH_TABLES = frozenset(
    {"_modules", "_parameters", "_buffers", "_orig_mod", "__self__", "__dict__"}
)


def source_of(node: fx.Node) -> Source:
    """The user's innermost line, the ATen op, and the call that led to it."""
    meta = node.meta
    file, line = innermost_frame(meta.get("stack_trace") or "")
    prefix = "fwd_" if f"fwd_{CALLS}" in meta else ""
    calls, modules = meta.get(prefix + CALLS), meta.get(prefix + MODULES)
    path, kind = next(reversed(modules.values())) if modules else ("", None)
    module, origin = attribute_path(path), name_of(node) if node.op == "call_function" else ""
    return Source(
        file,
        line,
        origin,
        call=(calls and _plain_call(*calls[-1])) or short_name(origin),
        module=module,
        layer=_layer_name(kind) if module and isinstance(kind, type) else "",
        is_backward=bool(prefix),
    )


def name_of(node: fx.Node) -> str:
    """`aten.add.Tensor` for an operator, and the plain name of a Python function."""
    text = str(node.target)
    return getattr(node.target, "__name__", text) if text.startswith("<") else text


def expanded_from(node: fx.Node) -> str:
    """The op that a decomposition turned into this node, or else the node's own."""
    return str(node.meta.get("original_aten") or name_of(node))


@lru_cache(maxsize=1024)
def attribute_path(source: str) -> str:
    """`layers.0.mlp` for Dynamo's `L['self']._modules['layers'][0].mlp`."""
    words = re.findall(r"\w+", _PATH_ROOT.sub("", source, count=1))
    return ".".join(word for word in words if word not in _PATH_TABLES)


def _layer_name(kind: type) -> str:
    """A class that is made inside a function is most often a decorator's, and says nothing."""
    if kind.__module__.startswith("torch.") or "<locals>" in kind.__qualname__:
        return ""
    return snake_case(_ACRONYM.sub(lambda found: found[0].title(), kind.__name__))


def _plain_call(name: str, function: object) -> str:
    """`add` for `add_3`, `iadd`, `__radd__` and `add.Tensor`."""
    if hasattr(function, "overloadpacket"):
        name = function.overloadpacket.__name__
    name = re.sub(r"_\d+$|\..*", "", name).strip("_")
    operator = _OPERATOR.fullmatch(name)
    return operator[1] if operator else "" if name == INLINED else name


@lru_cache(maxsize=1024)
def innermost_frame(stack_trace: str) -> tuple[str, int]:
    frames = [x for x in _FRAME.findall(stack_trace) if not x[0].startswith(GENERATED_CODE)]
    outside = [frame for frame in frames if not frame[0].startswith((PYTORCH, PACKAGE))]
    file, line = (outside or frames or [("<unknown>", 0)])[-1]
    return file, int(line)
