"""The papers' changes, each a pure function from one graph to another."""

from collections.abc import Sequence
from typing import Any

from yolomods.errors import UserError
from yolomods.registry import Registry
from yolomods.spec import Graph, edit, find, insert_after, node, parse_call, set_args, splice

BACKBONE_BLOCKS = ("c2", "c3", "c4", "c5")
OUTPUT_BLOCKS = ("p3", "p4", "p5")
RIVALS = {
    "the backbone's blocks": ("rcs-osa", "sac"),
    "the attention inside p3, p4 and p5": ("se", "dat", "cbam", "eca"),
}

# Mods apply in the order in which they stand here: wiring, then blocks, then attention.
MODS: Registry[Graph] = Registry("mod")


@MODS.register("tfe")
def tfe(graph: Graph, style: str = "full") -> Graph:
    """Top-down fusion reads three levels. The bottom-up path then reads the narrowed coarse maps, as in ASF-YOLO."""
    for block, fine, level, coarse, rising in (("td4", "c3", "c4", "sppf", "p5"), ("p3", "c2", "c3", "td4", "p4")):
        width = find(graph, level).args["out_channels"]
        from_coarse, from_fine = f"{block}_coarse", f"{block}_fine"
        graph = splice(
            graph,
            f"{block}_up",
            node(from_coarse, "conv", coarse, out_channels=width),
            node(from_fine, "conv", fine, out_channels=width),
        )
        graph = edit(graph, f"{block}_fuse", layer="tfe", inputs=(from_fine, level, from_coarse), args={"style": style})
        graph = edit(graph, f"{rising}_fuse", inputs=(f"{rising}_down", from_coarse))
    return graph


@MODS.register("ssff")
def ssff(graph: Graph, style: str = "full") -> Graph:
    """The backbone's three levels, fused, join p3 through CPAM on its way to the head."""
    head = find(graph, "head")
    finest, *coarser = head.inputs
    fusion = (node("ssff", "ssff", "c3", "c4", "c5", style=style), node("cpam", "cpam", finest, "ssff"))
    return edit(splice(graph, "head", *fusion, head), "head", inputs=("cpam", *coarser))


@MODS.register("sdi")
def sdi(graph: Graph, style: str = "full") -> Graph:
    """Bottom-up fusion multiplies instead of concatenating."""
    for name in ("p4_fuse", "p5_fuse"):
        graph = edit(graph, name, layer="sdi", args={"style": style})
    return graph


@MODS.register("rcs-osa")
def rcs_osa(graph: Graph) -> Graph:
    return _swap_blocks(graph, BACKBONE_BLOCKS, "rcs-osa")


@MODS.register("dynamic-conv")
def dynamic_conv(graph: Graph, kernels: int = 4) -> Graph:
    for name in ("down2", "down3", "down4", "down5"):
        graph = set_args(edit(graph, name, layer="dynamic-conv"), name, kernels=kernels)
    return graph


@MODS.register("sac")
def sac(graph: Graph) -> Graph:
    for name in BACKBONE_BLOCKS:
        graph = set_args(graph, name, conv={"layer": "sac"})
    return graph


@MODS.register("slim-neck")
def slim_neck(graph: Graph) -> Graph:
    return _swap_blocks(graph, ("td4", *OUTPUT_BLOCKS), "vov-gscsp")


@MODS.register("gsconv")
def gsconv(graph: Graph) -> Graph:
    for name in ("p4_down", "p5_down"):
        graph = edit(graph, name, layer="gsconv")
    return graph


@MODS.register("se")
def se(graph: Graph, branches: int = 4) -> Graph:
    return _attend(graph, "se", branches=branches)


@MODS.register("dat")
def dat(graph: Graph) -> Graph:
    # Every level gets the same number of keys: 10 x 10 at 640.
    for name, (kernel_size, stride) in zip(OUTPUT_BLOCKS, ((9, 8), (7, 4), (5, 2)), strict=True):
        graph = set_args(graph, name, attention={"layer": "dat", "kernel_size": kernel_size, "stride": stride})
    return graph


@MODS.register("cbam")
def cbam(graph: Graph) -> Graph:
    return _attend(graph, "cbam")


@MODS.register("eca")
def eca(graph: Graph) -> Graph:
    return _attend(graph, "eca")


@MODS.register("ema")
def ema(graph: Graph, groups: int = 16) -> Graph:
    for name in OUTPUT_BLOCKS:
        graph = insert_after(graph, name, f"{name}_ema", "ema", groups=groups)
    return graph


def apply_mods(graph: Graph, mods: Sequence[str]) -> Graph:
    """Apply mods written as `name` or `name(key=value)`. Their order does not matter."""
    chosen: dict[str, dict[str, Any]] = {}
    for name, args in map(parse_call, mods):
        MODS.require(name)
        if name in chosen:
            raise UserError(f"The mod '{name}' is there twice. A preset brings its own mods.")
        chosen[name] = args
    for place, rivals in RIVALS.items():
        present = [name for name in rivals if name in chosen]
        if len(present) > 1:
            raise UserError(f"The mods '{present[0]}' and '{present[1]}' both set {place}. Choose one.")
    for name in MODS:
        if name in chosen:
            graph = MODS.call(name, (graph,), chosen[name])
    return graph


def _swap_blocks(graph: Graph, names: Sequence[str], layer: str) -> Graph:
    for name in names:
        args = find(graph, name).args
        graph = edit(graph, name, layer=layer, args={key: args[key] for key in ("out_channels", "repeats")})
    return graph


def _attend(graph: Graph, layer: str, **args: Any) -> Graph:
    for name in OUTPUT_BLOCKS:
        graph = set_args(graph, name, attention={"layer": layer, **args})
    return graph
