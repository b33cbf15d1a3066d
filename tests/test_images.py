"""The one decoder."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from yolomods import UserError
from yolomods.data.images import read_picture, read_resized, upright_size


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, 1), (8, 3)])
def test_exif_rotation_is_applied_once(suffix, orientation, turns):
    upright = np.zeros((160, 320, 3), np.uint8)
    upright[:80, :80] = 255
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = Path(f"a.{suffix}")
    Image.fromarray(np.rot90(upright, turns)).save(path, exif=exif)
    pixels, place = read_resized(path, 32)
    assert upright_size(path) == read_picture(path).size == place[:2] == (320, 160)
    assert pixels.shape == (16, 32, 3) and pixels[3, 3, 0] > 200 and pixels[3, 28, 0] < 50 and pixels[12, 3, 0] < 50


@pytest.mark.parametrize("mode", ["L", "P", "LA", "RGBA", "CMYK", "I;16"])
def test_every_mode_becomes_the_same_rgb(mode):
    grey = Image.new("L", (8, 8), 102)
    (Image.fromarray(np.full((8, 8), 102 * 257, np.uint16)) if mode == "I;16" else grey.convert(mode)).save("a.tiff")
    assert np.array_equal(read_picture("a.tiff"), np.full((8, 8, 3), 102))


def test_a_callers_image_is_not_shrunk():
    Image.new("RGB", (800, 800)).save("a.jpg")
    with Image.open("a.jpg") as image:
        read_resized(image, 32)
        assert image.size == (800, 800)


def test_unreadable_pictures_are_named():
    Image.fromarray(np.random.default_rng(0).integers(255, size=(99, 99, 3), dtype=np.uint8)).save("cut.jpg")
    Path("cut.jpg").write_bytes(Path("cut.jpg").read_bytes()[:2000])
    Image.new("F", (8, 8), 0.5).save("float.tiff")
    for picture, message in [
        ("cut.jpg", r"cut\.jpg.*truncated"),
        ("float.tiff", r"float\.tiff.*32-bit"),
        ("missing.png", r"missing\.png"),
        (np.zeros((8, 8, 3)), "uint8"),
    ]:
        with pytest.raises(UserError, match=message):
            read_resized(picture, 32)
