"""What a function needs in order to take part in Dynamo's tracing without loading Dynamo."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

F = TypeVar("F", bound=Callable[..., Any])


def run_while_tracing(function: F) -> F:
    """As `torch.compiler.assume_constant_result`, which would import Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def skip_frames(function: Callable[..., Any]) -> None:
    """Dynamo may still inline it, but leaves it and its callees alone when Python calls it.

    Unlike `torch.compiler.disable`, this adds no wrapper, and so no time to other calls.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def break_graph(reason: str) -> None:
    """Under `fullgraph=True`, Dynamo raises an error that gives `reason`."""
    torch._dynamo.graph_break(msg=reason)


def may_be_transformed() -> bool:
    """A quick test that is true under forward-mode AD, and under `make_fx` or fake tensors."""
    return forward_ad._current_level >= 0 or _python_dispatch._is_in_torch_dispatch_mode
