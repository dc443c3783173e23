"""The `_enable_options` and `_disable_options` of `execute`.

They tune nvFuser's own compiler, so here they are checked by name and change no kernel.
"""

from __future__ import annotations

from collections.abc import Collection

from fusewright.errors import InputError, ScheduleError
from fusewright.nvfuser.enums import DataType
from fusewright.nvfuser.record.fusion import Fusion
from fusewright.nvfuser.record.statements import Expr

_ENABLE = """
    cutlass_scheduler fast_math fuse_matmul fuse_multiple_matmuls host_ir_jit host_ir_lowering
    id_model_extra_validation insert_resharding_after io_to_lower_precision kernel_db kernel_debug
    kernel_lineinfo kernel_profile memory_promotion multicast_protocol p2p_protocol p2p_transport
    reuse_zeroed_memory static_fusion_count tma_inner_persistent tma_pointwise tma_reduction
    wait_debugger warn_register_spill ws_normalization
"""
_DISABLE = """
    compile_to_sass contig_indexing expr_simplify fallback fma greedy_scheduler
    grouped_grid_welford_outer_opt index_hoist infer_contiguity kernel_reuse magic_zero
    matmul_expr_eval multidevice nvrtc_caching nvtx parallel_compile predicate_elimination
    python_inline_definitions resize_scheduler reuse_mismatched_type_registers var_name_remapping
    welford_vectorization
"""
_KNOWN = {"enable": frozenset(_ENABLE.split()), "disable": frozenset(_DISABLE.split())}


def check_options(fusion: Fusion, enable: Collection[str], disable: Collection[str]) -> None:
    for kind, names in (("enable", enable), ("disable", disable)):
        for name in names:
            if name not in _KNOWN[kind]:
                known = ", ".join(sorted(_KNOWN[kind]))
                raise InputError(f"Unrecognized {kind}_option: {name}", hint=f"use one of {known}")
    if "matmul_expr_eval" not in disable:
        return
    for step in fusion.steps():
        if isinstance(step, Expr) and step.name in ("matmul", "linear"):
            data_type = step.arguments[0].data_type
            if data_type not in (DataType.Half, DataType.BFloat16):
                raise ScheduleError(
                    f"Can not find a scheduler to schedule fusion segment: a {step.name} of "
                    f"{data_type} needs matmul_expr_eval, which is disabled",
                    at=step.source,
                )
