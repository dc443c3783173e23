"""The loop form: SSA instructions on values with a lane count.

An operand with one lane stands for the same value in every lane of the other operands.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import torch

from fusewright.ir.dtypes import Number
from fusewright.ir.scalar import Buffer, Fault
from fusewright.ir.symbolic import Int, Symbol


@dataclass(eq=False)
class Block:
    depth: int
    is_conditional: bool = False
    is_open: bool = True
    """Whether instructions are still being added, so that its registers can be used."""
    instructions: list[Instruction] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Register:
    number: int
    dtype: torch.dtype
    lanes: int
    block: Block = field(repr=False)


@dataclass(frozen=True, eq=False)
class Immediate:
    values: tuple[Number, ...]
    dtype: torch.dtype

    @property
    def lanes(self) -> int:
        return len(self.values)


Operand: TypeAlias = Register | Immediate


@dataclass(frozen=True, eq=False)
class Variable:
    """Mutable, for what a loop carries. Always assigned before it is fetched."""

    number: int
    dtype: torch.dtype
    lanes: int


@dataclass(frozen=True)
class Address:
    """Elements of a buffer from `offset + displacement`.

    With an offset of one lane they are consecutive; otherwise each lane has its own offset.
    Where `mask` is false memory is not touched, and a read gives zero.
    """

    buffer: Buffer
    offset: Operand
    displacement: int
    lanes: int
    mask: Operand | None = None
    alignment: int = 1
    """Consecutive elements start on a multiple of this many."""
    is_covered: bool = False
    """Whether to access a larger run that covers the lanes, and move them within registers."""

    @property
    def is_uniform(self) -> bool:
        """Whether the lanes are consecutive, and share their mask."""
        return self.offset.lanes == 1 and (self.mask is None or self.mask.lanes == 1)


@dataclass(frozen=True)
class Argument:
    """A size as int64, a number passed by value as int64 or float64, or a coordinate."""

    result: Register
    source: Symbol | Buffer | Literal["block", "thread"]


@dataclass(frozen=True)
class Compute:
    """A function of the op table; "where", "cast" or "bitcast"; or one for indices.

    Those are "index_add" and "index_mul", which wrap around; "index_shift", arithmetic and by a
    constant; "index_div", for operands that are not negative; and "index_floor_div". Operands in
    masked lanes are arbitrary, so no division may trap.

    "bit_field" gives the 16-bit float whose bits are `(byte >> shift) & mask | bits`, on a GPU.

    "permute" gives the lanes of its second operand that its first names, modulo their number.

    "opaque" is a copy that hides its operand, so that what is computed from it is not merged
    with the same work done earlier.
    """

    result: Register
    function: str
    operands: tuple[Operand, ...]


@dataclass(frozen=True)
class Shuffle:
    """Lane `i` of the result is lane `picks[i]` of the sources laid end to end."""

    result: Register
    sources: tuple[Operand, ...]
    picks: tuple[int, ...]


@dataclass(frozen=True)
class Read:
    result: Register
    address: Address


@dataclass(frozen=True)
class Write:
    address: Address
    value: Operand
    merge: str | None = None
    """The function that joins it with what is there, as other lanes and blocks may be doing."""


@dataclass(frozen=True)
class Increment:
    """Adds 1 to an int32 that other blocks add to as well, and gives what it was before."""

    result: Register
    address: Address


@dataclass(frozen=True)
class Transposed:
    """Reads or writes that together cover a tile, so that whole rows of it can move at once.

    Each of `columns` is one element further along all the rows, of which a lane has one.
    """

    columns: tuple[Read | Write, ...]
    row_conditions: tuple[Operand, ...]
    column_conditions: tuple[tuple[Operand, ...], ...]


@dataclass(frozen=True)
class Copy:
    """Starts an aligned copy into scratch. See the intrinsics "commit" and "await"."""

    destination: Address
    source: Address
    fills: bool = False
    """Whether zeros are written where the source is masked."""


@dataclass(frozen=True)
class MatrixProduct:
    """A warp adds a 16 x 16 matrix times a 16 x 8 one to 16 x 8 sums.

    With `g, q = divmod(thread % 32, 4)`, lane `i` of a thread holds these elements:

    | `left`  | `[g + 8 * (i // 2 % 2), 2 * q + i % 2 + 8 * (i // 4)]` |
    | `right` | `[2 * q + i % 2 + 8 * (i // 2), g]`                    |
    | `sums`  | `[g + 8 * (i // 2), 2 * q + i % 2]`                    |
    """

    result: Register
    left: Operand
    right: Operand
    sums: Operand


@dataclass(frozen=True)
class TensorMap:
    """A strided view of a buffer for the copy engine (TMA). All dims are listed innermost first.

    A copy moves one box. Its rows have 128 bytes, and lie in scratch with the 128-byte swizzle.
    What lies beyond the extents is read as zero.
    """

    buffer: Buffer
    offset: Int
    extents: tuple[Int, ...]
    strides: tuple[Int, ...]
    """Of all dims but the first, whose stride is 1. With `offset`, multiples of 16 bytes."""
    box: tuple[int, ...]


@dataclass(frozen=True)
class TileCopy:
    """Starts to copy the box at `corner` into scratch, and counts its bytes on `barrier`.

    With several `blocks`, it goes to the same place in each block of the cluster.
    """

    destination: Address
    source: TensorMap
    corner: tuple[Operand, ...]
    barrier: Address
    blocks: int = 1


@dataclass(frozen=True)
class SharedMatrix:
    """An operand of a `WarpgroupProduct` in scratch, in swizzled rows of 128 bytes."""

    start: Address
    panel_bytes: int | None = None
    """None if the rows run along the depth. Otherwise there is a row for each step of the depth,
    and each further 64 elements lie in a panel that is this far from the one before."""


@dataclass(frozen=True)
class WarpgroupProduct:
    """Four warps start to add a 64 x 16 matrix times a 16 x n one to `sums`, of n / 2 lanes.

    Warp `w` holds the rows from `16 * w`. Each 4 lanes of `sums` are 8 columns, laid out as in a
    `MatrixProduct`, and so is `left` if it is in registers. Where `adds` is false, the product
    replaces the sums. The intrinsics "begin_products" and "commit_products" enclose a group.
    """

    sums: Variable
    left: SharedMatrix | Operand
    right: SharedMatrix
    adds: Operand


@dataclass(frozen=True)
class AwaitProducts:
    """Waits until at most `pending` groups of products are running. `sums` can then be fetched."""

    pending: int
    sums: tuple[Variable, ...] = ()


@dataclass(frozen=True)
class Check:
    """Ends the kernel with `fault` if any lane of `failed` is true. Otherwise gives `value`."""

    result: Register
    value: Operand
    failed: Operand
    fault: Fault


@dataclass(frozen=True)
class Assign:
    variable: Variable
    value: Operand


@dataclass(frozen=True)
class Fetch:
    result: Register
    variable: Variable


@dataclass(frozen=True)
class Intrinsic:
    """Known to the target alone, apart from these.

    "barrier" orders scratch among a block's threads. "commit" closes a group of copies, and
    "await" waits until at most as many groups as its operand are pending. "warm" asks the cache
    for an address, which may be out of bounds. "await_previous_kernel" is implied at the start of a
    function that does not have it. `loops/warpgroups.py` has those for warps with roles.
    """

    result: Register | None
    name: str
    operands: tuple[Operand | Address, ...]


@dataclass(frozen=True)
class For:
    counter: Register
    extent: Operand
    body: Block


@dataclass(frozen=True)
class Break:
    """Leaves the innermost `For`."""


@dataclass(frozen=True)
class If:
    condition: Operand
    then: Block
    otherwise: Block


Instruction: TypeAlias = (
    Argument
    | Compute
    | Shuffle
    | Read
    | Write
    | Increment
    | Transposed
    | Copy
    | MatrixProduct
    | TileCopy
    | WarpgroupProduct
    | AwaitProducts
    | Check
    | Assign
    | Fetch
    | Intrinsic
    | For
    | Break
    | If
)


@dataclass(frozen=True)
class Label:
    """What a kernel is called in profilers and in the message of a fault."""

    name: str = "kernel"
    lookups: str = ""
    """The ops that check indices, with their lines. It needs no escapes in a C string."""

    @property
    def symbol(self) -> str:
        """Tools pick our kernels from those of libraries by the prefix."""
        return f"fusewright_{self.name}"


UNLABELLED = Label()
MAP_RANK = 5
"""The most dims of a tensor map."""


@dataclass(frozen=True)
class LaunchConfig:
    """All that must be known of a compiled function to launch it."""

    buffers: tuple[Buffer, ...]
    sizes: tuple[Symbol, ...]
    """The arguments are one 64-bit word for each buffer, then one for each size."""
    blocks: Int
    threads: int
    cluster: int
    scratch_bytes: int
    effort: int
    """Roughly the instructions that the longest block runs."""
    label: Label = UNLABELLED
    tensor_maps: tuple[TensorMap, ...] = ()
    """They are made for each launch, and follow the other arguments."""

    @property
    def constants(self) -> list[Int]:
        """What the entry of a back end takes after the buffers. `cuda/entry.ll` has the format."""
        words: list[Int] = [*self.sizes]
        for x in self.tensor_maps:
            size, unused = x.buffer.dtype.itemsize, [1] * (MAP_RANK - len(x.box))
            words += [self.buffers.index(x.buffer), x.offset * size, size, len(x.box)]
            words += [*x.extents, *unused, *(stride * size for stride in x.strides), *unused]
            box = [*x.box, *unused, 0]
            words += [low | high << 32 for low, high in zip(box[::2], box[1::2], strict=True)]
        return words


@dataclass(frozen=True)
class LoopFunction:
    """One launch: `body` runs once for each thread of each block."""

    config: LaunchConfig
    resident_blocks: int | None
    scratch: dict[Buffer, int]
    """The byte offset of each scratch buffer."""
    variables: tuple[Variable, ...]
    body: Block
    streamed: frozenset[Buffer] = frozenset()
    """Buffers whose accesses should pass the nearest cache by."""

    @property
    def written(self) -> set[Buffer]:
        writes = (x for x in instructions(self.body) if isinstance(x, Write | Increment))
        return {x.address.buffer for x in writes}


def replace_instructions(block: Block, rule: Callable[[Block], list[Instruction]]) -> None:
    """Give `block`, and each block inside it, the instructions that `rule` returns for it."""
    for instruction in block.instructions:
        for inner in _blocks_in(instruction):
            replace_instructions(inner, rule)
    block.instructions = rule(block)


def instructions(block: Block) -> Iterator[Instruction]:
    """Every instruction in program order, those in nested blocks included."""
    for instruction in block.instructions:
        yield instruction
        for inner in _blocks_in(instruction):
            yield from instructions(inner)


def tensor_maps(block: Block) -> tuple[TensorMap, ...]:
    return tuple({x.source: None for x in instructions(block) if isinstance(x, TileCopy)})


def _blocks_in(instruction: Instruction) -> tuple[Block, ...]:
    if isinstance(instruction, If):
        return instruction.then, instruction.otherwise
    return (instruction.body,) if isinstance(instruction, For) else ()
