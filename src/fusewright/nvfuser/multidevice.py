"""Device meshes. Not implemented; Thunder imports these names even for one device."""

from fusewright.nvfuser.unsupported import unsupported

Communicator = unsupported("multidevice.Communicator")
DeviceMesh = unsupported("multidevice.DeviceMesh")
MultiDeviceExecutor = unsupported("multidevice.MultiDeviceExecutor")
MultiDeviceExecutorParams = unsupported("multidevice.MultiDeviceExecutorParams")
execute_with_dtensors = unsupported("execute_with_dtensors")
shard_tensor = unsupported("multidevice.shard_tensor")
