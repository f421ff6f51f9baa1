"""From an encoded image to its cropped, turned and resized pixels."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from infeed.block.arrays import Array
from infeed.formats.images.geometry import Box, CenterCrop, Crop, RandomResizedCrop, Size, Turn
from infeed.formats.images.header import START
from infeed.formats.images.jpeg import Jpeg
from infeed.formats.images.pictures import OTHER, Picture, PillowPicture

# In the order of the kernel's filter numbers.
INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos")
# A reduced scale leaves the filter this much to shrink, so that the result is close to the full scale's.
_LEAST_SHRINKING = 2
_BYTES = (bytes, bytearray, memoryview)


def open_picture(data: Any) -> Picture:
    """Open an encoded image, in any format that Pillow reads."""
    is_array = isinstance(data, np.ndarray)
    if not (data.dtype == np.uint8 and data.ndim == 1 if is_array else isinstance(data, _BYTES)):
        hint = ": decode before you batch" if is_array and data.dtype == object else ""
        raise TypeError(f"an encoded image must be bytes, not a {type(data).__name__}{hint}")
    view = memoryview(data)
    view = view.cast("B") if view.c_contiguous and view.nbytes else memoryview(bytes(view))
    if view[:2] == START:
        return Jpeg(view.toreadonly())
    data = data if isinstance(data, bytes) else bytes(view)
    if data.startswith(b"\x89PNG"):
        return PillowPicture("PNG", data)
    if data.startswith(b"RIFF") and data.startswith(b"WEBP", 8):
        return PillowPicture("WebP", data)
    return PillowPicture(OTHER, data)


@dataclass(frozen=True)
class DecodeOptions:
    """How to crop, flip and resize each image."""

    size: Size | None
    crop: Crop | None
    flip: bool
    interpolation: str

    @property
    def is_random(self) -> bool:
        return self.flip or isinstance(self.crop, RandomResizedCrop)

    def choose(self, picture: Picture, rng: Any) -> tuple[Box, Turn]:
        """The stored pixels to keep, and how to turn them. Only random options use the generator."""
        turn = picture.turn
        upright = turn.of_size(picture.size)
        if isinstance(self.crop, CenterCrop):
            box = self.crop.box(upright, self.size)
        else:
            box = self.crop.box(upright, rng) if self.crop else Box(0, 0, *upright)
        flipped = self.flip and rng.random() < 0.5
        return turn.undone(box, upright), turn._replace(mirrored=not turn.mirrored) if flipped else turn

    def render(self, picture: Picture, box: Box, turn: Turn, target: Array | None = None) -> Array:
        """The result, in `target` if there is a size and that is given."""
        if self.size is None:
            pixels, box, _ = picture.pixels(box, 1)
            pixels = pixels[box.top : box.bottom, box.left : box.right]
            pixels = pixels.swapaxes(0, 1) if turn.transposed else pixels
            pixels = pixels[:: -1 if turn.upside_down else 1, :: -1 if turn.mirrored else 1]
            return pixels if box.size == picture.size and pixels.flags.carray else pixels.copy()
        from infeed.formats.images import kernels

        pixels, box, reduction = picture.pixels(box, self.reduction(box, turn))
        # Pillow's arrays are read-only, and one kind of array needs one compilation.
        pixels.flags.writeable = False
        target = np.empty((*self.size, 3), np.uint8) if target is None else target
        edges = tuple([edge / reduction for edge in box])
        kernels.resize(pixels, edges, INTERPOLATIONS.index(self.interpolation), target, tuple(turn))
        return target

    def reduction(self, box: Box, turn: Turn) -> int:
        if self.size is None or self.interpolation == "nearest":
            return 1
        height, width = turn.of_size(box.size)
        spare = min(height / self.size[0], width / self.size[1]) / _LEAST_SHRINKING
        return 8 if spare >= 8 else 4 if spare >= 4 else 2 if spare >= 2 else 1

    def decode(self, data: Any, rng: Any) -> Array:
        picture = open_picture(data)
        return self.render(picture, *self.choose(picture, rng))
