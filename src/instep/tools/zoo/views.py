"""How a picture becomes a model's input: as it is scored, or changed at random for training."""

import importlib.util
import math
import random
from collections.abc import Callable
from dataclasses import dataclass

from instep.tools.zoo.readers import decoding
from instep.tools.zoo.readers.images import Picture

import numpy as np
from PIL import Image

INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos")
_MOST_OBLONG = 20
_HAS_RESIZER = importlib.util.find_spec("cykooz_resizer") is not None  # It has no wheel for Linux on Arm.
Box = tuple[float, float, float, float]  # left, top, right, bottom
# From a picture and a random number of 63 bits. Equal arguments give equal pixels.
Transform = Callable[[Picture, int], np.ndarray]


@dataclass(frozen=True)
class View:
    """A model's input, and the crop on which it is scored."""

    side: int
    channels: int
    shorter_side: int  # after resizing, and before the middle is cut out
    interpolation: str = "bilinear"
    white: int = 255
    resizes_arrays: bool = False  # Otherwise an array of another size is a mistake.

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.side, self.side, self.channels

    def middle(self, picture: Picture, draw: int = 0) -> np.ndarray:
        """Resize, and cut out the middle. An array of the input's shape stays as it is."""
        if isinstance(picture, np.ndarray):
            is_ready = self.shape in (picture.shape, (*picture.shape, 1))
            return picture.reshape(self.shape) if is_ready else self._middle(self._image(picture))
        with decoding.opened(picture) as image:
            return self._middle(decoding.shown(image))

    def shifted(self, picture: Picture, draw: int) -> np.ndarray:
        """Pad with 4 black pixels on each side, crop at a random place, and flip every second image."""
        padded = np.zeros((self.side + 8, self.side + 8, self.channels), (pixels := self.middle(picture)).dtype)
        padded[4:-4, 4:-4] = pixels
        (top, left), flips = divmod(draw % 81, 9), draw // 81 % 2
        return padded[top : top + self.side, left : left + self.side][:, :: -1 if flips else 1]

    def random_crop(self, picture: Picture, draw: int) -> np.ndarray:
        """Resize a random part, with 8% to all of the area and sides from 3:4 to 4:3, and flip every second image."""
        chance = random.Random(draw)
        if isinstance(picture, np.ndarray):
            if picture.dtype != np.uint8:  # It has been prepared already.
                return self.middle(picture)
            image = self._image(picture)
            return self._part(image, _random_box(*image.size, chance), chance.random() < 0.5)
        with decoding.opened(picture) as image:
            width, height = decoding.upright_size(image)
            left, top, right, bottom = _random_box(width, height, chance)
            # A JPEG can be decoded at a half, a quarter or an eighth of its size, for that much less work.
            spare = min(right - left, bottom - top) / self.side
            if spare >= 2:
                image.draft(None, (math.ceil(image.width / spare), math.ceil(image.height / spare)))
            image = decoding.shown(image)
            left, right = (edge * image.width / width for edge in (left, right))
            top, bottom = (edge * image.height / height for edge in (top, bottom))
            return self._part(image, (left, top, right, bottom), chance.random() < 0.5)

    def _image(self, pixels: np.ndarray) -> Image.Image:
        is_image = pixels.size and pixels.ndim in (2, 3) and pixels.shape[2:] in ((), (1,), (3,), (4,))
        if not (self.resizes_arrays and is_image and pixels.dtype == np.uint8):
            others = ", or uint8 ones of any size" * self.resizes_arrays
            raise decoding.UnreadableImage(
                f"it is {pixels.dtype}{list(pixels.shape)}, and the model takes images of shape {self.shape}{others}"
            )
        return decoding.shown(Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels))

    def _middle(self, image: Image.Image) -> np.ndarray:
        """The pixels of torchvision's Resize and CenterCrop, on which pretrained models were scored."""
        if max(image.size) > _MOST_OBLONG * min(image.size):  # Resized whole, a thin strip would be huge.
            image = _centre(image, *(min(length, _MOST_OBLONG * min(image.size)) for length in image.size))
        width, height = (int(self.shorter_side * length / min(image.size)) for length in image.size)
        return self._pixels(_centre(image.resize((width, height), self._resampling), self.side, self.side))

    def _part(self, image: Image.Image, box: Box, flips: bool) -> np.ndarray:
        if _HAS_RESIZER and self.interpolation == "bilinear":
            image = _resized_quickly(image, box, self.side)
        else:
            image = image.resize((self.side, self.side), self._resampling, box)
        return self._pixels(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flips else image)

    def _pixels(self, image: Image.Image) -> np.ndarray:
        pixels = np.asarray(image.convert("L"))[..., None] if self.channels == 1 else np.asarray(image)
        return pixels if self.white == 255 else np.round(pixels * (self.white / 255)).astype(np.uint8)

    @property
    def _resampling(self) -> Image.Resampling:
        return Image.Resampling[self.interpolation.upper()]


def _resized_quickly(image: Image.Image, box: Box, side: int) -> Image.Image:
    """Pillow's bilinear filter to within one level, with vector instructions."""
    import cykooz_resizer as resizer

    left, top, right, bottom = box
    part = image.crop((math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)))
    across, down = min(right - left, part.width - left % 1), min(bottom - top, part.height - top % 1)
    method = resizer.ResizeAlg.convolution(resizer.FilterType.bilinear)
    options = resizer.ResizeOptions(method, crop_box=resizer.CropBox(left % 1, top % 1, across - 1e-9, down - 1e-9))
    resizer.Resizer().resize_pil(part, result := Image.new("RGB", (side, side)), options)
    return result


def _centre(image: Image.Image, width: int, height: int) -> Image.Image:
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))


def _random_box(width: int, height: int, chance: random.Random) -> Box:
    for _ in range(10):
        area, ratio = width * height * chance.uniform(0.08, 1), (4 / 3) ** chance.uniform(-1, 1)
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < across <= width and 0 < down <= height:
            left, top = int(chance.random() * (width - across + 1)), int(chance.random() * (height - down + 1))
            return left, top, left + across, top + down
    across, down = min(width, round(height * 4 / 3)), min(height, round(width * 4 / 3))
    left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down
