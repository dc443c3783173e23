"""Random numbers as a pure function of a key, an offset and the element's position."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fusewright.ir import scalar
from fusewright.ir.graph import Node, TensorType, Value
from fusewright.ir.layout import Shape, flatten
from fusewright.ir.scalar import Scalar
from fusewright.ir.symbolic import Int, product
from fusewright.ops.base import Map, Site, concrete
from fusewright.ops.elementwise import bitwise_xor, ne, shift_right
from fusewright.ops.factories import iota
from fusewright.ops.function import Function, Spelling, cast, where
from fusewright.ops.movement import reshape

_WORD = 0xFFFFFFFF


def _philox(key: Tensor, offset: Tensor, block: Tensor, word: Tensor) -> Tensor:
    """Philox-4x32-10 (Salmon et al., 2011), on 32-bit words held in int64."""
    k0, k1 = key & _WORD, (key >> 32) & _WORD
    c0, c1, c2, c3 = offset & _WORD, (offset >> 32) & _WORD, block & _WORD, (block >> 32) & _WORD
    for _ in range(10):
        low, high = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c2 = ((high >> 32) & _WORD) ^ c1 ^ k0, ((low >> 32) & _WORD) ^ c3 ^ k1
        c1, c3 = high & _WORD, low & _WORD
        k0, k1 = (k0 + 0x9E3779B9) & _WORD, (k1 + 0xBB67AE85) & _WORD
    odd = (word & 1) != 0
    return torch.where((word & 2) != 0, torch.where(odd, c3, c2), torch.where(odd, c1, c0))


def _portable_philox(key: Value, offset: Value, block: Value, word: Value) -> Value:
    def upper(x: Value) -> Value:
        return shift_right(x, 32) & _WORD

    k0, k1 = key & _WORD, upper(key)
    c0, c1, c2, c3 = offset & _WORD, upper(offset), block & _WORD, upper(block)
    for _ in range(10):
        low, high = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0 = bitwise_xor(bitwise_xor(upper(high), c1), k0)
        c2 = bitwise_xor(bitwise_xor(upper(low), c3), k1)
        c1, c3 = high & _WORD, low & _WORD
        k0, k1 = (k0 + 0x9E3779B9) & _WORD, (k1 + 0xBB67AE85) & _WORD
    odd = ne(word & 1, 0)
    return where(ne(word & 2, 0), where(odd, c3, c2), where(odd, c1, c0))


philox = Function(  # Word `word % 4` of the output for a key and the counter (offset, block).
    "philox",
    frozenset({torch.int64}),
    _philox,
    4,
    cost=25,
    cuda=Spelling(integers="philox({0}, {1}, {2}, {3})"),
    llvm=Spelling(integers="call philox"),
    portable=_portable_philox,
)


@dataclass(frozen=True)
class RandomBits(Map):
    """32 random bits for each element, as int64. Operands: a key and an offset, 0-d int64."""

    shape: Shape

    @property
    def cost(self) -> int:
        return philox.cost

    def infer(self, *operands: TensorType) -> TensorType:
        key, offset = operands
        self.require_dtype(key, philox.accepts)
        if key.shape or key != offset:
            self.refuse(f"expected a 0-d key and offset of one type, got {key} and {offset}")
        return key.with_shape(self.shape)

    def reference(self, *operands: Tensor) -> Tensor:
        key, offset = operands
        shape = concrete(self.shape)
        place = torch.arange(math.prod(shape), device=key.device).view(shape)
        return _philox(key, offset, place // 4, place % 4)

    def lower(self, site: Site) -> Scalar:
        key, offset = (site.read(x, ()) for x in site.operands)
        place = flatten(site.index, self.shape)
        block, word = site.position(place // 4), site.position(place % 4)
        return scalar.apply(philox.name, key, offset, block, word)

    def decompose(self, node: Node) -> Value:
        key, offset = node.operands
        place = reshape(iota([product(self.shape)], 0, key.device), self.shape)
        return philox(key, offset, shift_right(place, 2), place & 3)


def uniform(shape: Sequence[Int], key: Value, offset: Value) -> Value:
    """float32 in [0, 1), on a grid of 2**-24."""
    bits = shift_right(cast(RandomBits(tuple(shape))(key, offset), torch.int32), 8) & 0xFFFFFF
    return cast(bits, torch.float32) * 2.0**-24
