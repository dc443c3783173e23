"""The CPU back end: LLVM IR with explicit vectors, run on PyTorch's own threads."""
