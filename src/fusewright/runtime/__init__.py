"""From a graph to a plan that runs: buffers, compiled kernels, guards and host code."""
