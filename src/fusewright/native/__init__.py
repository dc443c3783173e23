"""Machine code in this process: the disk cache, loading, and calling it at little cost."""
