"""Dynamo and AOTAutograd, as a `torch.compile` backend meets them."""

from __future__ import annotations

import contextlib
import logging
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fusewright.torch_private.tensors import is_autocast_on

logger = logging.getLogger("fusewright")

Compiler = Callable[[fx.GraphModule, Sequence[Any]], Callable[[list[Any]], Any]]

_BACKWARD_NODE = "CompiledFunctionBackward"


def aot_compile(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    inference: Compiler,
    forward: Compiler,
    backward: Compiler,
    decompositions: Mapping[Any, Callable[..., Any]],
    before_split: Callable[[fx.GraphModule], None],
    after_split: Callable[[fx.GraphModule, fx.GraphModule, int], None],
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
        if config.backward_pass_autocast == "off":
            _check_products(joint)
        # DDP reads this count to learn that a bucket has a backward pass to compile.
        counters["aot_autograd"]["total"] += 1
        before_split(joint)
        halves = min_cut_rematerialization_partition(joint, joint_inputs, **options)
        after_split(*halves, options["num_fwd_outputs"])
        return halves

    def compile_flat(module: Any, inputs: Sequence[Any]) -> Callable[..., Any]:
        # By default the backward pass is traced under the forward's autocast, which would round
        # the gradients of a region that has it off. Eager programs call `backward` outside it.
        if is_autocast_on() and config.backward_pass_autocast == "same_as_forward":
            try:
                return compile_with(module, inputs, backward_pass_autocast="off")
            except RuntimeError as error:
                # A hand-written backward pass may mix dtypes, and so work only under autocast.
                logger.info("tracing the backward pass under autocast, because: %s", error)
        return compile_with(module, inputs)

    def compile_with(module: Any, inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
        # The graph-safe form makes generators arguments, and a plan takes only tensors and numbers.
        with config.patch(graphsafe_rng_functionalization=False, **settings):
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


def _check_products(joint: fx.GraphModule) -> None:
    """Fake tensors let some products mix dtypes, which would fail only when they run."""
    for op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default):
        for node in joint.graph.find_nodes(op="call_function", target=op):
            if len(dtypes := {x.meta["val"].dtype for x in node.args}) > 1:
                raise RuntimeError(f"{op} needs operands of one dtype, but got {dtypes}")


def boxed(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Tell AOTAutograd to pass the arguments as one list, which `function` may empty."""
    # Without a key, AOTAutograd makes no cache entry for `wrappers.recording` to take.
    vars(function).update(_boxed_call=True, _fx_graph_cache_key="fusewright")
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
    input_views: Mapping[int, int]
    """For each result that it will make again as a view of an argument, that argument."""
    updated_inputs: frozenset[int] = frozenset()
    """The arguments that are updated in place, by the graph or by AOTAutograd after it."""


def forward_facts(argument_count: int) -> ForwardFacts:
    """For use inside the forward or inference compiler."""
    meta: Any = getattr(torch._guards.TracingContext.try_get(), "fw_metadata", None)
    if meta is None:  # The backend was called without Dynamo, so assume the least.
        return ForwardFacts(0, frozenset(), needs_wrapper=True, input_views={})
    # PyTorch refuses `retain_graph` if saved tensors may be overwritten, which we never do.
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
    first = len(meta.tokens) + meta.num_mutated_inp_runtime_indices
    views = {
        position: info.base_idx + len(meta.tokens)
        for position, info in enumerate(meta.output_info, first)
        if info.output_type.name == "alias_of_input"
    }
    # A tensor subclass is several arguments and results, so these positions would be wrong.
    is_plain = argument_count == len(meta.tokens) + len(meta.input_info) and not any(
        hasattr(x, "flat_tensor_start_idx")
        for x in (*meta.subclass_inp_meta, *meta.subclass_fw_graph_out_meta)
    )
    static = frozenset(meta.static_input_indices)
    if not is_plain:
        return ForwardFacts(returned, static, bool(needs_wrapper), {})
    inputs = enumerate(meta.input_info, len(meta.tokens))
    updated = frozenset(position for position, info in inputs if info.mutates_data)
    return ForwardFacts(returned, static, bool(needs_wrapper), views, updated)


def is_plain_tensor(x: object) -> bool:
    """Whether `x` is a tensor that AOTAutograd passes on as it is, unlike a subclass."""
    return type(x) in (torch.Tensor, torch.nn.Parameter, torch._subclasses.FakeTensor)


def omit_zero_gradients(node: Any) -> None:
    """If `node` is AOTAutograd's, its backward graph gets None for each result with no gradient."""
    if node.name() == _BACKWARD_NODE:
        node.register_prehook(_before_backward)


def _before_backward(_: object) -> None:
    """Compiled autograd needs tensors, and only the backward pass can tell whether it is on."""
    if not torch.compiler.is_compiling():
        node: Any = torch._C._current_autograd_node()
        if node is not None and node.name() == _BACKWARD_NODE:
            node.set_materialize_grads(False)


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
    """At its limit Dynamo runs a function eagerly, and a report would then show no kernels."""
    from torch._dynamo import config

    patch: contextlib.AbstractContextManager[Any] = config.patch(
        recompile_limit=2**30, accumulated_recompile_limit=2**30
    )
    return patch


def grad_modes(graph: fx.Graph) -> dict[fx.Node, bool]:
    """Whether autograd is on at each node of a graph from Dynamo, which is about to be traced."""
    modes, is_on = {}, torch.is_grad_enabled()
    for node in graph.nodes:
        if node.target is torch._C._set_grad_enabled:
            is_on = bool(node.args[0])
        modes[node] = is_on
    return modes


def is_inductor_option(name: str) -> bool:
    from torch._inductor import list_options

    return name.replace("-", "_") in list_options()


@contextlib.contextmanager
def recording_breaks() -> Iterator[list[tuple[str, str]]]:
    """After the block, the list has the reason and the stack trace of each graph break in it."""
    from torch._dynamo.utils import graph_break_reasons

    found: list[tuple[str, str]] = []
    start = len(graph_break_reasons)
    yield found
    found += [
        (x.reason, "".join(traceback.format_list(x.user_stack)))
        for x in graph_break_reasons[start:]
    ]


def argument_sources(module: fx.GraphModule) -> list[str]:
    """Where Dynamo found each argument of its graph, such as `L['self']._parameters['bias']`."""
    nodes = module.graph.find_nodes(op="placeholder")
    sources = (getattr(node, "_dynamo_source", None) for node in nodes)
    return [x.name if x else node.name for x, node in zip(sources, nodes, strict=True)]


def argument_position(node: fx.Node) -> int | None:
    """For a placeholder of AOTAutograd's, the argument of Dynamo's graph that it stands for."""
    from torch._functorch._aot_autograd.descriptors import PlainAOTInput

    described = node.meta.get("desc")
    return described.idx if isinstance(described, PlainAOTInput) else None
