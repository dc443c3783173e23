"""A standalone script that compiles one ATen graph again."""

from __future__ import annotations

import os
import tempfile
import textwrap
from typing import Any

import torch
from torch import Tensor, fx

from fusewright import torch_private
from fusewright.aten.sizes import Sizes, traced_value

_HEAD = '''\
"""Reproduces a failure of fusewright under PyTorch {version}. The data is random."""

import math
import operator
from math import inf, nan

import torch
from torch import device


def tensor(shape, strides, dtype, device):
    count = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides))
    data = torch.randn(count) if dtype.is_floating_point else torch.zeros(count)
    return data.to(device, dtype).as_strided(shape, strides)


class Repro(torch.nn.Module):
    def __init__(self):
        super().__init__()
'''

_UNKNOWN_SIZE = 8
"""Stands for a size that depends on data."""


def write_repro(module: fx.GraphModule) -> str:
    """Save the script, and return a sentence that says where it is."""
    try:
        handle, path = tempfile.mkstemp(prefix="fusewright_repro_", suffix=".py")
        with os.fdopen(handle, "w") as file:
            file.write(repro_script(module))
    except OSError as error:
        return (
            f"This script reproduces it, but could not be saved ({error}):\n{repro_script(module)}"
        )
    return f"This script reproduces it: {path}"


def repro_script(module: fx.GraphModule) -> str:
    sizes = Sizes()

    def size(value: int | torch.SymInt) -> int:
        traced = traced_value(sizes.of(value))
        return _UNKNOWN_SIZE if traced is None else traced

    def spelt(example: Any) -> str:
        if isinstance(example, Tensor):
            shape, strides = list(map(size, example.shape)), list(map(size, example.stride()))
            return f"tensor({shape}, {strides}, {example.dtype}, {str(example.device)!r})"
        if isinstance(example, torch.SymFloat | torch.SymBool):
            return "1.0" if isinstance(example, torch.SymFloat) else "True"
        return repr(size(example) if isinstance(example, torch.SymInt) else example)

    held = {str(node.target) for node in module.graph.find_nodes(op="get_attr")}
    examples = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    with torch_private.real_tensors():
        constants = [
            f"        self.{name} = {spelt(value)}\n"
            for name in sorted(held)
            if isinstance(value := getattr(module, name, None), Tensor)
        ]
        arguments = [f"    {spelt(example)},\n" for example in examples]
    dynamic = any(isinstance(example, torch.SymInt) for example in examples)
    code = module.code[module.code.index("def forward") :].rstrip()
    code = code.replace("math_", "math.")
    return "".join(
        [
            _HEAD.format(version=torch.__version__),
            *constants,
            f"\n{textwrap.indent(code, '    ')}\n\n\narguments = [\n",
            *arguments,
            "]\nwith torch.no_grad():\n",
            f'    torch.compile(Repro(), backend="fusewright", dynamic={dynamic})(*arguments)\n',
        ]
    )
