"""A graph in Graphviz's DOT language."""

from __future__ import annotations

from fusewright import ops
from fusewright.ir.graph import Graph, Node


def to_dot(graph: Graph) -> str:
    names = {node: f"n{number}" for number, node in enumerate(graph.nodes)}
    lines = ["digraph program {", '  node [shape=box, fontname="monospace"];']
    for node, name in names.items():
        shape = ", shape=ellipse" if isinstance(node.op, ops.Input | ops.Weight) else ""
        tooltip = _quoted(str(node.source or node.op.name))
        lines.append(f"  {name} [label={_quoted(*_label(node))}, tooltip={tooltip}{shape}];")
        for position, operand in enumerate(node.operands):
            order = f' [headlabel="{position}"]' if len(node.operands) > 1 else ""
            lines.append(f"  {names[operand.node]} -> {name}{order};")
    for position, value in enumerate(graph.outputs):
        lines.append(f'  out{position} [label="output {position}", shape=ellipse];')
        lines.append(f"  {names[value.node]} -> out{position};")
    for mutation in graph.mutations:
        edge = f"{names[mutation.value.node]} -> {names[mutation.target.node]}"
        lines.append(f'  {edge} [style=dashed, label="written into", constraint=false];')
    return "\n".join([*lines, "}\n"])


def _label(node: Node) -> list[str]:
    op = node.op
    lines = [op.label if isinstance(op, ops.Input | ops.Weight) else op.name]
    if isinstance(op, ops.Rules) and not isinstance(op, ops.TorchCall):
        lines += [f"{name} = {value}" for name, value in op.attributes.items() if name != "type"]
    return [*lines, *(str(result.type) for result in node.results)]


def _quoted(*lines: str) -> str:
    """Graphviz reads backslash sequences and HTML entities inside a string."""
    printable = ("".join(c if c.isprintable() else "?" for c in line) for line in lines)
    escaped = (x.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for x in printable)
    return '"' + "\\n".join(escaped) + '"'
