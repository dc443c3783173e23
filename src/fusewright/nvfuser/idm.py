"""nvFuser's model of which axes are the same. Not implemented."""

from fusewright.nvfuser.unsupported import unsupported

IdModel = unsupported("idm.IdModel")
