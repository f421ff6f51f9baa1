"""Images for tests, and what Pillow makes of them."""

import io

import numpy as np
from PIL import Image, ImageOps


def photo(height=60, width=84, seed=0):
    """Smooth colours with some fine detail, and no symmetry."""
    rng = np.random.default_rng(seed)
    smooth = Image.fromarray(rng.integers(0, 256, (7, 9, 3), np.uint8)).resize((width, height), Image.BICUBIC)
    detail = rng.integers(-12, 13, (height, width, 1))
    return Image.fromarray((np.asarray(smooth) + detail).clip(0, 255).astype(np.uint8))


def encoded(image, kind="JPEG", orientation=None, **options):
    if orientation is not None:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def upright(data):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGBA").convert("RGB")


def gap(found, expected):
    """The absolute differences."""
    expected = np.asarray(expected)
    assert (found.dtype, found.shape) == (np.uint8, expected.shape)
    return np.abs(found.astype(int) - expected)
