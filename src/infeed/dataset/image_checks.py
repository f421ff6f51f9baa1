"""Argument checks of the image operators."""

from typing import Any

from infeed.dataset import checks
from infeed.formats.images.geometry import Crop
from infeed.formats.images.options import INTERPOLATIONS, DecodeOptions
from infeed.formats.images.pictures import checked_size


def checked_options(size: Any, crop: Any, flip: Any, interpolation: Any) -> DecodeOptions:
    if size is not None:
        sides = size if isinstance(size, tuple | list) else (size, size)
        if len(sides) != 2:
            raise ValueError(f"size must be one integer or (height, width), not {size!r}")
        size = checked_size(*(checks.integer("size", side, 1) for side in sides))
    if not isinstance(crop, Crop | None):
        raise TypeError(f"crop must be a CenterCrop, a RandomResizedCrop or None, not {crop!r}")
    if flip not in (True, False):
        raise TypeError(f"flip must be True or False, not {flip!r}")
    if interpolation not in INTERPOLATIONS:
        raise ValueError(f"interpolation must be one of {INTERPOLATIONS}, not {interpolation!r}")
    return DecodeOptions(size, crop, bool(flip), interpolation)
