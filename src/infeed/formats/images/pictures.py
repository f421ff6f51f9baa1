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
# Pillow hands EPS to Ghostscript, which runs it as a program, and an IPTC file may hold one.
_NEVER_OPENED = ("EPS", "IPTC")
# The kind of an image whose format Pillow is left to find.
OTHER = "encoded"
_PNG_SIGNATURE = 8
# Where a PNG has its bit depth and its colour type.
_PNG_LAYOUT = slice(24, 26)
# For 16-bit RGB, grey with alpha, and RGBA. The second fits into Pillow's four bytes whole.
_LOW_BYTES = {b"\x10\x02": "RGB;16L", b"\x10\x04": "RGBA", b"\x10\x06": "RGBA;16L"}
_PNG_METADATA = (b"iCCP", b"tEXt", b"zTXt", b"iTXt")


# Contiguous pixels; the row and the column of the picture at which they begin; and their reduction.
Decoded = tuple[Array, int, int, int]


class Picture(Protocol):
    """An opened image, whose pixels may not be decoded yet."""

    # As stored, before it is turned.
    size: Size
    turn: Turn
    # Its unchanged values are indices, which must not be blended.
    has_palette: bool

    def pixels(self, box: Box, reduction: int, mode: str | None) -> Decoded:
        """Return at least the pixels in `box`, at this reduction or none. Only new pixels are writeable.

        `mode` is one of `MODES`, or None for RGB, unless the picture is an array.
        """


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
    """Pillow's image, not yet decoded. The usual kinds avoid `Image.open`, which has a lower pixel limit."""
    pillow = import_extra("PIL.Image", "images")
    with _reading(kind), contextlib.suppress(pillow.UnidentifiedImageError):
        if name := _PILLOW_FORMATS.get(kind):
            plugin = import_extra(f"PIL.{name}ImagePlugin", "images")
            return getattr(plugin, f"{name}ImageFile")(io.BytesIO(data))
        pillow.init()
        return pillow.open(io.BytesIO(data), formats=[each for each in pillow.ID if each not in _NEVER_OPENED])
    found = f"begins with {data[:12]!r}" if data else "is empty"
    raise ValueError(f"the data is not an image that Pillow can open: it {found}")


def _loaded(kind: str, data: bytes) -> Any:
    image = opened(kind, data)
    checked_size(image.height, image.width)
    if kind == "PNG":
        # Decoding alone does not check the checksums.
        with _reading(kind):
            image.verify()
        image = opened(kind, data)
    with _reading(image.format if kind == OTHER else kind):
        image.load()
    return image


def _without_metadata(png: bytes) -> bytes:
    kept, start = [png[:_PNG_SIGNATURE]], _PNG_SIGNATURE
    while start < len(png):
        # A chunk is its length, its type, its data and its checksum.
        stop = start + 12 + int.from_bytes(png[start : start + 4])
        if png[start + 4 : start + 8] not in _PNG_METADATA:
            kept.append(png[start:stop])
        start = stop
    return b"".join(kept)


def turn_of(image: Callable[[], Any]) -> Turn:
    """The turn that an image's EXIF data asks for."""
    try:
        return Turn.of_orientation(image().getexif().get(_ORIENTATION))
    except Exception:  # Broken metadata leaves the pixels good.
        return Turn()


class PillowImage:
    """An image that Pillow has opened, as it is: its EXIF orientation is ignored."""

    def __init__(self, image: Any) -> None:
        self.size, self.turn, self._image = checked_size(image.height, image.width), Turn(), image
        self.has_palette = image.mode in ("1", "P", "PA")
        if not image.height or not image.width:
            raise ValueError(f"the image has no pixels: its size is {self.size}")

    def pixels(self, box: Box, reduction: int, mode: str | None) -> Decoded:
        image, mode = self._image, mode or "RGB"
        if mode == "unchanged":
            pixels = np.asarray(image)
            # Pillow's True is the byte 255.
            pixels = (pixels != 0).view(np.uint8) if image.mode == "1" else pixels
            pixels = pixels.astype(pixels.dtype.newbyteorder("="), copy=False)
        elif image.mode.startswith("I"):
            # Pillow would clip 16-bit grey instead of scaling it.
            grey = (np.asarray(image) >> 8).clip(0, 255).astype(np.uint8)
            pixels = grey[..., None].repeat(len(mode), axis=2)
        elif image.mode == mode:
            pixels = np.asarray(image)
        else:
            if "transparency" in image.info:
                (image := image.copy()).info.pop("transparency")
            pixels = np.asarray(image.convert(mode))
        return pixels.reshape(*self.size, -1), 0, 0, 1


class PillowPicture(PillowImage):
    """A file that Pillow decodes whole at once, because a PNG's orientation may follow its pixels."""

    def __init__(self, kind: str, data: bytes) -> None:
        try:
            image = _loaded(kind, data)
        except DataLossError as error:
            # Pillow limits the size of a PNG's colour profile and text, which only a global setting can change.
            if "MAX_TEXT" not in str(error):
                raise
            image = _loaded(kind, data := _without_metadata(data))
        super().__init__(image)
        self.turn, self._kind, self._data = turn_of(lambda: image), kind, data

    def pixels(self, box: Box, reduction: int, mode: str | None) -> Decoded:
        decoded = super().pixels(box, reduction, mode)
        if mode != "unchanged" or self._kind != "PNG" or self._data[_PNG_LAYOUT] not in _LOW_BYTES:
            return decoded
        # Pillow keeps only the high bytes of 16-bit colours. Told another layout, it gives the low ones.
        layout, image = _LOW_BYTES[self._data[_PNG_LAYOUT]], opened("PNG", self._data)
        image.tile = [tile._replace(args=layout) for tile in image.tile]
        low = np.asarray(image)
        pixels = (
            low.view(">u2").astype(np.uint16) if layout == "RGBA" else decoded[0].astype(np.uint16) << 8 | low
        )
        return pixels, 0, 0, 1
