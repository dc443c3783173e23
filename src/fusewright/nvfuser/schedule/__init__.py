"""`fd.sched`: hand schedules, and nvFuser's schedulers by name."""

from fusewright.nvfuser.record.meshes import DeviceMesh
from fusewright.nvfuser.record.tensor_view import TensorView
from fusewright.nvfuser.schedule.legacy import (
    cache_after,
    cache_before,
    cache_fork,
    is_reduction,
    merge,
    parallelize,
    reduction_factor,
    reorder,
    rfactor,
    set_allocation_as_loop,
    set_memory_type,
    split,
    tensors,
    to_string,
    user_schedule_ir,
)
from fusewright.nvfuser.schedule.propagation import (
    bounded_transform_backward,
    inline_at,
    inline_most,
    parallelize_like,
    transform_like,
)
from fusewright.nvfuser.schedule.schedulers import (
    can_schedule,
    compute_heuristics,
    compute_matmul_heuristics,
    compute_pointwise_heuristics,
    compute_reduction_heuristics,
    find_compatible_schedulers,
    schedule,
)
from fusewright.nvfuser.unsupported import unsupported

warp_specialize = unsupported("warp_specialize")
_create_device_mesh = DeviceMesh
_set_device_mesh = TensorView.set_device_mesh

__all__ = [
    "bounded_transform_backward",
    "cache_after",
    "cache_before",
    "cache_fork",
    "can_schedule",
    "compute_heuristics",
    "compute_matmul_heuristics",
    "compute_pointwise_heuristics",
    "compute_reduction_heuristics",
    "find_compatible_schedulers",
    "inline_at",
    "inline_most",
    "is_reduction",
    "merge",
    "parallelize",
    "parallelize_like",
    "reduction_factor",
    "reorder",
    "rfactor",
    "schedule",
    "set_allocation_as_loop",
    "set_memory_type",
    "split",
    "tensors",
    "to_string",
    "transform_like",
    "user_schedule_ir",
    "warp_specialize",
]
