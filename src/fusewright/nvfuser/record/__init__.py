"""The append-only record of a definition, in nvFuser's own terms.

Printing, equality and schedules read it. `translation` turns it into a graph.
"""
