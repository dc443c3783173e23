"""Prints the loop form as LLVM IR: one function that runs a range of blocks."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fusewright.cpu import accesses, routines
from fusewright.cpu.accesses import Place
from fusewright.cpu.code import Code, Term
from fusewright.cpu.conversions import cast
from fusewright.cpu.processor import Processor
from fusewright.errors import ScheduleError
from fusewright.ir.scalar import Buffer, Memory
from fusewright.kernel import loops
from fusewright.kernel.loops import Address, Block, Immediate, LoopFunction, Operand, Register

KERNEL = "kernel"
_HEADER = f"i32 @{KERNEL}(ptr noalias %words, i64 %first, i64 %last, ptr noalias %scratch)"
"""Runs the blocks from `first` up to `last`, at least one. Returns 0 or a `Fault`."""


def emit(function: LoopFunction, processor: Processor) -> str:
    if function.threads * function.cluster > 1:
        raise ScheduleError(
            "a block is one thread on the CPU, so no loop can be bound to threads or a cluster",
            hint="bind it to the grid",
        )
    return _Emitter(function, processor).text()


class _Emitter:
    def __init__(self, function: LoopFunction, processor: Processor) -> None:
        self._function = function
        self._code = Code(processor)
        self._terms: dict[Register, Term] = {}
        self._wide: dict[Register, Term] = {}
        """Single indices as int64 too: LLVM steps pointers along a loop only in that width."""
        self._bases: dict[Buffer, str] = {}

    def text(self) -> str:
        code, function = self._code, self._function
        for number, buffer in enumerate(function.buffers):
            if buffer.memory is Memory.GLOBAL:
                self._bases[buffer] = code.named(f"load ptr, ptr {self._word(number)}")
        for buffer, offset in function.scratch.items():
            self._bases[buffer] = code.named(f"getelementptr i8, ptr %scratch, i64 {offset}")
        first, last = (Term(code, name, torch.int64) for name in ("%first", "%last"))
        with code.counted(first, last, ()) as self._block_number:
            self._block(function.body)
        code.statement("ret i32 0")
        return "\n\n".join([code.definition(_HEADER), *code.module.values()]) + "\n"

    def _block(self, block: Block) -> None:
        for instruction in block.instructions:
            self._instruction(instruction)

    def _instruction(self, instruction: loops.Instruction) -> None:
        code, terms = self._code, self._terms
        match instruction:
            case loops.Parameter(result, "block"):
                self._define_index(result, self._block_number)
            case loops.Parameter(result, source):
                number = [*self._function.buffers, *self._function.sizes].index(source)
                word = code.value(f"load i64, ptr {self._word(number)}", torch.int64)
                terms[result] = word.view(result.dtype)
            case loops.Compute(result, function, operands):
                self._compute(result, function, operands)
            case loops.Shuffle(result, sources, picks):
                terms[result] = self._shuffle([self._term(x) for x in sources], picks)
            case loops.Read(result, address):
                terms[result] = accesses.read(self._place(address))
            case loops.Write(address, value, adds):
                (accesses.add if adds else accesses.write)(self._place(address), self._term(value))
            case loops.Copy(destination, origin):
                accesses.write(self._place(destination), accesses.read(self._place(origin)))
            case loops.Check(result, value, failed, fault):
                code.leave_if(self._term(failed).any(), int(fault))
                terms[result] = self._term(value)
            case loops.Assign(variable, value):
                code.variables[variable] = code.broadcast(self._term(value), variable.lanes)
            case loops.Fetch(result, variable):
                terms[result] = code.variables[variable]
            case loops.For():
                self._loop(instruction)
            case loops.If(condition, then, otherwise):
                code.branch(
                    self._term(condition), lambda: self._block(then), lambda: self._block(otherwise)
                )
            case loops.Intrinsic(_, "barrier" | "commit" | "await"):
                pass  # One thread does everything in order.
            case loops.Intrinsic(_, name):
                raise ScheduleError(f"the CPU has no intrinsic {name!r}")

    def _compute(self, result: Register, function: str, operands: Sequence[Operand]) -> None:
        if function in routines.INDEX_ROUTINES and result.lanes == 1:
            wide = [self._index(x) for x in operands]
            self._define_index(result, routines.compute(function, wide, torch.int64))
        else:
            terms = [self._term(x) for x in operands]
            self._terms[result] = routines.compute(function, terms, result.dtype)

    def _loop(self, loop: loops.For) -> None:
        code, extent = self._code, self._index(loop.extent)
        body = loops.instructions(loop.body)
        changing = dict.fromkeys(i.variable for i in body if isinstance(i, loops.Assign))

        def run() -> None:
            with code.counted(extent.like(0), extent, changing) as counter:
                self._define_index(loop.counter, counter)
                self._block(loop.body)

        if isinstance(loop.extent, Immediate) and loop.extent.values[0] > 0:
            run()
        else:
            code.branch(extent <= 0, lambda: None, run, is_rare=True)

    def _shuffle(self, sources: Sequence[Term], picks: Sequence[int]) -> Term:
        code = self._code
        owners = [(source, lane) for source in sources for lane in range(source.lanes)]
        chosen = [owners[pick] for pick in picks]
        result, count = None, len(picks)
        for source in dict.fromkeys(source for source, _ in chosen):
            lanes = [lane if owner is source else 0 for owner, lane in chosen]
            own = (
                code.broadcast(source, count)
                if source.lanes == 1
                else code.shuffle(source, source, lanes)
            )
            blend = [i + count * (owner is source) for i, (owner, _) in enumerate(chosen)]
            result = own if result is None else code.shuffle(result, own, blend)
        assert result is not None
        return result

    def _place(self, address: Address) -> Place:
        buffer, offset = address.buffer, address.offset
        start = self._index(offset) if offset.lanes == 1 else self._term(offset)
        start = start + address.displacement if address.displacement else start
        mask = None if address.mask is None else self._term(address.mask)
        return Place(self._bases[buffer], buffer.dtype, start, address.lanes, mask)

    def _word(self, number: int) -> str:
        return self._code.named(f"getelementptr i64, ptr %words, i64 {number}")

    def _term(self, operand: Operand) -> Term:
        if isinstance(operand, Immediate):
            return self._code.constant(operand.values, operand.dtype)
        return self._terms[operand]

    def _index(self, operand: Operand) -> Term:
        if isinstance(operand, Immediate):
            return self._code.constant(operand.values, torch.int64)
        return self._wide.get(operand) or cast(self._terms[operand], torch.int64)

    def _define_index(self, register: Register, wide: Term) -> None:
        self._wide[register], self._terms[register] = wide, cast(wide, register.dtype)
