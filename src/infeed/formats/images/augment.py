"""Random augmentations, with torchvision's arguments and definitions.

Each turns an image's random numbers into steps for the kernels, for many images at once.
"""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Any, ClassVar

import numpy as np

from infeed.block.arrays import Array
from infeed.formats.images import jobs as j
from infeed.formats.images.geometry import checked_colour, checked_range, is_number

# Erasing picks its noise from this many equally likely values.
NOISE_LEVELS = 1 << 14


class Augmentation:
    """A random change to an image."""

    # It moves pixels, so labels would no longer match them.
    moves_pixels: ClassVar[bool] = False
    # It works only on `uint8` grey or RGB pixels.
    needs_colours: ClassVar[bool] = True
    # The kinds of step that it may make.
    kinds: ClassVar[tuple[int, ...]]

    @property
    def draws(self) -> int:
        """How many random numbers one image needs."""
        raise NotImplementedError

    def steps(self, draws: Array) -> Array:
        """Return (images, steps, `STEP_COLUMNS`) for (images, `draws`) numbers from 0 up to 1."""
        raise NotImplementedError

    def _set(self, **fields: Any) -> None:
        vars(self).update(fields)


def _integer(name: str, value: Any, least: int, most: int = 1 << 10) -> int:
    if not (isinstance(value, Integral) and is_number(value, least, most)):
        raise ValueError(f"{name} must be an integer from {least} to {most}, not {value!r}")
    return int(value)


def _spaced(first: float, last: float, index: int, count: int) -> float:
    """One of `count` evenly spaced float32 values, counted from the nearer end, as in `torch.linspace`."""
    start, end = np.float32(first), np.float32(last)
    step = float((end - start) / np.float32(count - 1))
    exact = float(start) + step * index if index < count // 2 else float(end) - step * (count - 1 - index)
    return float(np.float32(exact))


def _rows(*steps: tuple[float, ...]) -> Array:
    return np.array([(*each, *[0] * (j.STEP_COLUMNS - len(each))) for each in steps], float)


class _Policy(Augmentation):
    """Picks among the fourteen operations of RandAugment."""

    moves_pixels = True
    kinds = (j.WARP, j.SHARPEN, j.SATURATE, *j.TONES)
    num_magnitude_bins: int
    interpolation: Any
    fill: Any

    def _check(self, magnitudes: Any, ranges: tuple[float, ...]) -> None:
        """Check the shared arguments, and make every operation's step for both signs and each magnitude."""
        bins = _integer("num_magnitude_bins", self.num_magnitude_bins, 2)
        interpolation = getattr(self.interpolation, "value", self.interpolation)
        if interpolation not in ("nearest", "bilinear"):
            raise ValueError(f"interpolation must be 'nearest' or 'bilinear', not {self.interpolation!r}")
        fill = checked_colour("fill", 0 if self.fill is None else self.fill, 0, 255)
        if len(fill) not in (1, 3):
            raise ValueError(f"fill must be one number or three, not {self.fill!r}")
        self._set(num_magnitude_bins=bins, interpolation=interpolation, fill=fill)
        levels = [_integer("magnitude", each, 0, bins - 1) for each in magnitudes or range(bins)]
        steps = [each for level in levels for sign in (1, -1) for each in self._operations(level, sign, ranges)]
        self._set(_choices=_rows(*steps))

    def _operations(self, level: int, sign: int, ranges: tuple[float, ...]) -> list[tuple[float, ...]]:
        bins = self.num_magnitude_bins
        shear, share, pixels, degrees, change = (sign * _spaced(0, most, level, bins) for most in ranges[:5])
        cos, sin, factor = math.cos(math.radians(degrees)), math.sin(math.radians(degrees)), 1 + change
        rest = self.interpolation == "bilinear", *(self.fill * 3)[:3]
        return [
            (j.NOTHING,),
            (j.WARP, 1, shear, 0, 1, 0, 0, 0, 0, 0, *rest),
            (j.WARP, 1, 0, shear, 1, 0, 0, 0, 0, 0, *rest),
            (j.WARP, 1, 0, 0, 1, 0, share, 0, pixels, 0, *rest),
            (j.WARP, 1, 0, 0, 1, 0, 0, share, 0, pixels, *rest),
            (j.WARP, cos, -sin, sin, cos, 0.5, 0, 0, 0, 0, *rest),
            (j.BRIGHTNESS, factor),
            (j.SATURATE, factor),
            (j.CONTRAST, factor),
            (j.SHARPEN, factor),
            (j.POSTERIZE, round(8 - level * ranges[5] / (bins - 1))),
            (j.SOLARIZE, 255 * _spaced(1, 0, level, bins)),
            (j.AUTOCONTRAST,),
            (j.EQUALIZE,),
        ]

    def steps(self, draws: Array) -> Array:
        choices: Array = vars(self)["_choices"]
        return choices.take((draws * len(choices)).astype(np.int64), axis=0)


@dataclass(frozen=True)
class RandAugment(_Policy):
    """Apply `num_ops` random operations out of fourteen, at a `magnitude` below `num_magnitude_bins`.

    `interpolation` ("nearest" or "bilinear") and `fill` are for shearing, shifting and rotating.
    """

    num_ops: int = 2
    magnitude: int = 9
    num_magnitude_bins: int = 31
    interpolation: Any = "nearest"
    fill: Any = None

    def __post_init__(self) -> None:
        self._check([self.magnitude], (0.3, 150 / 331, 0, 30, 0.9, 4))
        self._set(num_ops=_integer("num_ops", self.num_ops, 0), magnitude=int(self.magnitude))

    @property
    def draws(self) -> int:
        return self.num_ops


@dataclass(frozen=True)
class TrivialAugmentWide(_Policy):
    """Apply one of `RandAugment`'s operations, at a random magnitude from a wider range."""

    num_magnitude_bins: int = 31
    interpolation: Any = "nearest"
    fill: Any = None

    def __post_init__(self) -> None:
        self._check(None, (0.99, 0, 32, 135, 0.99, 6))

    @property
    def draws(self) -> int:
        return 1


@dataclass(frozen=True)
class ColorJitter(Augmentation):
    """Change the brightness, contrast, saturation and hue by random amounts, in a random order.

    Each is (low, high), or one number x. That means factors from `max(0, 1 - x)` to `1 + x`, and for the hue
    a shift from `-x` to `x` turns, at most 0.5.
    """

    brightness: Any = None
    contrast: Any = None
    saturation: Any = None
    hue: Any = None
    kinds = (j.BRIGHTNESS, j.CONTRAST, j.SATURATE, j.SHIFT_HUE)

    def __post_init__(self) -> None:
        for name in ("brightness", "contrast", "saturation", "hue"):
            value, (least, middle, most) = (
                getattr(self, name),
                (-0.5, 0, 0.5) if name == "hue" else (0, 1, math.inf),
            )
            if value is None or is_number(value, 0, most):
                value = max(least, middle - (value or 0)), middle + (value or 0)
            elif is_number(value):
                raise ValueError(f"{name} must be from 0 to {most}, or (low, high), not {value!r}")
            value = checked_range(name, value, least, most)
            self._set(**{name: None if value == (middle, middle) else value})

    @property
    def draws(self) -> int:
        return 8

    def steps(self, draws: Array) -> Array:
        ranges = self.brightness, self.contrast, self.saturation, self.hue
        low, high = np.array([each or (0, 0) for each in ranges]).T
        steps = np.zeros((len(draws), 4, j.STEP_COLUMNS))
        steps[..., 0] = [kind if each else j.NOTHING for kind, each in zip(self.kinds, ranges, strict=True)]
        steps[..., 1] = low + (high - low) * draws[:, :4]
        return np.take_along_axis(steps, draws[:, 4:, None].argsort(axis=1), axis=1)


@dataclass(frozen=True)
class RandomErasing(Augmentation):
    """With probability `p`, overwrite a random box. It comes last, after `normalize`.

    The box has a share of the area in `scale`, and a height over width in `ratio`.
    `value` is a number, one for each channel, or "random" for normal noise.
    """

    p: float = 0.5
    scale: tuple[float, float] = (0.02, 0.33)
    ratio: tuple[float, float] = (0.3, 3.3)
    value: Any = 0.0
    kinds = (j.ERASE,)
    needs_colours = False

    def __post_init__(self) -> None:
        if not is_number(self.p, 0, 1):
            raise ValueError(f"p must be from 0 to 1, not {self.p!r}")
        is_noise = isinstance(self.value, str) and self.value == "random"
        self._set(
            p=float(self.p),
            scale=checked_range("scale", self.scale, 0, 1),
            ratio=checked_range("ratio", self.ratio, None, math.inf),
            value=self.value if is_noise else checked_colour("value", self.value),
        )

    @property
    def draws(self) -> int:
        return 2

    def steps(self, draws: Array) -> Array:
        step = _rows((j.ERASE, 0, *self.scale, *self.ratio, NOISE_LEVELS * (self.value == "random")))
        steps = step * (draws[:, 0] < self.p)[:, None, None]
        steps[:, 0, 1] = draws[:, 1] * (1 << 53)
        return np.asarray(steps)
