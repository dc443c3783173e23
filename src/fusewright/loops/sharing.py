"""Carries out the `jam` step: copies of a body that read one element share the read."""

from __future__ import annotations

import torch

from fusewright.ir.scalar import Apply, Constant, Load, Scalar
from fusewright.ir.symbolic import Axis
from fusewright.loops.builder import InstructionBuilder, is_available
from fusewright.loops.form import Immediate, Operand, Register
from fusewright.loops.indices import Indices
from fusewright.loops.instances import Instance
from fusewright.loops.values import Values


class SharingValues(Values):
    """Two taps at one place test the same edges, but list them differently, so masks are sets."""

    def __init__(
        self, builder: InstructionBuilder, indices: Indices, permuted: Axis | None
    ) -> None:
        super().__init__(builder, indices, permuted)
        self._conditions: dict[Operand, frozenset[Operand]] = {}
        self._reads: dict[object, Operand] = {}

    def read(self, load: Load, instance: Instance) -> Operand:
        lookups = tuple(self.of(lookup, instance) for lookup in load.lookups)
        key = load.buffer, self._index(load.index, instance), self._mask(load, instance), lookups
        if key not in self._reads or not is_available(self._reads[key]):
            self._reads[key] = super().read(load, instance)
        return self._reads[key]

    def _emit(self, node: Scalar, instance: Instance) -> Operand:
        match node:
            case Apply("bitwise_and", sides) if node.dtype is torch.bool:
                return self._all_of([self.of(side, instance) for side in sides])
            case Apply(
                "where", [mask, Apply("cast", [Load() as x]) | (Load() as x), Constant() as y]
            ):
                # Both targets read a masked element as zero.
                if x.mask is mask and repr(y.value) in ("0", "0.0"):
                    return self.of(node.operands[1], instance)
        return super()._emit(node, instance)

    def _all_of(self, sides: list[Operand]) -> Operand:
        true, false = (self.builder.constant(x, torch.bool) for x in (True, False))
        found = frozenset[Operand]().union(*(self._conditions.get(x, [x]) for x in sides))
        if false in found:
            return false
        constants = sorted((x for x in found if isinstance(x, Immediate)), key=lambda x: x.values)
        registers = sorted((x for x in found if isinstance(x, Register)), key=lambda x: x.number)
        result = self.builder.all_of([*registers, *constants]) or true
        self._conditions[result] = found
        return result
