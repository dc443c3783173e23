"""The ways to call the compiler from PyTorch code."""
