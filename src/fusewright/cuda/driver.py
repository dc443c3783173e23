"""The CUDA driver: loads machine code into a device's context and describes its launches."""

from __future__ import annotations

import ctypes
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NoReturn

from cuda.bindings import driver

from fusewright.cuda import nvrtc
from fusewright.cuda.device import MAX_THREADS, Device
from fusewright.errors import FusewrightError
from fusewright.loops.form import UNLABELLED, LaunchConfig
from fusewright.native import cache as disk
from fusewright.native import jit
from fusewright.native.launcher import Entry

_STATIC_SHARED_BYTES = 48 * 1024
_PORTABLE_CLUSTER = 8
_LARGEST_CLUSTER = 16


class PrimaryContext:
    """A device's primary context, which is the one that PyTorch uses."""

    def __init__(self, index: int) -> None:
        _check(driver.cuInit(0))
        self._device = _check(driver.cuDeviceGet(index))
        self._context = _check(driver.cuDevicePrimaryCtxRetain(self._device))
        major, minor = (self._property(f"COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR"))
        self._capability = 10 * major + minor
        self._has_hopper_code = nvrtc.architecture(self._capability) >= 90
        self._kernels: dict[tuple[bytes, int, int], Any] = {}
        has_clusters = self._has_hopper_code and self._property("CLUSTER_LAUNCH")
        shared_bytes = self._property("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.device = Device(
            self._capability,
            self._property("MULTIPROCESSOR_COUNT"),
            shared_bytes,
            self._property("MAX_THREADS_PER_MULTIPROCESSOR"),
            self._property("MAX_REGISTERS_PER_MULTIPROCESSOR"),
            tuple(self._resident_clusters(shared_bytes)) if has_clusters else (),
        )
        # Lets a kernel be set up while the one before it ends; see `await_previous_kernel`.
        self._overlap = driver.CUlaunchAttribute()
        self._overlap.id = (
            driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        )
        self._overlap.value.programmaticStreamSerializationAllowed = 1

    def load(self, binary: bytes, config: LaunchConfig) -> Callable[[int], Entry]:
        kernel = int(self._load(binary, config.label.symbol, config.scratch_bytes, config.cluster))
        words = len(config.buffers) + len(config.sizes)
        attributes = int(self._has_hopper_code), self._overlap.getPtr()

        def entry(blocks: int) -> Entry:
            if blocks >= 2**31:
                raise FusewrightError(f"a kernel needs {blocks} blocks, more than a grid can have")
            shape = blocks, config.threads, config.scratch_bytes
            counts = words, len(config.tensor_maps)
            context = struct.pack("4Q4IQ", int(self._context), kernel, *counts, *shape, *attributes)
            return Entry(_entry_library()["entry"], context, self)

        return entry

    def _load(self, binary: bytes, symbol: str, shared_bytes: int, cluster: int) -> Any:
        """Modules are never unloaded: a captured CUDA graph may still launch them."""
        if (key := (binary, shared_bytes, cluster)) in self._kernels:
            return self._kernels[key]
        wanted = {
            "MAX_DYNAMIC_SHARED_SIZE_BYTES": shared_bytes
            if shared_bytes > _STATIC_SHARED_BYTES
            else 0,
            "NON_PORTABLE_CLUSTER_SIZE_ALLOWED": int(cluster > _PORTABLE_CLUSTER),
        }
        with self._current():
            module = _check(driver.cuModuleLoadData(binary))
            kernel = _check(driver.cuModuleGetFunction(module, symbol.encode()))
            for name, value in wanted.items():
                if value:
                    attribute = getattr(driver.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
                    _check(driver.cuFuncSetAttribute(kernel, attribute, value))
        return self._kernels.setdefault(key, kernel)

    def _resident_clusters(self, shared_bytes: int) -> Iterator[int]:
        """Cards of one model differ in how their multiprocessors are grouped, so ask."""
        binary = disk.compiled(
            nvrtc.fingerprint(self._capability),
            f"KERNEL({MAX_THREADS}, 1) {UNLABELLED.symbol}() {{}}",
            lambda text: nvrtc.compile_source(text, self._capability),
        )
        kernel = self._load(binary, UNLABELLED.symbol, shared_bytes, _LARGEST_CLUSTER)
        for size in range(2, _LARGEST_CLUSTER + 1):
            config, attribute = driver.CUlaunchConfig(), driver.CUlaunchAttribute()
            attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            shape = attribute.value.clusterDim
            shape.x, shape.y, shape.z = size, 1, 1
            config.attrs, config.numAttrs = [attribute], 1
            config.gridDimX, config.blockDimX = size, MAX_THREADS
            config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
            config.sharedMemBytes = shared_bytes
            with self._current():
                status, count = driver.cuOccupancyMaxActiveClusters(kernel, config)
            if int(status) or not count:  # The device refuses clusters of this size.
                return
            yield int(count)

    def _property(self, name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_check(driver.cuDeviceGetAttribute(attribute, self._device)))

    @contextmanager
    def _current(self) -> Iterator[None]:
        _check(driver.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()


def fail(status: int) -> NoReturn:
    _, description = driver.cuGetErrorString(driver.CUresult(status))
    raise FusewrightError(f"CUDA error {status}: {(description or b'unknown').decode()}")


def _check(returned: tuple[Any, ...]) -> Any:
    if int(returned[0]):
        fail(int(returned[0]))
    return returned[-1]


@cache
def _entry_library() -> jit.Library:
    source = nvrtc.header("entry.ll")
    library = ctypes.CDLL("libcuda.so.1")
    imports = {
        name: jit.address_of(getattr(library, name)) for name in re.findall(r"@(cu\w+)", source)
    }
    return jit.support_library(source, ["entry"], imports)
