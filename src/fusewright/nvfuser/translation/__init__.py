"""From the record of a definition, and a call's inputs, to a graph."""

from fusewright.nvfuser.translation.driver import Translation, specialize, translate

__all__ = ["Translation", "specialize", "translate"]
