"""Makes the tables and charts of docs/performance.md from the files in benchmarks/results."""
