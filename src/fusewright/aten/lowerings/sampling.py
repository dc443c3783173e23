"""`grid_sample` as gathers. Its positions depend on data, so the image's gradient is scattered."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch

from fusewright import ops
from fusewright.aten.gradients import DIFFERENTIATED
from fusewright.aten.lowering import Call, Unsupported, lowers
from fusewright.aten.operands import move_dims, resized
from fusewright.ir.graph import Value
from fusewright.ir.symbolic import Int, at_most, maximum, product
from fusewright.ops import elementwise as ew
from fusewright.passes.gradients import differentiate

BILINEAR, NEAREST, BICUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)
FEW_CHANNELS = 4


class _Sampling(NamedTuple):
    mode: int = BILINEAR
    padding: int = ZEROS
    align_corners: bool = True
    """The defaults are the one form that cuDNN has."""


def _padded(place: Value, size: Int, how: _Sampling) -> Value:
    """Each choice is a `where`, so that the gradient at a kink is eager's."""
    if how.padding == REFLECTION:
        low, span = (0.0, maximum(size - 1, 1)) if how.align_corners else (-0.5, size)
        offset = place - low
        distance = ops.where(ew.lt(offset, 0), -offset, offset)
        turns = ew.floor(ops.StopGradient()(distance) / span)
        rest, is_even = distance - turns * span, ew.eq(ew.floor(turns * 0.5) * 2, turns)
        place = ops.where(is_even, rest, ew.sub(span, rest)) + low
    if how.padding == ZEROS:
        return place
    return ops.where(ew.ge(place, size - 1), size - 1, ops.where(ew.gt(place, 0), place, 0))


def _cubic_weights(t: Value) -> list[Value]:
    inner = [(1.25 * x - 2.25) * x * x + 1 for x in (t, 1 - t)]
    first, last = ((((x - 5) * x + 8) * x - 4) * -0.75 for x in (t + 1, 2 - t))
    return [first, *inner, last]


def _taps(
    coordinate: Value, size: Int, how: _Sampling, skips_nan: bool
) -> list[tuple[Value, Value | None]]:
    """The pixels along one dim, as floats, and their weights."""
    if how.align_corners:
        place = (coordinate + 1) * 0.5 * (size - 1)
    else:
        place = ((coordinate + 1) * size - 1) * 0.5
    if how.mode != BICUBIC:
        place = _padded(place, size, how)
        if skips_nan:
            place = ops.where(ew.lt(ew.abs(place), 2**31), place, -100)
    fixed = ops.StopGradient()(place)
    if how.mode == NEAREST:
        return [(ew.round(fixed), None)]
    left = ew.floor(fixed)
    if how.mode == BILINEAR:
        return [(left, left + 1 - place), (left + 1, place - left)]
    weights = enumerate(_cubic_weights(place - left), -1)
    return [(_padded(left + step, size, how), weight) for step, weight in weights]


def _sample(x: Value, grid: Value, how: _Sampling) -> Value:
    """Takes and returns 32 bits or more."""
    rank, points = x.rank - 2, grid.shape[:-1]
    # Eager's vector kernel lets a position that is not finite make NaN. Its others read nothing.
    skips_nan = x.device.type != "cpu" or rank == 3
    coordinates = (ops.reshape(ops.narrow(grid, rank + 1, n, 1), points) for n in range(rank))
    sides = zip(reversed(list(coordinates)), x.shape[2:], strict=True)
    planes, terms = ops.reshape(x, (*x.shape[:2], product(x.shape[2:]))), []
    for corner in itertools.product(*(_taps(c, size, how, skips_nan) for c, size in sides)):
        place = _shared(_place([pixel for pixel, _ in corner], x.shape[2:]), x)
        term = ops.gather(planes, [ops.iota(points, 0, x.device), ew.maximum(place, 0)], [0, 2])
        term = ops.where(ops.unsqueeze(ew.ge(place, 0), [rank + 1]), term, 0)
        if weights := [weight for _, weight in corner if weight is not None]:
            term *= ops.unsqueeze(_shared(reduce(ew.mul, weights), x), [rank + 1])
        terms.append(term)
    return move_dims(reduce(ew.add, terms), rank + 1, 1, 1)


def _place(pixels: Sequence[Value], sizes: Sequence[Int]) -> Value:
    """The row-major position in the image, or -1 outside it."""
    dtype = torch.int32 if at_most(product(sizes), 2**31 - 1) else torch.int64
    sides = list(zip(pixels, sizes, strict=True))
    inside = reduce(ew.bitwise_and, (ew.ge(pixel, 0) & ew.lt(pixel, size) for pixel, size in sides))
    place = ops.full(inside.shape, 0, dtype, inside.device)
    for pixel, size in sides:
        place = place * size + ops.cast(ops.where(inside, pixel, 0), dtype)
    return ops.where(inside, place, -1)


def _shared(value: Value, x: Value) -> Value:
    """Computed once for all the channels of `x`, if they are enough to pay for the memory."""
    return value if at_most(x.shape[1], FEW_CHANNELS) else ops.Boundary()(value)


def _operands(x: Value, grid: Value, how: _Sampling) -> tuple[Value, Value]:
    is_plain = x.dtype is grid.dtype and x.dtype.is_floating_point and grid.shape[-1] == x.rank - 2
    if not is_plain or 0 in (*x.shape, *grid.shape) or (how.mode == BICUBIC and x.rank != 4):
        raise Unsupported
    return ops.widen(x), resized(ops.widen(grid), (x.shape[0], *grid.shape[1:]))


def _is_faster_in_eager(x: Value, how: _Sampling) -> bool:
    """The eight corners in a volume take several kernels, with their places in memory between."""
    return x.rank == 5 and how.mode == BILINEAR and x.device.type == "cuda"


@lowers("grid_sampler_2d", "grid_sampler_3d", "cudnn_grid_sampler")
def grid_sample(call: Call, x: Value, grid: Value, *options: int) -> Value:
    how = _Sampling(*options)  # type: ignore[arg-type]
    # A trace needs our gradient, and so our ops.
    if _is_faster_in_eager(x, how) and not call.node.meta.get(DIFFERENTIATED):
        raise Unsupported
    return _sample(*_operands(x, grid, how), how)


def _gradients(grad: Value, x: Value, grid: Value, how: _Sampling) -> list[Value]:
    sources = _operands(x, grid, how)
    y = _sample(*sources, how)
    found = differentiate([(y, resized(ops.widen(grad), y.shape))], sources, sources)
    return [found.get(source) or ops.full_like(source, 0) for source in sources]


@lowers("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sample_backward(
    call: Call,
    grad: Value,
    x: Value,
    grid: Value,
    mode: int,
    padding: int,
    align_corners: bool,
    wanted: Sequence[bool],
) -> list[Value]:
    how = _Sampling(mode, padding, align_corners)
    # Eager's CPU kernel adds to all corners in one pass, where our scatters take a pass each.
    if (wanted[0] and x.device.type == "cpu") or _is_faster_in_eager(x, how):
        raise Unsupported
    return _gradients(grad, x, grid, how)


@lowers("cudnn_grid_sampler_backward")
def cudnn_grid_sample_backward(call: Call, x: Value, grid: Value, grad: Value) -> list[Value]:
    return _gradients(grad, x, grid, _Sampling())
