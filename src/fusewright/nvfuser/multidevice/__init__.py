"""nvFuser's `multidevice`: sharded fusions, with one process for each device."""

from fusewright.nvfuser.multidevice.dtensors import execute_with_dtensors
from fusewright.nvfuser.multidevice.processes import (
    Communicator,
    MultiDeviceExecutor,
    MultiDeviceExecutorParams,
    shard_tensor,
)
from fusewright.nvfuser.multidevice.results import DistributedTensor, Sharding
from fusewright.nvfuser.record.meshes import DeviceMesh

__all__ = [
    "Communicator",
    "DeviceMesh",
    "DistributedTensor",
    "MultiDeviceExecutor",
    "MultiDeviceExecutorParams",
    "Sharding",
    "execute_with_dtensors",
    "shard_tensor",
]
