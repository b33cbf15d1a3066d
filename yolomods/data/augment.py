"""Augmentations, by name. Each is a small frozen dataclass whose fields are its options."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from yolomods.boxes import PAD_VALUE
from yolomods.data.images import Pixels
from yolomods.errors import UserError
from yolomods.registry import Registry
from yolomods.spec import parse_call

Matrix = NDArray[np.float64]


class Sample(NamedTuple):
    pixels: Pixels
    boxes: NDArray[np.float32]
    labels: NDArray[np.int64]


@dataclass(frozen=True)
class Augmentation:
    """Applies to a sample with probability `p`."""

    p: float = 1.0

    def __post_init__(self) -> None:
        for option in fields(self):
            value, most = getattr(self, option.name), 180 if option.name == "degrees" else 1
            if not isinstance(value, int | float) or not 0 <= value <= most:
                raise UserError(f"The augmentation option '{option.name}' must be from 0 to {most}, not {value!r}.")


class Movement(Augmentation, ABC):
    """Moves the picture and its boxes. All of a sample's movements are multiplied into one warp."""

    @abstractmethod
    def matrix(self, rng: Generator) -> Matrix:
        """A 3x3 affine map about the picture's centre, in units of the output's side."""


class Recolouring(Augmentation, ABC):
    """Changes pixel values, and leaves the boxes where they are."""

    @abstractmethod
    def apply(self, pixels: Pixels, rng: Generator) -> Pixels: ...


AUGMENTATIONS: Registry[Augmentation] = Registry("augmentation")


def build_augmentations(written: Sequence[str]) -> list[Augmentation]:
    """Build augmentations written as `name` or `name(key=value)`. A name that comes again updates its options."""
    options: dict[str, dict[str, float]] = {}
    for name, args in map(parse_call, written):
        options.setdefault(name, {}).update(args)
    return [AUGMENTATIONS.call(name, (), args) for name, args in options.items()]


@AUGMENTATIONS.register("mosaic")
class Mosaic(Augmentation):
    """Four pictures meet at a random point on a canvas of twice the size."""

    def compose(self, first: Sample, draw: Callable[[], Sample], size: int, rng: Generator) -> Sample:
        canvas = np.full((2 * size, 2 * size, 3), PAD_VALUE, np.uint8)
        x, y = rng.integers(size // 2, 3 * size // 2, 2, endpoint=True).tolist()
        tiles = [first, draw(), draw(), draw()]
        boxes = []
        for corner, tile in enumerate(tiles):
            height, width = tile.pixels.shape[:2]
            left, top = (x if corner % 2 else x - width), (y if corner // 2 else y - height)
            x1, y1, x2, y2 = max(left, 0), max(top, 0), min(left + width, 2 * size), min(top + height, 2 * size)
            canvas[y1:y2, x1:x2] = tile.pixels[y1 - top : y2 - top, x1 - left : x2 - left]
            boxes.append((tile.boxes + np.array([left, top] * 2, np.float32)).clip(0, 2 * size))
        return Sample(canvas, np.concatenate(boxes), np.concatenate([tile.labels for tile in tiles]))


@AUGMENTATIONS.register("affine")
@dataclass(frozen=True)
class Affine(Movement):
    """Scale by 1 +- `scale`, and shift by up to `shift` of the side."""

    scale: float = 0.5
    shift: float = 0.1

    def matrix(self, rng: Generator) -> Matrix:
        scale = rng.uniform(1 - self.scale, 1 + self.scale)
        x, y = rng.uniform(-self.shift, self.shift, 2)
        return np.array([[scale, 0, x], [0, scale, y], [0, 0, 1]])


@AUGMENTATIONS.register("hflip")
@dataclass(frozen=True)
class HorizontalFlip(Movement):
    p: float = 0.5

    def matrix(self, rng: Generator) -> Matrix:
        return np.diag([-1.0, 1.0, 1.0])


@AUGMENTATIONS.register("vflip")
@dataclass(frozen=True)
class VerticalFlip(Movement):
    p: float = 0.5

    def matrix(self, rng: Generator) -> Matrix:
        return np.diag([1.0, -1.0, 1.0])


@AUGMENTATIONS.register("rotation")
@dataclass(frozen=True)
class Rotation(Movement):
    """Turn by up to `degrees` either way. A box becomes the hull of its turned corners."""

    p: float = 0.5
    degrees: float = 10.0

    def matrix(self, rng: Generator) -> Matrix:
        angle = math.radians(rng.uniform(-self.degrees, self.degrees))
        cos, sin = math.cos(angle), math.sin(angle)
        return np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])


@AUGMENTATIONS.register("center-crop")
@dataclass(frozen=True)
class CenterCrop(Movement):
    """Keep the middle, between `keep` and all of each side, and enlarge it to the full size."""

    p: float = 0.5
    keep: float = 0.7

    def matrix(self, rng: Generator) -> Matrix:
        scale = 1 / rng.uniform(self.keep, 1)
        return np.diag([scale, scale, 1.0])


@AUGMENTATIONS.register("hsv")
@dataclass(frozen=True)
class HSV(Recolouring):
    """Shift the hue by up to `hue` of a turn, and multiply saturation and value by 1 +- theirs."""

    hue: float = 0.015
    saturation: float = 0.7
    value: float = 0.4

    def apply(self, pixels: Pixels, rng: Generator) -> Pixels:
        hue, saturation, value = rng.uniform(-1, 1, 3) * (self.hue, self.saturation, self.value)
        levels = np.arange(256)
        # OpenCV's hue runs from 0 to 179.
        tables = ((levels + round(hue * 180)) % 180, levels * (1 + saturation), levels * (1 + value))
        table = _to_bytes(np.stack(tables, 1)[None])
        changed = cv2.LUT(cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV), table)
        return np.asarray(cv2.cvtColor(changed, cv2.COLOR_HSV2RGB), np.uint8)


@AUGMENTATIONS.register("brightness")
@dataclass(frozen=True)
class Brightness(Recolouring):
    """Multiply every channel by 1 +- `change`."""

    p: float = 0.5
    change: float = 0.3

    def apply(self, pixels: Pixels, rng: Generator) -> Pixels:
        return _to_bytes(np.arange(256) * rng.uniform(1 - self.change, 1 + self.change))[pixels]


@AUGMENTATIONS.register("noise")
@dataclass(frozen=True)
class GaussianNoise(Recolouring):
    """Add Gaussian noise with a deviation of `sigma` of the full range."""

    p: float = 0.5
    sigma: float = 0.03

    def apply(self, pixels: Pixels, rng: Generator) -> Pixels:
        return _to_bytes(pixels + rng.standard_normal(pixels.shape, np.float32) * (255 * self.sigma))


def _to_bytes(values: NDArray[np.floating]) -> Pixels:
    return np.rint(values).clip(0, 255).astype(np.uint8)
