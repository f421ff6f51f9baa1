"""Images for tests, and what Pillow makes of them."""

import io
import math
from unittest import mock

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


def random_box(crop, size, rng):
    """The (top, left, bottom, right) that a `RandomResizedCrop` has drawn since the first release."""
    (height, width), (least, most), (narrowest, widest) = size, crop.scale, crop.ratio
    for _ in range(10):
        share, slant, down, across = rng.random(4).tolist()
        area, ratio = (
            height * width * (least + (most - least) * share),
            narrowest * (widest / narrowest) ** slant,
        )
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            top, left = int(down * (height - rows + 1)), int(across * (width - columns + 1))
            return top, left, top + rows, left + columns
    rows, columns = max(1, round(min(height, width / narrowest))), max(1, round(min(width, height * widest)))
    top, left = (height - rows) // 2, (width - columns) // 2
    return top, left, top + rows, left + columns


def import_torchvision():
    """Its native operators do not load beside every build of torch, and its transforms need none."""
    with mock.patch("torch.library.register_fake", lambda *_, **__: lambda function: function):
        import torchvision.transforms.v2
    return torchvision


def gap(found, expected):
    """The absolute differences."""
    expected = np.asarray(expected)
    assert (found.dtype, found.shape) == (np.uint8, expected.shape)
    return np.abs(found.astype(int) - expected)
