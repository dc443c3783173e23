"""A tensor fusion compiler for NVIDIA GPUs and CPUs."""
