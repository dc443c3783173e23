"""The loop shape for products of many rows: a pipeline of tiles in persistent blocks."""
