"""The steps of a plan as SVG, in layers from its inputs down."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape

from fusewright.debug.steps import StepReport
from fusewright.export.bundle import label_of
from fusewright.ir.graph import HOST
from fusewright.ir.scalar import Buffer, Load
from fusewright.runtime.instructions import LaunchKernel, Work
from fusewright.runtime.plan import Plan

_WIDTH, _HEIGHT, _COLUMN, _ROW, _MARGIN = 184, 34, 196, 54, 12
_LABEL_LENGTH = 26


@dataclass(frozen=True, eq=False)
class _Box:
    name: str
    caption: str
    kind: str
    number: int | None = None
    """Of the step that it links to."""


def kernel_colour(number: int) -> str:
    """Hues advance by the golden angle, so that consecutive kernels look different."""
    return f"hsl({(210 + 137.5 * (number - 1)) % 360:.0f} 70% 83%)"


def draw(plan: Plan, steps: Sequence[tuple[int, Work, StepReport]]) -> str:
    """Each step comes with its number. An edge leads from a buffer's last writer to a reader."""
    writers = {
        plan.fused.buffer_of(x): _Box(label_of(x), str(x.type).partition(" on ")[0], "input")
        for x in plan.graph.inputs
        if x.device != HOST
    }
    sources: dict[_Box, list[_Box]] = {box: [] for box in writers.values()}
    for number, step, report in steps:
        kind = "fused" if report.kind == "kernel" else "library"
        box = _Box(report.name, next(iter(report.modules), report.kind), kind, number)
        read, written = _buffers(step)
        sources[box] = list(dict.fromkeys(writers[x] for x in read if x in writers))
        writers |= dict.fromkeys(written, box)
    places = _places(sources)
    width = max((x for x, _ in places.values()), default=0) + _WIDTH + _MARGIN
    height = max((y for _, y in places.values()), default=0) + _HEIGHT + _MARGIN
    edges = (_edge(places[source], places[box]) for box in sources for source in sources[box])
    boxes = (_svg(box, *places[box]) for box in sources)
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    return f'<svg {size} aria-label="The graph">{"".join(edges)}{"".join(boxes)}</svg>'


def _buffers(step: Work) -> tuple[Sequence[Buffer], Sequence[Buffer]]:
    """Those that it reads, and those that it writes."""
    if not isinstance(step, LaunchKernel):
        return [x.buffer for x in step.operands], step.results
    kernel = step.runner.kernel
    actual = dict(zip(kernel.buffers, step.buffers, strict=True))
    read = [actual[x.buffer] for part in kernel.parts for x in part.find(Load)]
    return read, [actual[x.buffer] for part in kernel.parts for x in part.stores]


def _places(sources: Mapping[_Box, Sequence[_Box]]) -> dict[_Box, tuple[int, int]]:
    rows: dict[_Box, int] = {}
    for box, above in sources.items():
        rows[box] = 1 + max((rows[source] for source in above), default=-1)
    # Each box then sinks to just above its first reader, which keeps weights beside their use.
    ceilings: dict[_Box, int] = {}
    for box in reversed(list(sources)):
        rows[box] = ceilings.get(box, rows[box])
        for source in sources[box]:
            ceilings[source] = min(ceilings.get(source, rows[box]), rows[box] - 1)
    layers: dict[int, list[_Box]] = defaultdict(list)
    for box in sources:
        layers[rows[box]].append(box)
    columns: dict[_Box, int] = {}

    def pull(box: _Box) -> float:
        return min((columns[source] for source in sources[box]), default=float("inf"))

    for row in sorted(layers):
        columns |= {box: column for column, box in enumerate(sorted(layers[row], key=pull))}
    return {n: (_MARGIN + columns[n] * _COLUMN, _MARGIN + rows[n] * _ROW) for n in sources}


def _edge(start: tuple[int, int], end: tuple[int, int]) -> str:
    (x0, y0), (x1, y1) = (
        (start[0] + _WIDTH // 2, start[1] + _HEIGHT),
        (end[0] + _WIDTH // 2, end[1]),
    )
    if y1 - y0 < _ROW:
        return f'<path d="M{x0} {y0}C{x0} {y1},{x1} {y0},{x1} {y1}"/>'
    # A longer edge runs down the gap beside the column, so that it passes behind no box.
    gap, step = x0 + _COLUMN // 2, (_ROW - _HEIGHT) // 2
    top, bottom = y0 + step, y1 - step
    leaving = f"M{x0} {y0}Q{x0} {top},{gap - step} {top}Q{gap} {top},{gap} {top + step}"
    arriving = f"Q{gap} {bottom},{(gap + x1) // 2} {bottom}Q{x1} {bottom},{x1} {y1}"
    return f'<path d="{leaving}V{bottom - step}{arriving}"/>'


def _svg(box: _Box, x: int, y: int) -> str:
    fill = f' style="fill:{kernel_colour(box.number or 0)}"' if box.kind == "fused" else ""
    shape = (
        f'<g class="{box.kind}" transform="translate({x} {y})">'
        f"<title>{escape(box.name)}\n{escape(box.caption)}</title>"
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" rx="{4 if box.number else 16}"{fill}/>'
        f'<text x="{_WIDTH // 2}" y="14">{escape(_shortened(box.name))}</text>'
        f'<text class="where" x="{_WIDTH // 2}" y="27">{escape(_shortened(box.caption))}</text></g>'
    )
    return f'<a href="#step-{box.number}">{shape}</a>' if box.number else shape


def _shortened(text: str) -> str:
    """The end of a path tells it from others, and so does the start of a kernel's name."""
    if len(text) <= _LABEL_LENGTH:
        return text
    return f"…{text[1 - _LABEL_LENGTH :]}" if "." in text else f"{text[: _LABEL_LENGTH - 1]}…"
