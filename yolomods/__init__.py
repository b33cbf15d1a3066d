"""YOLOv8 in pure PyTorch, built from named layers that compose freely."""

from yolomods.build import build_model, load_model
from yolomods.errors import UserError
from yolomods.model import Detector
from yolomods.registry import register_layer
from yolomods.version import __version__

__all__ = ["Detector", "UserError", "__version__", "build_model", "load_model", "register_layer"]
