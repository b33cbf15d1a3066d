"""The one decoder and the one resize that training, scoring and prediction share."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError
from torch import Tensor

from yolomods.boxes import PAD_VALUE, Letterbox
from yolomods.data.orientation import TRANSPOSITIONS, Header, swapped, turned
from yolomods.errors import UserError, first_line

Pixels = NDArray[np.uint8]
"""(H, W, 3) RGB."""
Picture = str | Path | Image.Image | Pixels

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".bmp", ".webp", ".tif", ".tiff", ".avif", ".ppm", ".pgm")
# Pictures that are not read, and that a user should hear of.
OTHER_SUFFIXES = frozenset({".heic", ".heif", ".gif", ".jxl", ".jp2", ".dng", ".cr2", ".nef", ".arw", ".dcm"})
PREPROCESSING = {
    "color": "RGB",
    "divide_by": 255,
    "exif_rotation": True,
    "sixteen_bits": "divide by 257",
    "resize": "Pillow bilinear, long side to imgsz",
    "letterbox": "centred",
    "pad_value": PAD_VALUE,
}
# Pillow's decoders report a damaged file in all of these ways.
DECODING_ERRORS = (OSError, ValueError, SyntaxError, TypeError, EOFError, RuntimeError, OverflowError, struct.error)


def is_picture(path: Path | str) -> bool:
    return str(path).lower().endswith(SUFFIXES)


def read_header(path: Path) -> Header:
    """A picture's upright size and its orientation, without decoding it."""
    with opened(path) as image:
        return Header(swapped(image.size, _pending_turn(image)), _orientation(image))


def read_picture(picture: Picture) -> Image.Image:
    """A picture at full size, upright and in RGB. A PIL image that is so already is not copied."""
    with opened(picture) as image:
        turn = _pending_turn(image)
        return turned(_to_rgb(image), turn)


def read_resized(picture: Picture, size: int) -> tuple[Pixels, Letterbox]:
    """A picture with its long side scaled to `size`, and where it would lie in a square of that size."""
    with opened(picture) as image:
        turn = _pending_turn(image)
        place = Letterbox.fit(*swapped(image.size, turn), size)
        if image is not picture:
            # A large JPEG decodes faster at reduced size. Twice the target leaves the result all but unchanged.
            scale = 2 * size / max(image.size)
            image.draft(None, (max(round(image.width * scale), 1), max(round(image.height * scale), 1)))
        upright = turned(_to_rgb(image), turn)
        if upright.size != (place.width, place.height):
            upright = upright.resize((place.width, place.height), Image.Resampling.BILINEAR)
        return np.asarray(upright), place


def read_stretched(path: Path, size: tuple[int, int]) -> Image.Image:
    """A picture at exactly this upright size, whatever its shape, for comparing it with another."""
    with opened(path) as image:
        turn = _pending_turn(image)
        width, height = swapped(size, turn)
        reduced = image.draft(None, (2 * width, 2 * height))
        # The last row and column of a reduced JPEG may be partial.
        region = reduced[1] if reduced else None
        return turned(_to_rgb(image).resize((width, height), Image.Resampling.BILINEAR, region), turn)


def range_of_sixteen_bits(path: Path) -> tuple[int, int] | None:
    """The least and the greatest value of a 16-bit grey picture."""
    with opened(path) as image:
        if not _has_sixteen_bits(image):
            return None
        values = np.asarray(image)
        return int(values.min()), int(values.max())


def padded(pixels: Pixels, place: Letterbox, width: int, height: int) -> Pixels:
    canvas = np.full((height, width, 3), PAD_VALUE, np.uint8)
    canvas[place.top : place.top + place.height, place.left : place.left + place.width] = pixels
    return canvas


def as_batch(pictures: Sequence[Pixels]) -> Tensor:
    """Pictures of one size as a channels-last uint8 batch of shape (B, 3, H, W)."""
    return torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2)


@contextmanager
def opened(picture: Picture) -> Iterator[Image.Image]:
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
        except Image.DecompressionBombError as error:
            limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
            raise UserError(f"{picture} has more than {limit:,} pixels, the limit. Cut it into parts first.") from error
        except UnidentifiedImageError as error:
            raise UserError(f"Cannot read the picture {picture}: it is empty, damaged or of another kind.") from error
        except DECODING_ERRORS as error:
            raise UserError(f"Cannot read the picture {picture}: {first_line(error).removesuffix('.')}.") from error
    else:
        raise UserError(f"A picture must be a path, a PIL image or an RGB array, not a {type(picture).__name__}.")


def _orientation(image: Image.Image) -> int:
    # Viewers show a picture with a broken EXIF block as it is stored.
    with suppress(*DECODING_ERRORS):
        # PNG's own getexif would decode the whole picture.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        if orientation in TRANSPOSITIONS:
            return int(orientation)
    return 1


def _pending_turn(image: Image.Image) -> int:
    # Pillow turns a TIFF itself, its size included.
    return 1 if image.format == "TIFF" else _orientation(image)


def _has_sixteen_bits(image: Image.Image) -> bool:
    return image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")


def _to_rgb(image: Image.Image) -> Image.Image:
    if _has_sixteen_bits(image):
        image = Image.fromarray(np.rint(np.asarray(image, np.float32) / 257).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise UserError("32-bit pixels have no fixed range. Save the picture with 8 or 16 bits.")
    elif image.mode == "P" and "transparency" in image.info:
        # Pillow warns on the direct way.
        image = image.convert("RGBA")
    image.load()
    # Converting would copy even an RGB picture.
    return image if image.mode == "RGB" else image.convert("RGB")
