"""A report as one HTML page that loads nothing and runs no script. All text is escaped."""

from __future__ import annotations

import linecache
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from html import escape
from importlib.resources import files

from fusewright import ops
from fusewright.debug import timing
from fusewright.debug.drawing import draw, kernel_colour
from fusewright.debug.steps import Run, StepReport, fallback_reason, slowest_first, sources_of
from fusewright.debug.text import counted, duration, step_cells
from fusewright.export.bundle import main_device
from fusewright.ir.graph import HOST, Node, Source
from fusewright.runtime.descriptions import KernelDescription
from fusewright.runtime.instructions import CallLibrary, LaunchKernel, Work
from fusewright.runtime.naming import Namer
from fusewright.runtime.plan import Plan

_NOTE = (
    "A step's limit is the longer of two times: that of its bytes at the device's copy rate, and "
    "that of its products at the rate of a large matrix product. A small step is bound by its "
    "launch, and one whose data stay in cache can pass 100%."
)


def render(runs: Sequence[Run], breaks: Sequence[tuple[str, Source | None]]) -> str:
    steps = [step for run in runs for step, _ in run.steps(timed=False)]
    numbers = {id(step): number for number, step in enumerate(steps, 1)}
    slowest = slowest_first(runs, timed=True)
    kernels = sum(isinstance(step, LaunchKernel) for step in steps)
    summary = (
        f"{counted(kernels, 'kernel')} and {counted(len(steps) - kernels, 'call')} into PyTorch "
        f"in {counted(len(runs), 'graph')}, with {counted(len(breaks), 'graph break')}. "
        f"The steps take {duration(sum(x.seconds or 0 for _, x in slowest))}."
    )
    sections = [_breaks(breaks), _slowest(slowest, numbers)]
    sections += (_section(run, f"Graph {number}", numbers) for number, run in enumerate(runs, 1))
    style = files(__package__).joinpath("page.css").read_text()
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    return (
        '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>fusewright report</title><style>{style}</style></head><body>"
        f"<header><h1>fusewright report</h1><p>{summary}</p></header>\n"
        + "\n".join(sections)
        + "</body></html>\n"
    )


def _breaks(breaks: Sequence[tuple[str, Source | None]]) -> str:
    rows = "".join(
        f"<tr><td>{escape(reason)}</td>{_quoted(at.file, at.line) if at else ''}</tr>"
        for reason, at in breaks
    )
    note = '<p class="note">Python runs at each of these places, and nothing fuses across them.</p>'
    section = f'<h2>Graph breaks</h2><section id="breaks">{note}<table>{rows}</table></section>'
    return section if rows else ""


def _slowest(steps: Sequence[tuple[Work, StepReport]], numbers: Mapping[int, int]) -> str:
    rows: list[str] = []
    for step, report in steps:
        cells = {heading: escape(cell) for heading, cell in step_cells(report).items()}
        cells["Step"] = f'<a href="#step-{numbers[id(step)]}">{cells["Step"]}</a>'
        cells["Share"] += f" {_meter(report.time_share)}"
        cells["Of its limit"] = f"{_meter(report.limit_share)} {cells['Of its limit']}"
        if not rows:
            rows.append("".join(f"<th>{heading}</th>" for heading in cells))
        rows.append("".join(f"<td>{cell}</td>" for cell in cells.values()))
    table = "".join(f"<tr>{row}</tr>" for row in rows)
    note = f'<p class="note">{_NOTE}</p>'
    return f'<h2>Slowest first</h2><section id="slowest">{note}<table>{table}</table></section>'


def _section(run: Run, title: str, numbers: Mapping[int, int]) -> str:
    plan, steps, namer = run.plan, run.steps(timed=True), Namer(run.plan.graph)
    kernels, cards = iter(plan.describe_sizes(run.sizes).kernels), []
    for step, report in steps:
        if isinstance(step, LaunchKernel):
            details = _kernel(next(kernels), plan, namer)
        else:
            details = _call(step)
        cards.append((report.seconds or 0, _card(numbers[id(step)], report, details)))
    device = main_device(plan.graph)
    drawing = draw(plan, [(numbers[id(step)], step, report) for step, report in steps])
    return (
        f"<h2>{title}: {duration(sum(run.seconds))} on {device}, which copies "
        f"{timing.copy_rate(device) / 1e9:,.1f} GB/s"
        + f". It ran {run.count} times" * (run.count > 1)
        + f'</h2><div class="plan"><div class="graph">{drawing}</div><div>'
        + "".join(card for _, card in sorted(cards, key=lambda pair: -pair[0]))
        + "</div></div>"
    )


def _card(number: int, step: StepReport, details: str) -> str:
    colour = f' style="background:{kernel_colour(number)}"' if step.kind == "kernel" else ""
    work = f"{step.bytes_moved:,} bytes" + f" and {step.flops:,} operations" * bool(step.flops)
    if step.limit:
        share = f"<b>{step.limit_share:.0%}</b> of the {step.limit} limit"
        work += f": {_meter(step.limit_share)} {share}"
    modules = f"<h4>Modules</h4><code>{escape(', '.join(step.modules))}</code>"
    return (
        f'<article id="step-{number}"><h3><span class="badge"{colour}>{step.kind.capitalize()} '
        f"{number}</span>{escape(step.name)}</h3><p><b>{duration(step.seconds or 0)}</b> for "
        f"{work}</p>{modules * bool(step.modules)}{details}</article>"
    )


def _kernel(kernel: KernelDescription, plan: Plan, namer: Namer) -> str:
    reasons = dict.fromkeys([*kernel.refusals, *_library_neighbours(plan, kernel)])
    refused = "".join(f"<li>{escape(reason)}</li>" for reason in reasons)
    return (
        f"<h4>Computes, in {counted(kernel.launches, 'launch', 'es')}</h4>"
        f"<code>{escape(', '.join(namer.calls(kernel.nodes)))}</code>"
        f"<h4>Source lines</h4>{_lines(sources_of(kernel.nodes))}"
        f"<h4>Not fused with</h4><ul>{refused or '<li>No neighbour was refused.</li>'}</ul>"
        f"<details><summary>Schedule</summary><pre>{escape(kernel.schedule)}</pre></details>"
        f"<details><summary>Code</summary><pre>{escape(kernel.source)}</pre></details>"
    )


def _call(call: CallLibrary) -> str:
    node = call.node
    operands = ", ".join(str(x.type).partition(" on ")[0] for x in node.operands)
    reason = fallback_reason(node)
    return (
        f"<h4>Runs in PyTorch{escape(f', because {reason}') if reason else ''}</h4>"
        f"<code>{escape(f'{node.op.name}({operands})')}</code>"
        f"<h4>Source lines</h4>{_lines(sources_of([node]))}"
    )


def _meter(share: float | None) -> str:
    return "" if share is None else f'<meter value="{min(share, 1):.3f}"></meter>'


def _library_neighbours(plan: Plan, kernel: KernelDescription) -> Iterator[str]:
    users, inside = plan.graph.users, set(kernel.nodes)
    before = _past_views(kernel.nodes, lambda node: [x.node for x in node.operands])
    after = _past_views(
        kernel.nodes, lambda node: [user for x in node.results for user in users.get(x, ())]
    )
    for node in dict.fromkeys(before + after):
        if (
            node not in inside
            and isinstance(node.op, ops.LibraryCall)
            and node.results[0].device != HOST
        ):
            yield f"{node.op.name}: {node.op.fallback_reason or 'it is a library call'}"


def _past_views(nodes: Sequence[Node], step: Callable[[Node], list[Node]]) -> list[Node]:
    """What `step` leads to from `nodes`, going on through views, which move no data."""
    found: dict[Node, None] = {}
    pending = list(nodes)
    for node in pending:
        new = [other for other in step(node) if other not in found]
        found |= dict.fromkeys(new)
        pending += [other for other in new if isinstance(other.op, ops.View)]
    return list(found)


def _lines(sources: Iterable[Source]) -> str:
    places = dict.fromkeys((x.file, x.line) for x in sources if x.line)
    rows = "".join(f"<tr>{_quoted(file, line)}</tr>" for file, line in places)
    return f"<table>{rows}</table>" if places else "<p>None are known.</p>"


def _quoted(file: str, line: int) -> str:
    """A saved program can name any file, and a page is made to be shared: only code is quoted."""
    is_code = file.endswith(".py") or file in linecache.cache
    code = linecache.getline(file, line).strip() if is_code else ""
    place = f"{escape(os.path.basename(file))}:{line}"
    return (
        f'<td class="place" title="{escape(file)}">{place}</td><td><code>{escape(code)}</code></td>'
    )
