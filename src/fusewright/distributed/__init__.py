"""Tensor parallelism for modules, on PyTorch's device meshes and DTensors."""

from fusewright.distributed.linear import TensorParallelLinear
from fusewright.distributed.plans import parallelize
from fusewright.distributed.styles import ExpertParallel, SharedOutput
from fusewright.runtime.collectives import record_collectives

__all__ = [
    "ExpertParallel",
    "SharedOutput",
    "TensorParallelLinear",
    "parallelize",
    "record_collectives",
]
