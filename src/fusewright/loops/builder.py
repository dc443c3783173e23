"""Appends instructions of the loop form, merging equal ones and hoisting them out of loops."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import torch

from fusewright.ir import dtypes
from fusewright.ir.dtypes import Number
from fusewright.ir.rounding import round_up
from fusewright.ir.scalar import Buffer, Fault, Memory
from fusewright.ir.symbolic import Symbol
from fusewright.loops import form as loops
from fusewright.loops.form import Address, Block, Immediate, Operand, Register, Variable

SCRATCH_ALIGNMENT = 64


class InstructionBuilder:
    def __init__(self, index_dtype: torch.dtype) -> None:
        self.index_dtype = index_dtype
        self.body = Block(0)
        self.variables: list[Variable] = []
        self.sizes: set[Symbol] = set()
        self.scratch: dict[Buffer, int] = {}
        self.scratch_bytes = 0
        self._open = [self.body]
        self._numbers = itertools.count()
        self._known: dict[tuple[object, ...], Register] = {}
        self._immediates: dict[tuple[str, torch.dtype], Immediate] = {}
        self._allocated: dict[Buffer, Buffer] = {}
        self._scratch_end = 0

    @property
    def in_loop(self) -> bool:
        return not all(block.is_conditional for block in self._open[1:])

    def constant(self, value: Number | Sequence[Number], dtype: torch.dtype) -> Immediate:
        values = tuple(
            dtypes.convert(v, dtype) for v in (value if isinstance(value, Sequence) else [value])
        )
        return self._immediates.setdefault((repr(values), dtype), Immediate(values, dtype))

    def parameter(
        self, source: Symbol | Buffer | Literal["block", "thread"], dtype: torch.dtype
    ) -> Operand:
        if isinstance(source, Symbol):
            self.sizes.add(source)
        return self._pure((source,), (), dtype, 1, lambda result: loops.Argument(result, source))

    def compute(
        self, function: str, *operands: Operand, dtype: torch.dtype | None = None
    ) -> Operand:
        """The result has the dtype of the last operand unless one is given."""
        dtype = dtype or operands[-1].dtype
        lanes = max(operand.lanes for operand in operands)
        return self._pure(
            (function, dtype, *operands),
            operands,
            dtype,
            lanes,
            lambda result: loops.Compute(result, function, operands),
        )

    def cast(self, value: Operand, dtype: torch.dtype) -> Operand:
        if value.dtype is dtype:
            return value
        if isinstance(value, Immediate):
            return self.constant(value.values, dtype)
        return self.compute("cast", value, dtype=dtype)

    def all_of(self, conditions: Sequence[Operand | None]) -> Operand | None:
        """None stands for a condition that always holds."""
        result = None
        for condition in dict.fromkeys(conditions):
            if condition is not None and condition is not self.constant(True, torch.bool):
                both = result and self.compute("bitwise_and", result, condition)
                result = both or condition
        return result

    def select(self, condition: Operand | None, chosen: Operand, otherwise: Operand) -> Operand:
        if condition is None or chosen is otherwise:
            return chosen
        return self.compute("where", condition, chosen, otherwise)

    def shuffle(self, sources: Sequence[Operand], picks: Sequence[int]) -> Operand:
        first, *rest = sources = tuple(sources)
        if not rest and list(picks) == list(range(first.lanes)):
            return first
        return self._pure(
            (sources, tuple(picks)),
            sources,
            first.dtype,
            len(picks),
            lambda result: loops.Shuffle(result, sources, tuple(picks)),
        )

    def lanes(self, value: Operand, start: int, count: int) -> Operand:
        return value if value.lanes == 1 else self.shuffle([value], range(start, start + count))

    def opaque(self, value: Operand) -> Operand:
        result = self._register(value.dtype, value.lanes, self._open[-1])
        self.append(loops.Compute(result, "opaque", (value,)))
        return result

    def read(self, address: Address) -> Operand:
        # Only a single element is worth a register for the length of a loop.
        hoists = address.lanes == 1 and address.buffer.memory is Memory.GLOBAL
        block = self._outermost_block((address.offset, address.mask)) if hoists else self._open[-1]
        result = self._register(address.buffer.dtype, address.lanes, block)
        block.instructions.append(loops.Read(result, address))
        return result

    def increment(self, address: Address) -> Operand:
        result = self._register(address.buffer.dtype, 1, self._open[-1])
        self.append(loops.Increment(result, address))
        return result

    def check(self, value: Operand, failed: Operand, fault: Fault) -> Operand:
        block = self._outermost_block((value, failed))
        result = self._register(value.dtype, value.lanes, block)
        block.instructions.append(loops.Check(result, value, failed, fault))
        return result

    def matrix_product(self, left: Operand, right: Operand, sums: Operand) -> Operand:
        result = self._register(sums.dtype, sums.lanes, self._open[-1])
        self.append(loops.MatrixProduct(result, left, right, sums))
        return result

    def variable(self, initial: Operand, lanes: int | None = None) -> Variable:
        variable = Variable(next(self._numbers), initial.dtype, lanes or initial.lanes)
        self.variables.append(variable)
        self.append(loops.Assign(variable, initial))
        return variable

    def fetch(self, variable: Variable) -> Operand:
        result = self._register(variable.dtype, variable.lanes, self._open[-1])
        self.append(loops.Fetch(result, variable))
        return result

    def intrinsic(
        self, name: str, *operands: Operand | Address, like: Operand | None = None
    ) -> Operand | None:
        result = None if like is None else self._register(like.dtype, like.lanes, self._open[-1])
        self.append(loops.Intrinsic(result, name, operands))
        return result

    def append(self, instruction: loops.Instruction) -> None:
        self._open[-1].instructions.append(instruction)

    def allocate(self, buffer: Buffer) -> Buffer:
        """The scratch that a shared buffer stands for. Two sections may have equal buffers."""
        if buffer not in self._allocated:
            assert isinstance(buffer.size, int)
            self._allocated[buffer] = self.new_scratch(buffer.dtype, buffer.size)
        return self._allocated[buffer]

    def new_scratch(self, dtype: torch.dtype, size: int, alignment: int = 1) -> Buffer:
        self._scratch_end = round_up(self._scratch_end, alignment)
        buffer = Buffer(f"scratch{len(self.scratch)}", dtype, size, Memory.SHARED)
        self._allocated[buffer], self.scratch[buffer] = buffer, self._scratch_end
        self._scratch_end += round_up(size * dtype.itemsize, SCRATCH_ALIGNMENT)
        self.scratch_bytes = max(self.scratch_bytes, self._scratch_end)
        return buffer

    def release_scratch(self) -> None:
        """Let the next section of the kernel, which other blocks run, use the same bytes."""
        self._scratch_end = 0
        self._allocated.clear()

    @contextmanager
    def loop(self, extent: Operand) -> Iterator[Register]:
        body = Block(len(self._open))
        counter = self._register(self.index_dtype, 1, body)
        with self._inside(body):
            yield counter
        self.append(loops.For(counter, extent, body))

    def branch(self, condition: Operand, *arms: Callable[[], object]) -> None:
        """Build the first arm where `condition` holds and the second, if any, elsewhere."""
        blocks = [Block(len(self._open), is_conditional=True) for _ in range(2)]
        for block, arm in zip(blocks, arms, strict=False):
            with self._inside(block):
                arm()
        self.append(loops.If(condition, *blocks))

    @contextmanager
    def _inside(self, block: Block) -> Iterator[None]:
        self._open.append(block)
        yield
        self._open.pop().is_open = False

    def _register(self, dtype: torch.dtype, lanes: int, block: Block) -> Register:
        return Register(next(self._numbers), dtype, lanes, block)

    def _outermost_block(self, operands: Sequence[Operand | None]) -> Block:
        """The outermost block that has the operands, without leaving a branch."""
        blocks = [operand.block for operand in operands if isinstance(operand, Register)]
        blocks += [block for block in self._open if block.is_conditional]
        return max(blocks, key=lambda block: block.depth, default=self.body)

    def _pure(
        self,
        key: tuple[object, ...],
        operands: Sequence[Operand],
        dtype: torch.dtype,
        lanes: int,
        make: Callable[[Register], loops.Instruction],
    ) -> Register:
        result = self._known.get(key)
        if result is None or not result.block.is_open:
            # A block joins its parent when it closes, so this lands ahead of any open loop.
            block = self._outermost_block(operands)
            result = self._known[key] = self._register(dtype, lanes, block)
            block.instructions.append(make(result))
        return result


def is_available(operand: Operand) -> bool:
    return isinstance(operand, Immediate) or operand.block.is_open
