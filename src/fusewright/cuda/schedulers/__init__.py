"""Schedulers for GPUs, chosen by a part's structure, its size class and the device.

All of them aim at the same thing: enough 16-byte reads in flight to keep memory busy, which on
an H100 is some 64 KiB for each multiprocessor.
"""

from __future__ import annotations

from fusewright.cuda.device import Device
from fusewright.cuda.schedulers.columns import schedule_columns
from fusewright.cuda.schedulers.pointwise import schedule_pointwise
from fusewright.cuda.schedulers.products import schedule_product
from fusewright.cuda.schedulers.ragged import schedule_ragged
from fusewright.cuda.schedulers.rows import schedule_rows
from fusewright.cuda.schedulers.rows_and_columns import schedule_rows_and_columns
from fusewright.cuda.schedulers.scans import schedule_scan
from fusewright.cuda.schedulers.short_rows import schedule_short_rows
from fusewright.cuda.schedulers.stencils import schedule_stencil
from fusewright.cuda.schedulers.tiled_products import schedule_tiled_product
from fusewright.cuda.schedulers.transpose import schedule_transpose
from fusewright.ir.scalar import Scan
from fusewright.schedule.builder import ScheduleBuilder
from fusewright.schedule.nest import swept_axes


def choose_steps(schedule: ScheduleBuilder, device: Device) -> None:
    """A scheduler that returns False has declined, and has taken no step."""
    schedule.narrow()
    schedule.shorten_functions()
    part, swept = schedule.part, swept_axes(schedule.part)
    if schedule_tiled_product(schedule, device):
        return
    if schedule_product(schedule, device) or schedule_ragged(schedule):
        return
    if not part.reductions:
        if not (schedule_stencil(schedule, device) or schedule_transpose(schedule, device)):
            schedule_pointwise(schedule, device)
    elif part.find(Scan):
        schedule_scan(schedule, device)
    elif schedule_short_rows(schedule, device):
        return
    elif any(reduction.over != swept for reduction in part.reductions):
        schedule_rows_and_columns(schedule, device)
    elif part.axes[-1] in swept:
        schedule_rows(schedule, device)
    else:
        schedule_columns(schedule, device)
