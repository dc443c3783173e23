"""`fd.sched`."""
