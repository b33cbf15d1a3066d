"""A network as plain data: a list of named nodes, and the edits that mods are made of."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypeGuard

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


class NodeError(UserError):
    """A mistake that lies in one node, or in a name that is no node's."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.node = name


def node(name: str, layer: str, /, *inputs: str, **args: Any) -> Node:
    return Node(name, layer, inputs, args)


def find(graph: Graph, name: str) -> Node:
    for candidate in graph:
        if candidate.name == name:
            return candidate
    raise NodeError(str(unknown_name("node", name, names(graph))), name)


def names(graph: Graph) -> list[str]:
    return [each.name for each in graph]


def producer(source: str) -> str:
    """The node that an input such as `c3` or `backbone:1` comes from."""
    return source.partition(":")[0]


def is_inner_layer(value: Any) -> TypeGuard[Mapping[str, Any]]:
    return isinstance(value, Mapping) and "layer" in value


def inner_layers(args: Mapping[str, Any]) -> Iterator[str]:
    """The names of the layers that these arguments build inside a node, at any depth."""
    for value in filter(is_inner_layer, args.values()):
        yield value["layer"]
        yield from inner_layers(value)


def edit(graph: Graph, name: str, **changes: Any) -> Graph:
    """Change some of one node's fields."""
    old = find(graph, name)
    return tuple(replace(old, **changes) if each is old else each for each in graph)


def set_args(graph: Graph, name: str, /, **args: Any) -> Graph:
    """Set some of one node's arguments, keeping the others."""
    return edit(graph, name, args={**find(graph, name).args, **args})


def splice(graph: Graph, name: str, *nodes: Node) -> Graph:
    """Put any number of nodes in one node's place."""
    position = graph.index(find(graph, name))
    return (*graph[:position], *nodes, *graph[position + 1 :])


def rewire(graph: Graph, sources: Mapping[str, str], only: Collection[str] | None = None) -> Graph:
    """Make all nodes, or `only` some, read each value of `sources` in place of its key."""
    return tuple(
        replace(each, inputs=tuple(sources.get(source, source) for source in each.inputs))
        if only is None or each.name in only
        else each
        for each in graph
    )


def rename(graph: Graph, new_names: Mapping[str, str]) -> Graph:
    return tuple(replace(each, name=new_names.get(each.name, each.name)) for each in rewire(graph, new_names))


def insert_after(graph: Graph, name: str, new_name: str, layer: str, /, **args: Any) -> Graph:
    """Add a layer after a node. All that read the node now read the layer."""
    rewired, position = rewire(graph, {name: new_name}), 0
    if name != IMAGE:
        position = graph.index(find(graph, producer(name))) + 1
    return (*rewired[:position], Node(new_name, layer, (name,), args), *rewired[position:])


def graph_to_data(graph: Graph) -> list[dict[str, Any]]:
    return [{**asdict(each), "inputs": list(each.inputs)} for each in graph]


def graph_from_data(data: Sequence[Mapping[str, Any]]) -> Graph:
    return tuple(Node(each["name"], each["layer"], tuple(each["inputs"]), dict(each["args"])) for each in data)
