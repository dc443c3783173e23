"""Runs `opinfo_check.py`, which needs a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


def assert_passes(device, *options):
    script = Path(__file__).with_name("opinfo_check.py")
    # These are the longest tests, so they would still be running when most cores have no work.
    jobs = max(len(os.sched_getaffinity(0)) // 4, 1)
    command = [sys.executable, script, "--device", device.type, "--jobs", str(jobs), *options]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("dtype", ["float32", pytest.param(None, marks=pytest.mark.slow)])
def test_a_seeded_slice(dtype, device):
    only = ["--dtypes", dtype] if dtype else []
    assert_passes(device, "--sample", "40", "--limit", "1", "--seed", "0", *only)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["--dynamic", "--whole"])
def test_a_wider_slice(how, device):
    assert_passes(device, "--sample", "100", "--limit", "1", "--seed", "1", how)


@pytest.mark.slow
@pytest.mark.parametrize("how", [[], ["--whole", "--dynamic", "--limit", "1"]])
def test_invalid_calls_are_refused(how, device):
    assert_passes(device, "--invalid", *how)
