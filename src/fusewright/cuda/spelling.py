"""How values look in CUDA C++: types, literals, and lanes as bits in 32-bit words."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

import torch

from fusewright.ir.dtypes import HALVES, Number

TYPES = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "i64",
    torch.float16: "u16",
    torch.bfloat16: "u16",
    torch.float32: "float",
    torch.float64: "double",
}
"""16-bit floats travel as their bits."""


def literal(value: Number, dtype: torch.dtype) -> str:
    if dtype is torch.bool:
        return "true" if value else "false"
    if dtype in HALVES:
        bits = int(torch.tensor(value, dtype=dtype, device="cpu").view(torch.int16)) & 0xFFFF
        return f"(u16){bits:#x}"
    if dtype is torch.int32 and value > -(2**31):
        return str(value) if value >= 0 else f"({value})"
    if not dtype.is_floating_point:
        return (
            f"({TYPES[dtype]}){int(value) % 2**64}ull" if value < 0 else f"({TYPES[dtype]}){value}"
        )
    if math.isfinite(value):
        return f"({float(value)!r}{'f' if dtype is torch.float32 else ''})"
    formats = ("f", "I") if dtype is torch.float32 else ("d", "Q")
    (bits,) = struct.unpack(formats[1], struct.pack(formats[0], value))
    return from_bits(f"{bits:#x}u", dtype)


def to_bits(value: str, dtype: torch.dtype) -> str:
    """As an unsigned integer with zeros above the dtype's width."""
    if dtype is torch.float32:
        return f"__float_as_uint({value})"
    if dtype is torch.float64:
        return f"(u64)__double_as_longlong({value})"
    casts = {1: "(unsigned)(u8)", 2: "(unsigned)(u16)", 4: "(unsigned)", 8: "(u64)"}
    return casts[dtype.itemsize] + value


def from_bits(bits: str, dtype: torch.dtype) -> str:
    """Ignores what lies above the dtype's width."""
    if dtype is torch.float32:
        return f"__uint_as_float({bits})"
    if dtype is torch.float64:
        return f"__longlong_as_double({bits})"
    return f"((u8)({bits}) != 0)" if dtype is torch.bool else f"({TYPES[dtype]})({bits})"


def pack(lanes: Sequence[str], dtype: torch.dtype) -> list[str]:
    bits = [to_bits(lane, dtype) for lane in lanes]
    if dtype.itemsize == 8:
        return [f"{half}_word({value})" for value in bits for half in ("low", "high")]
    count = 4 // dtype.itemsize
    shifted = [
        f"{b} << {32 // count * (i % count)}" if i % count else b for i, b in enumerate(bits)
    ]
    return [f"({' | '.join(shifted[i : i + count])})" for i in range(0, len(bits), count)]


def unpack(words: Sequence[str], dtype: torch.dtype, count: int) -> list[str]:
    if dtype.itemsize == 8:
        return [
            from_bits(f"joined({words[2 * i]}, {words[2 * i + 1]})", dtype) for i in range(count)
        ]
    places = (divmod(i * dtype.itemsize, 4) for i in range(count))
    return [from_bits(words[w] + (f" >> {8 * byte}" if byte else ""), dtype) for w, byte in places]
