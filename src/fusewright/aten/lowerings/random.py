"""Random numbers: each op takes a key from PyTorch's generator, and a kernel does the rest.

The decompositions in `aten/random.py` bring random ops to this form.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fusewright import ops
from fusewright.aten.builder import KEY_LIMIT
from fusewright.aten.lowering import Call, Unsupported, lowers
from fusewright.aten.lowerings.arithmetic import pointwise
from fusewright.ir.graph import Value


def is_key_draw(node: fx.Node) -> bool:
    return bool(
        node.target is torch.ops.aten.randint.default
        and node.args[0] == KEY_LIMIT
        and not node.args[1]
        and node.meta["val"].dtype is torch.int64
    )


@lowers("randint")
def key(call: Call, *_: Any, **__: Any) -> Value:
    if not is_key_draw(call.node):
        raise Unsupported("kernels draw floats only")
    return call.context.random_key(call.device)


@lowers("fusewright::uniform")
def uniform(call: Call, _: Any, key: Value, stream: int) -> Value:
    return ops.uniform(call.shape, key, ops.full_like(key, stream))


pointwise("native_dropout_backward")(lambda grad, kept, scale: grad * kept * scale)
