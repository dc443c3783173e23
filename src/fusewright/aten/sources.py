"""Which line of the user's code an FX node came from."""

from __future__ import annotations

import os
import re
from functools import lru_cache

import torch
from torch import fx

from fusewright.ir.graph import Source

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_PYTORCH = os.path.dirname(torch.__file__) + os.sep


def source_of(node: fx.Node) -> Source:
    """The innermost frame outside PyTorch, and the ATen op."""
    file, line = _innermost_frame(node.meta.get("stack_trace") or "")
    return Source(file, line, name_of(node) if node.op == "call_function" else "")


def name_of(node: fx.Node) -> str:
    """`aten.add.Tensor` for an operator, and the plain name of a Python function."""
    text = str(node.target)
    return getattr(node.target, "__name__", text) if text.startswith("<") else text


def expanded_from(node: fx.Node) -> str:
    """The op that a decomposition turned into this node, or else the node's own."""
    return str(node.meta.get("original_aten") or name_of(node))


@lru_cache(maxsize=1024)
def _innermost_frame(stack_trace: str) -> tuple[str, int]:
    frames = _FRAME.findall(stack_trace)
    outside = [frame for frame in frames if not frame[0].startswith(_PYTORCH)]
    file, line = (outside or frames or [("<unknown>", 0)])[-1]
    return file, int(line)
