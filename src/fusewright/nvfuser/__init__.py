"""nvFuser's Python API: `nvfuser_direct`, and the older spellings of `nvfuser`."""

from fusewright.nvfuser.definition import FusionDefinition
from fusewright.nvfuser.enums import DataType

__all__ = ["DataType", "FusionDefinition"]
