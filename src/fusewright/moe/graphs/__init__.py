"""Routing and permutation as functions of ops. PyTorch and JAX both compile these."""
