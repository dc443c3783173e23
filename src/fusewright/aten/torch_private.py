"""Every use of PyTorch's private APIs, so that a new release is checked against one file."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves
from torch.utils._sympy import functions as size_functions
from torch.utils._sympy.printers import PythonPrinter

__all__ = ["OpOverload", "size_functions"]

Compiler = Callable[[fx.GraphModule, Sequence[Any]], Callable[[list[Any]], Any]]


def aot_compile(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    inference: Compiler,
    forward: Compiler,
    backward: Compiler,
    decompositions: Mapping[Any, Callable[..., Any]],
    before_split: Callable[[fx.GraphModule], None],
    after_split: Callable[[fx.GraphModule, fx.GraphModule], None],
) -> Callable[..., Any]:
    """Trace a Dynamo graph to functional ATen graphs, split by min-cut, and compile each.

    Dynamo's own `aot_autograd` wrapper is left out: it imports Inductor's debugging tools and
    adds a frame to every call.
    """
    from torch._dynamo.utils import counters, flatten_graph_inputs
    from torch._functorch import config
    from torch._functorch.aot_autograd import aot_module_simplified
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    def partition(joint: fx.GraphModule, joint_inputs: Any, **options: Any) -> Any:
        # By this count DDP learns that one of its buckets will have a backward pass to compile.
        counters["aot_autograd"]["total"] += 1
        before_split(joint)
        halves = min_cut_rematerialization_partition(joint, joint_inputs, **options)
        after_split(*halves)
        return halves

    def compile_flat(module: Any, inputs: Sequence[Any]) -> Callable[..., Any]:
        # The graph-safe form passes generators as arguments, and ours are tensors and numbers.
        with config.patch(graphsafe_rng_functionalization=False):
            return aot_module_simplified(
                module,
                inputs,
                fw_compiler=forward,  # type: ignore[arg-type]
                bw_compiler=backward,  # type: ignore[arg-type]
                inference_compiler=inference,  # type: ignore[arg-type]
                partition_fn=partition,
                decompositions=dict(decompositions),
                keep_inference_input_mutations=True,
            )

    if any(isinstance(x, list | tuple | dict) for x in inputs):
        return flatten_graph_inputs(module, inputs, compile_flat)
    return compile_flat(module, inputs)


def boxed(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Tell AOTAutograd to pass the arguments as one list, which `function` may empty."""
    function._boxed_call = True  # type: ignore[attr-defined]
    return function


@dataclass(frozen=True)
class ForwardFacts:
    """What AOTAutograd knows of the forward or inference graph that it is handing over."""

    returned: int
    """How many results go to the caller. The rest are saved for the backward pass."""
    static_inputs: frozenset[int]
    """The parameters and buffers, whose addresses seldom change."""
    needs_wrapper: bool
    """Whether AOTAutograd has work to do around each call, besides turning modes off."""


def forward_facts() -> ForwardFacts:
    """For use inside the forward or inference compiler."""
    meta: Any = getattr(torch._guards.TracingContext.try_get(), "fw_metadata", None)
    if meta is None:  # The backend was called without Dynamo, so assume the least.
        return ForwardFacts(0, frozenset(), needs_wrapper=True)
    # We never overwrite a saved tensor, and PyTorch refuses `retain_graph` to those who might.
    meta.bw_donated_idxs = []
    needs_wrapper = (
        any(info.mutates_data or info.mutates_metadata for info in meta.input_info)
        or meta.num_outputs_aliased
        or meta.num_forward != meta.num_outputs
        or meta.dynamic_outputs
        or meta.tokens
        or meta.grad_enabled_mutation is not None
    )
    returned = meta.num_forward + len(meta.tokens)
    return ForwardFacts(returned, frozenset(meta.static_input_indices), bool(needs_wrapper))


def is_autocast_on() -> bool:
    return torch._C._is_any_autocast_enabled()


def without_autocast() -> Any:
    return torch._C._DisableAutocast()


def is_plain_tensor(x: object) -> bool:
    """Whether `x` is a tensor that AOTAutograd passes on as it is, unlike a subclass."""
    return type(x) in (torch.Tensor, torch.nn.Parameter, torch._subclasses.FakeTensor)


def recompile_reason() -> str | None:
    """The guard whose failure made Dynamo compile the current frame again."""
    from torch._dynamo.utils import get_metrics_context

    reason = getattr(get_metrics_context(), "_metrics", {}).get("recompile_reason")
    return str(reason).strip().splitlines()[0] if reason else None


def frame_name() -> str:
    """The function that Dynamo is compiling."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    try:
        code = InstructionTranslator.current_tx().f_code
    except AttributeError:  # The backend was called without Dynamo.
        return "a graph"
    return f"{code.co_qualname} ({code.co_filename}:{code.co_firstlineno})"


def without_recompile_limit() -> contextlib.AbstractContextManager[Any]:
    """At its limit Dynamo runs a function eagerly, which a report must not mistake for nothing."""
    from torch._dynamo import config

    patch: contextlib.AbstractContextManager[Any] = config.patch(
        recompile_limit=2**30, accumulated_recompile_limit=2**30
    )
    return patch


def leaves(nested: object) -> list[Any]:
    return tree_leaves(nested)


def storage_users(storage: torch.UntypedStorage) -> int:
    return int(torch._C._storage_Use_Count(storage._cdata))


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """`copy_` for each pair, in few launches."""
    if targets:
        torch._foreach_copy_(targets, sources)


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Suspend fake tensors and tracing."""
    with _disable_current_modes():
        yield


def writes_arguments(operator: OpOverload) -> bool:
    return operator._schema.is_mutable


def argument_named(
    operator: OpOverload, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """An argument of a call, or its default. None if the op has no such argument."""
    for position, argument in enumerate(operator._schema.arguments):
        if argument.name == name:
            return (
                args[position] if position < len(args) else kwargs.get(name, argument.default_value)
            )
    return None


def returns_alias(operator: OpOverload) -> bool:
    return any(result.alias_info is not None for result in operator._schema.returns)


def expression_of(size: torch.SymInt | torch.SymFloat | torch.SymBool) -> Any:
    """The SymPy form, with the shape environment's replacements applied."""
    return size.node.expr


def environment_of(size: torch.SymInt | torch.SymFloat | torch.SymBool) -> Any:
    return size.node.shape_env


def symbol_range(environment: Any, symbol: sympy.Symbol) -> tuple[float, float]:
    known = environment.var_to_range.get(symbol)
    if known is None:
        return -math.inf, math.inf
    ends = known.lower, known.upper
    low, high = (int(end) if isinstance(end, sympy.Integer) else None for end in ends)
    return (
        -math.inf if low is None or low < -(2**62) else low,
        math.inf if high is None or high > 2**62 else high,
    )


def symbol_hint(environment: Any, symbol: sympy.Symbol) -> int | None:
    """The value that the symbol had while tracing, or None if it depends on data."""
    values = getattr(environment, "backed_var_to_val", None)
    value = (environment.var_to_val if values is None else values).get(symbol)
    return int(value) if isinstance(value, int | sympy.Integer) else None


def known_multiples(environment: Any) -> Iterator[tuple[Any, Any]]:
    """Pairs `(value, divisor)` for which a guard says that the remainder is zero."""
    for remainder in environment.divisible:
        remainder = environment.replace(remainder)
        if isinstance(remainder, size_functions.Mod | size_functions.PythonMod):
            yield remainder.args


def python_source(expression: Any) -> str:
    """Python for a SymPy expression, over its symbols' names, `math` and `torch`."""
    return str(PythonPrinter().doprint(expression))


def is_higher_order(target: object) -> bool:
    return isinstance(target, HigherOrderOperator)
