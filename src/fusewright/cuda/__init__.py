"""The CUDA back end: schedulers, the C++ emitter, NVRTC and the launcher."""
