"""The way in from PyTorch: FX graphs of functional ATen ops become our graphs."""
