"""The ops of version 1. A file holds the keys, which never change. Classes and fields may."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from fusewright import ops
from fusewright.errors import FormatError
from fusewright.export.saved import fields
from fusewright.export.saved.context import ReadContext, WriteContext
from fusewright.export.saved.limits import MAX_RANK
from fusewright.ir import dtypes
from fusewright.ir.graph import Op, TensorType
from fusewright.ir.symbolic import Sym


@dataclass(frozen=True)
class Codec:
    read: Callable[[ReadContext, Any], Any]
    write: Callable[[WriteContext, Any], Any] = lambda _, value: value


def _optional(codec: Codec) -> Codec:
    return Codec(
        lambda reading, data: None if data is None else codec.read(reading, data), codec.write
    )


def _word(*words: str) -> Codec:
    return Codec(lambda _, data: fields.choice(data, {word: word for word in words}))


_INTEGER = Codec(lambda _, data: fields.integer(data))
_INTEGERS = Codec(
    lambda _, data: tuple(map(fields.integer, fields.items(data, MAX_RANK))), lambda _, x: list(x)
)
_FLAG = Codec(lambda _, data: fields.flag(data))
_TEXT = Codec(lambda _, data: fields.text(data))
_FLOAT = Codec(lambda _, data: float(fields.number(data)), lambda _, x: fields.write_number(x))
_SIZE = Codec(ReadContext.size, WriteContext.size)
_SIZES = Codec(ReadContext.shape, WriteContext.shape)
_SHAPE = Codec(ReadContext.extents, WriteContext.shape)
_TYPE = Codec(ReadContext.type, WriteContext.type)
_PLACE = Codec(ReadContext.place, WriteContext.place)
_DTYPE = Codec(
    lambda _, data: fields.choice(data, fields.DTYPES),
    lambda _, x: fields.name_in(fields.DTYPES, x),
)
_FILL = Codec(
    lambda reading, data: (
        reading.size(data) if isinstance(data, str | list) else fields.number(data)
    ),
    lambda writing, x: writing.size(x) if isinstance(x, Sym) else fields.write_number(x),
)
_COMBINE = _word("sum", "prod", "max", "min")
_SCAN = _word("sum", "prod", "max", "min", "logsumexp")
_MODE = _word("set", "add", "mul", "max", "min")
_AXES = {"axes": ("dims", _INTEGERS)}
_AXIS = {"axis": ("dim", _INTEGER)}
_INDEXED = _AXES | {"wrap": ("wrap", _FLAG)}
_WINDOW = {"starts": ("starts", _SIZES), "steps": ("steps", _INTEGERS)}
ANY = range(1, 1 << 20)


@dataclass(frozen=True)
class OpSchema:
    kind: Any
    operands: Sequence[int]
    attributes: Mapping[str, tuple[str, Codec]]


# fmt: off
OPS = {
    "full": OpSchema(ops.Full, [0], {"type": ("type", _TYPE), "value": ("value", _FILL)}),
    "iota": OpSchema(ops.Iota, [0], _AXIS | {
        "type": ("type", _TYPE), "start": ("start", _SIZE), "step": ("step", _SIZE),
    }),
    "random_bits": OpSchema(ops.RandomBits, [2], {"shape": ("shape", _SHAPE)}),
    "cast": OpSchema(ops.Cast, [1], {"dtype": ("dtype", _DTYPE)}),
    "bitcast": OpSchema(ops.Bitcast, [1], {"dtype": ("dtype", _DTYPE)}),
    "where": OpSchema(ops.Where, [3], {}),
    "reshape": OpSchema(ops.Reshape, [1], {"shape": ("shape", _SHAPE)}),
    "permute": OpSchema(ops.Permute, [1], _AXES),
    "expand": OpSchema(ops.Expand, [1], {"shape": ("shape", _SHAPE)}),
    "slice": OpSchema(ops.Slice, [1], _WINDOW | {"shape": ("sizes", _SHAPE)}),
    "strided": OpSchema(ops.Strided, [1], {
        "shape": ("shape", _SHAPE), "strides": ("strides", _SIZES), "offset": ("offset", _SIZE),
    }),
    "pad": OpSchema(ops.Pad, [2], {"before": ("before", _SIZES), "after": ("after", _SIZES)}),
    "concatenate": OpSchema(ops.Concatenate, ANY, _AXIS),
    "slice_update": OpSchema(ops.SliceUpdate, [2], _WINDOW),
    "gather": OpSchema(ops.Gather, ANY[1:], _INDEXED),
    "scatter": OpSchema(ops.Scatter, ANY[2:], _INDEXED | {"mode": ("mode", _MODE)}),
    "scatter_reduce": OpSchema(ops.ScatterReduce, ANY[2:], _INDEXED | {
        "combine": ("kind", _word("sum", "prod", "mean", "amax", "amin")),
        "include_self": ("include_self", _FLAG),
    }),
    "reduce": OpSchema(ops.ReduceDims, [1], _AXES | {"combine": ("kind", _COMBINE)}),
    "arg_reduce": OpSchema(ops.ArgReduce, [1], _AXES | {"combine": ("kind", _word("max", "min"))}),
    "moments": OpSchema(ops.Welford, [1], _AXES),
    "scan": OpSchema(ops.Cumulative, [1], _AXIS | {"combine": ("kind", _SCAN)}),
    "softmax": OpSchema(ops.Softmax, [1], _AXIS),
    "log_softmax": OpSchema(ops.LogSoftmax, [1], _AXIS),
    "layer_norm": OpSchema(ops.LayerNorm, [1, 2, 3], {
        "rank": ("rank", _INTEGER), "epsilon": ("epsilon", _FLOAT),
        "weight": ("has_weight", _FLAG), "bias": ("has_bias", _FLAG),
    }),
    "matmul": OpSchema(partial(ops.Contraction, is_linear=False), [2], {}),
    "linear": OpSchema(partial(ops.Contraction, is_linear=True), [2, 3], {}),
    "attention": OpSchema(ops.Attention, [3, 4], {
        "scale": ("scale", _optional(_FLOAT)), "causal": ("causal", _FLAG),
    }),
    "layout": OpSchema(ops.Materialize, [1], {
        "strides": ("strides", _SIZES), "copy": ("private", _FLAG),
    }),
    "barrier": OpSchema(ops.Boundary, [1], {}),
    "stop_gradient": OpSchema(ops.StopGradient, [1], {"refusal": ("refusal", _optional(_TEXT))}),
    "size": OpSchema(ops.Size, [0], {"value": ("size", _SIZE)}),
    "item": OpSchema(ops.Item, [1], {}),
    "scalar_tensor": OpSchema(ops.HostScalar, [1], {
        "on": ("device", _PLACE), "dtype": ("dtype", _DTYPE),
    }),
    "require": OpSchema(ops.Require, [0], {
        "left": ("left", _SIZE), "right": ("right", _SIZE),
        "equal": ("exact", _FLAG), "message": ("problem", _TEXT),
    }),
}
# fmt: on

_NAMES: dict[type[Op], str] = {entry.kind: name for name, entry in OPS.items()}
_NAMES |= {ops.Assemble: "concatenate", ops.Overwrite: "slice_update"}
_NAMED = (ops.Elementwise, ops.ElementwiseComposite, ops.Contraction)
"""These are saved under their own names, with no attributes."""


def has_op(op: Op) -> bool:
    return isinstance(op, _NAMED) or (type(op) in _NAMES and ops.as_run(op) is op)


def write_op(op: Op, writing: WriteContext) -> dict[str, Any]:
    if isinstance(op, _NAMED):
        return {"op": op.name}
    name = _NAMES[type(op)]
    attributes = OPS[name].attributes.items()
    return {"op": name} | {k: codec.write(writing, getattr(op, f)) for k, (f, codec) in attributes}


def read_op(
    name: str, data: dict[str, Any], operands: Sequence[TensorType], reading: ReadContext
) -> Op:
    if name not in OPS:
        if name not in ops.FUNCTIONS:
            raise FormatError(f"there is no op {name!r:.60}; a later release may have it")
        fields.entries(data, [])
        function = ops.FUNCTIONS[name]
        return (ops.ElementwiseComposite if function.expansion else ops.Elementwise)(function)
    entry = OPS[name]
    if len(operands) not in entry.operands:
        raise FormatError(f"{name} cannot take {len(operands)} operands")
    if name == "permute":
        data = _with_axes(data, operands[0].rank)
    fields.entries(data, entry.attributes)
    given = {f: codec.read(reading, data[key]) for key, (f, codec) in entry.attributes.items()}
    if name == "full" and not isinstance(given["value"], Sym):
        given["value"] = dtypes.convert(given["value"], given["type"].dtype)
    op: Op = entry.kind(**given)
    return op


def _with_axes(data: dict[str, Any], rank: int) -> dict[str, Any]:
    if data.get("axes") not in (None, []) or rank < 2:
        return data
    warnings.warn(
        "a permute is stored with no axes, and is taken to swap the last two", stacklevel=2
    )
    return data | {"axes": [*range(rank - 2), rank - 1, rank - 2]}
