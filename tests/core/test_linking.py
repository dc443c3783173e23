"""Code reaches its constants by 32-bit offsets, so both must be mapped side by side."""

import subprocess
import sys

import pytest

SCATTERED = """
import ctypes, mmap
from fusewright.native import jit

SOURCE = '''define double @scaled(double %x) {
  %y = fmul double %x, 1.25
  ret double %y
}'''
libraries = [jit.support_library(SOURCE, ["scaled"], {})]

libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
def reserve(size):
    return libc.mmap(None, ctypes.c_size_t(size), 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)

# Leave the process nothing but single free pages, 4 GiB apart.
start = reserve(64 << 30)
while reserve(mmap.PAGESIZE) > start:
    pass
for gap in range(1, 16):
    libc.munmap(ctypes.c_void_p(start + (gap << 32)), mmap.PAGESIZE)

for _ in range(4):
    libraries.append(jit.support_library(SOURCE, ["scaled"], {}))
    print(ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(libraries[-1]["scaled"])(4.0))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="lays out the address space as Linux does")
def test_code_links_in_a_scattered_address_space():
    done = subprocess.run([sys.executable, "-c", SCATTERED], capture_output=True, text=True)
    assert done.stdout.split() == ["5.0"] * 4, done.stderr
