"""nvFuser's Python API: `nvfuser_direct`, with the older spellings of `nvfuser`."""

from fusewright.nvfuser import (
    benchmark_utils,
    idm,
    multidevice,
    nvf_cutlass,
    nvfuser_direct_version,
    ops,
    pytorch_utils,
    schedule,
)
from fusewright.nvfuser.aliases import install
from fusewright.nvfuser.cache import (
    FusionCache,
    LRUCache,
    LruFusionCache,
    disable_automatic_serialization,
    enable_automatic_serialization,
)
from fusewright.nvfuser.declarations import (
    compute_contiguity,
    compute_tensor_descriptor,
    define_scalar,
    define_tensor,
)
from fusewright.nvfuser.definition import FusionDefinition
from fusewright.nvfuser.enums import (
    CacheOp,
    CommunicatorBackend,
    DataType,
    IdMappingMode,
    LoadStoreOpType,
    MatmulBufferingLoopLevel,
    MatmulCircularBufferingStrategy,
    MatmulTileRasterizationOrder,
    MatmulTilingStrategy,
    MemoryType,
    MmaMacroArch,
    ParallelType,
    SchedulerType,
)
from fusewright.nvfuser.executor import FusionExecutorCache
from fusewright.nvfuser.manual import KernelExecutor
from fusewright.nvfuser.multidevice import Communicator, DeviceMesh, execute_with_dtensors
from fusewright.nvfuser.nvfuser_direct_version import __version__, version
from fusewright.nvfuser.printer import translate_fusion
from fusewright.nvfuser.profiler import (
    FusionProfile,
    KernelProfile,
    PythonProfiler,
    get_fusion_profile,
    reset_profiler,
)
from fusewright.nvfuser.record.domains import IterDomain, Merge, Split, TensorDomain
from fusewright.nvfuser.record.fusion import Fusion
from fusewright.nvfuser.record.guard import FusionGuard
from fusewright.nvfuser.record.statements import (
    BroadcastOp,
    Expr,
    ReshapeOp,
    Scalar,
    SqueezeOp,
    Statement,
    Val,
    Vector,
)
from fusewright.nvfuser.record.tensor_view import TensorView
from fusewright.nvfuser.schedule.parameters import (
    CircularBufferOptions,
    ClusterDims,
    CompileParams,
    GemmTile,
    HeuristicParams,
    LaunchParams,
    MatmulParams,
    MatMulTileOptions,
    MmaMacroEncode,
    PointwiseParams,
    ReductionParams,
    SupportedVectorization,
)
from fusewright.nvfuser.validation import get_val_tolerances, validate_with_auto_inferred_outputs

Tensor = TensorView

__all__ = [
    "BroadcastOp",
    "CacheOp",
    "CircularBufferOptions",
    "ClusterDims",
    "Communicator",
    "CommunicatorBackend",
    "CompileParams",
    "DataType",
    "DeviceMesh",
    "Expr",
    "Fusion",
    "FusionCache",
    "FusionDefinition",
    "FusionExecutorCache",
    "FusionGuard",
    "FusionProfile",
    "GemmTile",
    "HeuristicParams",
    "IdMappingMode",
    "IterDomain",
    "KernelExecutor",
    "KernelProfile",
    "LRUCache",
    "LaunchParams",
    "LoadStoreOpType",
    "LruFusionCache",
    "MatMulTileOptions",
    "MatmulBufferingLoopLevel",
    "MatmulCircularBufferingStrategy",
    "MatmulParams",
    "MatmulTileRasterizationOrder",
    "MatmulTilingStrategy",
    "MemoryType",
    "Merge",
    "MmaMacroArch",
    "MmaMacroEncode",
    "ParallelType",
    "PointwiseParams",
    "PythonProfiler",
    "ReductionParams",
    "ReshapeOp",
    "Scalar",
    "SchedulerType",
    "Split",
    "SqueezeOp",
    "Statement",
    "SupportedVectorization",
    "Tensor",
    "TensorDomain",
    "TensorView",
    "Val",
    "Vector",
    "__version__",
    "benchmark_utils",
    "compute_contiguity",
    "compute_tensor_descriptor",
    "define_scalar",
    "define_tensor",
    "disable_automatic_serialization",
    "enable_automatic_serialization",
    "execute_with_dtensors",
    "get_fusion_profile",
    "get_val_tolerances",
    "idm",
    "install",
    "multidevice",
    "nvf_cutlass",
    "nvfuser_direct_version",
    "ops",
    "pytorch_utils",
    "reset_profiler",
    "schedule",
    "translate_fusion",
    "validate_with_auto_inferred_outputs",
    "version",
]
