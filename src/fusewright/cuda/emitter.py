"""Prints the loop form as CUDA C++. Each lane is a variable; 16-bit floats stay in pairs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from fusewright.cuda.nvrtc import WARPGROUPS
from fusewright.cuda.spelling import TYPES, from_bits, literal, pack, to_bits, unpack
from fusewright.cuda.wgmma import ProductForm
from fusewright.ir import dtypes
from fusewright.ir.dtypes import HALVES
from fusewright.ir.scalar import Buffer, Memory
from fusewright.ir.symbolic import Symbol
from fusewright.loops import form as loops
from fusewright.loops.form import Address, Immediate, LoopFunction, Operand, Register, Variable
from fusewright.ops import FUNCTIONS

_SPELLINGS = {
    # Terms that cancel may each be beyond the index type, so they must wrap around.
    "index_add": "({U}){0} + ({U}){1}",
    "index_mul": "({U}){0} * ({U}){1}",
    "index_shift": "{0} >> {1}",
    "index_div": "({U}){0} / ({U}){1}",
    "index_floor_div": "floor_divide({0}, {1})",
    "where": "{0} ? {1} : {2}",
    "divide_by_shared": "divide_by_shared({0}, {1})",
    "approximate_exp2": "approximate_exp2({0})",
}

_TEMPLATES = ("await", "grow_registers", "shrink_registers")
"""Intrinsics whose one operand must be known when the kernel is compiled."""


def emit(function: LoopFunction) -> str:
    return _CudaEmitter(function).text


def _merged(function: str, old: str, new: str, dtype: torch.dtype) -> str:
    """Of two zeros, a maximum or minimum picks by sign, so that their order does not show."""
    name = dtypes.name(dtype)
    if dtype in HALVES:
        wide = _merged(function, f"widen_{name}({old})", f"widen_{name}({new})", torch.float32)
        return f"narrow_{name}({wide}, 0)"
    spelling = FUNCTIONS[function].cuda.of(dtype)
    assert spelling is not None, f"{function} has no CUDA spelling for {dtype}"
    merged = spelling.format(old, new, U="u64" if dtype.itemsize == 8 else "unsigned")
    if dtype is torch.float64 and function in ("maximum", "minimum"):
        tie = ("&" if function == "maximum" else "|").join(to_bits(x, dtype) for x in (old, new))
        merged = f"{old} == {new} ? {from_bits(tie, dtype)} : {merged}"
    return f"({TYPES[dtype]})({merged})"


class _CudaEmitter:
    def __init__(self, function: LoopFunction) -> None:
        self._function = function
        self._lines: list[str] = []
        self._depth = 1
        self._lanes: dict[Register, list[str]] = {}
        self._pairs: dict[Register, list[str]] = {}
        self._bytes: dict[Operand, list[tuple[str, int]]] = {}
        """For bytes that were picked from words: each one's word, and its place there."""
        self._scratch = {buffer: f"s{number}" for number, buffer in enumerate(function.scratch)}
        for buffer, offset in function.scratch.items():
            kind = TYPES[buffer.dtype]
            self._line(f"{kind}* const {self._scratch[buffer]} = ({kind}*)(scratch + {offset});")
        everything = list(loops.instructions(function.body))
        products = [x for x in everything if isinstance(x, loops.WarpgroupProduct)]
        self._sums = {product.sums for product in products}
        for variable in function.variables:
            kind = "unsigned" if _is_paired(variable) else TYPES[variable.dtype]
            whole = [f"m{variable.number}[{variable.lanes}]"] if variable in self._sums else []
            self._line(f"{kind} {', '.join(whole or self._slots(variable))};")
        calls = (x for x in everything if isinstance(x, loops.Intrinsic))
        if all(call.name != "await_previous_kernel" for call in calls):
            self._line("await_previous_kernel();")
        self._block(function.body)
        forms = [form.definition for form in dict.fromkeys(map(ProductForm.of, products))]
        opening = [f'#include "{WARPGROUPS}"', "#ifdef __CUDA_ARCH__", *forms, "#endif"]
        self.text = "\n".join([*opening * bool(forms), self._signature(), *self._lines, "}", ""])

    def _slots(self, variable: Variable) -> list[str]:
        if variable in self._sums:
            return [f"m{variable.number}[{lane}]" for lane in range(variable.lanes)]
        words = variable.lanes * variable.dtype.itemsize // 4
        count = words if _is_paired(variable) else variable.lanes
        return [f"m{variable.number}_{slot}" for slot in range(count)]

    def _signature(self) -> str:
        # No pointer is `__restrict__`: the compiler would move its reads above the opening wait.
        function, written, parameters = self._function, self._function.written, []
        for buffer in function.config.buffers:
            if buffer.memory is Memory.ARGUMENT:
                parameters.append(
                    f"{'double' if buffer.dtype.is_floating_point else 'i64'} {buffer}"
                )
            else:
                constant = "" if buffer in written else "const "
                parameters.append(f"{constant}{TYPES[buffer.dtype]}* {buffer}")
        parameters += [f"i64 size{number}" for number in range(len(function.config.sizes))]
        parameters += [f"MAP_PARAMETER map{n}" for n in range(len(function.config.tensor_maps))]
        cluster = f" CLUSTER({function.config.cluster})" if function.config.cluster > 1 else ""
        bounds = f"KERNEL({function.config.threads}, {function.resident_blocks or 0})"
        return f"{bounds}{cluster} {function.config.label.symbol}({', '.join(parameters)}) {{"

    def _line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    @contextmanager
    def _braces(self, opening: str) -> Iterator[None]:
        self._line(opening + " {")
        self._depth += 1
        yield
        self._depth -= 1
        self._line("}")

    def _block(self, block: loops.Block) -> None:
        for instruction in block.instructions:
            self._instruction(instruction)

    def _instruction(self, instruction: loops.Instruction) -> None:
        match instruction:
            case loops.Argument(result, Symbol() as size):
                self._lanes[result] = [f"size{self._function.config.sizes.index(size)}"]
            case loops.Argument(result, Buffer() as buffer):
                self._lanes[result] = [buffer.name]
            case loops.Argument(result, coordinate):
                self._define(result, [f"{coordinate}_index()"])
            case loops.Compute(result, function, operands):
                self._compute(result, function, operands)
            case loops.Shuffle(result, sources, picks):
                self._shuffle(result, sources, picks)
            case loops.MatrixProduct(result, left, right, sums):
                name, words = f"v{result.number}", [*self._words(left, 8), *self._words(right, 4)]
                self._line(f"float {name}[] = {{{', '.join(self._of(sums, 4))}}};")
                self._line(f"multiply_{dtypes.name(left.dtype)}({name}, {', '.join(words)});")
                self._lanes[result] = [f"{name}[{lane}]" for lane in range(4)]
            case loops.Read(result, address):
                self._read(result, address)
            case loops.Write(address, value, str() as function):
                self._merge(function, address, value)
            case loops.Write(address, value):
                self._write(address, value)
            case loops.TileCopy() | loops.WarpgroupProduct() | loops.AwaitProducts():
                self._tile_instruction(instruction)
            case loops.Copy(destination, source, True):
                wanted = "true" if source.mask is None else self._of(source.mask, 1)[0]
                places = f"&{self._element(destination, 0)}, &{self._element(source, 0)}"
                self._line(f"copy_or_zero({places}, {wanted});")
            case loops.Copy(destination, source):
                width = source.alignment * source.buffer.dtype.itemsize
                for lane in range(0, source.lanes, source.alignment):
                    places = f"&{self._element(destination, lane)}, &{self._element(source, lane)}"
                    self._line(f"{self._guard(source, lane)}copy_async<{width}>({places});")
            case loops.Check(result, value, failed, fault):
                problem = fault.name.lower().replace("_", " ")
                if lookups := self._function.config.label.lookups:
                    problem += f" in {lookups}"
                self._line(f'if ({" | ".join(self._of(failed, failed.lanes))}) fail("{problem}");')
                self._lanes[result] = self._of(value, result.lanes)
            case loops.Assign(variable, value):
                given = self._words if _is_paired(variable) else self._of
                pairs = zip(self._slots(variable), given(value, variable.lanes), strict=True)
                self._line(" ".join(f"{slot} = {text};" for slot, text in pairs))
            case loops.Fetch(result, variable):
                define = self._define_pairs if _is_paired(variable) else self._define
                define(result, self._slots(variable))
            case loops.Intrinsic(result, name, operands):
                self._intrinsic(result, name, operands)
            case loops.For(counter, extent, body):
                name, (end,) = f"v{counter.number}", self._of(extent, 1)
                self._lanes[counter] = [name]
                self._line("#pragma unroll 1")
                with self._braces(
                    f"for ({TYPES[counter.dtype]} {name} = 0; {name} < {end}; ++{name})"
                ):
                    self._block(body)
            case loops.Break():
                self._line("break;")
            case loops.Increment(result, address):
                self._define(result, [f"increment(&{self._element(address, 0)})"])
            case loops.If(condition, then, otherwise):
                with self._braces(f"if ({self._of(condition, 1)[0]})"):
                    self._block(then)
                with self._braces("else"):
                    self._block(otherwise)

    def _tile_instruction(self, instruction: loops.Instruction) -> None:
        match instruction:
            case loops.TileCopy(destination, source, corner, barrier, blocks):
                number = self._function.config.tensor_maps.index(source)
                to, counter = (f"&{self._element(x, 0)}" for x in (destination, barrier))
                place = ", ".join(self._of(x, 1)[0] for x in corner)
                self._line(f"copy_tile<{blocks}>({to}, map{number}, {counter}, {place});")
            case loops.WarpgroupProduct(sums, left, right, adds):
                operands = f"{self._matrix(left)}, {self._matrix(right)}, {self._of(adds, 1)[0]}"
                form = ProductForm.of(instruction)
                self._line(f"multiply_tiles({form.tag}(), m{sums.number}, {operands});")
            case loops.AwaitProducts(pending, ready):
                pins = "".join(f" pin(m{sums.number});" for sums in ready)
                self._line(f"await_products<{pending}>();{pins}")

    def _matrix(self, matrix: loops.SharedMatrix | Operand) -> str:
        if isinstance(matrix, loops.SharedMatrix):
            # Neighbouring operands then share all but one addition.
            base, beyond = replace(matrix.start, displacement=0), 2 * matrix.start.displacement
            fields = f"&{self._element(base, 0)}, {beyond}, {matrix.panel_bytes or 16}"
            return f"describe_matrix({fields})"
        return f"Words<4>{{{{{', '.join(self._words(matrix, 8))}}}}}"

    def _of(self, operand: Operand, count: int) -> list[str]:
        if isinstance(operand, Immediate):
            lanes = [literal(value, operand.dtype) for value in operand.values]
        elif operand in self._pairs:
            lanes = unpack(self._pairs[operand], operand.dtype, operand.lanes)
        else:
            lanes = self._lanes[operand]
        return lanes * (count // len(lanes))

    def _words(self, operand: Operand, count: int) -> list[str]:
        if isinstance(operand, Register) and operand in self._pairs:
            return self._pairs[operand]
        return pack(self._of(operand, count), operand.dtype)

    def _declare(self, result: Register, kind: str, values: Iterable[str]) -> list[str]:
        """Lanes with the same text share a variable."""
        values = list(values)
        names = {text: f"v{result.number}_{i}" for i, text in enumerate(dict.fromkeys(values))}
        self._line(f"const {kind} {', '.join(f'{name} = {text}' for text, name in names.items())};")
        return [names[text] for text in values]

    def _define(self, result: Register, lanes: Iterable[str]) -> None:
        self._lanes[result] = self._declare(result, TYPES[result.dtype], lanes)

    def _define_pairs(self, result: Register, words: Iterable[str]) -> None:
        self._pairs[result] = self._declare(result, "unsigned", words)

    def _shuffle(self, result: Register, sources: Sequence[Operand], picks: Sequence[int]) -> None:
        lanes = [lane for source in sources for lane in self._of(source, source.lanes)]
        pairs = [(pick, pick + 1) for pick in picks[::2] if pick % 2 == 0]
        moves_pairs = [pick for pair in pairs for pick in pair] == list(picks)
        if result.dtype in HALVES and moves_pairs and all(x in self._pairs for x in sources):
            words = [word for source in sources for word in self._words(source, source.lanes)]
            self._pairs[result] = [words[pick // 2] for pick, _ in pairs]
        else:
            self._lanes[result] = [lanes[pick] for pick in picks]
        if result.dtype is torch.uint8:
            places = [place for source in sources for place in self._byte_places(source)]
            self._bytes[result] = [places[pick] for pick in picks]

    def _byte_places(self, value: Operand) -> list[tuple[str, int]]:
        if isinstance(value, Register) and value in self._pairs:
            return [(word, place) for word in self._pairs[value] for place in range(4)]
        return self._bytes.get(value) or [(lane, 0) for lane in self._of(value, value.lanes)]

    def _bit_field(self, result: Register, byte: Operand, shift: Operand, *bits: Operand) -> None:
        """Two fields take one permutation of bytes, since neighbours share their shifted words."""
        count, (mask, unit) = result.lanes, (self._of(x, 1)[0] for x in bits)
        places = self._byte_places(byte) * (count // byte.lanes)
        moved = [
            (f"{word} >> {by}", n)
            for (word, n), by in zip(places, self._of(shift, count), strict=True)
        ]
        words = (
            f"pick_bytes({a}, {b}, {(4 + j) << 8 | i:#x}) & {mask} * 0x10001 | {unit} * 0x10001"
            for (a, i), (b, j) in zip(moved[::2], moved[1::2] or moved, strict=True)
        )
        (self._define_pairs if count > 1 else self._define)(result, words)

    def _compute(self, result: Register, function: str, operands: Sequence[Operand]) -> None:
        source, count = operands[-1].dtype, result.lanes
        if function == "cast":
            self._cast(result, operands[0])
        elif function == "bit_field":
            self._bit_field(result, *operands)
        elif function == "bitcast":
            self._define(
                result,
                (from_bits(to_bits(x, source), result.dtype) for x in self._of(operands[0], count)),
            )
        elif result.dtype in HALVES and (
            function != "where" or (count > 1 and operands[0].lanes == 1)
        ):
            self._compute_pairs(result, function, operands)
        else:
            spelling = _SPELLINGS.get(function) or FUNCTIONS[function].cuda.of(source)
            assert spelling is not None, f"{function} has no CUDA spelling for {source}"
            unsigned = "u64" if source.itemsize == 8 else "unsigned"
            lanes = zip(*(self._of(operand, count) for operand in operands), strict=True)
            self._define(result, (spelling.format(*lane, U=unsigned) for lane in lanes))

    def _compute_pairs(self, result: Register, function: str, operands: Sequence[Operand]) -> None:
        if function == "where":
            (condition,), operands = self._of(operands[0], 1), operands[1:]
            spelling = f"{condition} ? {{0}} : {{1}}"
        elif function == "opaque":
            spelling = "opaque({0})"
        else:
            spelling = f"{function}_{dtypes.name(result.dtype)}({{0}}, {{1}})"
        words = zip(*(self._words(operand, result.lanes) for operand in operands), strict=True)
        define = self._define_pairs if result.lanes > 1 else self._define
        define(result, (spelling.format(*word) for word in words))

    def _cast(self, result: Register, value: Operand) -> None:
        lanes, source = self._of(value, result.lanes), dtypes.name(value.dtype)
        if isinstance(value, Register) and value in self._pairs and value.dtype in HALVES:
            halves = ("low", "high")
            self._define(
                result, (f"{h}_{source}({word})" for word in self._pairs[value] for h in halves)
            )
        elif value.dtype in HALVES:
            self._define(result, (f"widen_{source}({lane})" for lane in lanes))
        elif result.dtype in HALVES:
            narrow = f"narrow_{dtypes.name(result.dtype)}"
            pairs = zip(lanes[::2], lanes[1::2] or ["0"], strict=True)
            define = self._define_pairs if result.lanes > 1 else self._define
            define(result, (f"{narrow}({low}, {high})" for low, high in pairs))
        else:
            kind = TYPES[result.dtype]
            if value.dtype.is_floating_point and result.dtype in dtypes.INTEGERS:
                # As in PyTorch, a negative float reaches uint8 by wrapping around.
                by_way_of = "i64" if result.dtype is torch.uint8 else kind
                lanes = [f"unfolded(({by_way_of}){lane})" for lane in lanes]
            self._define(result, (f"({kind}){lane}" for lane in lanes))

    def _element(self, address: Address, lane: int) -> str:
        offsets = self._of(address.offset, address.lanes)
        step = address.displacement + (lane if address.offset.lanes == 1 else 0)
        name = self._scratch.get(address.buffer, address.buffer.name)
        return f"({name} + {offsets[lane]})[{step}]"

    def _guard(self, address: Address, lane: int) -> str:
        return (
            "" if address.mask is None else f"if ({self._of(address.mask, address.lanes)[lane]}) "
        )

    def _read(self, result: Register, address: Address) -> None:
        name, width = f"v{result.number}", _words_at_once(address)
        words = []
        if address.is_covered:
            mask = "true" if address.mask is None else self._of(address.mask, 1)[0]
            arguments = f"&{self._element(address, 0)}, {mask}"
            self._line(f"const Words<4> {name}w = read_unaligned({arguments});")
            words = [f"{name}w.at[{i}]" for i in range(4)]
        elif not width:
            names = self._lanes[result] = [f"{name}_{lane}" for lane in range(address.lanes)]
            for lane, target in enumerate(names):
                read = f"{self._guard(address, lane)}{target} = {self._element(address, lane)};"
                self._line(f"{TYPES[result.dtype]} {target} = 0; {read}")
            return
        else:
            for lane in range(0, address.lanes, address.alignment):
                kind, target = f"Words<{width}>", f"{name}w{lane}"
                place = f"(const {kind}*)&{self._element(address, lane)}"
                streams = width == 4 and address.buffer in self._function.streamed
                read = f"{target} = {f'read_once({place})' if streams else f'*{place}'};"
                self._line(f"{kind} {target} = {{}}; {self._guard(address, lane)}{read}")
                words += [f"{target}.at[{i}]" for i in range(width)]
        if _is_paired(result):
            self._define_pairs(result, words)
        else:
            self._define(result, unpack(words, result.dtype, result.lanes))

    def _write(self, address: Address, value: Operand) -> None:
        width = _words_at_once(address)
        if not width:
            for lane, text in enumerate(self._of(value, address.lanes)):
                self._line(f"{self._guard(address, lane)}{self._element(address, lane)} = {text};")
            return
        words, kind = self._words(value, address.lanes), f"Words<{width}>"
        for piece, lane in enumerate(range(0, address.lanes, address.alignment)):
            contents = ", ".join(words[piece * width : (piece + 1) * width])
            place = f"*({kind}*)&{self._element(address, lane)}"
            self._line(f"{self._guard(address, lane)}{place} = {kind}{{{{{contents}}}}};")

    def _merge(self, function: str, address: Address, value: Operand) -> None:
        dtype = value.dtype
        for lane, text in enumerate(self._of(value, address.lanes)):
            place = f"&{self._element(address, lane)}"
            if function == "add" and dtype is torch.int64:
                update = f"atomic_add((u64*){place}, (u64){text});"
            elif function == "add" and dtype.itemsize >= 4:
                update = f"atomic_add({place}, {text});"
            else:
                bits = {1: "u8", 2: "u16", 4: "unsigned", 8: "u64"}[dtype.itemsize]
                merged = to_bits(_merged(function, from_bits("old", dtype), text, dtype), dtype)
                update = f"atomic_update(({bits}*){place}, [&]({bits} old) {{ return {merged}; }});"
            self._line(self._guard(address, lane) + update)

    def _intrinsic(
        self, result: Register | None, name: str, operands: Sequence[Operand | Address]
    ) -> None:
        def text(operand: Operand | Address, lane: int = 0) -> str:
            if isinstance(operand, Address):
                return f"&{self._element(operand, min(lane, operand.lanes - 1))}"
            return self._of(operand, operand.lanes)[min(lane, operand.lanes - 1)]

        first = operands[0] if operands else None
        if result is not None and isinstance(first, Register | Immediate):  # A shuffle.
            moved = (
                f"{name}({word}, {text(operands[1])})" for word in self._words(first, first.lanes)
            )
            self._lanes[result] = unpack(
                self._declare(result, "unsigned", moved), first.dtype, first.lanes
            )
        elif name in _TEMPLATES:
            self._line(f"{name}<{text(operands[0])}>();")
        elif name == "store_matrices":
            row, value = operands
            assert not isinstance(value, Address)
            self._line(f"{name}({text(row)}, {', '.join(self._words(value, 8))});")
        else:
            for lane in range(first.lanes if first else 1):
                guard = self._guard(first, lane) if isinstance(first, Address) else ""
                self._line(f"{guard}{name}({', '.join(text(x, lane) for x in operands)});")


def _is_paired(value: Variable | Register) -> bool:
    """Whether its lanes are kept several to a word, as they are in memory."""
    is_narrow = value.dtype in (*HALVES, torch.int8, torch.uint8)
    return is_narrow and value.lanes * value.dtype.itemsize >= 4


def _words_at_once(address: Address) -> int:
    """How many 32-bit words one instruction moves, or 0 if the access goes element by element."""
    is_wide = address.is_uniform and address.alignment > 1
    return address.alignment * address.buffer.dtype.itemsize // 4 if is_wide else 0
