"""Runs emitted CUDA on the host, so that indices, tails and barriers execute without a GPU.

A test instrument: it says nothing of speed, and replaces no run on a GPU.
"""

import ctypes
import functools
import re
import struct
import subprocess
import tempfile
from pathlib import Path

import torch

from fusewright.cuda import nvrtc
from fusewright.cuda.device import H100, Device
from fusewright.cuda.generator import CudaGenerator
from fusewright.native import cache, jit
from fusewright.native.launcher import Entry

HERE = Path(__file__).parent
# Two multiprocessors, so that small tensors reach the schedules of large ones.
SMALL_HOPPER = Device(90, 2, 227 * 1024, clusters=(2,) * 15)
SMALL_AMPERE = Device(80, 2, 163 * 1024)
DEVICES = {"host-sm90": SMALL_HOPPER, "host-sm80": SMALL_AMPERE, "host-h100": H100}

_FLAGS = "-std=c++17 -O0 -w -shared -fPIC -fno-strict-aliasing -ffp-contract=off -U_FORTIFY_SOURCE"
_CHECKS = "-fsanitize=alignment -fno-sanitize-recover=all"
_MAP_WORDS = 16
_FAILURES = {1: IndexError("index out of range"), 2: "deadlock", 3: "bad access to shared memory"}


def _build(source, flags=""):
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "kernel.so")
        command = ["g++", *f"{_FLAGS} {flags}".split(), f"-I{HERE}", "-xc++", "-", "-o", output]
        done = subprocess.run(command, input=source, text=True, capture_output=True)
        assert done.returncode == 0, done.stderr[:3000]
        return output.read_bytes()


def _load(binary, mode=ctypes.RTLD_LOCAL):
    # The loader knows a library by its inode, which a deleted file would give to the next.
    path = Path(tempfile.mkdtemp(dir=_libraries().name), "kernel.so")
    path.write_bytes(binary)
    return ctypes.CDLL(str(path), mode)


@functools.cache
def _libraries():
    return tempfile.TemporaryDirectory()


@functools.cache
def _machine():
    source = (HERE / "machine.cpp").read_text()
    header = (HERE / "hardware.h").read_text()
    return _load(
        cache.compiled(header, source, lambda text: _build(text, "-O2")), ctypes.RTLD_GLOBAL
    )


class HostCuda(CudaGenerator):
    """A back end for CPU tensors. Every kernel is also compiled by NVRTC for the device."""

    compiles_in_parallel = False
    current_stream = None

    def __init__(self, device=SMALL_HOPPER):
        super().__init__(device)
        header = (HERE / "hardware.h").read_text() + (HERE / "warpgroups.cuh").read_text()
        self.fingerprint = (
            f"host {_FLAGS} {_CHECKS} {header} {nvrtc.fingerprint(device.capability)}"
        )

    def compile(self, source):
        machine_code = nvrtc.compile_source(source, self.device.capability)
        entry, parameters = re.search(r"(fusewright_\w+)\((.*)\)", source).groups()
        assert f"\0{entry}\0".encode() in machine_code
        types = [p.rsplit(" ", 1)[0] for p in parameters.split(", ")]
        plain = [kind for kind in types if kind != "MAP_PARAMETER"]
        given = [f"bits_as<{kind}>(words[{i}])" for i, kind in enumerate(plain)]
        described = (len(plain) + _MAP_WORDS * n for n in range(len(types) - len(plain)))
        words = ", ".join([*given, *(f"encode_map(words, words + {i})" for i in described)])
        caller = f'extern "C" void call(const long long* words) {{ {entry}({words}); }}'
        text = f'#include "hardware.h"\n{nvrtc.header("routines.cuh")}{source}{caller}'
        return _build(text, _CHECKS)

    def load(self, binary, config):
        assert config.threads <= 1024 and config.scratch_bytes <= self.device.shared_bytes
        assert config.cluster <= self.device.largest_cluster
        launch, library = jit.address_of(_machine().launch), _load(binary)
        assert config.label.symbol.encode() in binary  # The driver looks a kernel up by this name.
        shape = config.threads, config.cluster, config.scratch_bytes
        call = jit.address_of(library.call)
        return lambda blocks: Entry(launch, struct.pack("5q", call, blocks, *shape), library)

    def fail(self, status):
        failure = _FAILURES[status]
        raise failure if isinstance(failure, Exception) else AssertionError(failure)

    def allocator(self, static_bytes):
        def poisoned(shape, strides, dtype):
            tensor = torch.empty_strided(shape, strides, dtype=dtype)
            tensor.untyped_storage().fill_(0xFF)
            return tensor

        return poisoned

    def library_function(self, op, result):
        return None
