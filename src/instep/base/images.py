"""Open an image file of a known kind and a bounded size."""

import contextlib
import io
from collections.abc import Iterator

from instep.base.errors import BucketError, InputError
from instep.base.storage import in_bucket

from PIL import Image, UnidentifiedImageError

MAX_PIXELS = 80_000_000
# Pillow has more, such as EPS, which it would hand to another program to run.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
_TOO_LARGE = f"it has more than the limit of {MAX_PIXELS:,} pixels"


class UnreadableImage(InputError):
    """Its text is the cause alone, since only the caller knows the image's name."""


@contextlib.contextmanager
def opened(file: bytes | str) -> Iterator[Image.Image]:
    """The image, of which only the header has been read. Its content says what kind it is, and not its name."""
    try:
        file = path.read_bytes() if (path := in_bucket(file)) else file
        with Image.open(io.BytesIO(file) if isinstance(file, bytes) else file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UnreadableImage(f"{_TOO_LARGE} ({image.width:,} x {image.height:,})")
            yield image
    except (UnreadableImage, BucketError):
        raise
    except Image.DecompressionBombError:
        raise UnreadableImage(_TOO_LARGE) from None
    except UnidentifiedImageError:
        raise UnreadableImage("it is not a JPEG, PNG, WebP, BMP, GIF, TIFF, PPM or AVIF image") from None
    except Exception as error:  # Each of Pillow's decoders has its own errors for a damaged file.
        raise UnreadableImage(getattr(error, "strerror", None) or f"it is damaged ({error})") from None
