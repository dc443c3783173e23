"""Strides, and the conversions between an index and a position."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias, overload

from fusewright.ir.symbolic import Axis, Int, dot, hint, product, total

Shape: TypeAlias = tuple[Int, ...]
Index: TypeAlias = tuple[Int, ...]


def dense_strides(shape: Sequence[Int], order: Sequence[int] | None = None) -> Shape:
    """Strides with no gaps. `order` lists the dims outermost first, and is row-major by default."""
    strides: list[Int] = [0] * len(shape)
    step: Int = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step = step * (1 if shape[dim] == 0 else shape[dim])
    return tuple(strides)


def channels_last_strides(shape: Sequence[Int]) -> Shape:
    return dense_strides(shape, (0, *range(2, len(shape)), 1))


def memory_order(strides: Sequence[Int]) -> tuple[int, ...]:
    """The dims from the largest stride to the smallest."""
    return tuple(sorted(range(len(strides)), key=lambda dim: -hint(strides[dim])))


def strides_like(shape: Sequence[Int], strides: Sequence[Int]) -> Shape:
    """Dense strides for `shape` in the order of `strides`. An expanded dim stays expanded."""
    held = [1 if stride == 0 else size for size, stride in zip(shape, strides, strict=True)]
    dense = dense_strides(held, memory_order(strides))
    return tuple(0 if old == 0 else new for old, new in zip(strides, dense, strict=True))


def same_strides(shape: Sequence[Int], a: Sequence[Int], b: Sequence[Int]) -> bool:
    """Whether both place every element alike. The stride of a dim of size 1 places nothing."""
    return 0 in shape or all(n == 1 or x == y for n, x, y in zip(shape, a, b, strict=True))


def is_dense(shape: Sequence[Int], strides: Sequence[Int]) -> bool:
    return same_strides(shape, strides, dense_strides(shape, memory_order(strides)))


@overload
def span(shape: Sequence[int], strides: Sequence[int]) -> int: ...
@overload
def span(shape: Sequence[Int], strides: Sequence[Int]) -> Int: ...
def span(shape: Sequence[Int], strides: Sequence[Int]) -> Int:
    """The number of elements from the first to the last of a tensor that is not empty."""
    return 1 + total((n - 1) * stride for n, stride in zip(shape, strides, strict=True))


def distinct(strides: Sequence[int]) -> tuple[slice, ...]:
    """An index that leaves out the repeats of expanded dims, which `copy_` refuses to write."""
    return tuple(slice(None if stride else 1) for stride in strides)


def flatten(index: Sequence[Int], shape: Sequence[Int]) -> Int:
    return dot(index, dense_strides(shape))


def position_of(axes: Sequence[Axis]) -> Int:
    """The row-major position of a point among all that the axes span."""
    return flatten(axes, [axis.extent for axis in axes])


def unflatten(position: Int, shape: Sequence[Int]) -> Index:
    if 0 in shape:
        return (0,) * len(shape)
    quotients = [position // product(shape[dim + 1 :]) for dim in range(len(shape))]
    return tuple(
        0 if n == 1 else quotients[dim] - (quotients[dim - 1] * n if dim else 0)
        for dim, n in enumerate(shape)
    )
