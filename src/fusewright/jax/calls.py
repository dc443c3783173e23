"""Calls a function of ops from a JAX program.

Its kernels are compiled when the program is lowered: only then is the platform known.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from fusewright.ir import dtypes
from fusewright.jax.targets import Request, register
from fusewright.moe.plans import Build, TensorKind, graph_for


def call(build: Build, *arguments: Any, problem: str | None = None) -> list[jax.Array]:
    """Arrays among `arguments` are operands. `problem` explains an index that is out of range."""
    operands = [x for x in arguments if isinstance(x, jax.Array)]
    kinds = tuple(
        TensorKind(getattr(torch, x.dtype.name), torch.device("cpu"), x.shape)
        if isinstance(x, jax.Array)
        else x
        for x in arguments
    )
    found = _CALL.bind(*operands, request=Request(build, kinds, problem))
    # Inside `shard_map`, a result differs between devices wherever an operand does.
    varying = frozenset().union(*map(_varying_axes, operands))
    return [
        jax.lax.pcast(x, tuple(axes), to="varying") if (axes := varying - _varying_axes(x)) else x
        for x in found
    ]


def _varying_axes(x: jax.Array) -> frozenset[str]:
    return frozenset(jax.typeof(x).manual_axis_type.varying)


@lru_cache(maxsize=512)
def _result_types(request: Request) -> list[tuple[Any, Any]]:
    outputs = graph_for(request.build, request.kinds).outputs
    return [(x.shape, jnp.dtype(dtypes.name(x.dtype))) for x in outputs]


def _abstract(*_: Any, request: Request) -> list[Any]:
    return [ShapedArray(shape, dtype) for shape, dtype in _result_types(request)]


def _run_alone(*operands: jax.Array, request: Request) -> Any:
    with jax.disable_jit(False):
        return jax.jit(partial(_CALL.bind, request=request))(*operands)


def _lower(platform: str, context: Any, *operands: Any, request: Request) -> Sequence[Any]:
    name, scratch_bytes = register(request, platform)
    results = [*context.avals_out, ShapedArray((scratch_bytes,), jnp.uint8)]
    return list(jax.ffi.ffi_lowering(name)(context.replace(avals_out=results), *operands))[:-1]


_CALL = Primitive("fusewright_call")
_CALL.multiple_results = True
_CALL.def_abstract_eval(_abstract)
_CALL.def_impl(_run_alone)
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(_CALL, partial(_lower, _platform), platform=_platform)
