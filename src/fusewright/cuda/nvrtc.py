"""Compiles CUDA C++ to machine code with NVRTC. It needs no GPU and releases the GIL."""

from __future__ import annotations

from functools import cache
from importlib import resources
from typing import Any

from fusewright.errors import CompilerError, FusewrightError

# Contraction is off so that a value computed twice has the same bits both times.
_OPTIONS = ("--std=c++17", "--fmad=false", "--minimal", "-default-device", "-w")


def header(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text()


@cache
def prelude() -> str:
    return header("hardware.cuh") + header("routines.cuh")


def version() -> str:
    _, major, minor = _bindings().nvrtcVersion()
    return f"{major}.{minor}"


def fingerprint(capability: int) -> str:
    return f"nvrtc {version()} sm_{capability} {_OPTIONS}\n{prelude()}"


def compile_source(source: str, capability: int) -> bytes:
    nvrtc = _bindings()
    _, program = nvrtc.nvrtcCreateProgram((prelude() + source).encode(), b"kernel.cu", 0, [], [])
    try:
        options = [option.encode() for option in (f"-arch=sm_{capability}", *_OPTIONS)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise CompilerError(f"NVRTC refused a kernel:\n{log[:-1].decode()[:4000]}")
        binary = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, binary)
        return binary
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@cache
def _bindings() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise FusewrightError(
            f"NVRTC is not available: {error}",
            hint="install a CUDA build of PyTorch, or cuda-bindings and nvidia-cuda-nvrtc",
        ) from error
    return nvrtc
