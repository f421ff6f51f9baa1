"""From a row's value to a picture: an encoded file, an array, a tensor or a PIL image."""

from typing import Any

import numpy as np

from infeed.block.arrays import Array
from infeed.block.capturing import as_array
from infeed.errors import import_extra
from infeed.formats.images.geometry import Box, Turn
from infeed.formats.images.pictures import OTHER, Decoded, Picture, PillowImage, PillowPicture

_BYTES = (bytes, bytearray, memoryview)
_MOST_COLOURS = 4


def open_picture(data: Any) -> Picture:
    """Open an encoded image, in any format that Pillow reads."""
    is_array = isinstance(data, np.ndarray)
    if not (data.dtype == np.uint8 and data.ndim == 1 if is_array else isinstance(data, _BYTES)):
        hint = ": decode before you batch" if is_array and data.dtype == object else ""
        raise TypeError(f"an encoded image must be bytes, not a {type(data).__name__}{hint}")
    view = memoryview(data)
    view = view.cast("B") if view.c_contiguous and view.nbytes else memoryview(bytes(view))
    if bytes(view[:2]) == b"\xff\xd8":
        from infeed.formats.images.jpeg import Jpeg

        return Jpeg(view.toreadonly())
    data = data if isinstance(data, bytes) else bytes(view)
    if data.startswith(b"\x89PNG"):
        return PillowPicture("PNG", data)
    if data.startswith(b"RIFF") and data.startswith(b"WEBP", 8):
        return PillowPicture("WebP", data)
    return PillowPicture(OTHER, data)


def has_channels_first(shape: Any) -> Any:
    """Whether pixels are (channels, height, width), as torchvision's are. The sizes may be arrays."""
    return len(shape) == 3 and (shape[0] <= _MOST_COLOURS) & (shape[2] > _MOST_COLOURS)


def is_in_mode(mode: str | None, dtype: np.dtype[Any], channels: tuple[int, ...]) -> bool:
    """Whether pixels need no conversion. `channels` is their shape after the height and width."""
    return mode not in ("RGB", "L") or (dtype == np.uint8 and (channels or (1,)) == (len(mode),))


class _ArrayPicture:
    turn, has_palette = Turn(), False

    def __init__(self, array: Array) -> None:
        if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "biuf":
            hint = ": transform before you batch" if array.ndim == 4 else ""
            found = f"{array.dtype} values of shape {array.shape}{hint}"
            raise ValueError(f"an image must be numbers of shape (height, width[, channels]), not {found}")
        self._array = np.moveaxis(array, 0, 2) if has_channels_first(array.shape) else array
        self.size = self._array.shape[0], self._array.shape[1]

    def pixels(self, box: Box, reduction: int, mode: str | None) -> Decoded:
        array, channels = self._array, self._array.shape[2:]
        if is_in_mode(mode, array.dtype, channels):
            # A view that cannot be written to, so that it is not taken for the result.
            pixels = np.ascontiguousarray(array, array.dtype.newbyteorder("=")).view()
            pixels.flags.writeable = False
            return pixels, 0, 0, 1
        if array.dtype not in (np.uint8, np.uint16) or channels > (_MOST_COLOURS,):
            raise ValueError(
                f"{array.dtype} pixels of shape {array.shape} cannot be converted to mode {mode!r}"
            )
        array = (array >> 8).astype(np.uint8) if array.dtype == np.uint16 else array
        image = import_extra("PIL.Image", "images").fromarray(array[..., 0] if channels == (1,) else array)
        pixels, *place = PillowImage(image).pixels(box, reduction, mode)
        return (pixels[..., 0] if mode == "L" and not channels else pixels), *place  # type: ignore[return-value]


def open_pixels(value: Any) -> Picture:
    """Open a decoded image."""
    if (array := as_array(value)) is not None:
        return _ArrayPicture(array)
    if hasattr(value, "getbands"):
        return PillowImage(value)
    hint = ": use decode_image" if isinstance(value, _BYTES) else ""
    raise TypeError(
        f"an image must be an array, a CPU tensor or a PIL image, not a {type(value).__name__}{hint}"
    )
