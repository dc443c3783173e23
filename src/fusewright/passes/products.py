"""Pads the operands of large 16-bit matrix products until their rows are aligned.

cuBLAS keeps its fast kernels for such rows. A vocabulary of 50,257 makes GPT-2's three largest
products several times slower; zeros in the padding leave every result as it was.
"""

from __future__ import annotations

from fusewright import ops
from fusewright.ir.dtypes import HALVES
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ir.layout import memory_order
from fusewright.ir.rewrite import rewrite_with_origin
from fusewright.ir.symbolic import Int, hint, product
from fusewright.ir.target import Targets

FEWEST_OPERATIONS = 1 << 32
OPERATIONS_FOR_EACH_BYTE = 200
"""Copying a byte takes about as long as a misaligned product loses on this many operations."""
VECTORS_IN_A_LINE = 8
LONG_ROW = 4096
"""Such a row is padded to whole cache lines. That adds little, and can double cuBLAS's speed."""


def pad_products(graph: Graph, targets: Targets) -> Graph:
    paddings = {node: _padding(node, graph, targets) for node in graph.nodes}
    if not any(paddings.values()):
        return graph
    return rewrite_with_origin(graph, lambda node, origin: _padded(node, paddings[origin]))


def _is_fused(value: Value, graph: Graph) -> bool:
    """Whether only kernels read it, and so can skip padding at no cost."""
    return bool(graph.users[value]) and all(
        _is_fused(user.results[0], graph)
        if isinstance(user.op, ops.View) and not isinstance(user.op, ops.Materialize)
        else not isinstance(user.op, ops.Materialize | ops.LibraryCall)
        for user in graph.users[value]
    )


def _padding(node: Node, graph: Graph, targets: Targets) -> dict[str, int]:
    """How much to add to the sizes "m", "k" and "n", or nothing where it would not pay."""
    result = node.results[0] if isinstance(node.op, ops.Contraction) else None
    # float32 products gain little: they do not run on tensor cores.
    if result is None or result.dtype not in HALVES or result.rank < 2:
        return {}
    alignment = targets(result.device).product_alignment
    tensors = [*zip(node.operands, _letters(node), strict=False), (result, "mn")]
    sizes: dict[str, Int] = {}
    innermost = set()
    for value, letters in tensors:
        sizes |= dict(zip(reversed(letters), reversed(value.shape), strict=False))
        innermost.add(letters[0] if _is_transposed(value) else letters[-1])
    padding = {
        letter: -size % (alignment * (VECTORS_IN_A_LINE if size >= LONG_ROW else 1))
        for letter, size in sizes.items()
        if letter in innermost and isinstance(size, int) and size % alignment
    }
    is_fused, is_linear = _is_fused(result, graph), _letters(node)[1] == "nk"
    has_aligned_operands = (
        is_linear and padding.keys() == {"n"} and not _is_transposed(node.operands[1])
    )
    if has_aligned_operands and not is_fused and targets(result.device).tile_blocks:
        return {}  # Tiles write rows of any length, which saves copying the result.
    moved = tensors[:-1] if is_fused else tensors
    copied = sum(x.type.typical_bytes for x, letters in moved if padding.keys() & set(letters))
    operations = 2 * hint(product(result.shape) * sizes["k"])
    pays = operations >= max(FEWEST_OPERATIONS, OPERATIONS_FOR_EACH_BYTE * copied)
    return padding if pays else {}


def _padded(node: Node, padding: dict[str, int]) -> Value | None:
    if not padding:
        return None
    operands = []
    for value, letters in zip(node.operands, _letters(node), strict=False):
        for dim, letter in enumerate(letters, value.rank - len(letters)):
            value = _with_zeros(value, dim, padding[letter]) if letter in padding else value
        operands.append(value)
    shape = node.results[0].shape
    return ops.Slice((0,) * len(shape), shape, (1,) * len(shape))(node.op(*operands))


def _letters(node: Node) -> tuple[str, ...]:
    """The names of each operand's last dims."""
    return ("mk", "nk", "n") if node.op == ops.Contraction(is_linear=True) else ("mk", "kn")


def _is_transposed(value: Value) -> bool:
    dim = value.rank - 1
    while isinstance(op := value.node.op, ops.Permute):
        dim, (value,) = op.dims[dim], value.node.operands
    order = memory_order(op.strides) if isinstance(op, ops.Input) else range(value.rank)
    return dim != order[-1]


def _with_zeros(value: Value, dim: int, count: int) -> Value:
    """Pads beneath a permute, so that a tensor and its transpose share one copy."""
    if isinstance(op := value.node.op, ops.Permute):
        return op(_with_zeros(value.node.operands[0], op.dims[dim], count))
    shape = [count if other == dim else size for other, size in enumerate(value.shape)]
    return ops.Assemble(dim)(value, ops.full(shape, 0, value.dtype, value.device))
