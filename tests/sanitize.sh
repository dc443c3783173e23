#!/usr/bin/env bash
# Runs the GPU tests of generated products under NVIDIA's memcheck and racecheck, side by side.
set -euo pipefail
cd "$(dirname "$0")/.."

# Without PyTorch's caching allocator, each tensor has bounds of its own.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1

# The bindings ask the driver for functions that it may lack, which is no error of ours.
check() {
    compute-sanitizer --tool "$1" --error-exitcode 1 --report-api-errors no \
        --kernel-name kns=fusewright \
        "${PYTHON:-python}" -m pytest -q -m gpu -p no:cacheprovider -n "${JOBS:-4}" \
        "${@:2}" -k "not random_sizes" tests/core/test_{products,tiled_products,tiled_experts}.py
}

check memcheck &
memcheck=$!
PYTHONPATH=tests${PYTHONPATH:+:$PYTHONPATH} check racecheck -p without_cublas
wait "$memcheck"
