"""Which part of a picture is kept, and which way up."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple

# Height and width.
Size = tuple[int, int]
# How often a random box is drawn before a fixed one is taken.
ATTEMPTS = 10
# The numbers by which kernels know the kinds of crop.
WHOLE, CENTRED, RESIZED_BOX, WINDOW = range(4)
PADDING_MODES = ("constant", "edge", "reflect", "symmetric")
_SIZE_HINT = ". A size in pixels goes in size=, beside crop="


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


def is_number(value: Any, least: float = -math.inf, most: float = math.inf) -> bool:
    """Whether it is a finite number from `least` to `most`."""
    return isinstance(value, Real) and math.isfinite(value) and least <= float(value) <= most


def checked_range(name: str, value: Any, least: float | None, most: float) -> tuple[float, float]:
    """Return (low, high). With `least=None`, both must be above 0."""
    is_pair = isinstance(value, tuple | list) and len(value) == 2
    lowest = math.ulp(0) if least is None else least
    if not (is_pair and all(is_number(each, lowest, most) for each in value) and value[0] <= value[1]):
        limits = "0 <" if least is None else f"{least} <=", f" <= {most}" if math.isfinite(most) else ""
        raise ValueError(f"{name} must be (low, high) with {limits[0]} low <= high{limits[1]}, not {value!r}")
    return float(value[0]), float(value[1])


def checked_colour(
    name: str, value: Any, least: float = -math.inf, most: float = math.inf
) -> tuple[float, ...]:
    """Return one number for all channels, or one for each."""
    given = value.tolist() if hasattr(value, "tolist") else value
    values = given if isinstance(given, tuple | list) else [given]
    if not values or not all(is_number(each, least, most) for each in values):
        limits = f" from {least} to {most}" if math.isfinite(most) else ""
        raise ValueError(f"{name} must be a number{limits}, or one for each channel, not {value!r}")
    return tuple(map(float, values))


@dataclass(frozen=True)
class CenterCrop:
    """The middle of the picture, after it is resized so that `size` is `fraction` of its short side.

    So `size=224` with 0.875 takes the same pixels as torchvision's `Resize(256)` and `CenterCrop(224)`.
    `short_side=256` says the same. Without a `size`, the crop is `fraction` of each side of the picture.
    """

    fraction: float = 0.875
    # The most random numbers that one image needs.
    draws: ClassVar[int] = 0

    def __post_init__(self) -> None:
        if not is_number(self.fraction, math.ulp(0), 1):
            raise ValueError(f"fraction must be above 0 and at most 1, not {self.fraction!r}{_SIZE_HINT}")
        object.__setattr__(self, "fraction", float(self.fraction))

    def _settings(self) -> tuple[float, ...]:
        return CENTRED, self.fraction


@dataclass(frozen=True)
class RandomResizedCrop:
    """A box anywhere in the picture, with a share of its area in `scale` and a width over height in `ratio`.

    The share is uniform and the ratio log-uniform. If ten draws do not fit, it is the largest centred box
    with a ratio in range.
    """

    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    draws: ClassVar[int] = 4 * ATTEMPTS

    def __post_init__(self) -> None:
        if is_number(self.scale):
            raise ValueError(f"scale must be (low, high), not {self.scale!r}{_SIZE_HINT}")
        object.__setattr__(self, "scale", checked_range("scale", self.scale, None, 1))
        object.__setattr__(self, "ratio", checked_range("ratio", self.ratio, None, math.inf))

    def _settings(self) -> tuple[float, ...]:
        return RESIZED_BOX, *self.scale, *self.ratio


@dataclass(frozen=True)
class RandomCrop:
    """A window of `size` anywhere in the picture, which is not resized unless `short_side` is given.

    The arguments are torchvision's. `padding` is for all sides, (left and right, top and bottom), or (left,
    top, right, bottom). `pad_if_needed` pads a picture that is still too small. `fill` is a number, one for
    each channel, or a dict of those by field. `padding_mode` is "constant", "edge", "reflect" or "symmetric".
    """

    padding: int | tuple[int, ...] = 0
    pad_if_needed: bool = False
    fill: Any = 0
    padding_mode: str = "constant"
    draws: ClassVar[int] = 2

    def __post_init__(self) -> None:
        given = self.padding or 0
        sides = given if isinstance(given, tuple | list) else [given]
        if len(sides) not in (1, 2, 4) or not all(
            isinstance(s, Integral) and is_number(s, 0, 2**31) for s in sides
        ):
            raise ValueError(f"padding must be 1, 2 or 4 integers of at least 0, not {self.padding!r}")
        if self.pad_if_needed not in (True, False):
            raise TypeError(f"pad_if_needed must be True or False, not {self.pad_if_needed!r}")
        if self.padding_mode not in PADDING_MODES:
            raise ValueError(f"padding_mode must be one of {PADDING_MODES}, not {self.padding_mode!r}")
        if isinstance(self.fill, Mapping):
            fill: Any = {key: checked_colour("fill", value) for key, value in self.fill.items()}
        else:
            fill = checked_colour("fill", self.fill)
        object.__setattr__(self, "padding", tuple(map(int, sides)) * (4 // len(sides)))
        object.__setattr__(self, "fill", fill)

    def _settings(self) -> tuple[float, ...]:
        assert isinstance(self.padding, tuple)
        return WINDOW, *self.padding, self.pad_if_needed


Crop = CenterCrop | RandomResizedCrop | RandomCrop


def settings_of(crop: Crop | None) -> tuple[float, ...]:
    """Return the kind of crop and its numbers, as `placing.place` takes them."""
    return crop._settings() if crop else (WHOLE,)
