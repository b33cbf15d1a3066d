"""The one decoder and the one resize that training, scoring and prediction share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from yolomods.boxes import PAD_VALUE, Letterbox
from yolomods.errors import UserError, first_line, listed
from yolomods.files import visible_files

Pixels = NDArray[np.uint8]
"""(H, W, 3) RGB."""
Picture = str | Path | Image.Image | Pixels

SUFFIXES = frozenset({".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".bmp", ".webp", ".tif", ".tiff", ".avif"})
PREPROCESSING = {
    "color": "RGB",
    "divide_by": 255,
    "exif_rotation": True,
    "sixteen_bits": "divide by 257",
    "resize": "Pillow bilinear, long side to imgsz",
    "letterbox": "centred",
    "pad_value": PAD_VALUE,
}


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def find_pictures(folder: Path) -> list[Path]:
    """Every picture in a folder and its subfolders, sorted."""
    return [path for path in visible_files(folder) if is_picture(path)]


def require_distinct_stems(pictures: list[Path]) -> None:
    """Refuse `a.jpg` beside `a.png`: label files know a picture only by its stem."""
    found: dict[Path, Path] = {}
    for picture in pictures:
        other = found.setdefault(picture.with_suffix(""), picture)
        if other != picture:
            raise UserError(f"{listed([other, picture.name])} would share one label file. Rename or remove one.")


def upright_size(path: Path) -> tuple[int, int]:
    """A picture's width and height after EXIF rotation, from its header."""
    with _opened(path) as image:
        return _upright_size(image)


def checked_size(path: Path, declared: tuple[float, float], source: object) -> tuple[int, int]:
    """A picture's upright size, which must be the one that its labels were drawn for. A declared 0 means unknown."""
    size = upright_size(path)
    if all(declared) and declared != size:
        cause = "its EXIF rotation was ignored" if declared == size[::-1] else "it was resized"
        raise UserError(
            f"{source} describes a picture of {declared[0]:g}x{declared[1]:g}, but {path.name} is {size[0]}x{size[1]}: "
            f"perhaps {cause}. Correct the size, and the boxes if need be."
        )
    return size


def read_picture(picture: Picture) -> Image.Image:
    """A picture at full size, upright and in RGB."""
    with _opened(picture) as image:
        return _to_rgb(image)


def read_resized(picture: Picture, size: int) -> tuple[Pixels, Letterbox]:
    """A picture with its long side scaled to `size`, and where it would lie in a square of that size."""
    with _opened(picture) as image:
        place = Letterbox.fit(*_upright_size(image), size)
        if image is not picture:
            # A large JPEG decodes faster at reduced size. Twice the target leaves the result all but unchanged.
            scale = 2 * size / max(image.size)
            image.draft(None, (max(round(image.width * scale), 1), max(round(image.height * scale), 1)))
        return np.asarray(_to_rgb(image).resize((place.width, place.height), Image.Resampling.BILINEAR)), place


def pad_to_square(pixels: Pixels, place: Letterbox, size: int) -> Pixels:
    canvas = np.full((size, size, 3), PAD_VALUE, np.uint8)
    canvas[place.top : place.top + place.height, place.left : place.left + place.width] = pixels
    return canvas


def as_batch(pictures: Sequence[Pixels]) -> Tensor:
    """Pictures of one size as a channels-last uint8 batch of shape (B, 3, H, W)."""
    return torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2)


@contextmanager
def _opened(picture: Picture) -> Iterator[Image.Image]:
    if isinstance(picture, Image.Image):
        yield picture
    elif isinstance(picture, np.ndarray):
        if picture.dtype != np.uint8 or picture.ndim != 3 or picture.shape[2] != 3 or not picture.size:
            raise UserError(f"An array must be uint8 RGB of shape (H, W, 3), not {picture.dtype} of {picture.shape}.")
        yield Image.fromarray(picture)
    elif isinstance(picture, str | Path):
        try:
            with Image.open(picture) as image:
                yield image
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise UserError(f"Cannot read the picture {picture}: {first_line(error)}") from error
    else:
        raise UserError(f"A picture must be a path, a PIL image or an RGB array, not a {type(picture).__name__}.")


def _upright_size(image: Image.Image) -> tuple[int, int]:
    # Pillow turns a TIFF's size itself. PNG's own getexif would decode the whole picture.
    orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    turned = image.format != "TIFF" and orientation in (5, 6, 7, 8)
    return (image.height, image.width) if turned else image.size


def _to_rgb(image: Image.Image) -> Image.Image:
    upright = ImageOps.exif_transpose(image)
    if upright.mode.startswith("I;16"):
        upright = Image.fromarray(np.rint(np.asarray(upright) / 257).astype(np.uint8))
    elif upright.mode in ("I", "F"):
        raise UserError("32-bit pixels have no fixed range. Save the picture with 8 or 16 bits.")
    return upright.convert("RGB")
