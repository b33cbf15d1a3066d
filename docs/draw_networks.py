"""Draws the diagrams in `networks.md` from the graphs themselves."""

from pathlib import Path

from yolomods import build_model
from yolomods.profiling.description import describe_nodes
from yolomods.profiling.diagram import draw_network

MODELS = ("yolov8n", "rss-yolov8n", "rss-lean-yolov8n", "potato-yolov8n")

if __name__ == "__main__":
    for name in MODELS:
        nodes = describe_nodes(build_model(name, num_classes=1))
        draw_network(Path(__file__).parent / "diagrams" / f"{name}.svg", nodes, name)
