"""Which part of a picture is kept, and which way up."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

# Height and width.
Size = tuple[int, int]
_ATTEMPTS = 10


class Box(NamedTuple):
    """Pixels from `top` and `left` up to, but without, `bottom` and `right`."""

    top: int
    left: int
    bottom: int
    right: int

    @property
    def size(self) -> Size:
        return self.bottom - self.top, self.right - self.left


class Turn(NamedTuple):
    """What to do to stored pixels, in this order."""

    transposed: bool = False
    upside_down: bool = False
    mirrored: bool = False

    @staticmethod
    def of_orientation(orientation: Any) -> "Turn":
        """For an EXIF orientation. Any other value turns nothing."""
        return Turn(orientation in (5, 6, 7, 8), orientation in (3, 4, 7, 8), orientation in (2, 3, 6, 7))

    def of_size(self, size: Size) -> Size:
        return (size[1], size[0]) if self.transposed else size

    def undone(self, box: Box, upright: Size) -> Box:
        """Where a box of the upright picture lies in the stored one."""
        top, left, bottom, right = box
        if self.upside_down:
            top, bottom = upright[0] - bottom, upright[0] - top
        if self.mirrored:
            left, right = upright[1] - right, upright[1] - left
        return Box(left, top, right, bottom) if self.transposed else Box(top, left, bottom, right)


def _centred(picture: Size, height: float, width: float) -> Box:
    rows, columns = max(1, round(height)), max(1, round(width))
    top, left = (picture[0] - rows) // 2, (picture[1] - columns) // 2
    return Box(top, left, top + rows, left + columns)


def _is_within(value: Any, most: float) -> bool:
    return isinstance(value, Real) and math.isfinite(value) and 0 < float(value) <= most


def _bounds(name: str, value: Any, most: float) -> tuple[float, float]:
    is_pair = isinstance(value, tuple | list) and len(value) == 2
    if not (is_pair and all(_is_within(each, most) for each in value) and value[0] <= value[1]):
        limit = f" <= {most}" if math.isfinite(most) else ""
        raise ValueError(f"{name} must be (low, high) with 0 < low <= high{limit}, not {value!r}")
    return float(value[0]), float(value[1])


@dataclass(frozen=True)
class CenterCrop:
    """The middle of the picture: `fraction` of each side of the largest box that has the shape of `size`.

    So nothing is stretched, and `size=224` with 0.875 is the usual "resize to 256, then crop to 224".
    Without a `size`, it is `fraction` of each side of the picture.
    """

    fraction: float = 0.875

    def __post_init__(self) -> None:
        if not _is_within(self.fraction, 1):
            raise ValueError(f"fraction must be above 0 and at most 1, not {self.fraction!r}")
        object.__setattr__(self, "fraction", float(self.fraction))

    def box(self, picture: Size, size: Size | None) -> Box:
        height, width = size or picture
        factor = self.fraction * min(picture[0] / height, picture[1] / width)
        return _centred(picture, height * factor, width * factor)


@dataclass(frozen=True)
class RandomResizedCrop:
    """A box anywhere in the picture, with a share of its area in `scale` and a width over height in `ratio`.

    The share is uniform and the ratio log-uniform. If ten draws do not fit, it is the largest centred box
    with a ratio in range.
    """

    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)

    def __post_init__(self) -> None:
        object.__setattr__(self, "scale", _bounds("scale", self.scale, 1))
        object.__setattr__(self, "ratio", _bounds("ratio", self.ratio, math.inf))

    def box(self, picture: Size, rng: np.random.Generator) -> Box:
        (height, width), (least, most), (narrowest, widest) = picture, self.scale, self.ratio
        for _ in range(_ATTEMPTS):
            share, slant, down, across = rng.random(4).tolist()
            area = height * width * (least + (most - least) * share)
            ratio = narrowest * (widest / narrowest) ** slant
            rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < rows <= height and 0 < columns <= width:
                top, left = int(down * (height - rows + 1)), int(across * (width - columns + 1))
                return Box(top, left, top + rows, left + columns)
        return _centred(picture, min(height, width / narrowest), min(width, height * widest))


Crop = CenterCrop | RandomResizedCrop
