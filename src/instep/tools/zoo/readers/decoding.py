"""Open an image file as a viewer would show it: upright, in 8-bit RGB, on white."""

import contextlib
import struct
import warnings
from collections.abc import Iterator

from instep.base.images import UnreadableImage as UnreadableImage
from instep.base.images import opened as opened

import numpy as np
from PIL import ExifTags, Image

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """A block without Pillow's warnings of sizes, which `opened` refuses, and of flaws in metadata."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


def upright_size(image: Image.Image) -> tuple[int, int]:
    """The width and the height that `shown` is going to give."""
    is_turned = image.format != "TIFF" and _orientation(image) in (5, 6, 7, 8)
    return (image.height, image.width) if is_turned else image.size  # Pillow turns a TIFF's size itself.


def shown(image: Image.Image) -> Image.Image:
    """Decode it."""
    image.load()
    kind = image.format
    if kind != "TIFF" and (turn := _TURNS.get(_orientation(image))) is not None:  # Pillow has turned a TIFF.
        image = image.transpose(turn)
    if image.mode == "F":
        raise UnreadableImage("its pixels are floating-point numbers, whose range is not known")
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8.
        values, clear = np.asarray(image), image.info.get("transparency")
        if image.mode == "I" and kind == "TIFF":
            raise UnreadableImage("its pixels are signed or 32-bit numbers, whose range is not known")
        image = Image.fromarray(np.where(values == clear, 255, np.clip(values / 257 + 0.5, 0, 255)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _orientation(image: Image.Image) -> int:
    """As a viewer does, it reads nothing else of the EXIF data, and does without any that is damaged."""
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, TypeError, ValueError, struct.error):
        return 1
