"""Applies a list of mods, and makes sure that each has its effect."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from yolomods.calls import format_call, parse_call
from yolomods.errors import UserError, first_line
from yolomods.networks.backbones import with_backbone, without_idle_adapter
from yolomods.networks.edits import insert_layer, replace_layer
from yolomods.networks.mods import INNER_ATTENTIONS, MODS, mods_in_order
from yolomods.networks.wiring import checked_graph
from yolomods.registry import LAYERS, named_parameters
from yolomods.spec import Graph, Node, NodeError, find, is_inner_layer, names

INSERTION = re.compile(r"(?P<layer>.+)@\s*(?P<node>[\w:-]+)\s*", re.DOTALL)
REPLACEMENT = re.compile(r"\s*(?P<node>[\w-]+)\s*=(?P<layer>.+)", re.DOTALL)
# A node's presence and its wiring. Unlike its layer and its arguments, these are never fought over.
PRESENCE, INPUTS = "node", "inputs"

log = logging.getLogger("yolomods")


class Composition:
    """A graph with mods applied, which remembers which mod set each node's layer and arguments.

    A backbone comes first, then the named mods by phase, then replacements and insertions in the order given.
    """

    def __init__(self, graph: Graph, mods: Sequence[str] = (), backbone: str | None = None) -> None:
        self.graph = graph
        self._setters: dict[tuple[str, str], str] = {}
        self._overridden_by: dict[str, str] = {}
        named = _named_mods(mods)
        if backbone is not None:
            self._apply(f"backbone={backbone}", partial(with_backbone, written=backbone))
        for name in filter(named.__contains__, mods_in_order()):
            self._apply(named[name], partial(_run_named_mod, written=named[name]))
        if backbone is not None:
            self._apply(f"backbone={backbone}", without_idle_adapter, may_idle=True)
        for written in filter(is_edit, mods):
            self._apply(written, partial(_run_edit, written=written, base=graph), may_override=True)
        for mod, rival in self._overridden_by.items():
            if mod not in self._setters.values():
                raise UserError(f"The mod '{mod}' has no effect, because '{rival}' takes its place. Choose one.")

    @contextmanager
    def blaming_mods(self, current: str | None = None) -> Iterator[None]:
        """Add to a mistake in a node the mods that made that node what it is."""
        try:
            yield
        except UserError as error:
            name = error.node if isinstance(error, NodeError) else None
            setters = {field: mod for (node, field), mod in self._setters.items() if node == name and mod != current}
            mods = " and ".join(dict.fromkeys(f"'{mod}'" for field, mod in setters.items() if field != INPUTS))
            message = str(error)
            if mods and name not in names(self.graph) and PRESENCE in setters:
                message = f"it needs the node '{name}', which {mods} removes."
            elif mods:
                message += f" That node is set by {mods}."
            raise UserError(f"Cannot apply '{current}': {message}" if current else message) from error.__cause__

    def _apply(
        self, mod: str, change: Callable[[Graph], Graph], *, may_override: bool = False, may_idle: bool = False
    ) -> None:
        with self.blaming_mods(mod):
            graph = change(self.graph)
        changed = _differences(self.graph, graph)
        if not changed and not may_idle:
            raise UserError(f"The mod '{mod}' changes nothing in this network.")
        for node, field in changed:
            if (rival := self._setters.get((node, field), mod)) != mod and field != INPUTS:
                if not may_override and field != PRESENCE:
                    raise UserError(f"The mods '{rival}' and '{mod}' both set the {field} of {node}. Choose one.")
                self._overridden_by[rival] = mod
                if field == "layer":
                    self._drop_settings(node, mod, only=rival)
            if not may_override:
                self._require_place(find(graph, node) if field != PRESENCE else None, field, mod)
            if field == PRESENCE:
                self._drop_settings(node, mod)
            if field != INPUTS or not may_override:
                self._setters[node, field] = mod
        self.graph = graph

    def _require_place(self, node: Node | None, argument: str, mod: str) -> None:
        """Refuse a layer inside a node whose own layer another mod has chosen, and which has no place for it."""
        if node is None or not is_inner_layer(node.args.get(argument)):
            return
        rival = self._setters.get((node.name, "layer"), mod)
        if rival != mod and node.layer in LAYERS and argument not in named_parameters(LAYERS[node.layer]):
            raise UserError(
                f"The mods '{rival}' and '{mod}' both want {node.name}, "
                f"and '{node.layer}' has no place for the {argument} '{node.args[argument]['layer']}'. Choose one."
            )

    def _drop_settings(self, node: str, mod: str, only: str | None = None) -> None:
        """Forget what all mods, or `only` one, did to a node that `mod` has taken over."""
        for key, setter in list(self._setters.items()):
            if key[0] == node and only in (None, setter):
                self._overridden_by[self._setters.pop(key)] = mod


def apply_mods(graph: Graph, mods: Sequence[str]) -> Graph:
    """The graph with mods, written as for `build_model`. A mod of your own can be made of others with this."""
    composition = Composition(graph, mods)
    with composition.blaming_mods():
        return checked_graph(composition.graph)


def is_edit(written: str) -> bool:
    return bool(INSERTION.fullmatch(written) or REPLACEMENT.fullmatch(written))


def extend_mods(own: Sequence[str], added: Sequence[str]) -> list[str]:
    """A preset's mods and further ones. These may change a mod's arguments, or the attention inside the neck."""
    mods, taken = list(own), _named_mods(own)
    for name, written in _named_mods(added).items():
        rivals = INNER_ATTENTIONS if name in INNER_ATTENTIONS else [name]
        if (old := next((taken.pop(rival) for rival in rivals if rival in taken), None)) is not None:
            old_name, old_args = parse_call(old)
            new = format_call(name, {**(old_args if old_name == name else {}), **parse_call(written)[1]})
            if parse_call(new) == (old_name, old_args):
                raise UserError(f"The mod '{name}' is there twice: the model has '{old}' already.")
            log.info("'%s' takes the place of the model's '%s'.", new, old)
            mods[mods.index(old)] = new
        else:
            mods.append(written)
    return [*mods, *filter(is_edit, added)]


def _named_mods(mods: Sequence[str]) -> dict[str, str]:
    named: dict[str, str] = {}
    for written in mods:
        if not isinstance(written, str):
            raise UserError(f"A mod is given as text, such as 'cbam@c4', not as {written!r}. Register it by a name.")
        if is_edit(written):
            continue
        name, args = parse_call(written)
        if name not in MODS and name in LAYERS:
            raise UserError(f"'{name}' is a layer, so say where it goes: {name}@NODE, or NODE={name}.")
        MODS.check_options(name, 1, args)
        if name in named:
            raise UserError(f"The mod '{name}' is there twice.")
        named[name] = written
    return named


def _run_named_mod(graph: Graph, written: str) -> Graph:
    name, args = parse_call(written)
    try:
        changed = MODS.call(name, (graph,), args)
    except (TypeError, KeyError) as error:
        raise UserError(f"{type(error).__name__}: {first_line(error)}") from error
    if not (isinstance(changed, tuple | list) and all(isinstance(each, Node) for each in changed)):
        raise UserError(f"a mod must return the graph's nodes, not {type(changed).__name__}.")
    return tuple(changed)


def _run_edit(graph: Graph, written: str, base: Graph) -> Graph:
    if match := REPLACEMENT.fullmatch(written):
        return replace_layer(graph, match["node"], *parse_call(match["layer"]), base)
    match = INSERTION.fullmatch(written)
    assert match is not None
    return insert_layer(graph, *parse_call(match["layer"]), after=match["node"])


def _differences(before: Graph, after: Graph) -> list[tuple[str, str]]:
    """Each (node, field) that differs."""
    old, new = ({each.name: _fields(each) for each in graph} for graph in (before, after))
    changed = []
    for name in old | new:
        if name not in old or name not in new:
            changed.append((name, PRESENCE))
        else:
            changed += [
                (name, key) for key in old[name] | new[name] if old[name].get(key, ...) != new[name].get(key, ...)
            ]
    return changed


def _fields(node: Node) -> dict[str, Any]:
    return {"layer": node.layer, INPUTS: node.inputs, **node.args}
