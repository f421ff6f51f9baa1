"""An opened picture, and the formats that Pillow decodes."""

import contextlib
import io
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np

from infeed.block.arrays import Array
from infeed.errors import DataLossError, import_extra
from infeed.formats.images.geometry import Box, Size, Turn

# 16,384 x 16,384, which is above a 200-megapixel camera.
MAX_PIXELS = 1 << 28
_ORIENTATION = 0x0112
_PILLOW_FORMATS = {"JPEG": "Jpeg", "PNG": "Png", "WebP": "WebP"}


class Picture(Protocol):
    """An opened image, whose pixels may not be decoded yet."""

    # As stored, before it is turned.
    size: Size
    turn: Turn

    def pixels(self, box: Box, reduction: int) -> tuple[Array, Box, int]:
        """Contiguous RGB pixels, where `box` lies in them at full scale, and their reduction: this one or 1."""


def checked_size(height: int, width: int) -> Size:
    """The size, unless it is above the limit."""
    if height * width > MAX_PIXELS:
        raise ValueError(f"the image has {width} x {height} pixels, above the limit of {MAX_PIXELS:,} in all")
    return height, width


def damaged(kind: str, reason: object) -> DataLossError:
    return DataLossError(f"the {kind} image is damaged or cut short: {reason}")


@contextlib.contextmanager
def _reading(kind: str) -> Iterator[None]:
    """Pillow raises errors of many types for bad data."""
    try:
        yield
    except (ImportError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, import_extra("PIL.Image", "images").DecompressionBombError):
            raise ValueError(f"the {kind} image is above PIL.Image.MAX_IMAGE_PIXELS: {error}") from None
        raise damaged(kind, error) from error


def opened(kind: str, data: bytes) -> Any:
    """Pillow's image, not yet decoded. `Image.open` would apply Pillow's lower pixel limit to all kinds."""
    name = _PILLOW_FORMATS[kind]
    with _reading(kind):
        return getattr(import_extra(f"PIL.{name}ImagePlugin", "images"), f"{name}ImageFile")(io.BytesIO(data))


def turn_of(image: Callable[[], Any]) -> Turn:
    """The turn that an image's EXIF data asks for."""
    try:
        return Turn.of_orientation(image().getexif().get(_ORIENTATION))
    except Exception:  # Broken metadata leaves the pixels good.
        return Turn()


class PillowPicture:
    """An image that Pillow decodes whole at once, because a PNG's orientation may follow its pixels."""

    def __init__(self, kind: str, data: bytes) -> None:
        image = opened(kind, data)
        self.size = checked_size(image.height, image.width)
        if kind == "PNG":
            # Decoding alone does not check the checksums.
            with _reading(kind):
                image.verify()
            image = opened(kind, data)
        with _reading(kind):
            image.load()
        self.turn, self._image = turn_of(lambda: image), image

    def pixels(self, box: Box, reduction: int) -> tuple[Array, Box, int]:
        image = self._image
        if image.mode.startswith("I"):
            # Pillow would clip 16-bit grey instead of scaling it.
            return (np.asarray(image)[..., None] >> 8).astype(np.uint8).repeat(3, axis=2), box, 1
        image.info.pop("transparency", None)
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB")), box, 1
