"""The editable parameters of nvFuser's schedulers. `heuristics` says which of them have effect."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from fusewright.nvfuser.enums import DataType, ParallelType, SchedulerType
from fusewright.nvfuser.unsupported import matmul_scheduling


@dataclass
class LaunchParams:
    """-1 leaves a dimension open."""

    gdimx: int = -1
    gdimy: int = -1
    gdimz: int = -1
    bdimx: int = -1
    bdimy: int = -1
    bdimz: int = -1


@dataclass
class CompileParams:
    index_type: DataType | None = None
    maxrregcount: int = 255
    enable_magic_zero: bool = True
    enable_ptxas_verbose: bool = False
    device: Any = None
    include_paths: list[str] = field(default_factory=list)


@dataclass
class HeuristicParams:
    scheduler_type: SchedulerType = SchedulerType.none
    lparams: LaunchParams = field(default_factory=LaunchParams)
    cparams: CompileParams = field(default_factory=CompileParams)
    computed: HeuristicParams | None = field(default=None, repr=False, compare=False)
    """A copy of what `compute_heuristics` gave, which shows what has been edited since."""


@dataclass
class PointwiseParams(HeuristicParams):
    scheduler_type: SchedulerType = SchedulerType.pointwise
    vectorization_factor: int = 1
    unroll_factor_inner: int = 1
    unroll_factor_outer: int = 1
    break_point: int = 0
    split_block: bool = False
    split_grid_y_dim: bool = False
    flip_grid_binding: bool = False


@dataclass
class ReductionParams(HeuristicParams):
    scheduler_type: SchedulerType = SchedulerType.reduction
    fastest_dim: bool = False
    persistent_kernel: bool = False
    project_persistent_buffers: bool = False
    schedule_3D: bool = False
    flip_grid: bool = False
    cross_block_inner_reduction: bool = False
    cross_grid_inner_reduction: bool = False
    unroll_factor_inner_reduction: int = 1
    unroll_factor_top_of_vectorization: int = 1
    vectorize_inner_reduction: bool = False
    split_grid_dim_inner_reduction: bool = False
    pad_inner_reduction_to_warp: bool = False
    batches_per_block_inner_reduction: int = 1
    block_dim_inner_reduction: ParallelType = ParallelType.serial
    grid_dim_inner_reduction: ParallelType = ParallelType.serial
    multiple_reds_per_blk: bool = False
    unroll_factor_iter_dom: int = 1
    vectorize_iter_dom: bool = False
    split_grid_dim_iter_dom_inner: bool = False
    split_grid_dim_iter_dom_outer: bool = False
    block_dim_iter_dom: ParallelType = ParallelType.serial
    grid_dim_iter_dom: ParallelType = ParallelType.serial
    cross_block_outer_reduction: bool = False
    cross_grid_outer_reduction: bool = False
    split_grid_dim_outer_reduction: bool = False
    batches_per_block_outer_reduction: int = 1
    unroll_factor_outer_reduction: int = 1
    block_dim_outer_reduction: ParallelType = ParallelType.serial
    grid_dim_outer_reduction: ParallelType = ParallelType.serial
    compute_persistent_buffer_with_first_consumer: bool = False
    static_bdimx: bool = False
    static_bdimy: bool = False
    combined_inner_outer: bool = False
    tidx_for_outer_reduction: bool = False
    pad_outer_reduction_to_warp: bool = False
    combined_split_grid_inner_dim: bool = False
    vectorization_factor_outer: int = 1
    vectorization_factor_tmp_gmem_write: int = 1
    block_dim_inner_reduction_extra: ParallelType = ParallelType.serial


MatmulParams = matmul_scheduling("MatmulParams")
MatMulTileOptions = matmul_scheduling("MatMulTileOptions")
GemmTile = matmul_scheduling("GemmTile")
CircularBufferOptions = matmul_scheduling("CircularBufferOptions")
SupportedVectorization = matmul_scheduling("SupportedVectorization")
ClusterDims = matmul_scheduling("ClusterDims")
MmaMacroEncode = matmul_scheduling("MmaMacroEncode")
