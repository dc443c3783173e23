"""Whether eager PyTorch would refuse a call that tracing has accepted.

Fake tensors skip the checks that kernels make of dtypes, constants and some sizes. So the kernel
is tried on small tensors of zeros. A call that it refuses is left to PyTorch, which raises its own
error on the real operands. A wrong guess therefore costs a fallback, and never a valid program.
"""

from __future__ import annotations

import math
import re
import warnings
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx

from fusewright import torch_private
from fusewright.torch_private import shapes, tracing

aten = torch.ops.aten

SMALL = 4096
"""A call whose tensors all have at most this many elements is tried at its own sizes."""
_EXTREMES = (2**31 - 1, 1 - 2**31)
"""Stand for the values that a symbolic integer operand may have in later calls."""
_NARROWER_ON_CUDA = re.compile("max_pool.d_with_indices|scatter_reduce|native_dropout_backward")
"""The CPU's kernels of these take integers or bools that CUDA's do not."""
_SCATTERED_VIEWS: dict[Any, Any] = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
}


def eager_refusal(node: fx.Node) -> str | None:
    """The message with which eager's kernel refuses the call, if it does."""
    if node.target in _SCATTERED_VIEWS:
        return _misfit(node)
    is_doubtful = bool(_NARROWER_ON_CUDA.search(str(node.target))) and not _is_on_floats(node)
    if not (is_doubtful or _is_worth_trying(node.target)):
        return None
    trial = _Trial(node)
    for extreme in (None, *_EXTREMES) if trial.has_symbolic_operand else (None,):
        # The CPU goes first, because the first launch of a CUDA kernel takes milliseconds.
        error = trial.error("cpu", extreme)
        if (error or is_doubtful) and trial.device.type != "cpu":
            error = trial.error(None, extreme) if torch.cuda.is_available() else None
        if error and not trial.has_broken_sizes(extreme):
            return error
    return None


def _is_on_floats(node: fx.Node) -> bool:
    return bool(node.all_input_nodes[0].meta["val"].is_floating_point())


def _misfit(node: fx.Node) -> str | None:
    """Shrinking cannot keep a slice's bounds and its source in step, so compare the real sizes."""
    given = _examples((node.args, node.kwargs))
    if shapes.depends_on_data(given):
        return None
    (base, source, *window), named = fx.node.map_aggregate(given, _on_meta)
    try:
        view = _SCATTERED_VIEWS[node.target](base, *window, **named)
    except (IndexError, RuntimeError) as error:
        return str(error)
    return None if view.shape == source.shape else "the source does not fit the slice"


def _on_meta(x: Any) -> Any:
    if isinstance(x, Tensor):
        return torch.empty([*map(shapes.example_of, x.shape)], device="meta")
    return shapes.example_of(x)


def _examples(arguments: Any) -> Any:
    """Fake tensors and symbolic numbers for nodes, and a float literal's own value."""

    def example(node: fx.Node) -> Any:
        fake: Any = node.meta.get("val")
        if node.target is aten.lift_fresh_copy.default and fake.is_floating_point():
            (held,) = node.all_input_nodes
            if held.op == "get_attr" and not fake.ndim:
                return attrgetter(str(held.target))(node.graph.owning_module)
        return fake

    return fx.node.map_arg(arguments, example)


def _is_worth_trying(op: Any) -> bool:
    """Tracing checks views, ranges and convolutions as eager does. Autograd's calls are valid."""
    name = str(op)
    return (
        name.startswith("aten.")
        and not (op.is_view or re.search("backward|arange|linspace|convolution", name))
        and "repeat_interleave" not in name  # Zeros do not add up to the size that it is given.
        and not {torch.Tag.view_copy, torch.Tag.nondeterministic_seeded} & set(op.tags)
    )


class _Trial:
    """A call on stand-ins. Large sizes shrink to 2, 3, 4 and so on, which keeps their order."""

    def __init__(self, node: fx.Node) -> None:
        self._op: Any = node.target
        given = dict(zip(torch_private.parameters_of(self._op), node.args, strict=False))
        self._arguments = _examples(given | node.kwargs)
        self._size_names = torch_private.parameters_typed(self._op, "SymInt")
        self._operand_names = torch_private.parameters_typed(self._op, "Scalar")
        self.has_symbolic_operand = any(
            isinstance(self._arguments.get(name), torch.SymInt) for name in self._operand_names
        )
        everything = torch_private.leaves([*self._arguments.values(), node.meta["val"]])
        tensors = [x for x in everything if isinstance(x, Tensor)]
        self.device = next((x.device for x in tensors if not x.is_cpu), torch.device("cpu"))
        dims = [[shapes.example_of(size) for size in x.shape] for x in tensors]
        indices = torch_private.leaves(self._arguments.get("indices"))
        self._has_mask = any(x is not None and x.itemsize == 1 for x in indices)
        self._is_guessed = shapes.depends_on_data(everything)
        self._smaller: dict[int, int] = {}
        if any(math.prod(shape) > SMALL for shape in dims):
            sizes = torch_private.leaves([dims, *map(self._arguments.get, self._size_names)])
            large = {abs(shapes.example_of(size)) for size in sizes if size is not None} - {0, 1}
            for small, size in enumerate(sorted(large), 2):
                self._smaller |= {size: small, -size: -small}

    def has_broken_sizes(self, extreme: int | None) -> bool:
        """Whether the stand-ins' sizes do not fit one another, although the real ones do."""
        if not (self._smaller or self._is_guessed) or not self.error("meta", extreme):
            return False
        return self._is_guessed or not self.error("meta", extreme, shrink=False)

    def error(self, device: str | None, extreme: int | None, *, shrink: bool = True) -> str | None:
        """What the call raises on `device`, or on its own devices if that is None."""

        def size(given: Any) -> Any:
            example = shapes.example_of(given)
            return self._smaller.get(example, example) if shrink else example

        def stand_in(name: str, x: Any) -> Any:
            if isinstance(x, Tensor):
                if not (x.ndim or tracing.is_fake(x)) and x.is_floating_point():
                    return x.to(device or x.device)
                return torch.zeros([*map(size, x.shape)], dtype=x.dtype, device=device or x.device)
            if isinstance(x, torch.device):
                return device or x
            if extreme and name in self._operand_names and isinstance(x, torch.SymInt):
                return extreme
            return size(x) if name in self._size_names else shapes.example_of(x)

        with warnings.catch_warnings(action="ignore"), torch_private.without_autocast():
            arguments = {
                name: fx.node.map_aggregate(given, partial(stand_in, name))
                for name, given in self._arguments.items()
            }
            try:
                self._op(**arguments)
            except Exception as error:
                # The stand-ins are zeros, so they cause these two errors themselves: a division by
                # zero, and a mask that selects nothing.
                is_empty_selection = self._has_mask and "shape mismatch" in str(error)
                if not (str(error) == "ZeroDivisionError" or is_empty_selection):
                    return f"{type(error).__name__}: {error}".splitlines()[0]
        return None
