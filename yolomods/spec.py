"""A network as plain data: a list of named nodes, and the edits that mods are made of."""

import ast
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from yolomods.errors import UserError, unknown_name

IMAGE = "image"


@dataclass(frozen=True)
class Node:
    """One layer in a network.

    An input is `image`, an earlier node's name, or `name:i` for output i of a node that has several.
    An argument of the form `{"layer": name, **args}` is a registered layer to be built inside this one.
    """

    name: str
    layer: str
    inputs: tuple[str, ...]
    args: Mapping[str, Any] = field(default_factory=dict)


Graph = tuple[Node, ...]
"""Nodes in the order in which they run. The last is the head."""


def node(name: str, layer: str, *inputs: str, **args: Any) -> Node:
    return Node(name, layer, inputs, args)


def find(graph: Graph, name: str) -> Node:
    for candidate in graph:
        if candidate.name == name:
            return candidate
    raise unknown_name("node", name, (each.name for each in graph))


def edit(graph: Graph, name: str, **changes: Any) -> Graph:
    """Change some of one node's fields."""
    old = find(graph, name)
    return tuple(replace(old, **changes) if each is old else each for each in graph)


def set_args(graph: Graph, name: str, **args: Any) -> Graph:
    """Set some of one node's arguments, keeping the others."""
    return edit(graph, name, args={**find(graph, name).args, **args})


def splice(graph: Graph, name: str, *nodes: Node) -> Graph:
    """Put any number of nodes in one node's place."""
    position = graph.index(find(graph, name))
    return (*graph[:position], *nodes, *graph[position + 1 :])


def insert_after(graph: Graph, name: str, new_name: str, layer: str, **args: Any) -> Graph:
    """Add a layer after a node. All that read the node now read the layer."""
    rewired = tuple(
        replace(each, inputs=tuple(new_name if source == name else source for source in each.inputs)) for each in graph
    )
    return splice(rewired, name, find(graph, name), node(new_name, layer, name, **args))


def graph_to_data(graph: Graph) -> list[dict[str, Any]]:
    return [{**asdict(each), "inputs": list(each.inputs)} for each in graph]


def graph_from_data(data: Sequence[Mapping[str, Any]]) -> Graph:
    return tuple(Node(each["name"], each["layer"], tuple(each["inputs"]), dict(each["args"])) for each in data)


def parse_call(text: str) -> tuple[str, dict[str, Any]]:
    """Read `name` or `name(key=value, ...)` as data. Values are Python literals or bare words; nothing is run."""
    mistake = UserError(f"Cannot read '{text}'. Write name or name(key=value, ...), and separate several by spaces.")
    match = re.fullmatch(r"\s*([\w-]+)\s*(\(.*\))?\s*", text)
    if match is None:
        raise mistake
    try:
        call = ast.parse(f"call{match[2] or '()'}", mode="eval").body
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name) or call.args:
            raise mistake
        args = {str(keyword.arg): _literal(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError, TypeError):
        raise mistake from None
    if len(args) != len(call.keywords):
        raise mistake
    return match[1], args


def _literal(value: ast.expr) -> Any:
    if isinstance(value, ast.Name):
        return {"true": True, "false": False}.get(value.id, value.id)
    return ast.literal_eval(value)
