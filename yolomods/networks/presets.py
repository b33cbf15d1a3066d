"""The models that have a name: each is a base plus mods."""

from collections.abc import Sequence

from yolomods.errors import UserError, unknown_name
from yolomods.networks.mods import apply_mods
from yolomods.networks.yolov8 import SCALES, yolov8
from yolomods.spec import Graph

PRESETS: dict[str, tuple[str, tuple[str, ...]]] = {
    **{f"yolov8{scale}": (scale, ()) for scale in SCALES},
    "rss-yolov8n": ("n", ("rcs-osa", "tfe", "ssff", "sdi", "se")),
    "rss-lean-yolov8n": ("n", ("tfe(style=lean)", "ssff(style=lean)", "sdi(style=lean)", "se")),
    "potato-yolov8n": ("n", ("dynamic-conv", "sac", "slim-neck", "ema")),
}


def preset_graph(name: str, mods: Sequence[str] = ()) -> Graph:
    if str(name).endswith((".pt", ".safetensors")):
        raise UserError(f"'{name}' is a weights file, not a model's name. Give it as --weights (weights=).")
    if name not in PRESETS:
        raise unknown_name("model", name, PRESETS)
    scale, own_mods = PRESETS[name]
    return apply_mods(yolov8(scale), [*own_mods, *mods])
