"""Linear stencils that treat each dim on its own, and the simplest of them: padding from inside."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from fusewright import ops
from fusewright.ir import dtypes
from fusewright.ir.graph import Node, Value
from fusewright.ir.layout import Index
from fusewright.ir.scalar import Scalar
from fusewright.ir.symbolic import Int, hint, maximum, minimum, product
from fusewright.ops.base import Gradients, Site, concrete
from fusewright.ops.factors import Factors
from fusewright.ops.stencils import Stencil, exist
from fusewright.ops.windows import Tap, Windows

MOST_TAPS_IN_ONE_PASS = 16
"""Beyond this, one pass for each dim does so much less work that it pays for its memory."""
LEAST_SPREAD = 8


@dataclass(frozen=True)
class Separable(Stencil):
    """Operands after the first are the `tables`, which expansion adds."""

    def untouched(self, size: Int) -> Windows:
        """The windows that leave a dim as it is."""
        raise NotImplementedError

    def tables(self, x: Value) -> list[Value]:
        return []

    def weighted(self, site: Site, dim: int, tap: Tap, value: Scalar) -> Scalar:
        return value

    def _merged(self, site: Site, steps: Sequence[Sequence[Int]], *taps: Tap) -> Scalar:
        """The sum over `steps` of the dims that `taps` has not reached, innermost first."""
        if (dim := len(taps)) == self.rank:
            return self.or_identity(exist(site, taps), self.read(site, site.operands[0], taps))
        own = (self.tap(site, dim, step) for step in steps[dim])
        return self.folded(
            self.weighted(site, dim, t, self._merged(site, steps, *taps, t)) for t in own
        )

    def term(self, site: Site, step: Index) -> Scalar:
        return self._merged(site, [[n] for n in step])

    def unrolled(self, site: Site, steps: Sequence[Index]) -> Scalar:
        return self.finish(site, self._merged(site, list(map(range, concrete(self.steps)))))

    def passes(self) -> list[Self]:
        """Ops that do the work one after the other."""
        dims = [dim for dim, w in enumerate(self.windows) if w != self.untouched(w.size)]
        taps = product(self.steps)
        is_light = isinstance(taps, int) and taps <= MOST_TAPS_IN_ONE_PASS
        if len(dims) < 2 or (is_light and not self._spreads(self.windows[dims[0]])):
            return [self]
        old, new = (self.sizes, self.counts)[:: -1 if self.is_transposed else 1]
        shape, found = list(old), []
        # The last dim is the dearest to index, so it goes where the image is smallest.
        for dim in dims[:: 1 if hint(product(new)) < hint(product(old)) else -1]:
            windows = (
                self.windows[d] if d == dim else self.untouched(n) for d, n in enumerate(shape)
            )
            found.append(dataclasses.replace(self, windows=tuple(windows)))
            shape[dim] = new[dim]
        return found

    def _spreads(self, windows: Windows) -> bool:
        """Whether a gradient grows so much along this dim that the passes before cost little."""
        return self.is_transposed and hint(windows.size) >= LEAST_SPREAD * hint(windows.count)

    def expand(self, *operands: Value) -> Value:
        (x,), (*earlier, last) = operands, self.passes()
        y = ops.widen(x) if earlier else x
        for op in earlier:
            y = op.lowered(y, *op.tables(y))
            y = ops.Boundary()(y) if op.is_unrolled else y
        return ops.cast(last.lowered(y, *last.tables(y)), x.dtype)

    def factors(self, node: Node) -> Factors:
        (image,) = super().factors(node).results
        return Factors((image, *((None,) * x.rank for x in node.operands[1:])), (image,))


@dataclass(frozen=True)
class Border(Windows):
    """The dim itself from position `before` on, with its edges repeated or reflected around it."""

    before: Int
    reflects: bool

    @property
    def after(self) -> Int:
        return self.count - self.size - self.before

    @property
    def length(self) -> Int:
        return 1

    @property
    def overlap(self) -> Int:
        if self.reflects:
            return 1 if self.before == self.after == 0 else 3
        return maximum(self.before, 0) + 1 + maximum(self.after, 0)

    def tap(self, output: Int, number: Int) -> Tap:
        place, last = output - self.before, self.size - 1
        if self.before != 0:
            place = maximum(place, -place if self.reflects else 0)
        if self.after != 0:
            place = minimum(place, 2 * last - place if self.reflects else last)
        return Tap(output, place, 0, ())

    def reader(self, source: Int, turn: Int) -> Tap:
        last = self.size - 1
        if self.reflects:
            choices = [(source, -1), (-source, -source), (2 * last - source, source - last)]
            place, *excesses = choices[concrete([turn])[0]]
        else:
            # Only the first element is read from the left, and only the last from the right.
            shift = turn - maximum(self.before, 0)
            place = source + shift
            excesses = [minimum(source, -shift) - 1, minimum(last - source, shift) - 1]
        output = place + self.before
        return Tap(output, source, 0, (*excesses, -1 - output, output - self.count))


@dataclass(frozen=True)
class _BorderPadding(Separable):
    windows: tuple[Border, ...]

    def untouched(self, size: Int) -> Border:
        return Border(size, size, 0, self.windows[0].reflects)

    def sources(self, x: Tensor) -> list[tuple[int, Tensor]]:
        """Each padded dim, with the element that each of its positions repeats."""
        found = []
        for dim, w in enumerate(self.windows, -self.rank):
            size, count, before = concrete([w.size, w.count, w.before])
            places = torch.arange(count, device=x.device) - before
            reflected = size - 1 - (size - 1 - places.abs()).abs()
            found.append((dim, reflected if w.reflects else places.clamp(0, size - 1)))
        return found


@dataclass(frozen=True)
class BorderPad(_BorderPadding):
    def reference(self, *operands: Tensor) -> Tensor:
        (x,) = operands
        for dim, places in self.sources(x):
            x = x.index_select(dim, places)
        return x

    def gradient(self, node: Node, *grads: Value) -> Gradients:
        return [BorderPadGradient(self.windows)(*grads)]


@dataclass(frozen=True)
class BorderPadGradient(_BorderPadding):
    is_internal = True
    is_transposed: ClassVar[bool] = True

    def reference(self, *operands: Tensor) -> Tensor:
        grad = dtypes.widen(operands[0])
        for (dim, places), size in zip(self.sources(grad), concrete(self.sizes), strict=True):
            shape = list(grad.shape)
            shape[dim] = size
            grad = grad.new_zeros(shape).index_add_(dim, places, grad)
        return grad.to(operands[0].dtype)

    def gradient(self, node: Node, *grads: Value) -> Gradients:
        return [BorderPad(self.windows)(*grads)]
