"""Resizing of the last one, two or three dims of a batch of images, and its gradient."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from fusewright import ops
from fusewright.ir import dtypes, scalar
from fusewright.ir.graph import Graph, Node, TensorType, Value
from fusewright.ir.scalar import TRUE, Scalar
from fusewright.ir.symbolic import Int
from fusewright.ops.base import Gradients, Map, Site, concrete
from fusewright.ops.interpolation import Mode, Scaled
from fusewright.ops.separable import Separable
from fusewright.ops.stencils import exist
from fusewright.ops.tabulation import tabulate
from fusewright.ops.windows import Tap

KERNELS: dict[str, tuple[Mode, bool, int]] = {
    **{f"upsample_nearest{rank}d": ("nearest", False, rank) for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": ("nearest-exact", False, rank) for rank in (1, 2, 3)},
    "upsample_linear1d": ("linear", False, 1),
    "upsample_bilinear2d": ("linear", False, 2),
    "upsample_trilinear3d": ("linear", False, 3),
    "upsample_bicubic2d": ("cubic", False, 2),
    "_upsample_bilinear2d_aa": ("linear", True, 2),
    "_upsample_bicubic2d_aa": ("cubic", True, 2),
}
"""ATen's operators, each with its mode, whether it antialiases, and the dims that it resizes."""


@dataclass(frozen=True)
class TapWeights(Map):
    """A row for each tap, and a column for each window."""

    is_internal = True
    windows: Scaled
    dtype: torch.dtype
    device: torch.device

    @property
    def cost(self) -> int:
        return 40

    def infer(self, *_: TensorType) -> TensorType:
        return TensorType((self.windows.length, self.windows.count), self.dtype, self.device)

    def reference(self, *_: Tensor) -> Any:
        return ops.run_reference(Graph((), (self.decompose(self().node),)), [])[0]

    def lower(self, site: Site) -> Scalar:
        number, output = site.index
        return self.windows.weight(site, self.windows.tap(output, number), self.dtype)

    def decompose(self, node: Node) -> Value:
        return tabulate(node, self.lower)


@dataclass(frozen=True)
class _Resizing(Separable):
    windows: tuple[Scaled, ...]

    work: ClassVar[int] = 4

    def untouched(self, size: Int) -> Scaled:
        plain: dict[str, Any] = {"factor": None, "is_identity": True, "is_rounded": False}
        return dataclasses.replace(self.windows[0], size=size, count=size, **plain)

    @property
    def _tabled(self) -> list[int]:
        """The dims whose weights cost too much to compute for every pixel."""
        windows = enumerate(self.windows)
        return [dim for dim, w in windows if w.blends and (w.antialias or w.mode == "cubic")]

    def tables(self, x: Value) -> list[Value]:
        found = []
        for windows in (self.windows[dim] for dim in self._tabled):
            weights = TapWeights(windows, dtypes.computation_dtype(x.dtype), x.device)()
            weights = weights / ops.reduce("sum", weights, [0]) if windows.antialias else weights
            found.append(ops.materialize(weights))
        return found

    def weighted(self, site: Site, dim: int, tap: Tap, value: Scalar) -> Scalar:
        windows = self.windows[dim]
        if windows.is_rounded and self.is_transposed:
            picked = windows.nearest(site, tap.output)
            return self.or_identity(scalar.compare("eq", picked, site.position(tap.source)), value)
        if dim not in self._tabled:
            return value * windows.weight(site, tap, value.dtype) if windows.blends else value
        table = site.operands[1 + self._tabled.index(dim)]
        is_listed = exist(site, [tap]) if self.is_transposed else TRUE
        weight = site.read(table, (tap.number, tap.output), is_listed)
        return value * self.or_identity(is_listed, weight)

    def by_eager(self, x: Tensor, suffix: str, *shapes: Any) -> Tensor:
        w = self.windows[0]
        name = next(n for n, kind in KERNELS.items() if kind == (w.mode, w.antialias, self.rank))
        options = [] if "nearest" in w.mode else [w.align_corners]
        kernel = getattr(torch.ops.aten, name + suffix).default
        wide = dtypes.widen(x)
        y: Tensor = kernel(wide, *shapes, *options, *(w.factor for w in self.windows))
        return y.to(x.dtype)


@dataclass(frozen=True)
class Resize(_Resizing):
    def reference(self, *operands: Tensor) -> Tensor:
        return self.by_eager(operands[0], "", concrete(self.counts))

    def tap(self, site: Site, dim: int, step: Int) -> Tap:
        tap, windows = super().tap(site, dim, step), self.windows[dim]
        if not windows.is_rounded:
            return tap
        return tap._replace(source=site.lookup(windows.nearest(site, tap.output), windows.size))

    def gradient(self, node: Node, *grads: Value) -> Gradients:
        return [ResizeGradient(self.windows)(*grads)]


@dataclass(frozen=True)
class ResizeGradient(_Resizing):
    is_internal = True
    is_transposed: ClassVar[bool] = True

    def reference(self, *operands: Tensor) -> Tensor:
        grad = operands[0]
        shape = (*grad.shape[:2], *concrete(self.sizes))
        return self.by_eager(grad, "_backward", grad.shape[2:], shape)

    def gradient(self, node: Node, *grads: Value) -> Gradients:
        return [Resize(self.windows)(*grads)]
