"""Benchmarks that check each result before they time it. Run `python -m benchmarks.<name> -h`."""
