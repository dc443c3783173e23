"""Every function of the loop form, by its spelling in the op table."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import torch

from fusewright.cpu.llvm import integers, libm, vector_math
from fusewright.cpu.llvm.code import Term
from fusewright.cpu.llvm.conversions import cast
from fusewright.errors import CompilerError
from fusewright.ops import FUNCTIONS


def _maximum(a: Term, b: Term) -> Term:
    # The inner choice is one x86 instruction, and the outer one folds away for a constant `b`.
    return b.differs(b).where(b, (b > a).where(b, a))


def _minimum(a: Term, b: Term) -> Term:
    return b.differs(b).where(b, (b < a).where(b, a))


def _permuted(picks: Term, vector: Term) -> Term:
    """Eight lanes of at most 32 bits, on AVX2."""
    words = vector.bits.convert("zext", torch.int32).view(torch.float32)
    moved = picks.code.call("llvm.x86.avx2.permps", [words, picks], torch.float32, words.lanes)
    return moved.bits.convert("trunc", vector.bits.dtype).view(vector.dtype)


INDEX_ROUTINES: dict[str, Callable[[Term, Term], Term]] = {
    "index_add": operator.add,
    "index_mul": operator.mul,
    "index_shift": operator.rshift,
    "index_div": integers.index_divide,
    "index_floor_div": integers.floor_divide,
}

_ROUTINES: dict[str, Callable[..., Term]] = {
    "integer_divide": integers.divide,
    "integer_fmod": integers.fmod,
    "integer_pow": integers.power,
    "integer_gcd": integers.gcd,
    "integer_neg": operator.neg,
    "integer_abs": operator.abs,
    "bitwise_not": operator.invert,
    "shift_left": integers.shift_left,
    "shift_right": integers.shift_right,
    "philox": integers.philox,
    "copysign": Term.with_sign_of,
    "maximum": _maximum,
    "minimum": _minimum,
    "rsqrt": lambda x: 1 / x.code.apply("sqrt", x),
    "approximate_reciprocal": lambda x: 1 / x,
}


def compute(function: str, operands: Sequence[Term], dtype: torch.dtype) -> Term:
    """`dtype` is the result's."""
    first, *rest = operands
    match function:
        case "opaque":
            return first
        case "cast":
            return cast(first, dtype)
        case "bitcast":
            return first.view(dtype)
        case "permute":
            return _permuted(first, *rest)
        case "where":
            return first.where(*rest)
    operands = first.code.unified(operands)
    if function in INDEX_ROUTINES:
        return INDEX_ROUTINES[function](*operands)
    spelling = FUNCTIONS[function].llvm.of(first.dtype)
    if spelling is None:
        raise CompilerError(f"{function} has no spelling for {first.dtype} on the CPU")
    if not spelling.startswith("call "):
        return first.code.spelled(spelling, *operands)
    name = spelling.removeprefix("call ")
    if name in _ROUTINES:
        return _ROUTINES[name](*operands)
    # The error bounds of the vector routines rest on a fused multiply-add.
    if name in vector_math.ROUTINES and first.code.processor.has_fma:
        return vector_math.ROUTINES[name](*operands)
    return libm.call(name.removeprefix("approximate_").removeprefix("softmax_"), *operands)
