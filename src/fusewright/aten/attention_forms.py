"""Says to PyTorch what an attention call means, before tracing chooses a kernel for it.

A mask that is provably causal becomes `is_causal`, one that hides nothing is dropped, and repeated
key heads become grouped heads. The kernels then skip what is masked, and read each head once.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fusewright.aten import fragments
from fusewright.aten.attention import attend_in_order
from fusewright.aten.spelled_attention import spelled_call
from fusewright.ir.dtypes import HALVES
from fusewright.passes.masks import Meaning, meaning_of, repeats_heads
from fusewright.torch_private import shapes
from fusewright.torch_private.fragments import is_checkpoint, restricts_attention
from fusewright.torch_private.streams import example_of
from fusewright.torch_private.tracing import is_fake, is_known

Arguments = dict[str, Any]
_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
LONGEST_REPEAT = 4
"""The longest chain of ops that is recognised as repeating heads."""
WIDEST_GROUPED_HEAD = 256
"""The flash kernel for CUDA takes no wider head."""


def simplify_attention(module: fx.GraphModule) -> None:
    if not _may_use_any_kernel(module):
        return
    for graph in _graphs(module):
        fragments.count_all_writes(graph)
    calls = {node: given for node, given in _calls(module) if _is_plain(given)}
    meanings = _meanings(module, calls)
    # Later calls go first, so that no call's arguments name a node that has been replaced.
    for node, given in reversed(calls.items()):
        arguments = dict(given)
        if meaning := meanings.get(node):
            arguments |= {"attn_mask": None, "is_causal": meaning is Meaning.CAUSAL}
        if arguments.get("attn_mask") is None:
            arguments |= _grouped_heads(arguments, node)
            # A softmax over no key gives NaN, where the one op gives zeros. So a spelled-out call
            # is only replaced where no mask is left.
            if arguments != given or node.target is not F.scaled_dot_product_attention:
                _replace(node, arguments)


def _graphs(module: fx.GraphModule) -> list[fx.Graph]:
    return [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]


def _may_use_any_kernel(module: fx.GraphModule) -> bool:
    """A new form may need the flash kernel to be fast, and the math kernel to run at all."""
    switches: Any = torch.backends.cuda  # They hold for the CPU too.
    is_restricted = any(restricts_attention(x) for graph in _graphs(module) for x in graph.nodes)
    return switches.flash_sdp_enabled() and switches.math_sdp_enabled() and not is_restricted


def _calls(module: fx.GraphModule) -> Iterator[tuple[fx.Node, Arguments]]:
    """In the order in which they run."""
    for node in (x for graph in _graphs(module) for x in graph.nodes):
        if node.target is F.scaled_dot_product_attention:
            yield node, dict(zip(_PARAMETERS, node.args, strict=False)) | dict(node.kwargs)
        elif (call := spelled_call(node)) is not None:
            yield node, call


def _is_plain(call: Arguments) -> bool:
    """Other calls keep their form, and with it their errors.

    Tensor subclasses and `torch.func` transforms wrap their examples, and may have no rule for a
    fused kernel.
    """
    tensors = [example_of(call[name]) for name in _PARAMETERS[:3]]
    if not all(is_fake(x) and x.ndim == 4 and not x.is_nested for x in tensors):
        return False
    # PyTorch chooses a kernel by the sizes, and raises an error if they depend on data.
    if not all(is_known(size) for x in tensors for size in x.shape):
        return False
    if call.get("attn_mask") is None:
        return call.get("is_causal", False) in (False, True)
    (q, k, _), mask = tensors, example_of(call["attn_mask"])
    sizes = zip(reversed(mask.shape), reversed((*q.shape[:3], k.shape[2])), strict=False)
    fits = all(shapes.is_surely(n == 1) or shapes.is_surely(n == full) for n, full in sizes)
    is_usual = mask.dtype in (torch.bool, torch.float32, q.dtype) and mask.device == q.device
    return fits and is_usual and 2 <= mask.ndim <= 4 and call.get("is_causal", False) is False


def _meanings(
    module: fx.GraphModule, calls: dict[fx.Node, Arguments]
) -> dict[fx.Node, Meaning | None]:
    masked = {
        x: call["attn_mask"] for x, call in calls.items() if call.get("attn_mask") is not None
    }
    reads = {
        x: _outermost(module, mask, calls[x].get("masked_at", x)) for x, mask in masked.items()
    }
    meanings = {}
    for graph in dict.fromkeys(mask.graph for mask, _ in reads.values()):
        nodes = fragments.made_from_sizes(graph)
        own = {x: read for x, read in reads.items() if read[0] in nodes}
        nodes = fragments.connected(nodes, (mask for mask, _ in own.values()))
        if own and (fragment := fragments.imported(nodes, list(own.values()))):
            for node, mask in zip(own, fragment.values, strict=True):
                lengths = (example_of(calls[node][x]).shape[2] for x in ("query", "key"))
                if "masked_at" in calls[node] and mask.dtype is torch.bool:
                    mask = ~mask
                meanings[node] = meaning_of(mask, *map(fragment.sizes.of, lengths))
    return meanings


def _outermost(module: fx.GraphModule, mask: fx.Node, reader: fx.Node) -> fragments.Read:
    """Follows a mask that is an argument of a checkpointed block out to where it is made."""
    callers = [
        node
        for node in module.graph.nodes
        if is_checkpoint(node) and getattr(module, node.args[0].target).graph is mask.graph
    ]
    if mask.op != "placeholder" or len(callers) != 1:
        return mask, reader
    position = mask.graph.find_nodes(op="placeholder").index(mask)
    return callers[0].args[1 + position], callers[0]


def _grouped_heads(call: Arguments, node: fx.Node) -> Arguments:
    """The unrepeated keys and values, if a fused kernel takes them.

    PyTorch's math kernel would only repeat them again.
    """
    q, k, v = (example_of(call[name]) for name in _PARAMETERS[:3])
    facts = [q.shape[1] == k.shape[1], q.shape[0] == k.shape[0], q.shape[3] == v.shape[3]]
    if q.device.type != "cpu":
        facts += [q.dtype in HALVES, q.shape[3] <= WIDEST_GROUPED_HEAD, q.shape[3] % 8 == 0]
        facts += [q.shape[2] == k.shape[2]] if call.get("is_causal") else []
    if not all(map(shapes.is_surely, facts)):
        return {}
    key, value = (_unrepeated(call[name], node) for name in ("key", "value"))
    if key is None or value is None or example_of(key).shape[1] != example_of(value).shape[1]:
        return {}
    return {"key": key, "value": value, "enable_gqa": True}


def _unrepeated(repeated: fx.Node, reader: fx.Node) -> fx.Node | None:
    """The node whose heads `repeated` repeats, if `reader` can read that one instead."""
    chain, source = list[fx.Node](), repeated
    while len(chain) < LONGEST_REPEAT and source.op != "placeholder":
        tensors = [x for x in source.all_input_nodes if isinstance(example_of(x), Tensor)]
        if len(tensors) != 1 or any(fragments.writes_to(example_of(tensors[0]))):
            return None
        chain, (source,) = [source, *chain], tensors
        heads, whole = example_of(source), example_of(repeated)
        if fragments.stops_gradient(source, chain[0], reader):
            return None
        if heads.ndim == 4 and _has_fewer_heads(heads.shape, whole.shape):
            found = fragments.imported(chain, [(repeated, reader), (source, reader)])
            return source if found and repeats_heads(*found.values) else None
    return None


def _has_fewer_heads(shape: Sequence[int], whole: Sequence[int]) -> bool:
    facts = (
        a < b if dim == 1 else a == b for dim, (a, b) in enumerate(zip(shape, whole, strict=True))
    )
    return all(map(shapes.is_surely, facts))


def _replace(node: fx.Node, arguments: Arguments) -> None:
    """The result keeps its strides, on which a later `view` may rely."""
    result, graph = example_of(node), node.graph
    strides = list(map(shapes.traced_size, result.stride()))
    order = tuple(sorted(range(4), key=lambda dim: -strides[dim]))
    arguments.pop("masked_at", None)
    with graph.inserting_before(node):
        new = graph.call_function(attend_in_order, (order, result.dtype), arguments)
    node.replace_all_uses_with(new, propagate_meta=True)
    graph.erase_node(node)
    assert graph.owning_module is not None
    graph.owning_module.recompile()
