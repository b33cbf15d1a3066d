"""Builds a graph's layers and runs them."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from yolomods.errors import UserError, first_line, unknown_name
from yolomods.heads import DetectHead, HeadOutput
from yolomods.heads.detect import HEADS
from yolomods.precision import autocasts_to_float16, no_autocast
from yolomods.registry import LAYERS
from yolomods.spec import IMAGE, Graph, Node

PROBE_SIZE = 128


class MapShape(NamedTuple):
    width: int
    stride: int


class Network(nn.Module):
    """The layers of a graph in `nodes`, by name, with each output's width and stride in `shapes`.

    Shapes are found by passing a small picture through each layer as it is built, so a layer declares nothing.
    It may set `min_input_size`, the smallest map that it takes, and `overflows_float16`.
    """

    def __init__(self, graph: Graph, num_classes: int, seed: int) -> None:
        super().__init__()
        self.graph, self.num_classes = graph, num_classes
        self.nodes = nn.ModuleDict()
        probes = {IMAGE: torch.zeros(1, 3, PROBE_SIZE, PROBE_SIZE)}
        min_sizes = []
        for node in graph:
            with _blamed_on(node), _seeded(seed, node.name):
                if node.name in self.nodes or node.name == IMAGE:
                    raise UserError("its name is taken.")
                for source in node.inputs:
                    if source not in probes:
                        raise unknown_name("input", source, probes)
                widths, strides = zip(*(_shape_of(probes[source]) for source in node.inputs), strict=True)
                args = {key: _resolve(value) for key, value in node.args.items()}
                layer: nn.Module
                if node is graph[-1]:
                    layer = HEADS.call(node.layer, (widths, strides, num_classes), args)
                else:
                    layer = LAYERS.call(node.layer, (_one_or_all(widths),), args)
                    with torch.no_grad():
                        probes.update(_run(node, layer.eval(), probes))
                self.nodes[node.name] = layer.train()
                min_sizes += [max(strides) * getattr(part, "min_input_size", 1) for part in layer.modules()]
        self.shapes = {name: _shape_of(probe) for name, probe in probes.items()}
        self.stride = max(shape.stride for shape in self.shapes.values())
        self.min_size = max(min_sizes)
        self._float32_nodes = self._readers_of_large_values()
        self._last_readers = {source: node.name for node in graph for source in node.inputs}

    @property
    def head(self) -> DetectHead:
        return cast(DetectHead, self.nodes[self.graph[-1].name])

    def check_size(self, *sides: int) -> None:
        """Refuse a picture size that the network cannot take."""
        for side in sides:
            if not hasattr(side, "__index__"):
                raise UserError(f"The size must be one whole number, the side of a square, not {side!r}.")
            if side % self.stride or side < self.min_size:
                nearest = max(round(side / self.stride) * self.stride, self.min_size)
                raise UserError(
                    f"This network cannot take a size of {side}: each side must be a multiple of {self.stride}, "
                    f"and at least {self.min_size}. The nearest is {nearest}."
                )

    def check_training_size(self, size: int) -> None:
        self.check_size(size)
        if size == self.stride:
            raise UserError(f"Training needs a size of {2 * size} or more: batch norm cannot learn from a single cell.")

    def forward(self, images: Tensor) -> HeadOutput:
        """Raw predictions for (B, 3, H, W) float RGB pictures in [0, 1]."""
        if images.ndim != 4 or images.shape[1] != 3 or not images.is_floating_point():
            raise UserError(
                f"Images must be floats in [0, 1] of shape (B, 3, H, W), not {images.dtype} of {tuple(images.shape)}."
            )
        self.check_size(*images.shape[2:])
        maps = {IMAGE: images}
        for node in self.graph[:-1]:
            if node.name in self._float32_nodes and autocasts_to_float16(images.device):
                with no_autocast(images.device):
                    widened = {source: maps[source].float() for source in node.inputs}
                    maps.update(_run(node, self.nodes[node.name], widened))
            else:
                maps.update(_run(node, self.nodes[node.name], maps))
            maps = {name: x for name, x in maps.items() if self._last_readers.get(name) != node.name}
        return self.head([maps[source] for source in self.graph[-1].inputs])

    def _readers_of_large_values(self) -> frozenset[str]:
        """The nodes between a layer that can overflow float16 and the next batch norm."""
        large: set[str] = set()
        readers = set()
        for node in self.graph:
            layer = self.nodes[node.name]
            if any(source.partition(":")[0] in large for source in node.inputs):
                readers.add(node.name)
                if not any(isinstance(part, _BatchNorm) for part in layer.modules()):
                    large.add(node.name)
            if getattr(layer, "overflows_float16", False):
                large.add(node.name)
        return frozenset(readers)


def _run(node: Node, layer: nn.Module, maps: Mapping[str, Tensor]) -> dict[str, Tensor]:
    output = layer(_one_or_all([maps[source] for source in node.inputs]))
    if isinstance(output, Tensor):
        return {node.name: output}
    return {f"{node.name}:{index}": each for index, each in enumerate(output)}


def _one_or_all(values: Sequence[Any]) -> Any:
    return values[0] if len(values) == 1 else values


def _shape_of(probe: Tensor) -> MapShape:
    return MapShape(probe.shape[1], PROBE_SIZE // probe.shape[3])


def _resolve(value: Any) -> Any:
    """Turn `{"layer": name, **args}` into something that builds that layer."""
    if not (isinstance(value, Mapping) and "layer" in value):
        return value
    return partial(LAYERS[value["layer"]], **{key: _resolve(each) for key, each in value.items() if key != "layer"})


@contextmanager
def _seeded(seed: int, name: str) -> Iterator[None]:
    """Random numbers that depend only on the seed and the name, leaving the global generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int.from_bytes(hashlib.sha256(f"{seed}/{name}".encode()).digest()[:7]))
        yield


@contextmanager
def _blamed_on(node: Node) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, RuntimeError) as error:
        raise UserError(f"Cannot build node '{node.name}' ({node.layer}): {first_line(error)}") from error
