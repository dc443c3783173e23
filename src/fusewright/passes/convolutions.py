"""Gives each convolution the form and the layout that its library is fastest in.

Libraries compute with channels innermost, and otherwise convert every operand and result in
launches of their own. Here the conversions are ordinary ops, which fuse with their neighbours.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from types import SimpleNamespace

import torch

from fusewright import ops
from fusewright.ir.dtypes import HALVES
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ir.layout import Shape, dense_strides, same_strides
from fusewright.ir.rewrite import rewrite_with_origin
from fusewright.ir.rounding import round_up
from fusewright.ir.symbolic import at_most, hint, product, symbols
from fusewright.ir.target import Target, Targets
from fusewright.ops.boundary import unpinned
from fusewright.ops.calls import per_dim
from fusewright.ops.movement import resized
from fusewright.passes.convolution_forms import (
    VECTOR,
    ChannelsLast,
    Geometry,
    PatchProduct,
    PlaneProduct,
    SeparateGroups,
    SubpixelConvolution,
    UnfoldedProduct,
)

aten = torch.ops.aten
CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default)
FEWEST_PLANE_PIXELS = 512
"""An image is worth a product of its own if its pixels fill several tiles of that product."""
NATIVE_GROUPS = (4, 8, 16, 32)
"""cuDNN has kernels for channels-last groups of this many channels, in and out."""
FEWEST_CHANNEL_PAIRS = 4
"""With fewer inputs times outputs, nearly all work on whole vectors of channels is on padding."""
MOST_GROUPS = 8
FEWEST_TRANSPOSED_FILTERS = 32
MOST_COLOURS = 3
UNFOLDED_GROWTH = 5
"""The copied windows may take this many times the memory of the result."""


def choose_layouts(graph: Graph, targets: Targets) -> Graph:
    convolutions = {node for node in graph.nodes if _is_movable(node, targets)} - set(graph.effects)
    free: dict[Value, Value] = {}
    planes: set[Value] = set()

    def rule(node: Node, origin: Node) -> Sequence[Value] | None:
        op = node.op
        if origin in convolutions:
            assert isinstance(op, ops.TorchCall)
            results = _rebuilt(node, op, targets(node.results[0].device), planes)
            # Other library calls, and the caller, still get the strides that were traced.
            pinned = list(map(ops.materialize, results, op.strides))
            free.update(zip(pinned, results, strict=True))
            return pinned
        if isinstance(op, ops.Primitive) and not free.keys().isdisjoint(node.operands):
            return op.results(*(free.get(x, x) for x in node.operands))
        return None

    return rewrite_with_origin(graph, rule) if convolutions else graph


def _is_movable(node: Node, targets: Targets) -> bool:
    if not isinstance(op := node.op, ops.TorchCall) or op.unverified().function not in CONVOLUTIONS:
        return False
    call, tensors = op.named(node), (*node.operands, *node.results)
    return (
        call.input.rank == call.weight.rank
        and call.input.dtype in (torch.float32, *HALVES)
        and targets(call.input.device).convolves_channels_last
        and all((x.dtype, x.device) == (call.input.dtype, call.input.device) for x in tensors)
        and all(0 not in x.shape for x in tensors)
        and (call.groups != 1 or hint(product(call.weight.shape[:2])) >= FEWEST_CHANNEL_PAIRS)
        # A library that is not given the bias is safe.
        and (targets(call.input.device).adds_bias_apart or _starts_on_the_image(call))
    )


def _starts_on_the_image(call: SimpleNamespace) -> bool:
    """oneDNN crashes on a channels-last image with a bias, if its windows read only padding."""
    sides, window = call.input.shape[2:], call.weight.shape[2:]
    padding, dilation = (per_dim(field, len(sides)) for field in (call.padding, call.dilation))
    return call.transposed or all(
        at_most(edge, step * (taps - 1)) and at_most(-edge % step, side - 1)
        for side, taps, edge, step in zip(sides, window, padding, dilation, strict=True)
    )


def _rebuilt(node: Node, op: ops.TorchCall, target: Target, planes: set[Value]) -> list[Value]:
    """A result that keeps a plane for each channel is added to `planes`."""
    call = op.named(node)
    x, weight = unpinned(call.input), unpinned(call.weight)
    fields = call.stride, call.padding, call.dilation, call.output_padding
    stride, padding, dilation, extra = (tuple(per_dim(field, x.rank - 2)) for field in fields)
    geometry = Geometry(stride, padding, dilation, call.transposed, extra, call.groups)
    grad = unpinned(call.grad_output) if hasattr(call, "grad_output") else None
    shape = (grad or node.results[0]).shape
    form = _form_for(geometry, x, weight, shape, target, _has_planes(x, planes))
    if grad is None:
        y = form.forward(x, weight, call.bias, shape)
        planes.update([y] if isinstance(form, PlaneProduct) else [])
        return [y]
    wanted = [result.path[0] for result in op.returns]
    found = form.gradients(grad, x, weight, [position for position in wanted if position < 2])
    found[2] = ops.reduce("sum", grad, [0, *range(2, grad.rank)])
    # Tracing may spell the gradient's channels in another way than the bias's.
    return [resized(found[n], result.shape) for n, result in zip(wanted, node.results, strict=True)]


def _form_for(
    geometry: Geometry, x: Value, weight: Value, shape: Shape, target: Target, is_planar: bool
) -> ChannelsLast | PatchProduct:
    window, stride = weight.shape[2:], geometry.stride
    if symbols(product((*weight.shape, *stride, geometry.groups))):
        return ChannelsLast(geometry, target)
    has_tensor_cores = x.dtype in HALVES and target.product_alignment > 1
    if geometry.groups != 1:
        inputs, outputs = weight.shape[1], weight.shape[0] // geometry.groups
        is_native = 1 in (inputs, outputs) or (inputs == outputs and inputs in NATIVE_GROUPS)
        is_separate = has_tensor_cores and not is_native and at_most(geometry.groups, MOST_GROUPS)
        return (SeparateGroups if is_separate else ChannelsLast)(geometry, target)
    large, small = (shape, x.shape) if geometry.transposed else (x.shape, shape)
    is_dense = set(geometry.dilation) == {1}
    is_tiling = is_dense and stride == window and set(geometry.padding) == {0}
    is_tiling = is_tiling and large[2:] == tuple(map(operator.mul, small[2:], window))
    has_fast_products = not (target.convolves_in_tf32 and x.dtype is torch.float32)
    if is_tiling and has_fast_products and set(window) != {1}:
        return PatchProduct(geometry, target)
    if is_tiling and has_fast_products and is_planar and not geometry.transposed:
        pixels = product(x.shape[2:])
        if pixels % VECTOR == 0 and hint(pixels) >= FEWEST_PLANE_PIXELS:
            return PlaneProduct(geometry, target)
    if not has_tensor_cores:
        return ChannelsLast(geometry, target)
    if geometry.transposed:
        cells = zip(window, stride, geometry.output_padding, geometry.padding, strict=True)
        is_whole = all(n % step == 0 and at_most(extra, edge) for n, step, extra, edge in cells)
        # The library does well enough with many filters, and then spares us a shuffle of pixels.
        is_slow = not at_most(FEWEST_TRANSPOSED_FILTERS, weight.shape[1]) or hint(stride[-1]) > 2
        is_subpixel = is_dense and is_whole and is_slow and set(stride) != {1}
        return (SubpixelConvolution if is_subpixel else ChannelsLast)(geometry, target)
    filters, colours = hint(weight.shape[0]), hint(weight.shape[1])
    row = hint(product(window[:-1])) * round_up(hint(window[-1]) * colours, VECTOR)
    is_unfolded = colours <= MOST_COLOURS and row <= UNFOLDED_GROWTH * max(filters, 4 * VECTOR)
    return (UnfoldedProduct if is_unfolded and is_dense else ChannelsLast)(geometry, target)


def _has_planes(x: Value, planes: set[Value]) -> bool:
    """Whether `x` is, or is computed in the order of, a tensor with a plane for each channel."""
    while x not in planes and isinstance(op := x.node.op, ops.Map) and not isinstance(op, ops.View):
        computed = (
            y for y in x.node.operands if y in planes or not isinstance(y.node.op, ops.View)
        )
        alike = [y for y in computed if y.rank == x.rank]
        if not alike:
            return False
        x = alike[0]
    source, dense = x.node.op, dense_strides(x.shape)
    return x in planes or (
        isinstance(source, ops.Input) and same_strides(x.shape, source.strides, dense)
    )
