"""nvFuser's CUTLASS kernels. Not implemented."""

from fusewright.nvfuser.unsupported import blackwell_only

grouped_mm = blackwell_only("nvf_cutlass.grouped_mm")
mxfp8_scaled_mm = blackwell_only("nvf_cutlass.mxfp8_scaled_mm")
nvfp4_scaled_grouped_mm = blackwell_only("nvf_cutlass.nvfp4_scaled_grouped_mm")
nvfp4_scaled_mm = blackwell_only("nvf_cutlass.nvfp4_scaled_mm")
nvfp4_scaled_mm_blockscale = blackwell_only("nvf_cutlass.nvfp4_scaled_mm_blockscale")
