"""Compiles CUDA C++ to machine code with NVRTC. It needs no GPU and releases the GIL."""

from __future__ import annotations

from functools import cache
from importlib import resources
from typing import Any

from fusewright.errors import CompilerError, SetupError

OLDEST = 80
WARPGROUPS = "warpgroups.cuh"
"""Included only by the kernels that need it, which then run on sm_90 and on nothing later."""
# Fusing multiplies with adds is off, so that a value computed twice has the same bits both times.
_OPTIONS = ("--std=c++17", "--fmad=false", "--minimal", "-default-device", "-w")


def header(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text()


@cache
def prelude() -> str:
    return header("hardware.cuh") + header("routines.cuh")


def version() -> str:
    _, major, minor = _bindings().nvrtcVersion()
    return f"{major}.{minor}"


def architecture(capability: int) -> int:
    """The nearest one that this NVRTC knows, which may be older than the GPU."""
    _, supported = _bindings().nvrtcGetSupportedArchs()
    if not (usable := [int(x) for x in supported if OLDEST <= x <= capability]):
        raise SetupError(
            f"cannot generate code for sm_{capability} with NVRTC {version()}",
            hint=f"fusewright needs a GPU of sm_{OLDEST} or later, and CUDA 12 or later",
        )
    return max(usable)


def fingerprint(capability: int) -> str:
    return f"nvrtc {version()} sm_{capability} {_OPTIONS}\n{prelude()}{header(WARPGROUPS)}"


def compile_source(source: str, capability: int) -> bytes:
    """Machine code runs on later GPUs of its major version. Any others get PTX for the driver."""
    nearest = architecture(capability)
    prefix, form = ("sm", "CUBIN") if nearest // 10 == capability // 10 else ("compute", "PTX")
    nvrtc = _bindings()
    headers = [header(WARPGROUPS).encode()], [WARPGROUPS.encode()]
    _, program = nvrtc.nvrtcCreateProgram((prelude() + source).encode(), b"kernel.cu", 1, *headers)
    name = f"{prefix}_{nearest}{'a' if WARPGROUPS in source else ''}"
    try:
        options = [option.encode() for option in (f"-arch={name}", *_OPTIONS)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise CompilerError(f"NVRTC refused a kernel:\n{log[:-1].decode()[:4000]}")
        binary = bytes(getattr(nvrtc, f"nvrtcGet{form}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{form}")(program, binary)
        return binary
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@cache
def _bindings() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise SetupError(
            f"NVRTC is not available: {error}",
            hint="install a CUDA build of PyTorch, or cuda-bindings and nvidia-cuda-nvrtc",
        ) from error
    return nvrtc
