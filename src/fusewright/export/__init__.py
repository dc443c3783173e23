"""Programs on their way out: Python, DOT, StableHLO, and the saved format."""
