"""Finds every width and stride, and refuses a network that cannot work, on tensors that hold no memory."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, get_origin

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy

from yolomods.errors import UserError, first_line, listed, unknown_name
from yolomods.networks.node_layers import MapShape, build_layer, run_layer, seeded
from yolomods.registry import LAYERS, named_parameters
from yolomods.spec import IMAGE, Node, NodeError

# Not square, so that a layer that takes only squares, or only one size, is found out.
PROBE_SIDES = (256, 384)
MAX_PARAMETERS = 10**9
MAX_TENSORS = 10_000
MAX_WIDTH = 16_384


class DryRun:
    """Takes nodes one by one, and collects their outputs' `shapes`."""

    def __init__(self) -> None:
        self.shapes = {IMAGE: MapShape(3, 1)}
        self._parameters = self._tensors = 0

    def add(self, node: Node, num_classes: int | None = None) -> None:
        """Try a node's layer, or with `num_classes` its head."""
        with blamed_on(node, self.shapes):
            for source in node.inputs:
                if source not in self.shapes:
                    raise unknown_name("input", source, self.shapes)
            counts = self._parameters, self._tensors
            try:
                outputs = self._try(node, num_classes, "meta")
            except Exception as error:
                if not isinstance(error, NotImplementedError) and "meta" not in str(error).lower():
                    raise
                # The layer needs real values, as `.item()` does. It is held to the same limits.
                self._parameters, self._tensors = counts
                outputs = self._try(node, num_classes, "cpu")
            self.shapes.update({name: _shape_of(output) for name, output in outputs.items()})

    def _try(self, node: Node, num_classes: int | None, device: str) -> Mapping[str, Any]:
        with seeded(0, node.name), torch.no_grad():
            with torch.device(device), self._limited():
                layer = build_layer(node, [self.shapes[source] for source in node.inputs], num_classes).eval()
            maps = probes(node, self.shapes, device)
            if num_classes is None:
                return run_layer(node, layer, maps)
            for method in ("loss", "decode"):
                if not hasattr(layer, method):
                    raise UserError(f"a head needs a method '{method}'. Subclass yolomods.heads.DetectHead.")
            layer([maps[source] for source in node.inputs])
            return {}

    @contextmanager
    def _limited(self) -> Iterator[None]:
        """Count parameters as they are made, so that even an endless constructor stops."""
        thread = threading.get_ident()

        def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
            if threading.get_ident() != thread or is_lazy(parameter):
                return
            self._parameters, self._tensors = self._parameters + parameter.numel(), self._tensors + 1
            if self._parameters > MAX_PARAMETERS or self._tensors > MAX_TENSORS:
                raise UserError(
                    f"the network would pass the limit of {MAX_PARAMETERS:,} parameters in {MAX_TENSORS:,} tensors."
                )

        with register_module_parameter_registration_hook(count):
            yield


def infer_shapes(nodes: Sequence[Node]) -> dict[str, MapShape]:
    """The width and stride of every output of these nodes, none of which is a head."""
    run = DryRun()
    for node in nodes:
        run.add(node)
    return run.shapes


def probes(node: Node, shapes: Mapping[str, MapShape], device: str) -> dict[str, Tensor]:
    """Blank inputs for a node."""
    return {
        source: torch.zeros(
            1, shapes[source].width, *(side // shapes[source].stride for side in PROBE_SIDES), device=device
        )
        for source in node.inputs
    }


@contextmanager
def blamed_on(node: Node, shapes: Mapping[str, MapShape]) -> Iterator[None]:
    """Name the node in whatever goes wrong. A layer is anyone's code, and can raise anything."""
    try:
        yield
    except Exception as error:
        raise NodeError(
            f"Cannot build node '{node.name}' ({node.layer}): {_cause(error, node, shapes)}", node.name
        ) from error


def _cause(error: Exception, node: Node, shapes: Mapping[str, MapShape]) -> str:
    cause = first_line(error).rstrip(".") + "."
    if wanted := _inputs_wanted(node):
        return f"it takes {wanted}, but reads {listed(node.inputs)}."
    if isinstance(error, UserError):
        return first_line(error)
    if isinstance(error, TypeError) and "required positional" in cause:
        return f"{cause} Give a value for it. A width is filled in for an argument called out_channels."
    inputs = {source: shapes[source] for source in node.inputs}
    listing = ", ".join(f"{name} ({shape.width} wide, stride {shape.stride})" for name, shape in inputs.items())
    if len({shape.stride for shape in inputs.values()}) > 1 and isinstance(error, RuntimeError):
        return f"its inputs' strides do not match: {listing}. {cause}"
    return f"{type(error).__name__}: {cause} It reads {listing}."


def _inputs_wanted(node: Node) -> str | None:
    """How many maps the layer is annotated to take, where that is not how many it is given."""
    parameters = named_parameters(LAYERS[node.layer]).values() if node.layer in LAYERS else ()
    widths = next((each.annotation for each in parameters), None)
    if len(node.inputs) > 1:
        return "one map" if widths is int else None
    return "several maps" if get_origin(widths) in (Sequence, tuple, list) else None


def _shape_of(output: Any) -> MapShape:
    if not isinstance(output, Tensor) or output.ndim != 4 or len(output) != 1:
        found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
        raise UserError(f"for one picture it must return (1, C, H, W) maps, not {found}.")
    _, width, rows, columns = output.shape
    stride = PROBE_SIDES[0] // max(rows, 1)
    if (rows * stride, columns * stride) != PROBE_SIDES:
        raise UserError(
            f"it makes a map of {rows} x {columns} from a picture of {PROBE_SIDES[0]} x {PROBE_SIDES[1]}. "
            "A map's stride must be a power of two from 1 to 128: check the stride, the kernel and the padding."
        )
    if not 1 <= width <= MAX_WIDTH:
        raise UserError(f"its output is {width:,} wide. The limits are 1 and {MAX_WIDTH:,}.")
    return MapShape(width, stride)
