"""Prints the loop form as LLVM IR: one function that runs a range of blocks."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fusewright.cpu.llvm import accesses
from fusewright.cpu.llvm.code import Code, Term
from fusewright.cpu.llvm.memory import AccessWriter
from fusewright.cpu.llvm.registers import Registers
from fusewright.cpu.offsets import Definitions
from fusewright.cpu.processor import Processor
from fusewright.errors import ScheduleError
from fusewright.ir import scalar
from fusewright.loops import form as loops
from fusewright.loops.form import Address, Block, Immediate, LoopFunction

KERNEL = "kernel"
_HEADER = f"i32 @{KERNEL}(ptr noalias %words, i64 %first, i64 %last, ptr noalias %scratch)"
"""Runs the blocks from `first` up to `last`, at least one. Returns 0 or a `Fault`."""


def emit(function: LoopFunction, definitions: Definitions, processor: Processor) -> str:
    if function.config.threads * function.config.cluster > 1:
        raise ScheduleError(
            "a block is one thread on the CPU, so no loop can be bound to threads or a cluster",
            hint="bind it to the grid",
        )
    return _LlvmEmitter(function, definitions, processor).text()


class _LlvmEmitter:
    def __init__(
        self, function: LoopFunction, definitions: Definitions, processor: Processor
    ) -> None:
        self._function = function
        self._code = code = Code(processor)
        self._registers = Registers(code, definitions)
        bases = {
            buffer: code.named(f"load ptr, ptr {self._word(buffer)}")
            for buffer in function.config.buffers
            if buffer.memory is scalar.Memory.GLOBAL
        }
        for buffer, offset in function.scratch.items():
            bases[buffer] = code.named(f"getelementptr i8, ptr %scratch, i64 {offset}")
        self._streamed = function.streamed if processor.is_x86 else frozenset()
        self._memory = AccessWriter(self._registers, bases, self._streamed)

    def text(self) -> str:
        code, registers, body = self._code, self._registers, self._function.body
        parameters = [i for i in loops.instructions(body) if isinstance(i, loops.Argument)]
        for parameter in parameters:
            if parameter.source != "block":
                word = code.value(f"load i64, ptr {self._word(parameter.source)}", torch.int64)
                registers[parameter.result] = word.view(parameter.result.dtype)
        first, last = (Term(code, name, torch.int64) for name in ("%first", "%last"))
        with code.counted(first, last, ()) as block:
            for parameter in parameters:
                if parameter.source == "block":
                    registers.define_index(parameter.result, block)
            self._block(body)
        if self._streamed:
            code.statement("call void @llvm.x86.sse.sfence()")  # Other threads read them next.
        code.statement("ret i32 0")
        return "\n\n".join([code.definition(_HEADER), *code.module.values()]) + "\n"

    def _block(self, block: Block) -> None:
        for instruction in block.instructions:
            self._instruction(instruction)

    def _instruction(self, instruction: loops.Instruction) -> None:
        code, registers, memory = self._code, self._registers, self._memory
        match instruction:
            case loops.Argument(result) | loops.Compute(result):
                registers[result] = registers[result]  # Here, where all its uses can see it.
            case loops.Shuffle(result, sources, picks):
                registers[result] = _shuffle([registers[x] for x in sources], picks)
            case loops.Read(result, address):
                registers[result] = memory.read(address)
            case loops.Write(address, value, str() as function):
                accesses.merge(function, memory.place(address), registers[value])
            case loops.Write(address, value):
                memory.write(address, value)
            case loops.Transposed():
                memory.transfer(instruction)
            case loops.Copy(destination, source):
                accesses.write(memory.place(destination), memory.read(source))
            case loops.Check(result, value, failed, fault):
                code.leave_if(registers[failed].any(), int(fault))
                registers[result] = registers[value]
            case loops.Assign(variable, value):
                code.variables[variable] = code.broadcast(registers[value], variable.lanes)
            case loops.Fetch(result, variable):
                registers[result] = code.variables[variable]
            case loops.For():
                self._loop(instruction)
            case loops.If(condition, then, otherwise):
                code.branch(
                    registers[condition], lambda: self._block(then), lambda: self._block(otherwise)
                )
            case loops.Intrinsic(_, "warm", [Address() as address]):
                accesses.prefetch(memory.place(address))
            case loops.Intrinsic(_, "barrier" | "commit" | "await"):
                pass  # One thread does everything in order.
            case loops.Intrinsic(_, name):
                raise ScheduleError(f"the CPU has no intrinsic {name!r}")

    def _loop(self, loop: loops.For) -> None:
        code, extent = self._code, self._registers.index(loop.extent)
        body = loops.instructions(loop.body)
        changing = dict.fromkeys(i.variable for i in body if isinstance(i, loops.Assign))

        def run() -> None:
            with code.counted(extent.like(0), extent, changing) as counter:
                self._registers.define_index(loop.counter, counter)
                self._block(loop.body)

        if isinstance(loop.extent, Immediate) and loop.extent.values[0] > 0:
            run()
        else:
            code.branch(extent <= 0, lambda: None, run, is_rare=True)

    def _word(self, argument: object) -> str:
        arguments: list[object] = [*self._function.config.buffers, *self._function.config.sizes]
        return self._code.named(f"getelementptr i64, ptr %words, i64 {arguments.index(argument)}")


def _shuffle(sources: Sequence[Term], picks: Sequence[int]) -> Term:
    """LLVM shuffles two vectors of one length, so each source is placed and then blended in."""
    code, count = sources[0].code, len(picks)
    owners = [(source, lane) for source in sources for lane in range(source.lanes)]
    chosen = [owners[pick] for pick in picks]
    result = None
    for source in dict.fromkeys(source for source, _ in chosen):
        lanes = [lane if owner is source else 0 for owner, lane in chosen]
        is_single = source.lanes == 1
        own = code.broadcast(source, count) if is_single else code.shuffle(source, source, lanes)
        blend = [i + count * (owner is source) for i, (owner, _) in enumerate(chosen)]
        result = own if result is None else code.shuffle(result, own, blend)
    assert result is not None
    return result
