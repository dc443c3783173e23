"""Writes attention in tiles, for a block with one producer and two consumers."""
