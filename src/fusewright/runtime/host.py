"""Writes a plan as straight-line Python: allocate, launch, call, and free as early as possible."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright import ops, torch_private
from fusewright.errors import CompilerError, FusewrightError
from fusewright.ir.graph import HOST, Node, Value
from fusewright.ir.scalar import Buffer, Memory
from fusewright.ir.symbolic import Int, Sym, Symbol, substitute, symbol, symbols
from fusewright.native.backend import Backend
from fusewright.ops.binding import bindings
from fusewright.ops.boundary import with_strides
from fusewright.runtime.steps import KernelStep, LibraryStep, Recipe

_MEASURES = {"number": "", "size": ".shape[{}]", "stride": ".stride()[{}]"}
"""Indexing a tuple takes half as long as parsing the argument of `size(dim)`."""
_SMALL_BYTES = 1 << 18


class HostCode:
    """Lines of Python and the objects that they name. No text of the user's gets into them."""

    def __init__(
        self,
        recipe: Recipe,
        backends: Callable[[torch.device], Backend],
        after_step: Callable[[], None] | None = None,
    ) -> None:
        self._recipe, self._backends, self._after_step = recipe, backends, after_step
        self._placement = recipe.placement
        self._names: dict[int, str] = {}
        self._sizes: dict[Symbol, Int] = {}
        self._streams: dict[Backend, str] = {}
        self.namespace: dict[str, Any] = {
            "reinterpret": torch_private.reinterpret,
            "with_strides": with_strides,
        }
        inputs = self._placement.graph.inputs
        self.parameters = [recipe.home(value).name for value in inputs]
        self._live = {recipe.home(value) for value in inputs}
        self._in_kernels = {
            buffer
            for step in recipe.steps
            if isinstance(step, KernelStep)
            for buffer in step.buffers
        }
        self.binding = self._bind([value.node for value in inputs])
        """Gives the symbols their values from the arguments."""
        self.body: list[str] = []
        self._write_body()
        if any(isinstance(step, LibraryStep) for step in recipe.steps):
            # The graph has its casts already, and kernels rely on the dtypes that it gives.
            opening = f"with {self.name(torch_private.without_autocast)}():"
            self.body = [opening, *(f"    {line}" for line in self.body)]

    def name(self, value: object, prefix: str = "c") -> str:
        if id(value) not in self._names:
            self._names[id(value)] = f"{prefix}{len(self._names)}"
            self.namespace[self._names[id(value)]] = value
        return self._names[id(value)]

    def size(self, value: Int) -> str:
        if unknown := symbols(value) - self._sizes.keys():
            raise CompilerError(f"nothing gives {', '.join(sorted(map(str, unknown)))} a value")
        return repr(substitute(value, self._sizes))

    def sizes(self, values: Iterable[Int]) -> str:
        return f"({''.join(f'{self.size(value)}, ' for value in values)})"

    def _write_body(self) -> None:
        recipe, placement = self._recipe, self._placement
        results = [*placement.outputs, *placement.mutations, *placement.mutations.values()]
        last_use = {b: number for number, step in enumerate(recipe.steps) for b in self._uses(step)}
        last_use |= {recipe.home(value): len(recipe.steps) for value in results}
        for value, window in placement.windows.items():
            if isinstance(value.node.op, ops.Weight):
                self.namespace[window.buffer.name] = value.node.op.tensor
                last_use[window.buffer] = len(recipe.steps)
                self._live.add(window.buffer)
        for number, step in enumerate(recipe.steps):
            if isinstance(step, KernelStep):
                self._launch(step)
            else:
                self._call(step.node)
            if self._after_step is not None:
                self.body.append(f"{self.name(self._after_step)}()")
            if dead := [b.name for b in dict.fromkeys(self._uses(step)) if last_use[b] == number]:
                self.body.append(f"del {', '.join(dead)}")
        for target, value in placement.mutations.items():
            if recipe.home(target) != recipe.home(value):
                self.body.append(f"{self._tensor(target)}.detach().copy_({self._tensor(value)})")
        # A view of an input's new contents looks at the input, wherever those were computed.
        updated = {
            placement.windows[write.value].buffer: recipe.home(write.target)
            for write in placement.graph.mutations
            if placement.mutations[write.target] is write.value
        }
        outputs = [
            self._tensor(value, updated.get(placement.windows[value].buffer))
            for value in placement.outputs
        ]
        self.body.append(f"return [{', '.join(outputs)}]")

    def _uses(self, step: KernelStep | LibraryStep) -> Sequence[Buffer]:
        if isinstance(step, KernelStep):
            return step.buffers
        return [self._recipe.home(value) for value in (*step.node.operands, *step.node.results)]

    def _bind(self, nodes: Sequence[Node]) -> list[str]:
        lines = []
        for binding in bindings(nodes, self._sizes):
            measure, old = binding.measure, binding.symbol
            read = self._recipe.home(measure.value).name
            read += _MEASURES[measure.kind].format(measure.dim)
            if (binding.offset, binding.scale) != (0, 1):
                read = f"({read} - ({self.size(binding.offset)})) // {binding.scale}"
            self._sizes[old] = symbol(f"n{len(self._sizes)}", *old.bounds)
            lines.append(f"{self._sizes[old]} = {read}")
        return lines

    def _allocated(self, buffer: Buffer) -> str:
        if buffer not in self._live:
            self._live.add(buffer)
            allocation = self._placement.allocations[buffer]
            static = buffer.size * buffer.dtype.itemsize if isinstance(buffer.size, int) else None
            allocator = self._backends(allocation.value.device).allocator
            allocate = self.name(allocator(static), "empty")
            if static is None and (small := allocator(_SMALL_BYTES)) is not allocator(None):
                # Testing the size here spares a small call the way through another function.
                fits = f"{self.size(buffer.size)} <= {_SMALL_BYTES // buffer.dtype.itemsize}"
                allocate = f"({self.name(small, 'empty')} if {fits} else {allocate})"
            layout = f"{self.sizes(allocation.value.shape)}, {self.sizes(allocation.strides)}"
            self.body.append(f"{buffer.name} = {allocate}({layout}, {self.name(buffer.dtype)})")
        return buffer.name

    def _tensor(self, value: Value, home: Buffer | None = None) -> str:
        window, home = self._placement.windows[value], home or self._recipe.home(value)
        name, owner = self._allocated(home), self._placement.allocations[home]
        if (value.shape, window.strides, window.offset) == (owner.value.shape, owner.strides, 0):
            return name
        layout = f"{self.sizes(value.shape)}, {self.sizes(window.strides)}"
        return f"reinterpret({name}, {layout}, {self.size(window.offset)})"

    def _launch(self, step: KernelStep) -> None:
        runner, words = step.runner, []
        if runner.backend.current_stream is not None:
            if runner.backend not in self._streams:
                stream = self._streams[runner.backend] = f"stream{len(self._streams)}"
                self.body.append(f"{stream} = {self.name(runner.backend.current_stream)}()")
            words.append(self._streams[runner.backend])
        for buffer in step.buffers:
            if buffer.memory is Memory.ARGUMENT:
                words.append(
                    f"{'float' if buffer.dtype.is_floating_point else 'int'}({buffer.name})"
                )
            else:
                words.append(f"{self._allocated(buffer)}.data_ptr()")
        if runner.kernel.symbols:
            launcher = f"{self.name(runner, 'kernel')}[{self.sizes(runner.kernel.symbols)}]"
        else:
            launcher = self.name(runner[()], "kernel")
        self.body.append(f"{launcher}({', '.join(words)})")

    def _call(self, node: Node) -> None:
        op, operands = node.op, [self._tensor(value) for value in node.operands]
        homes = [self._recipe.home(value) for value in node.results]
        names = [home.name for home in homes]
        self._live.update(homes)
        if isinstance(op, ops.TorchCall):
            self._torch_call(op, operands, names)
        elif isinstance(op, ops.Size):
            self.body.append(f"{names[0]} = {self.size(op.size)}")
        else:
            self.body.append(f"{', '.join(names)} = {self._function(node)}({', '.join(operands)})")
        self.body += self._bind([node])
        for value, home in zip(node.results, homes, strict=True):
            if value.device != HOST:
                self._check_result(value, home)

    def _check_result(self, value: Value, home: Buffer) -> None:
        """Kernels trust the type that a function's fake version gave, and read by its strides."""
        op, name, checks = value.node.op, home.name, []
        if isinstance(op, ops.TorchCall):
            expected = f"{self.sizes(value.shape)}, {self.name(value.dtype)}"
            wrong = f"{name} is None or ({name}.shape, {name}.dtype) != ({expected})"
            checks.append(
                (wrong, f"{self.name(_refuse_result)}({self.name(op)}, {name}, {expected})")
            )
        if value.rank:
            strides = self.sizes(self._placement.windows[value].strides)
            checks.append(
                (f"{name}.stride() != {strides}", f"{name} = with_strides({name}, {strides})")
            )
        for wrong, remedy in checks:
            # A library may leave out what was not asked for, as cuDNN's attention does.
            guard = wrong if home in self._in_kernels else f"{name} is not None and ({wrong})"
            self.body.append(f"if {guard}: {remedy}")

    def _function(self, node: Node) -> str:
        op, device = node.op, node.results[0].device
        if op.symbols:
            values = ", ".join(
                f"{self.name(s)}: {self.size(s)}" for s in sorted(op.symbols, key=str)
            )
            return f"{self.name(op)}.substituted({{{values}}}).reference"
        faster = (
            self._backends(device).library_function(node)
            if device.type in ("cpu", "cuda")
            else None
        )
        return self.name(faster or op.reference, "call")

    def _torch_call(self, op: ops.TorchCall, operands: Sequence[str], names: Sequence[str]) -> None:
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
        self.body.append(f"returned = {self.name(op.function, 'call')}({', '.join(arguments)})")
        for name, result in zip(names, op.returns, strict=True):
            self.body.append(f"{name} = returned{''.join(f'[{int(i)}]' for i in result.path)}")
        self.body.append("del returned")


def _refuse_result(
    op: ops.TorchCall, result: Tensor | None, shape: Sequence[int], dtype: torch.dtype
) -> None:
    found = None if result is None else f"{result.dtype}{list(result.shape)}"
    raise FusewrightError(
        f"{op.name} returned {found}, expected {dtype}{list(shape)}",
        hint="its fake (meta) function must describe what it really returns",
    )
