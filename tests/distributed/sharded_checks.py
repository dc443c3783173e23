"""What the tests of sharded fusions share."""

import torch
import torch.distributed as dist
from torch.distributed import device_mesh

from benchmarks.accuracy import assert_accurate, float64_reference
from fusewright.distributed import record_collectives
from fusewright.nvfuser import DeviceMesh, FusionDefinition, ParallelType
from fusewright.nvfuser.pytorch_utils import torch_dtype_to_nvfuser_dtype

X, Y = ParallelType.mesh_x, ParallelType.mesh_y


def everyone():
    return DeviceMesh(range(dist.get_world_size()))


def line(device="cpu"):
    """PyTorch's mesh of every rank."""
    return device_mesh.DeviceMesh.from_group(dist.group.WORLD, device)


def place(tensor, mesh, dim=None, parallel_type=X):
    """Replicated, or in blocks along `dim`."""
    tensor.set_device_mesh(mesh)
    if dim is not None:
        tensor.outer_split(dim, mesh.shape[-1 if parallel_type is X else -2])
        tensor.axis(dim).parallelize(parallel_type)
    return tensor


def dynamic(fd, like):
    dtype = torch_dtype_to_nvfuser_dtype(like.dtype)
    return fd.define_tensor([-1] * like.ndim, contiguity=True, dtype=dtype)


def block(x, dim):
    return x if dim is None else x.chunk(dist.get_world_size(), dim)[dist.get_rank()]


def issuing(expected, run):
    with record_collectives() as issued:
        result = run()
    assert [collective.op for collective in issued] == expected, issued
    return result


def check_sharded(define, function, inputs, dims, out_dims, collectives):
    """`define` on inputs in blocks along `dims` gives blocks of `function` along `out_dims`."""
    with FusionDefinition() as fd:
        given = [place(dynamic(fd, x), everyone(), d) for x, d in zip(inputs, dims, strict=True)]
        for output in _listed(define(fd, *given)):
            fd.add_output(output)
    shards = [block(x, dim).contiguous() for x, dim in zip(inputs, dims, strict=True)]
    outputs = issuing(collectives, lambda: fd.execute(shards))
    assert [held.axis_sharded_on(X) for held in fd.fec.get_output_shardings()] == [
        -1 if dim is None else dim for dim in out_dims
    ]
    wholes = [_gathered(x, dim) for x, dim in zip(outputs, out_dims, strict=True)]
    eager, exact = function(*inputs), float64_reference(function, inputs)
    assert_accurate(wholes, _listed(eager), _listed(exact))
    return fd


def _gathered(x, dim):
    """The bound on errors is one for the whole tensor."""
    if dim is None:
        return x
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, x.cpu())
    return torch.cat(parts, dim).to(x.device)


def _listed(results):
    return list(results) if isinstance(results, list | tuple) else [results]
