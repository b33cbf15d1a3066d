"""Draws the diagrams in `networks.md` from the graphs themselves. Needs Graphviz's `dot`."""

import subprocess
from pathlib import Path

from yolomods import build_model
from yolomods.spec import Node

MODELS = ("yolov8n", "rss-yolov8n", "rss-lean-yolov8n", "potato-yolov8n")
PLAIN, CHANGED = "#eef1f5", "#ffd9a0"


def describe(node: Node) -> str:
    inner = [value["layer"] for value in node.args.values() if isinstance(value, dict)]
    return " + ".join([node.layer, *inner]) + (" (lean)" if node.args.get("style") == "lean" else "")


def dot_source(name: str) -> str:
    model = build_model(name, num_classes=1)
    base = {node.name: describe(node) for node in build_model("yolov8n", num_classes=1).graph}
    lines = [
        f'graph [label="{name}", labelloc=t, fontname="Helvetica-Bold", ranksep=0.16, nodesep=0.25]',
        'node [shape=box, style="filled,rounded", color="#8a94a0", fontname=Helvetica, fontsize=10, height=0.26]',
        'edge [color="#59636e", arrowsize=0.55]',
        "image [fillcolor=white]",
    ]
    for node in model.graph:
        shape = model.shapes.get(node.name)
        size = f", {shape.width} /{shape.stride}" if shape else ""
        colour = PLAIN if base.get(node.name) == describe(node) else CHANGED
        lines.append(f'{node.name} [label="{node.name}: {describe(node)}{size}", fillcolor="{colour}"]')
        lines += [f"{source} -> {node.name}" for source in node.inputs]
    return "digraph {\n" + "\n".join(lines) + "\n}"


if __name__ == "__main__":
    for name in MODELS:
        target = Path(__file__).parent / "diagrams" / f"{name}.svg"
        subprocess.run(["dot", "-Tsvg", "-o", target], input=dot_source(name), text=True, check=True)
