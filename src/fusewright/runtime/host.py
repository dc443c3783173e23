"""Prints the instructions of a plan as straight-line Python, and makes functions of that."""

from __future__ import annotations

import itertools
import linecache
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from fusewright import ops, torch_private
from fusewright.errors import CompilerError
from fusewright.ir.graph import HOST, Op, TensorType
from fusewright.ir.scalar import Buffer, Memory
from fusewright.ir.symbolic import Int, Sym, Symbol, substitute, symbol, symbols
from fusewright.loops.form import Label
from fusewright.native.backend import Backend
from fusewright.runtime.backends import Backends
from fusewright.runtime.faults import note_location, raise_located
from fusewright.runtime.guards import conformed, number_types
from fusewright.runtime.instructions import (
    AllocateBuffer,
    BindSize,
    CallLibrary,
    CopyBack,
    FreeBuffers,
    Guard,
    HoldWeight,
    LaunchKernel,
    PlanInstruction,
    ReturnResults,
    TensorRef,
    Work,
)
from fusewright.torch_private.host_code import profiler_event

_MEASURES = {"number": "", "size": ".shape[{}]", "stride": ".stride()[{}]"}
"""Indexing a tuple takes half as long as parsing the argument of `size(dim)`."""
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_SMALL_BYTES = 1 << 18
_numbers = itertools.count()


class HostCode:
    """Generates Python lines, and holds the objects that they name.

    No text from the user is put into the lines.
    """

    def __init__(
        self,
        backends: Backends,
        sizes: Mapping[Symbol, Int] | None = None,
        *,
        profiled: bool = False,
    ) -> None:
        """If `profiled`, each launch that a profiler would not see is wrapped in an event."""
        self._backends, self._sizes, self._profiled = backends, dict(sizes or {}), profiled
        self._names: dict[int, str] = {}
        self._streams: dict[Backend, str] = {}
        self._namespace: dict[str, Any] = {
            "reinterpret": torch_private.reinterpret,
            "has_layout": torch_private.assert_layout,
            "conformed": conformed,
        }

    def function(self, parameters: str, lines: Iterable[str]) -> Callable[..., Any]:
        text = [f"def run({parameters}):\n", *(f"    {line}\n" for line in lines)]
        name, defined = f"<fusewright plan {next(_numbers)}>", dict[str, Any]()
        exec(compile("".join(text), name, "exec"), self._namespace, defined)
        function: Callable[..., Any] = defined["run"]
        linecache.cache[name] = (0, None, text, name)  # So that tracebacks show the line.
        weakref.finalize(function, linecache.cache.pop, name, None)
        return function

    def body(
        self, instructions: Sequence[PlanInstruction], after_step: Callable[[], None] | None = None
    ) -> list[str]:
        lines = []
        for instruction in instructions:
            lines += self.lines(instruction)
            if after_step is not None and isinstance(instruction, Work):
                lines.append(f"{self.name(after_step)}()")
        if not any(isinstance(x, CallLibrary) for x in instructions):
            return lines
        # The graph has its casts already, and kernels rely on the dtypes that it gives.
        return [
            f"with {self.name(torch_private.without_autocast)}():",
            *(f"    {x}" for x in lines),
        ]

    def lines(self, instruction: PlanInstruction) -> list[str]:
        match instruction:
            case Guard():
                return self._guard(instruction)
            case BindSize(old, buffer, measure, dim, offset, scale):
                read = buffer.name + _MEASURES[measure].format(dim)
                if (offset, scale) != (0, 1):
                    read = f"({read} - ({self.size(offset)})) // {scale}"
                self._sizes.setdefault(old, symbol(f"n{len(self._sizes)}", *old.bounds))
                return [f"{self._sizes[old]} = {read}"]
            case HoldWeight(buffer, tensor):
                self._namespace[buffer.name] = tensor
                return []
            case AllocateBuffer(buffer, like, strides):
                layout = f"{self.sizes(like.shape)}, {self.sizes(strides)}, {self.name(like.dtype)}"
                return [f"{buffer} = {self._allocator(buffer, like)}({layout})"]
            case LaunchKernel():
                return self._launch(instruction)
            case CallLibrary(source=None):
                return self._call(instruction)
            case CallLibrary(source=source):
                note = f"{self.name(note_location)}(error, {self.name(source)})"
                return _on_error(self._call(instruction), note)
            case CopyBack(target, source):
                return [f"{self.tensor(target)}.detach().copy_({self.tensor(source)})"]
            case FreeBuffers(buffers):
                return [f"del {', '.join(map(str, buffers))}"]
            case ReturnResults(results):
                return [f"return [{', '.join(map(self.tensor, results))}]"]

    def accepts(self, guard: Guard) -> str:
        """A quick test that an argument can be used as it is. If the test raises, it cannot."""
        name, op = guard.buffer.name, guard.source
        if isinstance(op, ops.Input) and guard.type.device == HOST:
            equals = "" if op.size is None else f" and {name} == {self.size(op.size)}"
            return f"type({name}) in {self.name(number_types(guard.type.dtype))}{equals}"
        shape, strides = self.sizes(guard.type.shape), self.sizes(guard.strides)
        # The second test also passes strides that do not matter, and takes twice as long.
        is_same = f"{name}.shape == {shape} and {name}.stride() == {strides}"
        layout = f"({is_same} or has_layout({name}, {shape}, {strides}))"
        return " and ".join([*self._kind_tests(guard), layout])

    def name(self, value: object, prefix: str = "c") -> str:
        if id(value) not in self._names:
            self._names[id(value)] = f"{prefix}{len(self._names)}"
            self._namespace[self._names[id(value)]] = value
        return self._names[id(value)]

    def size(self, value: Int) -> str:
        if unknown := symbols(value) - self._sizes.keys():
            raise CompilerError(f"nothing gives {', '.join(sorted(map(str, unknown)))} a value")
        return repr(substitute(value, self._sizes))

    def sizes(self, values: Iterable[Int]) -> str:
        return f"({''.join(f'{self.size(value)}, ' for value in values)})"

    def tensor(self, ref: TensorRef) -> str:
        if ref.dtype is not None:
            return f"{self.tensor(TensorRef(ref.buffer, ref.view))}.view({self.name(ref.dtype)})"
        if ref.view is None:
            return ref.buffer.name
        shape, strides, offset = ref.view
        layout = f"{self.sizes(shape)}, {self.sizes(strides)}, {self.size(offset)}"
        return f"reinterpret({ref.buffer}, {layout})"

    def _kind_tests(self, guard: Guard) -> list[str]:
        name, like = guard.buffer.name, guard.type
        tests = [
            f"type({name}) in {self.name(_PLAIN_TYPES)}",
            f"{name}.dtype is {self.name(like.dtype)}",
        ]
        if guard.in_kernels or guard.is_argument:
            is_cpu = like.device.type == "cpu"
            tests.append(
                f"{name}.is_cpu" if is_cpu else f"{name}.device == {self.name(like.device)}"
            )
        if guard.in_kernels:
            tests += [f"not {name}.is_neg()", *[f"not {name}.is_conj()"] * like.dtype.is_complex]
        # The pointer is null for a tensor with no memory, such as autograd's lazy zeros.
        return [*tests, f"{name}.data_ptr()"]

    def _guard(self, guard: Guard) -> list[str]:
        if guard.type.device == HOST:
            return []
        name, shape, strides = guard.buffer, self.sizes(guard.type.shape), self.sizes(guard.strides)
        tests = [f"{name}.stride() == {strides}"]
        # The reference of a primitive is our own code, which leaves only the strides open.
        if not isinstance(guard.source, ops.Primitive):
            tests = [*self._kind_tests(guard), f"{name}.shape == {shape}", *tests]
        repair = f"{name} = conformed({name}, {self.name(guard)}, {shape}, {strides})"
        return [f"if not ({' and '.join(tests)}): {repair}"]

    def _allocator(self, buffer: Buffer, like: TensorType) -> str:
        allocator, size = self._backends(like.device).allocator, buffer.size
        if isinstance(size, int):
            return self.name(allocator(size * buffer.dtype.itemsize), "empty")
        small, large = (self.name(allocator(limit), "empty") for limit in (_SMALL_BYTES, None))
        # Testing the size here spares a small call the way through another function.
        fits = f"{self.size(size)} <= {_SMALL_BYTES // buffer.dtype.itemsize}"
        return large if small == large else f"({small} if {fits} else {large})"

    def _launch(self, launch: LaunchKernel) -> list[str]:
        runner, backend, lines = launch.runner, launch.runner.backend, []
        if backend.current_stream is not None and backend not in self._streams:
            self._streams[backend] = f"stream{len(self._streams)}"
            lines.append(f"{self._streams[backend]} = {self.name(backend.current_stream)}()")
        words = [self._streams[backend]] if backend in self._streams else []
        for buffer in launch.buffers:
            number = "float" if buffer.dtype.is_floating_point else "int"
            is_number = buffer.memory is Memory.ARGUMENT
            words.append(f"{number}({buffer})" if is_number else f"{buffer}.data_ptr()")
        if runner.kernel.symbols:
            launcher = f"{self.name(runner, 'kernel')}[{self.sizes(launch.sizes)}]"
        else:
            launcher = self.name(runner[()], "kernel")
        call = [f"{launcher}({', '.join(words)})"]
        if not backend.target.labels_kernels:
            if self._profiled:
                event = f"{self.name(profiler_event)}({self.name(Label(launch.name).symbol)})"
                call = [f"with {event}: {call[0]}"]
            if launch.checks:
                call = _on_error(call, self._fault(launch))
        return [*lines, *call]

    def _fault(self, launch: LaunchKernel) -> str:
        operands = (f"[{', '.join(map(self.tensor, refs))}]" for refs in launch.probed)
        needed = frozenset[Symbol]().union(*(x.probe.symbols for x in launch.checks if x.probe))
        sizes = (f"{self.name(s)}: {self.size(s)}" for s in sorted(needed, key=str))
        facts = f"{self.name(launch.checks)}, [{', '.join(operands)}], {{{', '.join(sizes)}}}"
        return f"{self.name(raise_located)}(error, {facts})"

    def _call(self, call: CallLibrary) -> list[str]:
        op, operands = call.op, list(map(self.tensor, call.operands))
        if isinstance(op, ops.TorchCall):
            return self._torch_call(op, operands, call.results)
        if isinstance(op, ops.Size):
            return [f"{call.results[0]} = {self.size(op.size)}"]
        if isinstance(op, ops.Require) and op.symbols:
            holds = f"{self.size(op.left)} {'==' if op.exact else '<='} {self.size(op.right)}"
            return [f"{call.results[0]} = {holds} or {self._reference(op)}()"]
        if op.symbols:
            function = self._reference(op)
        else:
            function = self.name(faster_function(call, self._backends) or op.reference, "call")
        return [f"{', '.join(map(str, call.results))} = {function}({', '.join(operands)})"]

    def _reference(self, op: Op) -> str:
        values = (f"{self.name(s)}: {self.size(s)}" for s in sorted(op.symbols, key=str))
        return f"{self.name(op)}.substituted({{{', '.join(values)}}}).reference"

    def _torch_call(
        self, op: ops.TorchCall, operands: Sequence[str], results: Sequence[Buffer]
    ) -> list[str]:
        def text(template: object) -> str:
            if isinstance(template, ops.Slot):
                return operands[template.position]
            if type(template) is tuple:
                return f"[{', '.join(map(text, template))}]"
            return self.size(template) if isinstance(template, Sym) else self.name(template)

        arguments = [text(template) for template in op.arguments]
        if op.keywords:
            keywords = (f"{self.name(key)}: {text(template)}" for key, template in op.keywords)
            arguments.append(f"**{{{', '.join(keywords)}}}")
        lines = [f"returned = {self.name(op.function, 'call')}({', '.join(arguments)})"]
        for buffer, result in zip(results, op.returns, strict=True):
            lines.append(f"{buffer} = returned{''.join(f'[{int(i)}]' for i in result.path)}")
        return [*lines, "del returned"]


def _on_error(lines: Sequence[str], handler: str) -> list[str]:
    """A `try` costs nothing until it catches."""
    return ["try:", *(f"    {x}" for x in lines), f"except Exception as error: {handler}; raise"]


def faster_function(call: CallLibrary, backends: Backends) -> Callable[..., Any] | None:
    """What a plan calls in place of the op's reference, if anything."""
    if (
        not isinstance(call.op, ops.Primitive)
        or call.type is None
        or call.type.device.type not in ("cpu", "cuda")
    ):
        return None
    return backends(call.type.device).library_function(call.op, call.type)
